//! Memory that a GPU can address.
//!
//! The driver's allocations are **segments**. Making one is slow and freeing one waits for the GPU, so
//! a [`Memory`] is a piece of a segment that goes back to a pool.

mod pool;
mod segment;

use std::sync::Arc;
use std::thread::{self, ThreadId};

use fanfold_core::Result;
use parking_lot::Mutex;

pub use self::pool::FreesPaused;
pub use self::segment::{Exported, Kind, Segment, process_id};
use crate::driver::Handle;
use crate::{Device, Event, Stream};

/// What some work does to memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// It only reads.
    Read,
    /// It may also write.
    Write,
}

/// Pooled memory, aligned for any access. Dropping it never waits.
pub struct Memory {
    segment: Arc<Segment>,
    offset: usize,
    capacity: usize,
    len_bytes: usize,
    fences: Mutex<Vec<Fence>>,
}

/// The end of the application's own work on a [`Memory`].
struct Fence {
    event: Arc<Event>,
    access: Access,
    /// Who records it again and again. The handle of the per-thread stream is the same on all threads.
    recorder: Option<(Handle, ThreadId)>,
}

impl Memory {
    /// Allocates memory whose contents are arbitrary.
    pub fn new(device: &'static Device, kind: Kind, len_bytes: usize) -> Result<Self> {
        let pool::Piece { segment, offset, capacity } = pool::take(device, kind, len_bytes)?;
        Ok(Self { segment, offset, capacity, len_bytes, fences: Mutex::default() })
    }

    /// The GPU that allocated it.
    pub fn device(&self) -> &'static Device {
        self.segment.device()
    }

    /// Its size.
    pub fn len_bytes(&self) -> usize {
        self.len_bytes
    }

    /// The address of its first byte, which is the same on every GPU that can reach it.
    pub fn address(&self) -> u64 {
        self.segment.address() + self.offset as u64
    }

    /// The driver's allocation that it lies in.
    pub fn segment(&self) -> &Segment {
        &self.segment
    }

    /// The ends of the application's work that must come before `access`, and may still be running.
    pub fn unfinished(&self, access: Access) -> Vec<Arc<Event>> {
        let fences = self.fences.lock();
        let conflicting =
            fences.iter().filter(|fence| access == Access::Write || fence.access == Access::Write);
        conflicting
            .filter(|fence| fence.event.has_passed() != Ok(true))
            .map(|fence| fence.event.clone())
            .collect()
    }

    /// Forgets the work that has ended. No guard of [`Self::lend_to_stream`] may be alive.
    pub fn forget_finished(&self) {
        self.fences.lock().retain(|fence| fence.event.has_passed() != Ok(true));
    }

    /// Makes every later use of this memory wait for what has been queued on `stream`.
    pub fn after_stream(&self, stream: &Stream) -> Result<()> {
        let event = Event::new(stream.device())?;
        stream.record(&event)?;
        let mut fences = self.fences.lock();
        fences.retain(|fence| fence.recorder.is_some() || fence.event.has_passed() != Ok(true));
        fences.push(Fence { event: Arc::new(event), access: Access::Write, recorder: None });
        Ok(())
    }

    /// The event that marks this thread's `access` on `stream`.
    pub(crate) fn fence_for(
        &self,
        stream: Handle,
        access: Access,
        make: impl FnOnce() -> Result<Event>,
    ) -> Result<Arc<Event>> {
        let (recorder, mut fences) = (Some((stream, thread::current().id())), self.fences.lock());
        if let Some(fence) = fences.iter().find(|fence| (fence.recorder, fence.access) == (recorder, access))
        {
            return Ok(fence.event.clone());
        }
        let event = Arc::new(make()?);
        fences.push(Fence { event: event.clone(), access, recorder });
        Ok(event)
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        let piece =
            pool::Piece { segment: self.segment.clone(), offset: self.offset, capacity: self.capacity };
        pool::give_back(piece, self.fences.get_mut().drain(..).map(|fence| fence.event).collect());
    }
}
