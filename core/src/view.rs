//! Borrowed bytes that may overlap.
//!
//! An in-place call reads and writes the same memory, and a peer may be at work on another part of
//! it, so neither `&[u8]` nor `&mut [u8]` can describe it. Views follow the rules of `&[Cell<u8>]`
//! instead: any number may cover the same bytes, on one thread, and all access is by raw pointer.

use std::marker::PhantomData;
use std::ops::Deref;

/// Bytes to read, which a [`ViewMut`] may also cover.
#[derive(Clone, Copy, Debug)]
pub struct View<'a> {
    start: *const u8,
    len: usize,
    borrow: PhantomData<&'a [u8]>,
}

/// Bytes to read and write, which other views may also cover.
#[derive(Clone, Copy, Debug)]
pub struct ViewMut<'a>(View<'a>);

impl<'a> View<'a> {
    /// No bytes.
    pub const EMPTY: Self = Self { start: std::ptr::dangling(), len: 0, borrow: PhantomData };

    /// Views `len` bytes at `start`.
    ///
    /// # Safety
    /// The bytes must stay initialised and readable for `'a`, with no `&mut` to them in use, and no
    /// other thread or process may write a byte while it is being read through the view.
    #[inline]
    pub unsafe fn from_raw(start: *const u8, len: usize) -> Self {
        Self { start, len, borrow: PhantomData }
    }

    /// The address of the first byte.
    #[inline]
    pub fn as_ptr(self) -> *const u8 {
        self.start
    }

    /// The number of bytes.
    #[inline]
    pub fn len(self) -> usize {
        self.len
    }

    /// Whether there are no bytes.
    #[inline]
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// The `len` bytes from `offset`. Panics if they are not all in view.
    #[inline]
    pub fn part(self, offset: usize, len: usize) -> Self {
        assert!(offset <= self.len && len <= self.len - offset, "a part must lie inside its view");
        Self { start: self.start.wrapping_add(offset), len, borrow: PhantomData }
    }

    /// The bytes from `offset` on.
    #[inline]
    pub fn skip(self, offset: usize) -> Self {
        self.part(offset, self.len.wrapping_sub(offset))
    }

    /// The bytes as a slice.
    ///
    /// # Safety
    /// Nothing may write them through a [`ViewMut`] while the slice is in use.
    #[inline]
    pub unsafe fn as_slice(self) -> &'a [u8] {
        // SAFETY: a view is readable for `'a`, and the caller rules out writes.
        unsafe { std::slice::from_raw_parts(self.start, self.len) }
    }

    /// Copies the bytes to the end of `bytes`.
    #[inline]
    pub fn append_to(self, bytes: &mut Vec<u8>) {
        // SAFETY: views stay on this thread, which writes only to `bytes`, borrowed exclusively.
        bytes.extend_from_slice(unsafe { self.as_slice() });
    }
}

impl<'a> ViewMut<'a> {
    /// Views `len` bytes at `start`.
    ///
    /// # Safety
    /// The bytes must stay initialised and writable for `'a`, with no reference to them in use, and
    /// no other thread or process may touch a byte while it is being written through the view.
    #[inline]
    pub unsafe fn from_raw(start: *mut u8, len: usize) -> Self {
        Self(View { start, len, borrow: PhantomData })
    }

    /// The address of the first byte.
    #[inline]
    pub fn as_mut_ptr(self) -> *mut u8 {
        self.0.start.cast_mut()
    }

    /// The `len` bytes from `offset`. Panics if they are not all in view.
    #[inline]
    pub fn part(self, offset: usize, len: usize) -> Self {
        Self(self.0.part(offset, len))
    }

    /// The bytes from `offset` on.
    #[inline]
    pub fn skip(self, offset: usize) -> Self {
        Self(self.0.skip(offset))
    }

    /// A result of this size would be out of the cache before anybody read it.
    pub const UNCACHED_BYTES: usize = 24 << 20;

    /// Like [`Self::write`], for part of a result of `total` bytes that is not read again meanwhile.
    #[inline]
    pub fn write_part_of(self, total: usize, source: View<'_>) {
        if total < Self::UNCACHED_BYTES {
            self.write(source)
        } else {
            crate::memory::copy_around_cache(source, self)
        }
    }

    /// Overwrites the first bytes with all of `source`. Panics if that is longer.
    #[inline(always)]
    pub fn write(self, source: View<'_>) {
        let target = self.part(0, source.len).as_mut_ptr();
        // SAFETY: both views cover `source.len` bytes, and each arm reads them all before it writes.
        unsafe {
            match source.len {
                // The C library masks a vector for these, and the next load then waits for the store.
                4..8 => copy_ends::<u32>(source, target),
                8..=16 => copy_ends::<u64>(source, target),
                _ if target.cast_const() == source.start => {}
                len => std::ptr::copy(source.start, target, len),
            }
        }
    }
}

/// # Safety
/// `source` must hold one to two words, and `target` must be writable for as many bytes.
#[inline(always)]
unsafe fn copy_ends<Word>(source: View<'_>, target: *mut u8) {
    let last = source.len - size_of::<Word>();
    // SAFETY: the first and the last word both lie inside.
    unsafe {
        let words =
            [0, last].map(|offset| (offset, source.start.add(offset).cast::<Word>().read_unaligned()));
        for (offset, word) in words {
            target.add(offset).cast::<Word>().write_unaligned(word);
        }
    }
}

impl<'a> Deref for ViewMut<'a> {
    type Target = View<'a>;

    #[inline]
    fn deref(&self) -> &View<'a> {
        &self.0
    }
}

impl<'a, T: bytemuck::Pod> From<&'a [T]> for View<'a> {
    #[inline]
    fn from(values: &'a [T]) -> Self {
        Self { start: values.as_ptr().cast(), len: size_of_val(values), borrow: PhantomData }
    }
}

impl<'a, T: bytemuck::Pod> From<&'a mut [T]> for ViewMut<'a> {
    #[inline]
    fn from(values: &'a mut [T]) -> Self {
        let len = size_of_val(values);
        Self(View { start: values.as_mut_ptr().cast(), len, borrow: PhantomData })
    }
}
