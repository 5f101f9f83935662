//! Collectives on parts of different lengths, which lie one after the other in rank order.

use fanfold_actors::pipeline::{Blocks, Memory, Shape};
use fanfold_core::memory::{Buffers, Side};
use fanfold_core::{Collective, Element, Error, ReduceOp, Result};

use super::describe;
use crate::data::{apart, locate_both};
use crate::{Communicator, Data, DataMut, Steps};

/// A call with one part of its own, and perhaps a buffer of all parts.
struct Varied<'a> {
    kind: Collective,
    root: usize,
    op: ReduceOp,
    counts: &'a [usize],
    /// The side that has all the parts.
    all: Side,
}

impl Communicator {
    /// Like [`Self::all_gather`], where rank N has `counts[N]` elements. All ranks pass the same counts.
    pub fn all_gather_v<'a, T: Element>(
        &'a self,
        part: &'a (impl Data<T> + ?Sized),
        all: &'a mut (impl DataMut<T> + ?Sized),
        counts: &'a [usize],
    ) -> Steps<'a, ()> {
        let kind = Collective::AllGatherV;
        self.varied(part, all, Varied { kind, root: 0, op: ReduceOp::Sum, counts, all: Side::Output })
    }

    /// Like [`Self::gather`], with `counts` as in [`Self::all_gather_v`].
    pub fn gather_v<'a, T: Element>(
        &'a self,
        part: &'a (impl Data<T> + ?Sized),
        all: &'a mut (impl DataMut<T> + ?Sized),
        counts: &'a [usize],
        root: usize,
    ) -> Steps<'a, ()> {
        self.varied(
            part,
            all,
            Varied { kind: Collective::GatherV, root, op: ReduceOp::Sum, counts, all: Side::Output },
        )
    }

    /// Like [`Self::scatter`], where rank N gets `counts[N]` elements. All ranks pass the same counts.
    pub fn scatter_v<'a, T: Element>(
        &'a self,
        all: &'a (impl Data<T> + ?Sized),
        part: &'a mut (impl DataMut<T> + ?Sized),
        counts: &'a [usize],
        root: usize,
    ) -> Steps<'a, ()> {
        self.varied(
            all,
            part,
            Varied { kind: Collective::ScatterV, root, op: ReduceOp::Sum, counts, all: Side::Input },
        )
    }

    /// Like [`Self::reduce_scatter`] with the operator `op`, and `counts` as in [`Self::scatter_v`].
    pub fn reduce_scatter_v<'a, T: Element>(
        &'a self,
        all: &'a (impl Data<T> + ?Sized),
        part: &'a mut (impl DataMut<T> + ?Sized),
        counts: &'a [usize],
        op: ReduceOp,
    ) -> Steps<'a, ()> {
        self.varied(
            all,
            part,
            Varied { kind: Collective::ReduceScatterV, root: 0, op, counts, all: Side::Input },
        )
    }

    /// Sends the next `counts[N]` elements of `outgoing` to rank N, and resolves to how many came from
    /// each rank. Those fill the start of `incoming` in rank order.
    ///
    /// If `incoming` is too short for them, the call fails on every rank and closes the lane.
    pub fn all_to_all_v<'a, T: Element>(
        &'a self,
        outgoing: &'a (impl Data<T> + ?Sized),
        counts: &'a [usize],
        incoming: &'a mut (impl DataMut<T> + ?Sized),
    ) -> Steps<'a, Vec<usize>> {
        let kind = Collective::AllToAllV;
        let ((len, outgoing), (room, incoming)) = locate_both(outgoing, incoming);
        let arguments = self.offsets(counts).and_then(|offsets| {
            self.expect_length("`outgoing` of all_to_all_v", len, offsets[counts.len()])?;
            Ok((offsets, apart(outgoing, incoming)?))
        });
        let (sent, memory) = match arguments {
            Ok(arguments) => arguments,
            Err(cause) => return self.refused(cause),
        };
        let (first, mut second) = (self.reserve(Collective::AllToAll), self.reserve(kind));
        Steps::new(async move {
            let description = describe::<T>(kind, 0, 0);
            let mine: Vec<u64> = counts.iter().map(|&count| count as u64).collect();
            let mut theirs = vec![0u64; counts.len()];
            let both = Memory::Host(Buffers::apart(mine[..].into(), (&mut theirs[..]).into()));
            self.step::<u64>(first, (description, Collective::AllToAll), Shape::whole(1), both).await?;

            let theirs: Vec<usize> = theirs.into_iter().map(|count| count as usize).collect();
            let received = self.offsets(&theirs)?;
            if received[theirs.len()] > room {
                let too_short =
                    self.expect_length("`incoming` of all_to_all_v", room, received[theirs.len()]);
                too_short.map_err(|cause| second.abandon(cause))?;
            }
            let count = counts.iter().chain(&theirs).copied().max().unwrap_or(0);
            let shape = Shape { count, input: Blocks::Varied(&sent), output: Blocks::Varied(&received) };
            self.step::<T>(second, (description, kind), shape, memory).await?;
            Ok(theirs)
        })
    }

    fn varied<'a, T: Element>(
        &'a self,
        input: &'a (impl Data<T> + ?Sized),
        output: &'a mut (impl DataMut<T> + ?Sized),
        Varied { kind, root, op, counts, all }: Varied<'a>,
    ) -> Steps<'a, ()> {
        let ((input_len, input), (output_len, output)) = locate_both(input, output);
        let (all_len, part_len) =
            if all == Side::Input { (input_len, output_len) } else { (output_len, input_len) };
        let arguments = self
            .check_parts::<T>((kind, op, root), counts, part_len, all_len)
            .and_then(|offsets| Ok((offsets, apart(input, output)?)));
        let (offsets, memory) = match arguments {
            Ok(arguments) => arguments,
            Err(cause) => return self.refused(cause),
        };
        let place = self.reserve(kind);
        Steps::new(async move {
            let mut description = describe::<T>(kind, root, 0);
            (description.op, description.count) = (op, super::digest(counts));
            let (parts, own) = (Blocks::Varied(&offsets), Blocks::Own(part_len));
            let (input, output) = if all == Side::Input { (parts, own) } else { (own, parts) };
            let shape = Shape { count: counts.iter().copied().max().unwrap_or(0), input, output };
            let call = self.step::<T>(place, (description, kind), shape, memory);
            call.await.map_err(|cause| self.with_counts(cause, counts))
        })
    }

    /// Checks a call that has one part of its own and a buffer of all parts, and returns their offsets.
    pub(crate) fn check_parts<T: Element>(
        &self,
        (kind, op, root): (Collective, ReduceOp, usize),
        counts: &[usize],
        part_len: usize,
        all_len: usize,
    ) -> Result<Vec<usize>> {
        let offsets = self.offsets(counts)?;
        self.node().check_rank(root).and(op.check(T::TYPE))?;
        self.expect_length(format_args!("`part` of {}", kind.name()), part_len, counts[self.rank()])?;
        self.expect_all(kind, root, all_len, offsets[counts.len()])?;
        Ok(offsets)
    }

    /// Where each part starts, and where the last one ends.
    pub(crate) fn offsets(&self, counts: &[usize]) -> Result<Vec<usize>> {
        self.expect_length("`counts`", counts.len(), self.world_size())?;
        let ends = counts.iter().scan(0usize, |end, &count| {
            *end = end.saturating_add(count);
            Some(*end)
        });
        Ok([0].into_iter().chain(ends).collect())
    }

    /// A mismatch shows only digests of the counts, so each rank adds its own.
    fn with_counts(&self, cause: Error, counts: &[usize]) -> Error {
        match cause {
            Error::Mismatch { ranks, calls: [first, second] }
                if (first.kind, first.dtype) == (second.kind, second.dtype)
                    && first.count != second.count =>
            {
                Error::CountsDisagree { ranks, rank: self.rank(), counts: counts.to_vec() }
            }
            cause => cause,
        }
    }
}
