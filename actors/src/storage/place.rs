//! The caller's memory for the length of a transfer.

use std::ops::Range;

use fanfold_core::Result;
use fanfold_core::memory::{Borrowed, BorrowedMut, Buffers, Side};

use super::CHUNK_BYTES;
use super::device::copy;
use super::held::Held;
use crate::gpu::DeviceRegion;

/// A slice, part of a host buffer or part of a device buffer.
///
/// A transfer consumes it and deals each byte to one piece, so what it lends and what it
/// touches in place never overlap.
pub struct Place<'a>(Memory<'a>);

enum Memory<'a> {
    Host(Buffers<'a>),
    Device(DeviceRegion),
}

impl<'a> From<Borrowed<'a>> for Place<'a> {
    fn from(bytes: Borrowed<'a>) -> Self {
        Self(Memory::Host(Buffers::input(bytes)))
    }
}

impl<'a> From<BorrowedMut<'a>> for Place<'a> {
    fn from(bytes: BorrowedMut<'a>) -> Self {
        Self(Memory::Host(Buffers::in_place(bytes)))
    }
}

impl From<DeviceRegion> for Place<'_> {
    fn from(region: DeviceRegion) -> Self {
        Self(Memory::Device(region))
    }
}

impl Place<'_> {
    /// Its size.
    pub fn len_bytes(&self) -> usize {
        match &self.0 {
            Memory::Host(buffers) => buffers.len(Side::Input),
            Memory::Device(region) => region.len_bytes(),
        }
    }

    /// Overwrites `part` with `runs`, which together are as long.
    pub async fn put<'r>(&mut self, part: Range<usize>, runs: impl Iterator<Item = &'r [u8]>) -> Result<()> {
        let mut runs = runs.peekable();
        let mut fill = |mut into: &mut [u8]| {
            while !into.is_empty() {
                let run = runs.peek_mut().expect("the runs are as long as the part");
                let len = run.len().min(into.len());
                into[..len].copy_from_slice(&run[..len]);
                (into, *run) = (&mut into[len..], &run[len..]);
                runs.next_if(|run| run.is_empty());
            }
        };
        let Memory::Device(region) = &self.0 else {
            fill(self.host_mut(part));
            return Ok(());
        };
        region.ready().await?;
        for at in part.clone().step_by(CHUNK_BYTES) {
            let (mut chunk, len) =
                (Held::pinned(region.gpu().pinned(CHUNK_BYTES)?), CHUNK_BYTES.min(part.end - at));
            fill(&mut chunk.bytes_mut()[..len]);
            copy(region, vec![(chunk.into_pinned().region(0..len)?, region.part(at..at + len)?)]).await?;
        }
        Ok(())
    }

    /// Copies `part` of it to the end of `bytes`.
    pub async fn append_to(&mut self, part: Range<usize>, bytes: &mut Vec<u8>) -> Result<()> {
        let Memory::Device(region) = &self.0 else {
            bytes.extend_from_slice(self.host(part));
            return Ok(());
        };
        region.ready().await?;
        for at in part.clone().step_by(CHUNK_BYTES) {
            let (chunk, len) = (region.gpu().pinned(CHUNK_BYTES)?, CHUNK_BYTES.min(part.end - at));
            copy(region, vec![(region.part(at..at + len)?, chunk.region(0..len)?)]).await?;
            bytes.extend_from_slice(&Held::pinned(chunk).bytes()[..len]);
        }
        Ok(())
    }

    pub(super) fn region(&self) -> Option<&DeviceRegion> {
        if let Memory::Device(region) = &self.0 { Some(region) } else { None }
    }

    /// The ordinal of the GPU that it is on.
    pub(super) fn gpu(&self) -> Option<usize> {
        self.region().map(|region| region.gpu().device().ordinal())
    }

    /// Whether it can only be touched inside its call's `poll`.
    pub(super) fn is_slice(&self) -> bool {
        matches!(&self.0, Memory::Host(buffers) if buffers.heap_offset(Side::Input).is_none())
    }

    /// Lends `part` of a host buffer. The transfer must not touch or lend those bytes again.
    pub(super) fn lend(&mut self, part: Range<usize>) -> Option<Held> {
        let Memory::Host(buffers) = &mut self.0 else { return None };
        let writable = buffers.is_in_place();
        let loan = buffers.lend(if writable { Side::Output } else { Side::Input }, writable);
        let start = buffers.views().0.part(part.start, part.len()).as_ptr().cast_mut();
        // SAFETY: the part is inside the buffer, and goes to this one piece.
        loan.map(|loan| unsafe { Held::lent(start, part.len(), writable, loan) })
    }

    /// Panics if it is on a device.
    pub(super) fn host(&mut self, part: Range<usize>) -> &[u8] {
        // SAFETY: no piece writes these bytes, and `self` is borrowed.
        unsafe { self.buffers().0.part(part.start, part.len()).as_slice() }
    }

    /// Panics if it is on a device, or only for reading.
    pub(super) fn host_mut(&mut self, part: Range<usize>) -> &mut [u8] {
        let bytes = self.buffers().1.part(part.start, part.len());
        // SAFETY: no piece has these bytes, and `self` is borrowed.
        unsafe { std::slice::from_raw_parts_mut(bytes.as_mut_ptr(), bytes.len()) }
    }

    fn buffers(&mut self) -> (fanfold_core::View<'_>, fanfold_core::ViewMut<'_>) {
        let Memory::Host(buffers) = &mut self.0 else { unreachable!("device memory is always lent") };
        buffers.views()
    }
}
