//! Where the ranks are, and which of them are linked.

use std::collections::HashMap;
use std::iter::{self, StepBy};
use std::ops::Range;

use super::MAX_OPERANDS;

/// The size of the aligned groups in which every rank neighbours every other.
pub(super) const GROUP: usize = MAX_OPERANDS;

/// A rank's neighbours in the fixed graph, which depends on the world size alone: the rest of its
/// aligned group of 8, and the ranks that differ from it in one higher bit.
pub fn neighbours(rank: usize, world: usize) -> impl Iterator<Item = usize> {
    let near = (1..GROUP).map(move |flip| rank ^ flip);
    let far = iter::successors(Some(GROUP), |bit| bit.checked_mul(2)).take_while(move |&bit| bit < world);
    near.chain(far.map(move |bit| rank ^ bit)).filter(move |&peer| peer < world)
}

/// How the ranks are placed. It must be the same on every rank.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Topology {
    /// The ranks on each host, in order. Hosts are in the order of their first ranks.
    pub(super) hosts: Vec<Vec<usize>>,
    /// For each rank, the index of its host and its index there.
    pub(super) seats: Vec<(usize, usize)>,
    /// The largest power of two for which no aligned run of that many ranks leaves its host.
    pub(super) run: usize,
    pub(super) crowded: bool,
}

impl Topology {
    /// A world in which ranks with equal numbers share memory.
    pub fn new(host_of_each_rank: Vec<u32>) -> Self {
        let mut hosts: Vec<Vec<usize>> = Vec::new();
        let mut seats = Vec::with_capacity(host_of_each_rank.len());
        let mut indices = HashMap::new();
        let mut run = host_of_each_rank.len().next_power_of_two();
        for (rank, name) in host_of_each_rank.iter().enumerate() {
            let host = *indices.entry(name).or_insert(hosts.len());
            if host == hosts.len() {
                hosts.push(Vec::new());
            }
            seats.push((host, hosts[host].len()));
            hosts[host].push(rank);
            if rank > 0 && host_of_each_rank[rank - 1] != *name {
                run = run.min(1 << rank.trailing_zeros());
            }
        }
        Self { hosts, seats, run, crowded: false }
    }

    /// Says whether ranks outnumber cores on some host, which makes every round dear.
    #[must_use]
    pub fn crowded(self, crowded: bool) -> Self {
        Self { crowded, ..self }
    }

    /// Whether ranks outnumber cores on some host.
    pub fn is_crowded(&self) -> bool {
        self.crowded
    }

    /// The number of ranks.
    pub fn world(&self) -> usize {
        self.seats.len()
    }

    /// Whether two ranks share memory.
    pub fn share_a_host(&self, rank: usize, other: usize) -> bool {
        self.seats[rank].0 == self.seats[other].0
    }

    /// Tiers that finish the work inside a host before they leave it.
    pub(super) fn tiers(&self) -> Tiers {
        let splits_group = 1 < self.run && self.run < self.world().min(GROUP);
        if splits_group { Tiers { first: self.run } } else { Tiers::FLAT }
    }
}

/// A way to build up the world from aligned runs of ranks, over edges of the fixed graph: a first
/// run, then the group of 8, then by doubling.
#[derive(Clone, Copy)]
pub(super) struct Tiers {
    pub first: usize,
}

impl Tiers {
    /// The fewest tiers.
    pub const FLAT: Self = Self { first: GROUP };

    /// The tiers that grow runs of `from` ranks into runs of `to`.
    pub fn between(self, mut from: usize, to: usize) -> Vec<Tier> {
        let mut tiers = Vec::new();
        while from < to {
            let next = if from < self.first { self.first } else { GROUP.max(2 * from) }.min(to);
            tiers.push(Tier { from, to: next });
            from = next;
        }
        tiers
    }

    /// The most ranks, from rank 0 on, that the tiers join with no run left short.
    pub fn trunk(self, world: usize) -> usize {
        let even = world <= self.first || world <= GROUP && world.is_multiple_of(self.first);
        if even { world } else { 1 << world.ilog2() }
    }
}

/// One round, which joins aligned runs of `from` ranks into runs of `to`.
#[derive(Clone, Copy)]
pub(super) struct Tier {
    pub from: usize,
    pub to: usize,
}

impl Tier {
    /// The rank and its counterparts in the other runs, in order.
    pub fn members(self, rank: usize) -> StepBy<Range<usize>> {
        let base = rank - rank % self.to;
        (base + rank % self.from..base + self.to).step_by(self.from)
    }

    /// The counterpart of `rank` in the run that holds `other`.
    pub fn beside(self, rank: usize, other: usize) -> usize {
        other - other % self.from + rank % self.from
    }

    /// How many runs it joins.
    pub fn radix(self) -> usize {
        self.to.div_ceil(self.from)
    }
}

/// The other `members`, starting after `rank`, so that they do not all send to the same one first.
pub(super) fn others(
    members: impl Iterator<Item = usize> + Clone,
    rank: usize,
) -> impl Iterator<Item = usize> {
    members.clone().filter(move |&peer| peer > rank).chain(members.filter(move |&peer| peer < rank))
}
