//! Collectives on whole buffers.

use fanfold_actors::pipeline::{Call, Memory, Shape};
use fanfold_core::memory::Buffers;
use fanfold_core::{Collective, Element};

use crate::data::{apart, in_place, locate_both};
use crate::{Communicator, Data, DataMut, Exchange, Reduction};

impl Communicator {
    /// Replaces `data` on every rank with the sum of all ranks' `data`, element by element.
    ///
    /// Each element's result depends only on the ranks' values for it, so it is the same on every rank,
    /// at any size, over any transport. [`Reduction::op`] chooses another operator.
    #[inline(always)]
    pub fn all_reduce<'a, T: Element>(
        &'a self,
        data: &'a mut (impl DataMut<T> + ?Sized),
    ) -> Reduction<'a, T> {
        Reduction::new(self.in_place(Collective::AllReduce, 0, data))
    }

    /// Like [`Self::all_reduce`], from `input` into an `output` of the same length.
    #[inline(always)]
    pub fn all_reduce_into<'a, T: Element>(
        &'a self,
        input: &'a (impl Data<T> + ?Sized),
        output: &'a mut (impl DataMut<T> + ?Sized),
    ) -> Reduction<'a, T> {
        let ((count, input), (room, output)) = locate_both(input, output);
        Reduction::new(self.call::<T>(
            Collective::AllReduce,
            0,
            #[inline(always)]
            || {
                self.expect_length("the output of all_reduce_into", room, count)?;
                Ok((Shape::whole(count), apart(input, output)?))
            },
        ))
    }

    /// Like [`Self::all_reduce`], but only `root` gets the result. The others' `data` is unchanged.
    #[inline(always)]
    pub fn reduce<'a, T: Element>(
        &'a self,
        data: &'a mut (impl DataMut<T> + ?Sized),
        root: usize,
    ) -> Reduction<'a, T> {
        Reduction::new(self.in_place(Collective::Reduce, root, data))
    }

    /// Like [`Self::reduce`], into an `output` that may be empty away from the root.
    #[inline(always)]
    pub fn reduce_into<'a, T: Element>(
        &'a self,
        input: &'a (impl Data<T> + ?Sized),
        output: &'a mut (impl DataMut<T> + ?Sized),
        root: usize,
    ) -> Reduction<'a, T> {
        let ((count, input), (room, output)) = locate_both(input, output);
        Reduction::new(self.call::<T>(
            Collective::Reduce,
            root,
            #[inline(always)]
            || {
                if self.rank() == root {
                    self.expect_length("the output of reduce_into", room, count)?;
                }
                Ok((Shape::whole(count), apart(input, output)?))
            },
        ))
    }

    /// Replaces `data` on every rank with that of `root`.
    #[inline(always)]
    pub fn broadcast<'a, T: Element>(
        &'a self,
        data: &'a mut (impl DataMut<T> + ?Sized),
        root: usize,
    ) -> Exchange<'a> {
        Exchange(self.in_place(Collective::Broadcast, root, data))
    }

    /// Like [`Self::broadcast`], from an `input` that may be empty away from the root.
    #[inline(always)]
    pub fn broadcast_into<'a, T: Element>(
        &'a self,
        input: &'a (impl Data<T> + ?Sized),
        output: &'a mut (impl DataMut<T> + ?Sized),
        root: usize,
    ) -> Exchange<'a> {
        let ((given, input), (count, output)) = locate_both(input, output);
        Exchange(self.call::<T>(
            Collective::Broadcast,
            root,
            #[inline(always)]
            || {
                if self.rank() == root {
                    self.expect_length("the output of broadcast_into", count, given)?;
                }
                Ok((Shape::whole(count), apart(input, output)?))
            },
        ))
    }

    /// Resolves once every rank has entered the barrier.
    #[inline(always)]
    pub fn barrier(&self) -> Exchange<'_> {
        Exchange(self.call::<u8>(
            Collective::Barrier,
            0,
            #[inline(always)]
            || Ok((Shape::whole(0), Memory::Host(Buffers::NONE))),
        ))
    }

    #[inline(always)]
    fn in_place<'a, T: Element>(
        &'a self,
        kind: Collective,
        root: usize,
        data: &'a mut (impl DataMut<T> + ?Sized),
    ) -> Call<'a> {
        let (count, data) = data.locate_mut();
        self.call::<T>(
            kind,
            root,
            #[inline(always)]
            || Ok((Shape::whole(count), in_place(data)?)),
        )
    }
}
