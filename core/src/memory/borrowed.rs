//! The caller's memory for the length of a call: a slice, or bytes in the shared heap.

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;

use super::allocation::{Allocation, Loan};
use crate::{View, ViewMut};

#[derive(Clone, Copy, Debug)]
struct Raw<'a> {
    start: *mut u8,
    len: usize,
    home: Option<&'a Arc<Allocation>>,
}

// SAFETY: every holder of a `Raw` stands for a `&[u8]` or a `&mut [u8]`, which are `Send`, and writes
// through it only with exclusive access to itself.
unsafe impl Send for Raw<'_> {}
// SAFETY: as for `Send`.
unsafe impl Sync for Raw<'_> {}

impl<'a> Raw<'a> {
    const EMPTY: Self = Self { start: std::ptr::dangling_mut(), len: 0, home: None };

    #[inline]
    fn in_heap(home: &'a Arc<Allocation>, range: Range<usize>) -> Self {
        let start = home.start().as_ptr().wrapping_add(range.start);
        // Bytes move only once behind a shared reference, and that may have been before a fork.
        Self { start, len: range.len(), home: (!home.is_inherited()).then_some(home) }
    }

    #[inline]
    fn part(self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.len, "a part must lie inside its buffer");
        Self { start: self.start.wrapping_add(range.start), len: range.len(), ..self }
    }
}

/// Like `&[u8]`, and knows if it can be lent to a peer.
#[derive(Clone, Copy, Debug)]
pub struct Borrowed<'a>(Raw<'a>);

/// Like `&mut [u8]`, and knows if it can be lent to a peer.
#[derive(Debug)]
pub struct BorrowedMut<'a>(Raw<'a>, PhantomData<&'a mut [u8]>);

impl<'a> Borrowed<'a> {
    /// # Safety
    /// `range` must be inside the allocation, and nothing may write to it during `'a`.
    #[inline]
    pub(super) unsafe fn in_heap(home: &'a Arc<Allocation>, range: Range<usize>) -> Self {
        Self(Raw::in_heap(home, range))
    }
}

impl<'a> BorrowedMut<'a> {
    /// # Safety
    /// `range` must be inside the allocation, and nothing else may touch it during `'a`.
    #[inline]
    pub(super) unsafe fn in_heap(home: &'a Arc<Allocation>, range: Range<usize>) -> Self {
        Self(Raw::in_heap(home, range), PhantomData)
    }
}

impl<'a, T: bytemuck::Pod> From<&'a [T]> for Borrowed<'a> {
    #[inline]
    fn from(values: &'a [T]) -> Self {
        Self(Raw { start: values.as_ptr().cast_mut().cast(), len: size_of_val(values), home: None })
    }
}

impl<'a, T: bytemuck::Pod> From<&'a mut [T]> for BorrowedMut<'a> {
    #[inline]
    fn from(values: &'a mut [T]) -> Self {
        let len = size_of_val(values);
        Self(Raw { start: values.as_mut_ptr().cast(), len, home: None }, PhantomData)
    }
}

/// One of a call's two buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// What it reads.
    Input,
    /// What it writes.
    Output,
}

/// A call's input and output, which may overlap.
#[derive(Debug)]
pub struct Buffers<'a> {
    input: Raw<'a>,
    output: Raw<'a>,
    in_place: bool,
}

impl<'a> Buffers<'a> {
    /// No data at all.
    pub const NONE: Self = Self { input: Raw::EMPTY, output: Raw::EMPTY, in_place: false };

    /// An input and a separate output.
    #[inline]
    pub fn apart(input: Borrowed<'a>, output: BorrowedMut<'a>) -> Self {
        Self { input: input.0, output: output.0, in_place: false }
    }

    /// An input alone.
    #[inline]
    pub fn input(input: Borrowed<'a>) -> Self {
        Self { input: input.0, ..Self::NONE }
    }

    /// One buffer as both input and output.
    #[inline]
    pub fn in_place(both: BorrowedMut<'a>) -> Self {
        Self { input: both.0, output: both.0, in_place: true }
    }

    /// Keeps only `range` of one side. Panics if it is not inside.
    #[inline]
    pub fn narrow(&mut self, side: Side, range: Range<usize>) {
        match side {
            Side::Input => self.input = self.input.part(range),
            Side::Output => self.output = self.output.part(range),
        }
    }

    /// Whether the two sides are parts of one buffer.
    #[inline]
    pub fn is_in_place(&self) -> bool {
        self.in_place
    }

    /// The length of a side in bytes.
    #[inline]
    pub fn len(&self, side: Side) -> usize {
        self.side(side).len
    }

    /// Both sides, for the length of one poll.
    #[inline]
    pub fn views(&mut self) -> (View<'_>, ViewMut<'_>) {
        // SAFETY: the input is borrowed for reading and the output for writing, both for `'a`. A peer
        // that holds a loan touches only the blocks that the plan keeps this rank away from.
        unsafe {
            (
                View::from_raw(self.input.start, self.input.len),
                ViewMut::from_raw(self.output.start, self.output.len),
            )
        }
    }

    /// Where a side starts in the shared heap, if it is there.
    #[inline]
    pub fn heap_offset(&self, side: Side) -> Option<u64> {
        let raw = self.side(side);
        raw.home.map(|home| home.offset() + (raw.start.addr() - home.start().addr().get()) as u64)
    }

    /// Lends a side that is in the shared heap. Only the output can be lent for writing.
    #[inline]
    pub fn lend(&self, side: Side, writable: bool) -> Option<Loan> {
        self.side(side).home.map(|home| home.lend(writable && side == Side::Output))
    }

    #[inline]
    fn side(&self, side: Side) -> &Raw<'a> {
        match side {
            Side::Input => &self.input,
            Side::Output => &self.output,
        }
    }
}
