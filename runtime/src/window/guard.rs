//! The owner's own use of a window.

use std::fmt;
use std::ops::{Deref, DerefMut};

use fanfold_actors::pipeline::reach::Guard;
use fanfold_core::memory::{Borrowed, BorrowedMut};
use fanfold_core::{Element, Error, Result, WindowError};

use super::{Exposable, Window};
use crate::data::private::Located;
use crate::{Data, DataMut, DeviceBuffer, HostBuffer};

/// Elements of a [`Window`] that nobody can write while this lives. Any call can read it, and on the host
/// it dereferences to a slice.
pub struct WindowRead<'a, B>(pub(super) Guard, pub(super) &'a Window<B>);

/// Elements of a [`Window`] that nobody else can touch while this lives. Any call can read and write it,
/// and on the host it dereferences to a slice.
pub struct WindowWrite<'a, B>(pub(super) Guard, pub(super) &'a Window<B>);

macro_rules! readable {
    ($($name:ident),*) => {$(
        impl<B: Exposable> $name<'_, B> {
            /// The number of elements.
            pub fn len(&self) -> usize {
                self.0.len_bytes() / size_of::<B::Element>()
            }

            /// Whether it has no elements.
            pub fn is_empty(&self) -> bool {
                self.len() == 0
            }

            /// Copies the elements out. From a GPU, that blocks until it is done.
            pub fn to_vec(&self) -> Result<Vec<B::Element>> {
                let mut values = bytemuck::try_zeroed_vec(self.len()).map_err(|()| Error::OutOfMemory {
                    bytes: self.0.len_bytes() as u128,
                    cause: "the host has too little free".into(),
                })?;
                self.0.read(bytemuck::cast_slice_mut(&mut values)).map(|()| values)
            }
        }

        impl<B: Exposable> fmt::Debug for $name<'_, B> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{}<{}>({})", stringify!($name), B::Element::TYPE, self.len())
            }
        }

        impl<T: Element> Deref for $name<'_, HostBuffer<T>> {
            type Target = [T];

            fn deref(&self) -> &[T] {
                bytemuck::cast_slice(self.0.as_slice())
            }
        }

        // Calls see a slice. A buffer that is lent to a dropped call moves away, which a window cannot.
        impl<T: Element> Data<T> for $name<'_, HostBuffer<T>> {
            fn locate(&self) -> (usize, Located<Borrowed<'_>>) {
                self[..].locate()
            }
        }

        impl<T: Element> Data<T> for $name<'_, DeviceBuffer<T>> {
            fn locate(&self) -> (usize, Located<Borrowed<'_>>) {
                (self.len(), Located::Device(self.0.region()))
            }
        }
    )*};
}

readable!(WindowRead, WindowWrite);

impl<T: Element> DerefMut for WindowWrite<'_, HostBuffer<T>> {
    fn deref_mut(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(self.0.as_mut_slice())
    }
}

impl<T: Element> DataMut<T> for WindowWrite<'_, HostBuffer<T>> {
    fn locate_mut(&mut self) -> (usize, Located<BorrowedMut<'_>>) {
        self[..].locate_mut()
    }
}

impl<T: Element> DataMut<T> for WindowWrite<'_, DeviceBuffer<T>> {
    fn locate_mut(&mut self) -> (usize, Located<BorrowedMut<'_>>) {
        (self.len(), Located::Device(self.0.region()))
    }
}

impl<B: Exposable> WindowWrite<'_, B> {
    /// Overwrites the elements with `values`, which must be as many. To a GPU, that blocks until it is done.
    pub fn store(&mut self, values: &[B::Element]) -> Result<()> {
        if values.len() != self.len() {
            return Err(WindowError::Length { given: values.len(), len: self.len() }.into());
        }
        self.0.write(bytemuck::cast_slice(values))
    }
}
