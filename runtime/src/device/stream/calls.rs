//! The collectives on a stream. Each checks its arguments and enqueues one call.

use fanfold_core::Collective::{
    self, AllGather, AllReduce, AllToAll, Barrier, Broadcast, Gather, Reduce, ReduceScatter, Scatter,
};
use fanfold_core::ReduceOp::{self, Sum};
use fanfold_core::{Description, Element, Error, Result};
use fanfold_gpu::kernel::Flow;

use super::data::{Placed, Target};
use super::{StreamCommunicator, StreamData, StreamDataMut};

/// What a call is, apart from its memory.
#[derive(Clone, Copy)]
struct Kind(Collective, ReduceOp, usize);

enum Ends<'a> {
    None,
    /// If only one side has parts, the other is the rank's own part.
    InPlace(Placed<'a>),
    Apart(Placed<'a>, Placed<'a>),
}

impl StreamCommunicator {
    /// Replaces `data` on every rank with all ranks' `data` combined by `op`, with the same bits as
    /// [`Communicator::all_reduce`](crate::Communicator::all_reduce) gives.
    pub fn all_reduce<T: Element>(&self, data: &mut impl StreamDataMut<T>, op: ReduceOp) -> Result<()> {
        self.in_place(Kind(AllReduce, op, 0), data)
    }

    /// Like [`Self::all_reduce`], from `input` into an `output` of the same length.
    pub fn all_reduce_into<T: Element>(
        &self,
        input: &impl StreamData<T>,
        output: &mut impl StreamDataMut<T>,
        op: ReduceOp,
    ) -> Result<()> {
        self.apart(Kind(AllReduce, op, 0), input, output)
    }

    /// Like [`Self::all_reduce`], but only `root` gets the result. The others' `data` is unchanged.
    pub fn reduce<T: Element>(
        &self,
        data: &mut impl StreamDataMut<T>,
        root: usize,
        op: ReduceOp,
    ) -> Result<()> {
        self.in_place(Kind(Reduce, op, root), data)
    }

    /// Like [`Self::reduce`], into an `output` that may be empty away from the root.
    pub fn reduce_into<T: Element>(
        &self,
        input: &impl StreamData<T>,
        output: &mut impl StreamDataMut<T>,
        root: usize,
        op: ReduceOp,
    ) -> Result<()> {
        self.apart(Kind(Reduce, op, root), input, output)
    }

    /// Replaces `data` on every rank with that of `root`.
    pub fn broadcast<T: Element>(&self, data: &mut impl StreamDataMut<T>, root: usize) -> Result<()> {
        self.in_place(Kind(Broadcast, Sum, root), data)
    }

    /// Like [`Self::broadcast`], from an `input` that may be empty away from the root.
    pub fn broadcast_into<T: Element>(
        &self,
        input: &impl StreamData<T>,
        output: &mut impl StreamDataMut<T>,
        root: usize,
    ) -> Result<()> {
        self.apart(Kind(Broadcast, Sum, root), input, output)
    }

    /// Gives each rank, in `part`, all ranks' values for its part of `all`, combined by `op`.
    pub fn reduce_scatter<T: Element>(
        &self,
        all: &impl StreamData<T>,
        part: &mut impl StreamDataMut<T>,
        op: ReduceOp,
    ) -> Result<()> {
        self.apart(Kind(ReduceScatter, op, 0), all, part)
    }

    /// Like [`Self::reduce_scatter`], into the rank's own part of `all`. The rest is unchanged.
    pub fn reduce_scatter_in_place<T: Element>(
        &self,
        all: &mut impl StreamDataMut<T>,
        op: ReduceOp,
    ) -> Result<()> {
        self.in_place(Kind(ReduceScatter, op, 0), all)
    }

    /// Gives every rank, in `all`, the `part` of each rank.
    pub fn all_gather<T: Element>(
        &self,
        part: &impl StreamData<T>,
        all: &mut impl StreamDataMut<T>,
    ) -> Result<()> {
        self.apart(Kind(AllGather, Sum, 0), part, all)
    }

    /// Like [`Self::all_gather`], from the rank's own part of `all`.
    pub fn all_gather_in_place<T: Element>(&self, all: &mut impl StreamDataMut<T>) -> Result<()> {
        self.in_place(Kind(AllGather, Sum, 0), all)
    }

