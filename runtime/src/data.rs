//! The kinds of memory that calls accept.

use std::mem::ManuallyDrop;

use fanfold_actors::gpu::DeviceRegion;
use fanfold_actors::pipeline::{DeviceBuffers, Memory};
use fanfold_core::memory::{Borrowed, BorrowedMut, Buffers};
use fanfold_core::{Element, Result};

use self::private::Located;
use crate::{DeviceBuffer, DeviceRange, DeviceRangeMut, HostBuffer, HostRange, HostRangeMut};

/// Elements that a call can read: a slice, an array, a `Vec`, a [`HostBuffer`], a [`DeviceBuffer`], or
/// a range of a buffer. Ranks may pass different kinds to the same call, and so may its input and output.
pub trait Data<T: Element> {
    /// The number of elements, and where they are.
    #[doc(hidden)]
    fn locate(&self) -> (usize, Located<Borrowed<'_>>);
}

/// [`Data`] that a call can also write.
pub trait DataMut<T: Element>: Data<T> {
    /// The number of elements, and where they are.
    #[doc(hidden)]
    fn locate_mut(&mut self) -> (usize, Located<BorrowedMut<'_>>);
}

pub(crate) mod private {
    use super::{DeviceRegion, Result};

    /// Nobody else can name this, so nobody else can implement the traits.
    pub enum Located<H> {
        Host(H),
        Device(Result<DeviceRegion>),
    }
}

/// The length and place of an input and of an output.
#[inline(always)]
pub(crate) fn locate_both<'a, T: Element>(
    input: &'a (impl Data<T> + ?Sized),
    output: &'a mut (impl DataMut<T> + ?Sized),
) -> ((usize, Located<Borrowed<'a>>), (usize, Located<BorrowedMut<'a>>)) {
    // To drop it in a panic the compiler would keep it in memory, which costs a small call 20 ns.
    let input = ManuallyDrop::new(input.locate());
    let output = output.locate_mut();
    (ManuallyDrop::into_inner(input), output)
}

/// One buffer as a call's input and output.
#[inline(always)]
pub(crate) fn in_place(both: Located<BorrowedMut<'_>>) -> Result<Memory<'_>> {
    match both {
        Located::Host(bytes) => Ok(Memory::Host(Buffers::in_place(bytes))),
        Located::Device(region) => Ok(Memory::Device(DeviceBuffers::in_place(region?))),
    }
}

/// A call's input and its separate output.
#[inline(always)]
pub(crate) fn apart<'a>(
    input: Located<Borrowed<'a>>,
    output: Located<BorrowedMut<'a>>,
) -> Result<Memory<'a>> {
    match (input, output) {
        (Located::Host(input), Located::Host(output)) => Ok(Memory::Host(Buffers::apart(input, output))),
        (input, output) => on_device(input, output).map(Memory::Device),
    }
}

#[inline(never)]
fn on_device<'a>(
    input: Located<Borrowed<'a>>,
    output: Located<BorrowedMut<'a>>,
) -> Result<Box<DeviceBuffers<'a>>> {
    match (input, output) {
        (Located::Device(input), Located::Device(output)) => Ok(DeviceBuffers::apart(input?, output?)),
        (Located::Host(input), Located::Device(output)) => DeviceBuffers::uploading(input, output?),
        (Located::Device(input), Located::Host(output)) => DeviceBuffers::downloading(input?, output),
        (Located::Host(_), Located::Host(_)) => unreachable!("one side is on a device"),
    }
}

/// Implements [`Data`], and [`DataMut`] if there is a second expression.
macro_rules! data {
    ([$($generics:tt)*] $type:ty, $this:ident => $read:expr $(, $write:expr)?) => {
        impl<T: Element, $($generics)*> Data<T> for $type {
            #[inline(always)]
            fn locate(&$this) -> (usize, Located<Borrowed<'_>>) {
                $read
            }
        }
        data!(@mutable [$($generics)*] $type, $this $(, $write)?);
    };
    (@mutable [$($generics:tt)*] $type:ty, $this:ident) => {};
    (@mutable [$($generics:tt)*] $type:ty, $this:ident, $write:expr) => {
        impl<T: Element, $($generics)*> DataMut<T> for $type {
            #[inline(always)]
            fn locate_mut(&mut $this) -> (usize, Located<BorrowedMut<'_>>) {
                $write
            }
        }
    };
}

use Located::{Device, Host};

data!([] [T], self => (self.len(), Host(self.into())), (self.len(), Host(self.into())));
data!([const N: usize] [T; N], self => self[..].locate(), self[..].locate_mut());
data!([] Vec<T>, self => self[..].locate(), self[..].locate_mut());
data!([] HostBuffer<T>, self => (self.elements().end, Host(self.borrowed())), (self.elements().end, Host(self.borrowed_mut())));
data!([] HostRange<'_, T>, self => (self.len(), Host(self.borrowed())));
data!([] HostRangeMut<'_, T>, self => (self.len(), Host(self.borrowed())), (self.len(), Host(self.borrowed_mut())));
data!([] DeviceBuffer<T>, self => (self.len(), Device(self.region())), (self.len(), Device(self.region_mut())));
data!([] DeviceRange<'_, T>, self => (self.len(), Device(self.region())));
data!([] DeviceRangeMut<'_, T>, self => (self.len(), Device(self.region())), (self.len(), Device(self.region_mut())));
data!([D: Data<T> + ?Sized] &D, self => D::locate(self));
data!([D: Data<T> + ?Sized] std::sync::Arc<D>, self => D::locate(self));
data!([D: DataMut<T> + ?Sized] &mut D, self => D::locate(self), D::locate_mut(self));
data!([D: DataMut<T> + ?Sized] Box<D>, self => D::locate(self), D::locate_mut(self));
