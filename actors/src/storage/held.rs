//! Host memory that stays valid for as long as a piece, or the kernel on its behalf, has it.

use std::any::Any;

use fanfold_core::memory::Loan;
use rustix::mm::Advice;
use tokio_uring::buf::{IoBuf, IoBufMut};

use super::CHUNK_BYTES;
use crate::gpu::PinnedChunk;

/// Bytes, and whatever keeps them alive and out of everybody else's hands.
pub(super) struct Held {
    start: *mut u8,
    len: usize,
    writable: bool,
    owner: Box<dyn Any + Send>,
}

// SAFETY: it stands for a `&mut [u8]` or a `&[u8]`, and its owner is `Send`.
unsafe impl Send for Held {}

impl Held {
    /// `len` zeros at a multiple of `alignment`.
    pub fn zeroed(len: usize, alignment: usize) -> Self {
        let mut bytes = vec![0u8; len + alignment];
        let start = bytes.as_mut_ptr().map_addr(|address| address.next_multiple_of(alignment));
        if alignment == CHUNK_BYTES {
            // SAFETY: the range is inside the vector, and this advice changes no byte.
            let _ = unsafe { rustix::mm::madvise(start.cast(), len, Advice::LinuxHugepage) };
        }
        Self { start, len, writable: true, owner: Box::new(bytes) }
    }

    /// # Safety
    /// The bytes must be inside what `loan` is of. Until this is dropped, nothing else may write them
    /// through the borrow that made the loan, or touch them at all if they are `writable`.
    pub unsafe fn lent(start: *mut u8, len: usize, writable: bool, loan: Loan) -> Self {
        Self { start, len, writable, owner: Box::new(loan) }
    }

    /// The bytes of a pinned chunk that nothing is using.
    pub fn pinned(mut chunk: PinnedChunk) -> Self {
        let bytes = chunk.bytes_mut().expect("a chunk is idle before and after its copies");
        Self { start: bytes.as_mut_ptr(), len: bytes.len(), writable: true, owner: Box::new(chunk) }
    }

    /// Undoes [`Self::pinned`].
    pub fn into_pinned(self) -> PinnedChunk {
        *self.owner.downcast().expect("only a pinned chunk is taken back")
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the owner keeps the bytes alive, and nothing else writes them.
        unsafe { std::slice::from_raw_parts(self.start, self.len) }
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        assert!(self.writable);
        // SAFETY: the owner keeps the bytes alive, and nothing else touches them.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.len) }
    }
}

// SAFETY: the bytes are initialised, and do not move with `self`.
unsafe impl IoBuf for Held {
    fn stable_ptr(&self) -> *const u8 {
        self.start
    }

    fn bytes_init(&self) -> usize {
        self.len
    }

    fn bytes_total(&self) -> usize {
        self.len
    }
}

// SAFETY: as for `IoBuf`.
unsafe impl IoBufMut for Held {
    fn stable_mut_ptr(&mut self) -> *mut u8 {
        self.bytes_mut().as_mut_ptr()
    }

    unsafe fn set_init(&mut self, _: usize) {}
}
