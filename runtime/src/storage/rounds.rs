//! Moves tensors that ranks share or interleave, so that each byte crosses the disk once.
//!
//! In each round every rank reads or writes one [slab](super::slabs), in long runs, and an all-to-all carries
//! the bytes between the slabs and the ranks that have a claim on them.

use fanfold_actors::storage::{self, Place, Span};
use fanfold_core::Result;
use fanfold_core::memory::{Borrowed, BorrowedMut};
use futures::future::join;

use super::slabs::{Claim, Claimed, Portion, Slab, cut};
use crate::Communicator;

/// One rank's part in a load or save.
pub(super) struct Work<'t> {
    own: Vec<Span<'t>>,
    /// For each round, a slab for each rank.
    slabs: Vec<Slab<'t>>,
    places: Vec<Option<Place<'t>>>,
    peers: Option<&'t Communicator>,
    rank: usize,
    world: usize,
    /// The first failure on this rank, which still takes its part in the rounds that are left.
    outcome: Result<()>,
}

impl<'t> Work<'t> {
    pub fn new(tensors: &'t [Claimed<'t>], places: Vec<Place<'t>>, peers: Option<&'t Communicator>) -> Self {
        let (rank, world) = peers.map_or((0, 1), |comm| (comm.rank(), comm.world_size()));
        let mut places: Vec<_> = places.into_iter().map(Some).collect();
        let (apart, shared): (Vec<_>, Vec<_>) =
            tensors.iter().partition(|tensor| tensor.is_apart(peers.is_none()));
        let mut own = Vec::new();
        for tensor in apart {
            for claim in tensor.claims_of(rank) {
                let place = places[claim.place].take().expect("a place has one claim");
                own.push(Span { file: tensor.file, runs: claim.runs, place, tensor: Some(tensor.name) });
            }
        }
        Self { own, slabs: cut(&shared, world), places, peers, rank, world, outcome: Ok(()) }
    }

    /// The outer error is the network's, which all ranks see. The inner one is this rank's alone.
    pub async fn load(mut self) -> Result<Result<()>> {
        self.outcome = storage::read(std::mem::take(&mut self.own)).await;
        let (slabs, rank) = (std::mem::take(&mut self.slabs), self.rank);
        let [mut slab, mut next, mut outgoing, mut incoming] = [const { Vec::new() }; _];
        let mut rounds = slabs.chunks(self.world);
        let mut current: Option<&[Slab]> = None;
        loop {
            // The disk is one round ahead of the network.
            let ahead = rounds.next();
            next.resize(ahead.map_or(0, |round| round[rank].len), 0);
            let spans =
                ahead.map(|round| round[rank].spans(&mut next, |bytes| BorrowedMut::from(bytes).into()));
            let spread = async {
                let Some(round) = current else { return Ok(()) };
                self.spread(round, &slab, &mut outgoing, &mut incoming).await
            };
            let (read, spread) = join(storage::read(spans.unwrap_or_default()), spread).await;
            spread?;
            self.note(read);
            if ahead.is_none() {
                return Ok(self.outcome);
            }
            (current, slab, next) = (ahead, next, slab);
        }
    }

    async fn spread(
        &mut self,
        round: &[Slab<'_>],
        slab: &[u8],
        outgoing: &mut Vec<u8>,
        incoming: &mut Vec<u8>,
    ) -> Result<()> {
        let (rank, own) = (self.rank, &round[self.rank]);
        for portion in own.portions(rank) {
            let put = self.place(portion.claim).put(portion.memory.clone(), portion.in_slab(slab)).await;
            self.note(put);
        }
        let others = || (0..round.len()).filter(|&other| other != rank);
        let counts: Vec<_> =
            (0..round.len()).map(|to| if to == rank { 0 } else { own.len_for(to) }).collect();
        outgoing.clear();
        outgoing.reserve_exact(counts.iter().sum());
        for portion in others().flat_map(|to| own.portions(to)) {
            portion.in_slab(slab).for_each(|run| outgoing.extend_from_slice(run));
        }
        let expected: Vec<_> = others().flat_map(|from| round[from].portions(rank)).collect();
        incoming.resize(expected.iter().map(|portion| portion.memory.len()).sum(), 0);
        all_to_all(self.peers, outgoing, &counts, incoming).await?;
        let mut rest = &incoming[..];
        for Portion { claim, memory, .. } in expected {
            let bytes = rest.split_off(..memory.len()).expect("there is room for every portion");
            let put = self.place(claim).put(memory, std::iter::once(bytes)).await;
            self.note(put);
        }
        Ok(())
    }

    /// As [`Self::load`], the other way. The claims on a tensor must cover it exactly.
    pub async fn save(mut self) -> Result<Result<()>> {
        self.outcome = storage::write(std::mem::take(&mut self.own)).await;
        let slabs = std::mem::take(&mut self.slabs);
        let [mut slab, mut next, mut outgoing, mut incoming] = [const { Vec::new() }; _];
        let mut rounds = slabs.chunks(self.world);
        let mut behind: Option<&Slab> = None;
        loop {
            // The disk is one round behind the network.
            let current = rounds.next();
            let spans = behind.map(|own| own.spans(&mut slab, |bytes| Borrowed::from(&*bytes).into()));
            let collect = async {
                let Some(round) = current else { return Ok(()) };
                self.collect(round, &mut next, &mut outgoing, &mut incoming).await
            };
            let (written, collected) = join(storage::write(spans.unwrap_or_default()), collect).await;
            collected?;
            self.note(written);
            let Some(round) = current else { return Ok(self.outcome) };
            (behind, slab, next) = (Some(&round[self.rank]), next, slab);
        }
    }

    async fn collect(
        &mut self,
        round: &[Slab<'_>],
        slab: &mut Vec<u8>,
        outgoing: &mut Vec<u8>,
        incoming: &mut Vec<u8>,
    ) -> Result<()> {
        let (rank, own) = (self.rank, &round[self.rank]);
        let counts: Vec<_> = round.iter().map(|slab| slab.len_for(rank)).collect();
        outgoing.clear();
        outgoing.reserve_exact(counts.iter().sum());
        for Portion { claim, memory, .. } in
            round.iter().flat_map(|slab| slab.portions(rank)).collect::<Vec<_>>()
        {
            let appended = self.place(claim).append_to(memory, outgoing).await;
            self.note(appended);
        }
        // Short only after a failure, and then the files are thrown away.
        outgoing.resize(counts.iter().sum(), 0);
        incoming.resize(own.len, 0);
        all_to_all(self.peers, outgoing, &counts, incoming).await?;
        slab.resize(own.len, 0);
        let mut rest = &incoming[..];
        for run in (0..round.len()).flat_map(|from| own.portions(from)).flat_map(|portion| portion.runs()) {
            let bytes = rest.split_off(..run.len()).expect("the claims cover the slab");
            slab[run].copy_from_slice(bytes);
        }
        Ok(())
    }

    fn place(&mut self, claim: Claim) -> &mut Place<'t> {
        self.places[claim.place].as_mut().expect("a place has one claim")
    }

    fn note(&mut self, outcome: Result<()>) {
        if self.outcome.is_ok() {
            self.outcome = outcome;
        }
    }
}

async fn all_to_all(
    peers: Option<&Communicator>,
    outgoing: &[u8],
    counts: &[usize],
    incoming: &mut [u8],
) -> Result<()> {
    match peers {
        Some(comm) => _ = comm.all_to_all_v(outgoing, counts, incoming).await?,
        None => incoming.copy_from_slice(outgoing),
    }
    Ok(())
}
