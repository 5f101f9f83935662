//! A grant in its holder's hands.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use fanfold_actors::pipeline::reach::{Atomic, Direction, Held, Local};
use fanfold_core::Element;
use fanfold_core::memory::Buffers;
use serde::{Deserialize, Serialize};

use super::access::{Fetch, Target, Transfer};
use crate::data::private::Located;
use crate::{Data, DataMut, Steps};

/// One range of a list to put or get, in elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Span {
    /// Where it starts in the caller's data.
    pub local: usize,
    /// Where it starts in the grant.
    pub remote: usize,
    /// How long it is.
    pub len: usize,
}

/// An opened [`Ticket`](super::Ticket). Positions count elements from 0, through the grant's pages in order.
///
/// Any number of tasks can share it, or clones of it. Accesses that are under way at the same time are not
/// ordered, and elements that two of them touch are unspecified unless both only read or both are atomics.
/// Like a handle to the communicator that opened it, it keeps that open.
#[derive(Clone)]
pub struct Remote<T> {
    held: Arc<Held>,
    element: PhantomData<fn(T) -> T>,
}

impl<T: Element> Remote<T> {
    pub(super) fn new(held: Held) -> Self {
        Self { held: Arc::new(held), element: PhantomData }
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.held.len_bytes() / size_of::<T>()
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Writes all of `data` to the elements from `at` on, and resolves once it is in place.
    #[inline(always)]
    pub fn put<'a>(&'a self, data: &'a (impl Data<T> + ?Sized), at: usize) -> Transfer<'a, T> {
        self.putting(data, Target::At(at))
    }

    /// Fills all of `data` with the elements from `at` on.
    #[inline(always)]
    pub fn get<'a>(&'a self, data: &'a mut (impl DataMut<T> + ?Sized), at: usize) -> Transfer<'a, T> {
        self.getting(data, Target::At(at))
    }

    /// Like [`Self::put`] for up to 1,048,576 scattered ranges. If one is out of range, none is written.
    pub fn put_spans<'a>(&'a self, data: &'a (impl Data<T> + ?Sized), spans: &'a [Span]) -> Transfer<'a, T> {
        self.putting(data, Target::Spans(spans))
    }

    /// Like [`Self::get`] for up to 1,048,576 scattered ranges. If one is out of range, none is read.
    pub fn get_spans<'a>(
        &'a self,
        data: &'a mut (impl DataMut<T> + ?Sized),
        spans: &'a [Span],
    ) -> Transfer<'a, T> {
        self.getting(data, Target::Spans(spans))
    }

    #[inline(always)]
    fn putting<'a>(&'a self, data: &'a (impl Data<T> + ?Sized), target: Target<'a>) -> Transfer<'a, T> {
        let local = match data.locate().1 {
            Located::Host(bytes) => Ok(Local::Host(Buffers::input(bytes))),
            Located::Device(region) => region.map(Local::Device),
        };
        Transfer::new(&self.held, Direction::Put, local, target)
    }

    #[inline(always)]
    fn getting<'a>(
        &'a self,
        data: &'a mut (impl DataMut<T> + ?Sized),
        target: Target<'a>,
    ) -> Transfer<'a, T> {
        let local = match data.locate_mut().1 {
            Located::Host(bytes) => Ok(Local::Host(Buffers::in_place(bytes))),
            Located::Device(region) => region.map(Local::Device),
        };
        Transfer::new(&self.held, Direction::Get, local, target)
    }

    /// Hands `value` to the owner's [`notified`](super::Grant::notified), after every put that has resolved.
    ///
    /// If the future is dropped, the notice arrives once or not at all.
    pub fn notify(&self, value: u64) -> Steps<'_, ()> {
        Steps::new(self.held.notify(value))
    }

    /// Gives the grant up, for this handle and every other of the same holder. Merely dropping a handle
    /// does not, since its ticket can be opened again.
    ///
    /// If the future is dropped, the grant may or may not have been given up.
    pub fn finish(self) -> Steps<'static, ()> {
        Steps::new(async move { self.held.finish().await })
    }
}

macro_rules! atomics {
    ($($integer:ty),*) => {$(
        impl Remote<$integer> {
            /// Adds `addend` to the element at `at`, wrapping, and resolves to what it held. It is atomic
            /// among all the grant's holders and its owner, whatever their transports.
            #[inline(always)]
            pub fn fetch_add(&self, at: usize, addend: $integer) -> Fetch<'_, $integer> {
                Fetch::new(&self.held, at, Atomic::Add(bytemuck::cast(addend)))
            }

            /// Stores `new` at `at` if the element there is `expected`, and resolves to what it held. It is
            /// atomic like [`Self::fetch_add`].
            #[inline(always)]
            pub fn compare_swap(&self, at: usize, expected: $integer, new: $integer) -> Fetch<'_, $integer> {
                Fetch::new(&self.held, at, Atomic::Swap(bytemuck::cast(expected), bytemuck::cast(new)))
            }
        }
    )*};
}

atomics!(u64, i64);

impl<T: Element> fmt::Debug for Remote<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Remote<{}>({})", T::TYPE, self.len())
    }
}
