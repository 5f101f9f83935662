//! Memory that a GPU can address.
//!
//! The driver's allocations are **segments**. Making one is slow and freeing one waits for the GPU, so
//! a [`Memory`] is a piece of a segment that goes back to a pool.

mod pool;
mod segment;

use std::sync::Arc;
use std::thread::{self, ThreadId};

use fanfold_core::{Error, Result};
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
    /// The stream that records it again and again. The default streams have the same handles on all GPUs,
    /// and the per-thread one on all threads.
    recorder: Option<(usize, Handle, Option<ThreadId>)>,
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
    pub(crate) fn len_bytes(&self) -> usize {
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
        if stream.is_capturing()? {
            let problem = "a buffer cannot wait for a stream that is being captured: launch the graph first";
            return Err(Error::Unsupported { problem: problem.into() });
        }
        let event = stream.mark()?;
        let mut fences = self.fences.lock();
        fences.retain(|fence| fence.recorder.is_some() || fence.event.has_passed() != Ok(true));
        fences.push(Fence { event: Arc::new(event), access: Access::Write, recorder: None });
        Ok(())
    }

    /// Orders `stream` after other work on this memory, and returns the event to record on it once this
    /// thread has queued its `access`.
    ///
    /// During a capture it does neither: a graph runs when it is launched, and events cannot cross its edge.
    pub fn prepare(&self, stream: &Stream, access: Access) -> Result<Option<Arc<Event>>> {
        if stream.is_capturing()? {
            return Ok(None);
        }
        self.unfinished(access).iter().try_for_each(|event| stream.follow(event))?;
        let device = stream.device();
        let thread = stream.is_per_thread().then(|| thread::current().id());
        let recorder = Some((device.ordinal(), stream.handle(), thread));
        let mut fences = self.fences.lock();
        if let Some(fence) = fences.iter().find(|fence| (fence.recorder, fence.access) == (recorder, access))
        {
            return Ok(Some(fence.event.clone()));
        }
        let event = device.cudarc.as_ref().map_or_else(|| Event::new(device), |cudarc| cudarc.event(device));
        let event = Arc::new(event?);
        fences.push(Fence { event: event.clone(), access, recorder });
        Ok(Some(event))
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        let piece =
            pool::Piece { segment: self.segment.clone(), offset: self.offset, capacity: self.capacity };
        pool::give_back(piece, self.fences.get_mut().drain(..).map(|fence| fence.event).collect());
    }
}
