//! The caller's memory for the length of a transfer.

use std::ops::Range;

use fanfold_core::Result;
use fanfold_core::memory::{Borrowed, BorrowedMut, Buffers, Side};

use super::held::Held;

/// A slice, part of a host buffer or part of a device buffer.
///
/// A transfer consumes it and deals each byte to one piece, so what it lends and what it
/// touches in place never overlap.
pub struct Place<'a>(Memory<'a>);

enum Memory<'a> {
    Host(Buffers<'a>),
}

/// Memory that a piece can take to the actor.
pub(super) enum Lent {
    Host(Held),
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

impl Place<'_> {
    /// Its size.
    pub fn len_bytes(&self) -> usize {
        match &self.0 {
            Memory::Host(buffers) => buffers.len(Side::Input),
        }
    }

    /// Overwrites the bytes from `at` with `bytes`.
    pub async fn put(&mut self, at: usize, bytes: &[u8]) -> Result<()> {
        self.host_mut(at..at + bytes.len()).copy_from_slice(bytes);
        Ok(())
    }

    /// Copies `part` of it to the end of `bytes`.
    pub async fn append_to(&mut self, part: Range<usize>, bytes: &mut Vec<u8>) -> Result<()> {
        bytes.extend_from_slice(self.host(part));
        Ok(())
    }

    /// Whether it can only be touched inside its call's `poll`.
    pub(super) fn is_slice(&self) -> bool {
        matches!(&self.0, Memory::Host(buffers) if buffers.heap_offset(Side::Input).is_none())
    }

    /// Lends `part`, unless this is a slice. The transfer must not touch or lend those bytes again.
    pub(super) fn lend(&mut self, part: Range<usize>) -> Result<Option<Lent>> {
        let Memory::Host(buffers) = &mut self.0;
        let writable = buffers.is_in_place();
        let loan = buffers.lend(if writable { Side::Output } else { Side::Input }, writable);
        let start = buffers.views().0.part(part.start, part.len()).as_ptr().cast_mut();
        // SAFETY: the part is inside the buffer, and goes to this one piece.
        Ok(loan.map(|loan| Lent::Host(unsafe { Held::lent(start, part.len(), writable, loan) })))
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
        let Memory::Host(buffers) = &mut self.0;
        buffers.views()
    }
}
