//! The pattern that brings news of every rank to every other in few rounds.
//!
//! The trunk's ranks exchange along each tier in turn. A rank beyond the trunk reports to its
//! counterpart in the trunk beforehand, and hears back afterwards. With signals alone this is a
//! barrier, and so is its reverse. The hops that lead to one rank form a tree, so a rooted collective
//! puts data on those and signals on the rest, and takes no more rounds than a barrier.

use std::ops::Range;

use super::PlanBuilder;
use super::topology::{Tier, Tiers, others};

/// The pattern for one world.
pub(super) struct Butterfly {
    world: usize,
    trunk: usize,
    tiers: Vec<Tier>,
}

/// One message of the pattern.
#[derive(Clone, Copy)]
pub(super) struct Hop {
    pub round: usize,
    pub from: usize,
    pub to: usize,
    leg: Leg,
}

#[derive(Clone, Copy)]
enum Leg {
    IntoTrunk,
    Along(Tier),
    OutOfTrunk,
}

impl Butterfly {
    pub fn new(world: usize) -> Self {
        let trunk = Tiers::FLAT.trunk(world);
        Self { world, trunk, tiers: Tiers::FLAT.between(1, trunk) }
    }

    /// The round of the first tier.
    pub fn start(&self) -> usize {
        usize::from(self.trunk < self.world)
    }

    /// The hops that `rank` is an end of.
    pub fn hops(&self, rank: usize) -> Vec<Hop> {
        let (inner, outer) = (rank % self.trunk, rank % self.trunk + self.trunk);
        let mut hops = Vec::new();
        if outer < self.world {
            hops.push(Hop { round: 0, from: outer, to: inner, leg: Leg::IntoTrunk });
            hops.push(Hop { round: 1 + self.tiers.len(), from: inner, to: outer, leg: Leg::OutOfTrunk });
        }
        if rank < self.trunk {
            for (round, &tier) in (self.start()..).zip(&self.tiers) {
                // Ranks take first from the peer that sends to them first.
                let peers: Vec<_> = others(tier.members(rank), rank).collect();
                let ends =
                    peers.iter().map(|&to| (rank, to)).chain(peers.iter().rev().map(|&from| (from, rank)));
                hops.extend(ends.map(|(from, to)| Hop { round, from, to, leg: Leg::Along(tier) }));
            }
        }
        hops
    }

    /// The same hop when the pattern runs backwards.
    pub fn reverse(&self, hop: Hop) -> Hop {
        let rounds = self.tiers.len() + 2 * self.start();
        Hop { round: rounds - 1 - hop.round, from: hop.to, to: hop.from, ..hop }
    }

    /// The ranks that `hop` brings news of: a run in the trunk, and a run beyond it.
    pub fn news(&self, hop: Hop) -> impl Iterator<Item = Range<usize>> {
        let run = match hop.leg {
            Leg::IntoTrunk => 1,
            Leg::Along(tier) => tier.from,
            Leg::OutOfTrunk => self.trunk,
        };
        let base = hop.from - hop.from % run;
        let runs = [base, base + self.trunk].map(|first| first..self.world.min(first + run));
        runs.into_iter().filter(|ranks| !ranks.is_empty())
    }

    /// Whether `hop` is on the way from some rank to `root`.
    pub fn leads_to(&self, hop: Hop, root: usize) -> bool {
        match hop.leg {
            Leg::IntoTrunk => true,
            Leg::Along(tier) => hop.to % tier.to == root % tier.to,
            Leg::OutOfTrunk => hop.to == root,
        }
    }

    /// Makes every rank wait for all the others.
    pub fn barrier(&self, plan: &mut PlanBuilder) {
        for hop in self.hops(plan.rank()) {
            plan.signal(hop.round, hop.from, hop.to);
        }
    }
}
