//! Collectives on buffers that hold an equal part for each rank, in rank order.

use fanfold_actors::pipeline::{Blocks, Call, Memory, Shape};
use fanfold_core::memory::Side;
use fanfold_core::{Collective, Element};

use crate::data::{apart, in_place, locate_both};
use crate::{Communicator, Data, DataMut, Exchange, Reduction};

impl Communicator {
    /// Gives each rank, in `part`, the sum of all ranks' values for its part of `all`.
    #[inline(always)]
    pub fn reduce_scatter<'a, T: Element>(
        &'a self,
        all: &'a (impl Data<T> + ?Sized),
        part: &'a mut (impl DataMut<T> + ?Sized),
    ) -> Reduction<'a, T> {
        Reduction::new(self.all_to_part(Collective::ReduceScatter, 0, all, part))
    }

    /// Like [`Self::reduce_scatter`], into the rank's own part of `all`. The rest is unchanged.
    #[inline(always)]
    pub fn reduce_scatter_in_place<'a, T: Element>(
        &'a self,
        all: &'a mut (impl DataMut<T> + ?Sized),
    ) -> Reduction<'a, T> {
        Reduction::new(self.own_part_in_place(Collective::ReduceScatter, 0, all, Side::Output))
    }

    /// Gives every rank, in `all`, the `part` of each rank.
    #[inline(always)]
    pub fn all_gather<'a, T: Element>(
        &'a self,
        part: &'a (impl Data<T> + ?Sized),
        all: &'a mut (impl DataMut<T> + ?Sized),
    ) -> Exchange<'a> {
        Exchange(self.part_to_all(Collective::AllGather, 0, part, all))
    }

    /// Like [`Self::all_gather`], from the rank's own part of `all`.
    #[inline(always)]
    pub fn all_gather_in_place<'a, T: Element>(
        &'a self,
        all: &'a mut (impl DataMut<T> + ?Sized),
    ) -> Exchange<'a> {
        Exchange(self.own_part_in_place(Collective::AllGather, 0, all, Side::Input))
    }

    /// Like [`Self::all_gather`], but only `root` gets the parts. Elsewhere `all` may be empty.
    #[inline(always)]
    pub fn gather<'a, T: Element>(
        &'a self,
        part: &'a (impl Data<T> + ?Sized),
        all: &'a mut (impl DataMut<T> + ?Sized),
        root: usize,
    ) -> Exchange<'a> {
        Exchange(self.part_to_all(Collective::Gather, root, part, all))
    }

    /// Like [`Self::gather`], from the rank's own part of `all`, which has its full length everywhere.
    #[inline(always)]
    pub fn gather_in_place<'a, T: Element>(
        &'a self,
        all: &'a mut (impl DataMut<T> + ?Sized),
        root: usize,
    ) -> Exchange<'a> {
        Exchange(self.own_part_in_place(Collective::Gather, root, all, Side::Input))
    }

    /// Gives each rank, in `part`, its part of the root's `all`. Elsewhere `all` may be empty.
    #[inline(always)]
    pub fn scatter<'a, T: Element>(
        &'a self,
        all: &'a (impl Data<T> + ?Sized),
        part: &'a mut (impl DataMut<T> + ?Sized),
        root: usize,
    ) -> Exchange<'a> {
        Exchange(self.all_to_part(Collective::Scatter, root, all, part))
    }

    /// Like [`Self::scatter`], into the rank's own part of `all`, which has its full length everywhere.
    #[inline(always)]
    pub fn scatter_in_place<'a, T: Element>(
        &'a self,
        all: &'a mut (impl DataMut<T> + ?Sized),
        root: usize,
    ) -> Exchange<'a> {
        Exchange(self.own_part_in_place(Collective::Scatter, root, all, Side::Output))
    }

    /// Sends part N of `outgoing` to rank N, and fills part N of `incoming` from rank N.
    #[inline(always)]
    pub fn all_to_all<'a, T: Element>(
        &'a self,
        outgoing: &'a (impl Data<T> + ?Sized),
        incoming: &'a mut (impl DataMut<T> + ?Sized),
    ) -> Exchange<'a> {
        let ((len, outgoing), (room, incoming)) = locate_both(outgoing, incoming);
        Exchange(self.call::<T>(
            Collective::AllToAll,
            0,
            #[inline(always)]
            || {
                let count = self.part_of("`outgoing` of all_to_all", len)?;
                self.expect_length("`incoming` of all_to_all", room, len)?;
                Ok((Shape::whole(count), apart(outgoing, incoming)?))
            },
        ))
    }

    #[inline(always)]
    fn part_to_all<'a, T: Element>(
        &'a self,
        kind: Collective,
        root: usize,
        part: &'a (impl Data<T> + ?Sized),
        all: &'a mut (impl DataMut<T> + ?Sized),
    ) -> Call<'a> {
        let ((count, part), (len, all)) = locate_both(part, all);
        self.call::<T>(
            kind,
            root,
            #[inline(always)]
            || {
                self.expect_all(kind, root, len, count.saturating_mul(self.world_size()))?;
                Ok((Shape { input: Blocks::Own(count), ..Shape::whole(count) }, apart(part, all)?))
            },
        )
    }

    #[inline(always)]
    fn all_to_part<'a, T: Element>(
        &'a self,
        kind: Collective,
        root: usize,
        all: &'a (impl Data<T> + ?Sized),
        part: &'a mut (impl DataMut<T> + ?Sized),
    ) -> Call<'a> {
        let ((len, all), (count, part)) = locate_both(all, part);
        self.call::<T>(
            kind,
            root,
            #[inline(always)]
            || {
                self.expect_all(kind, root, len, count.saturating_mul(self.world_size()))?;
                Ok((Shape { output: Blocks::Own(count), ..Shape::whole(count) }, apart(all, part)?))
            },
        )
    }

    /// A call whose `side` is the rank's own part of its other side.
    #[inline(always)]
    fn own_part_in_place<'a, T: Element>(
        &'a self,
        kind: Collective,
        root: usize,
        all: &'a mut (impl DataMut<T> + ?Sized),
        side: Side,
    ) -> Call<'a> {
        let (len, all) = all.locate_mut();
        self.call::<T>(
            kind,
            root,
            #[inline(always)]
            || {
                let (count, mut memory) = (self.part_of("`all`", len)?, in_place(all)?);
                let (mut shape, bytes) = (Shape::whole(count), count * size_of::<T>());
                let own = self.rank() * bytes..(self.rank() + 1) * bytes;
                match &mut memory {
                    Memory::Host(buffers) => buffers.narrow(side, own),
                    Memory::Device(buffers) => buffers.narrow(side, own)?,
                }
                *(if side == Side::Input { &mut shape.input } else { &mut shape.output }) =
                    Blocks::Own(count);
                Ok((shape, memory))
            },
        )
    }

    /// Checks the length of the buffer of all parts, on the ranks that use it.
    #[inline(always)]
    pub(super) fn expect_all(
        &self,
        kind: Collective,
        root: usize,
        passed: usize,
        expected: usize,
    ) -> crate::Result<()> {
        if passed == expected || kind.is_rooted() && self.rank() != root {
            return Ok(());
        }
        Err(self.wrong_length(format_args!("`all` of {}", kind.name()), passed, expected))
    }
}