    /// Like [`Self::all_gather`], but only `root` gets the parts. Elsewhere `all` may be empty.
    pub fn gather<T: Element>(
        &self,
        part: &impl StreamData<T>,
        all: &mut impl StreamDataMut<T>,
        root: usize,
    ) -> Result<()> {
        self.apart(Kind(Gather, Sum, root), part, all)
    }

    /// Gives each rank, in `part`, its part of the root's `all`. Elsewhere `all` may be empty.
    pub fn scatter<T: Element>(
        &self,
        all: &impl StreamData<T>,
        part: &mut impl StreamDataMut<T>,
        root: usize,
    ) -> Result<()> {
        self.apart(Kind(Scatter, Sum, root), all, part)
    }

    /// Sends part N of `outgoing` to rank N, and fills part N of `incoming` from rank N.
    pub fn all_to_all<T: Element>(
        &self,
        outgoing: &impl StreamData<T>,
        incoming: &mut impl StreamDataMut<T>,
    ) -> Result<()> {
        self.apart(Kind(AllToAll, Sum, 0), outgoing, incoming)
    }

    /// Holds the stream back until every rank's stream has reached its barrier.
    pub fn barrier(&self) -> Result<()> {
        self.call::<u8>(Kind(Barrier, Sum, 0), |_| Ok(Ends::None))
    }

    fn in_place<T: Element>(&self, kind: Kind, data: &mut impl StreamDataMut<T>) -> Result<()> {
        self.call::<T>(kind, |target| data.place_mut(target).map(Ends::InPlace))
    }

    fn apart<T: Element>(
        &self,
        kind: Kind,
        input: &impl StreamData<T>,
        output: &mut impl StreamDataMut<T>,
    ) -> Result<()> {
        self.call::<T>(kind, |target| Ok(Ends::Apart(input.place(target)?, output.place_mut(target)?)))
    }

    fn call<'a, T: Element>(
        &'a self,
        Kind(kind, op, root): Kind,
        place: impl FnOnce(&'a Target) -> Result<Ends<'a>>,
    ) -> Result<()> {
        self.with_all(|target| {
            op.check(T::TYPE)?;
            self.0.health.comm.node().check_rank(root)?;
            let mut description = Description::new(kind, T::TYPE, 0);
            (description.op, description.root) = (op, root as u32);
            let ends = place(target)?;
            let addresses = self.measure(&mut description, &ends)?;
            // SAFETY: the lengths have been checked. Dropping `ends` makes whatever frees the memory wait.
            unsafe { self.launch::<T>(description, addresses) }
        })
    }

    /// Sets the call's count, and returns the addresses of its input and output.
    fn measure(&self, description: &mut Description, ends: &Ends<'_>) -> Result<[u64; 2]> {
        let (rank, world, name) = (self.rank(), self.world_size(), description.kind.name());
        let (flow, size) = (Flow::of(description), description.dtype.size());
        let part_of = |side: &str, passed: usize| match passed.is_multiple_of(world) {
            true => Ok(passed / world),
            false => Err(Error::Indivisible { rank, what: format!("the {side} of {name}"), passed, world }),
        };
        let (count, addresses) = match ends {
            Ends::None => (0, [0; 2]),
            Ends::InPlace(both) if !flow.scatters && !flow.gathers => (both.len, [both.address; 2]),
            Ends::InPlace(all) => {
                let count = part_of("buffer", all.len)?;
                let own = all.address + (rank * count * size) as u64;
                (count, if flow.scatters { [all.address, own] } else { [own, all.address] })
            }
            Ends::Apart(input, output) => {
                let parts = flow.parts(rank, world);
                let count = match (flow.scatters, flow.gathers) {
                    (true, true) => part_of("input", input.len)?,
                    (true, false) => output.len,
                    (false, _) if parts[0] == 0 => output.len,
                    (false, _) => input.len,
                };
                for (side, passed, parts) in
                    [("input", input.len, parts[0]), ("output", output.len, parts[1])]
                {
                    let expected = count.saturating_mul(parts);
                    if parts != 0 && passed != expected {
                        return Err(Error::Length {
                            rank,
                            what: format!("the {side} of {name}"),
                            passed,
                            expected,
                        });
                    }
                }
                (count, [input.address, output.address])
            }
        };
        description.count = count as u64;
        Ok(addresses)
    }
}
