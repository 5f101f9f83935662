//! Cuts the bytes that ranks have **claims** on into **slabs**, each of which one rank reads or writes.

use std::ops::Range;
use std::sync::Arc;

use fanfold_actors::storage::{OpenFile, Place, Runs, Span};

/// The slabs of a round together, and so the most that a rank sends or receives in it.
const ROUND_BYTES: usize = 24 << 20;
/// Less would not be worth a request to the disk.
const SMALLEST_SLAB_BYTES: usize = 128 << 10;

/// Bytes of a file that one rank loads into, or saves from, one of its places.
#[derive(Clone, Copy)]
pub(super) struct Claim {
    pub rank: usize,
    pub place: usize,
    pub runs: Runs,
}

/// A tensor, and all ranks' claims on it in rank order. None is empty.
pub(super) struct Claimed<'a> {
    pub file: &'a Arc<OpenFile>,
    pub name: &'a str,
    pub claims: Vec<Claim>,
}

impl Claimed<'_> {
    /// Whether each rank can go to the disk for its own claims, in long runs, and no byte is moved twice.
    pub fn is_apart(&self, is_alone: bool) -> bool {
        if is_alone {
            return self.claims.iter().all(|claim| claim.runs.gap() == 0);
        }
        let mut runs: Vec<_> = self.claims.iter().map(|claim| claim.runs).collect();
        runs.sort_unstable();
        runs.iter().all(|runs| runs.gap() == 0 && runs.len_bytes() >= SMALLEST_SLAB_BYTES)
            && runs.is_sorted_by(|one, next| one.extent().end <= next.extent().start)
    }

    pub fn claims_of(&self, rank: usize) -> &[Claim] {
        let before = |rank| self.claims.partition_point(|claim| claim.rank < rank);
        &self.claims[before(rank)..before(rank + 1)]
    }
}

/// The part of a slab that lies in one tensor.
struct Segment<'t> {
    tensor: &'t Claimed<'t>,
    bytes: Range<u64>,
    /// Where it starts in the slab.
    at: usize,
}

#[derive(Default)]
pub(super) struct Slab<'t> {
    segments: Vec<Segment<'t>>,
    pub len: usize,
}

/// What one claim has in one segment.
pub(super) struct Portion {
    pub claim: Claim,
    /// In the claim's place.
    pub memory: Range<usize>,
    origin: u64,
    at: usize,
}

impl Portion {
    pub fn in_slab<'s>(&self, slab: &'s [u8]) -> impl Iterator<Item = &'s [u8]> + use<'s> {
        self.runs().map(|run| &slab[run])
    }

    /// Where it lies in the slab.
    pub fn runs(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let at = self.at;
        self.claim.runs.in_file(self.memory.clone(), self.origin).map(move |run| at + run.start..at + run.end)
    }
}

impl<'t> Slab<'t> {
    pub fn portions(&self, rank: usize) -> Vec<Portion> {
        let mut portions = Vec::new();
        for &Segment { tensor, ref bytes, at } in &self.segments {
            let portion = |&claim: &Claim| Portion {
                claim,
                memory: claim.runs.in_memory(bytes),
                origin: bytes.start,
                at,
            };
            portions.extend(tensor.claims_of(rank).iter().map(portion));
        }
        portions
    }

    pub fn len_for(&self, rank: usize) -> usize {
        self.portions(rank).iter().map(|portion| portion.memory.len()).sum()
    }

    pub fn spans<'b>(&self, mut bytes: &'b mut [u8], place: fn(&'b mut [u8]) -> Place<'b>) -> Vec<Span<'b>>
    where
        't: 'b,
    {
        let span = |segment: &Segment<'t>| {
            let (Claimed { file, name, .. }, len) =
                (segment.tensor, (segment.bytes.end - segment.bytes.start) as usize);
            let own = bytes.split_off_mut(..len).expect("a slab's memory is as long as its segments");
            Span { file, runs: Runs::one(segment.bytes.start, len), place: place(own), tensor: Some(name) }
        };
        self.segments.iter().map(span).collect()
    }
}

/// Cuts what is claimed of `tensors` into whole rounds of slabs.
pub(super) fn cut<'t>(tensors: &[&'t Claimed<'t>], world: usize) -> Vec<Slab<'t>> {
    let slab_bytes = (ROUND_BYTES / world).max(SMALLEST_SLAB_BYTES);
    let mut slabs = Vec::<Slab>::new();
    for &tensor in tensors {
        let extents = tensor.claims.iter().map(|claim| claim.runs.extent());
        let mut rest =
            extents.reduce(|one, other| one.start.min(other.start)..one.end.max(other.end)).unwrap_or(0..0);
        while !rest.is_empty() {
            let Some(slab) = slabs.last_mut().filter(|slab| slab.len < slab_bytes) else {
                slabs.push(Slab::default());
                continue;
            };
            let len = (slab_bytes - slab.len).min((rest.end - rest.start) as usize);
            slab.segments.push(Segment { tensor, bytes: rest.start..rest.start + len as u64, at: slab.len });
            slab.len += len;
            rest.start += len as u64;
        }
    }
    slabs.resize_with(slabs.len().next_multiple_of(world), Slab::default);
    slabs
}
