//! Buffers in host memory that ranks on the same host read and write in place.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut, Range, RangeBounds};

use fanfold_core::memory::{Borrowed, BorrowedMut, HostBytes};
use fanfold_core::{Element, Result};

use crate::range::{bytes, within};

/// Elements in memory that is shared with the ranks on this host, so calls need not copy them.
///
/// It dereferences to a slice. Pass the buffer itself, or a [`range`](Self::range) of it: a slice of
/// it works too, but is copied like any other.
///
/// If a call is dropped or leaked while peers may be using the buffer, the next use of the buffer moves
/// its elements to fresh memory first.
///
/// A forked child shares the buffers it inherits with its parent, and copies each when it first uses it.
/// Until then the parent must not change or drop them.
pub struct HostBuffer<T> {
    pub(crate) storage: HostBytes,
    pub(crate) element: PhantomData<T>,
}

/// Part of a [`HostBuffer`], for a call to read.
pub struct HostRange<'a, T> {
    buffer: &'a HostBuffer<T>,
    elements: Range<usize>,
}

/// Part of a [`HostBuffer`], for a call to read and write.
pub struct HostRangeMut<'a, T> {
    buffer: &'a mut HostBuffer<T>,
    elements: Range<usize>,
}

impl<T: Element> HostBuffer<T> {
    /// A buffer of `len` zeros. Freed buffers are reused, so this is cheap after the first time.
    pub fn zeroed(len: usize) -> Result<Self> {
        Ok(Self { storage: HostBytes::zeroed(len, size_of::<T>())?, element: PhantomData })
    }

    /// A buffer with a copy of `values`.
    pub fn from_slice(values: &[T]) -> Result<Self> {
        let mut buffer = Self::zeroed(values.len())?;
        buffer.copy_from_slice(values);
        Ok(buffer)
    }

    /// The elements in `range`, or [`Error::Range`](crate::Error::Range) if that is not inside.
    pub fn range(&self, range: impl RangeBounds<usize>) -> Result<HostRange<'_, T>> {
        Ok(HostRange { elements: within(&self.elements(), range)?, buffer: self })
    }

    /// Like [`Self::range`], to write.
    pub fn range_mut(&mut self, range: impl RangeBounds<usize>) -> Result<HostRangeMut<'_, T>> {
        Ok(HostRangeMut { elements: within(&self.elements(), range)?, buffer: self })
    }

    #[inline]
    pub(crate) fn elements(&self) -> Range<usize> {
        0..self.storage.len() / size_of::<T>()
    }

    #[inline]
    pub(crate) fn borrowed(&self) -> Borrowed<'_> {
        self.storage.borrow(0..self.storage.len())
    }

    #[inline]
    pub(crate) fn borrowed_mut(&mut self) -> BorrowedMut<'_> {
        self.storage.borrow_mut(0..self.storage.len())
    }
}

impl<T: Element> Deref for HostBuffer<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        bytemuck::cast_slice(self.storage.as_slice())
    }
}

impl<T: Element> DerefMut for HostBuffer<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(self.storage.as_mut_slice())
    }
}

macro_rules! ranges {
    ($($name:ident),*) => {$(
        impl<T: Element> $name<'_, T> {
            #[inline]
            pub(crate) fn borrowed(&self) -> Borrowed<'_> {
                self.buffer.storage.borrow(bytes::<T>(&self.elements))
            }
        }

        impl<T: Element> Deref for $name<'_, T> {
            type Target = [T];

            #[inline]
            fn deref(&self) -> &[T] {
                &self.buffer[self.elements.clone()]
            }
        }

        impl<T: Element> fmt::Debug for $name<'_, T> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self[..].fmt(f)
            }
        }
    )*};
}

ranges!(HostRange, HostRangeMut);

impl<T: Element> HostRangeMut<'_, T> {
    #[inline]
    pub(crate) fn borrowed_mut(&mut self) -> BorrowedMut<'_> {
        self.buffer.storage.borrow_mut(bytes::<T>(&self.elements))
    }
}

impl<T: Element> DerefMut for HostRangeMut<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        &mut self.buffer[self.elements.clone()]
    }
}

impl<T: Element> fmt::Debug for HostBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self[..].fmt(f)
    }
}
