//! Bytes in the shared heap that are safe to touch whatever became of the call they were lent to.

use std::alloc::{Layout, handle_alloc_error};
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use super::allocation::Allocation;
use super::borrowed::{Borrowed, BorrowedMut};
use super::lease::Snapshot;
use crate::Result;

/// An owned run of bytes in the shared heap, aligned for any element.
///
/// A call that is dropped or leaked leaves its [`Loan`](super::Loan) behind, and a peer may then
/// still be at work on the bytes. Touching them first copies them to a fresh allocation.
#[derive(Debug)]
pub struct HostBytes {
    allocation: Arc<Allocation>,
    /// The fresh allocation, if the move happened behind a shared reference.
    moved: OnceLock<Arc<Allocation>>,
    len: usize,
}

impl HostBytes {
    /// Allocates `count` zeroed values of `size` bytes each.
    pub fn zeroed(count: usize, size: usize) -> Result<Self> {
        let allocation = Allocation::zeroed(count as u128 * size as u128)?;
        Ok(Self::in_allocation(allocation, count * size))
    }

    /// Allocates `len` bytes that are about to be overwritten, and so are not zeroed.
    pub fn unspecified(len: usize) -> Result<Self> {
        Ok(Self::in_allocation(Allocation::new(len as u128, 0)?, len))
    }

    pub(super) fn in_allocation(allocation: Arc<Allocation>, len: usize) -> Self {
        Self { allocation, moved: OnceLock::new(), len }
    }

    /// The bytes as they are now, without a copy. Writing to them while it lives moves them first.
    pub fn snapshot(&self) -> Snapshot {
        Snapshot { loan: self.readable().lend(false), len: self.len }
    }

    /// The number of bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no bytes.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The bytes.
    #[inline]
    pub fn as_slice(&self) -> &[u8] {
        // SAFETY: the allocation holds `len` bytes and has no writer, and lending to one takes `&mut`.
        unsafe { std::slice::from_raw_parts(self.readable().start().as_ptr(), self.len) }
    }

    /// The bytes.
    #[inline]
    pub fn as_mut_slice(&mut self) -> &mut [u8] {
        // SAFETY: the allocation holds `len` bytes and has no loan, and lending takes a borrow.
        unsafe { std::slice::from_raw_parts_mut(self.writable().start().as_ptr(), self.len) }
    }

    /// Borrows `range` for a call. Panics if it is not inside.
    #[inline]
    pub fn borrow(&self, range: Range<usize>) -> Borrowed<'_> {
        assert!(range.start <= range.end && range.end <= self.len, "a range must lie inside its buffer");
        // SAFETY: the range is inside, and readable for this borrow as in `as_slice`.
        unsafe { Borrowed::in_heap(self.readable(), range) }
    }

    /// Borrows `range` for a call that writes to it. Panics if it is not inside.
    #[inline]
    pub fn borrow_mut(&mut self, range: Range<usize>) -> BorrowedMut<'_> {
        assert!(range.start <= range.end && range.end <= self.len, "a range must lie inside its buffer");
        // SAFETY: the range is inside, and writable for this borrow as in `as_mut_slice`.
        unsafe { BorrowedMut::in_heap(self.writable(), range) }
    }

    #[inline]
    fn readable(&self) -> &Arc<Allocation> {
        // The loan is checked first: once it has ended, no thread starts a move any more, and one that
        // is under way copies bytes that only change after `writable` has adopted its result.
        if self.allocation.is_lent_for_writing() {
            return self.moved.get_or_init(|| self.copy());
        }
        self.moved.get().unwrap_or(&self.allocation)
    }

    #[inline]
    fn writable(&mut self) -> &Arc<Allocation> {
        if let Some(moved) = self.moved.take() {
            self.allocation = moved;
        }
        if self.allocation.is_lent() {
            self.allocation = self.copy();
        }
        &self.allocation
    }

    #[cold]
    fn copy(&self) -> Arc<Allocation> {
        // Dereferencing cannot report an error, so this fails the way a growing `Vec` does.
        let fresh = Allocation::new(self.len as u128, 0).unwrap_or_else(|_| {
            handle_alloc_error(Layout::array::<u8>(self.len).unwrap_or(Layout::new::<u8>()))
        });
        // SAFETY: both hold `len` bytes and are distinct. A peer may be writing a failed call's output
        // meanwhile, whose value is unspecified, and every bit pattern is a valid element.
        unsafe { fresh.start().copy_from_nonoverlapping(self.allocation.start(), self.len) };
        fresh
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Error;
    use crate::memory::{Buffers, Side, heap_file};

    fn filled(len: usize, value: u8) -> HostBytes {
        let mut bytes = HostBytes::zeroed(len, 1).unwrap();
        bytes.as_mut_slice().fill(value);
        bytes
    }

    #[test]
    fn reused_memory_is_zero_again() {
        for len in [0, 1, 100, 5000, 1 << 20, 40 << 20] {
            drop(filled(len, 7));
            drop(filled(len - len / 4, 9));
            assert!(HostBytes::zeroed(len, 1).unwrap().as_slice() == vec![0; len]);
        }
    }

    #[test]
    fn more_than_the_machine_has_is_refused() {
        assert!(matches!(HostBytes::zeroed(usize::MAX, 8), Err(Error::OutOfMemory { .. })));
    }

    #[test]
    fn reading_moves_bytes_that_are_lent_for_writing() {
        let mut bytes = filled(300, 7);
        let before = bytes.as_slice().as_ptr();
        let loan = Buffers::in_place(bytes.borrow_mut(0..300)).lend(Side::Output, true);
        let after = bytes.as_slice().as_ptr();
        assert_ne!(after, before);
        drop(loan);
        assert_eq!(bytes.as_mut_slice().as_ptr(), after);
        assert_eq!(bytes.as_slice(), [7; 300]);
    }

    #[test]
    fn only_writing_moves_bytes_that_are_lent_for_reading() {
        let mut bytes = filled(300, 7);
        let before = bytes.as_slice().as_ptr();
        let _loan = Buffers::input(bytes.borrow(0..300)).lend(Side::Input, false);
        assert_eq!(bytes.as_slice().as_ptr(), before);
        assert_ne!(bytes.as_mut_slice().as_ptr(), before);
        assert_eq!(bytes.as_slice(), [7; 300]);
    }

    #[test]
    fn a_returned_loan_moves_nothing() {
        let mut bytes = filled(300, 7);
        let before = bytes.as_slice().as_ptr();
        drop(Buffers::in_place(bytes.borrow_mut(0..300)).lend(Side::Output, true));
        assert_eq!(bytes.as_mut_slice().as_ptr(), before);
    }

    #[test]
    fn a_forked_child_neither_writes_to_its_parents_bytes_nor_lends_them() {
        let (mut written, sent) = (filled(300, 7), filled(300, 8));
        // SAFETY: the child takes only the allocator's and the heap's locks, and never returns.
        let child = unsafe { libc::fork() };
        if child == 0 {
            written.as_mut_slice().fill(9);
            let (offset, mut seen) = (Buffers::input(sent.borrow(0..300)).heap_offset(Side::Input), [0; 300]);
            let peers_read =
                heap_file().ok().zip(offset).map(|(file, at)| rustix::io::pread(file, &mut seen, at));
            // SAFETY: it has no conditions.
            unsafe { libc::_exit((peers_read != Some(Ok(300)) || seen != [8; 300]).into()) }
        }
        let mut status = -1;
        // SAFETY: the pointer is valid.
        unsafe { libc::waitpid(child, &mut status, 0) };
        assert_eq!((status, written.as_slice()[0]), (0, 7));
    }
}
