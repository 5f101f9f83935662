//! Collectives on a stream whose parts differ in length. The ranks compare their calls, and then move the
//! parts as messages, or reduce them one at a time.

use fanfold_core::Collective::{self, AllGatherV, AllToAllV, GatherV, Reduce, ReduceScatterV, ScatterV};
use fanfold_core::{Description, Element, ReduceOp, Result};

use super::data::Placed;
use super::messages::Sequence;
use super::{StreamCommunicator, StreamData, StreamDataMut};
use crate::collectives::digest;

/// The address and count of a part.
type Part = (u64, usize);

impl StreamCommunicator {
    /// Like [`Self::all_gather`], where rank N has `counts[N]` elements. All ranks pass the same counts.
    pub fn all_gather_v<T: Element>(
        &self,
        part: &impl StreamData<T>,
        all: &mut impl StreamDataMut<T>,
        counts: &[usize],
    ) -> Result<()> {
        self.with_all(|target| {
            let (part, all) = (part.place(target)?, all.place_mut(target)?);
            let parts = self.compare::<T>((AllGatherV, ReduceOp::Sum, 0), &part, &all, counts)?;
            // SAFETY: the lengths have been checked. Dropping the two makes whatever frees their memory wait.
            unsafe { self.deal::<T>(|_| Some((part.address, part.len)), |from| Some(parts[from])) }
        })
    }

    /// Like [`Self::gather`], with `counts` as in [`Self::all_gather_v`].
    pub fn gather_v<T: Element>(
        &self,
        part: &impl StreamData<T>,
        all: &mut impl StreamDataMut<T>,
        counts: &[usize],
        root: usize,
    ) -> Result<()> {
        self.with_all(|target| {
            let (part, all) = (part.place(target)?, all.place_mut(target)?);
            let parts = self.compare::<T>((GatherV, ReduceOp::Sum, root), &part, &all, counts)?;
            let sent = |to| (to == root).then_some((part.address, part.len));
            // SAFETY: as in `all_gather_v`.
            unsafe { self.deal::<T>(sent, |from| (self.rank() == root).then(|| parts[from])) }
        })
    }

    /// Like [`Self::scatter`], where rank N gets `counts[N]` elements. All ranks pass the same counts.
    pub fn scatter_v<T: Element>(
        &self,
        all: &impl StreamData<T>,
        part: &mut impl StreamDataMut<T>,
        counts: &[usize],
        root: usize,
    ) -> Result<()> {
        self.with_all(|target| {
            let (all, part) = (all.place(target)?, part.place_mut(target)?);
            let parts = self.compare::<T>((ScatterV, ReduceOp::Sum, root), &part, &all, counts)?;
            let received = |from| (from == root).then_some((part.address, part.len));
            // SAFETY: as in `all_gather_v`.
            unsafe { self.deal::<T>(|to| (self.rank() == root).then(|| parts[to]), received) }
        })
    }

    /// Like [`Self::reduce_scatter`], with `counts` as in [`Self::scatter_v`].
    pub fn reduce_scatter_v<T: Element>(
        &self,
        all: &impl StreamData<T>,
        part: &mut impl StreamDataMut<T>,
        counts: &[usize],
        op: ReduceOp,
    ) -> Result<()> {
        self.with_all(|target| {
            let (all, part) = (all.place(target)?, part.place_mut(target)?);
            let parts = self.compare::<T>((ReduceScatterV, op, 0), &part, &all, counts)?;
            parts.into_iter().enumerate().try_for_each(|(root, (address, count))| {
                let mut call = Description::new(Reduce, T::TYPE, count);
                (call.op, call.root) = (op, root as u32);
                // SAFETY: as in `all_gather_v`. Only the root's output is written.
                unsafe { self.launch::<T>(call, [address, part.address]) }
            })
        })
    }

    /// Sends the next `sent[N]` elements of `outgoing` to rank N, and fills the next `received[N]` of
    /// `incoming` from rank N. The counts must use up both.
    pub fn all_to_all_v<T: Element>(
        &self,
        outgoing: &impl StreamData<T>,
        sent: &[usize],
        incoming: &mut impl StreamDataMut<T>,
        received: &[usize],
    ) -> Result<()> {
        self.with_all(|target| {
            let (outgoing, incoming) = (outgoing.place(target)?, incoming.place_mut(target)?);
            let sent = self.divide::<T>("`outgoing` of all_to_all_v", &outgoing, sent)?;
            let received = self.divide::<T>("`incoming` of all_to_all_v", &incoming, received)?;
            let own = self.rank();
            self.0.health.comm.expect_length("its own count in `received`", received[own].1, sent[own].1)?;
            // SAFETY: the first call touches no memory. For the second, as in `all_gather_v`.
            unsafe {
                self.launch::<T>(Description::new(AllToAllV, T::TYPE, 0), [0; 2])?;
                self.deal::<T>(|to| Some(sent[to]), |from| Some(received[from]))
            }
        })
    }

    /// Checks the arguments, and has the ranks compare them. Returns the parts of `all`, unless the call
    /// has no use for it on this rank.
    fn compare<T: Element>(
        &self,
        (kind, op, root): (Collective, ReduceOp, usize),
        part: &Placed<'_>,
        all: &Placed<'_>,
        counts: &[usize],
    ) -> Result<Vec<Part>> {
        let offsets = self.0.health.comm.check_parts::<T>((kind, op, root), counts, part.len, all.len)?;
        let has_all = !kind.is_rooted() || self.rank() == root;
        let parts = if has_all { parts_at::<T>(all, &offsets) } else { Vec::new() };
        let mut call = Description::new(kind, T::TYPE, 0);
        (call.op, call.root, call.count) = (op, root as u32, digest(counts));
        // SAFETY: it touches no memory.
        unsafe { self.launch::<T>(call, [0; 2]) }.map(|()| parts)
    }

    fn divide<T>(&self, what: &str, all: &Placed<'_>, counts: &[usize]) -> Result<Vec<Part>> {
        let comm = &self.0.health.comm;
        let offsets = comm.offsets(counts)?;
        comm.expect_length(what, all.len, offsets[counts.len()])?;
        Ok(parts_at::<T>(all, &offsets))
    }

    /// Passes the parts that go to each rank and come from each. All ranks go round the world in step.
    ///
    /// # Safety
    /// As for [`Self::pass`].
    unsafe fn deal<T: Element>(
        &self,
        sent: impl Fn(usize) -> Option<Part>,
        received: impl Fn(usize) -> Option<Part>,
    ) -> Result<()> {
        let (rank, world) = (self.rank(), self.world_size());
        let end = |peer, part: Option<Part>| part.map(|(address, count)| (peer, address, count));
        (0..world).try_for_each(|distance| {
            let (to, from) = ((rank + distance) % world, (rank + world - distance) % world);
            // SAFETY: the caller answers for the parts.
            unsafe { self.pass::<T>(Sequence::Parts, end(to, sent(to)), end(from, received(from))) }
        })
    }
}

/// `offsets` must end at the length of `all`.
fn parts_at<T>(all: &Placed<'_>, offsets: &[usize]) -> Vec<Part> {
    offsets
        .windows(2)
        .map(|ends| (all.address + (ends[0] * size_of::<T>()) as u64, ends[1] - ends[0]))
        .collect()
}
