//! The pattern that brings news of every rank to every other in the fewest rounds.
//!
//! The trunk's ranks exchange along each tier in turn. A rank beyond the trunk reports to its
//! counterpart in the trunk beforehand, and hears back afterwards. With signals alone this is a
//! barrier. The hops that lead to one rank form a tree, so a rooted collective puts data on those and
//! signals on the rest, and takes no longer than a barrier.

use super::PlanBuilder;
use super::topology::{Tiers, others};

/// One message of the pattern.
#[derive(Clone, Copy)]
pub(super) struct Hop {
    pub round: usize,
    pub from: usize,
    pub to: usize,
}

/// The hops that `rank` is an end of.
pub(super) fn hops(rank: usize, world: usize) -> Vec<Hop> {
    let trunk = Tiers::FLAT.trunk(world);
    let tiers = Tiers::FLAT.between(1, trunk);
    let start = usize::from(trunk < world);
    let (inner, outer) = (rank % trunk, rank % trunk + trunk);
    let mut hops = Vec::new();
    if outer < world {
        hops.push(Hop { round: 0, from: outer, to: inner });
        hops.push(Hop { round: start + tiers.len(), from: inner, to: outer });
    }
    if rank < trunk {
        for (round, tier) in (start..).zip(tiers) {
            for peer in others(tier.members(rank), rank) {
                hops.extend([Hop { round, from: rank, to: peer }, Hop { round, from: peer, to: rank }]);
            }
        }
    }
    hops
}

/// Makes every rank wait for all the others.
pub(super) fn barrier(plan: &mut PlanBuilder) {
    for hop in hops(plan.rank(), plan.world()) {
        plan.signal(hop.round, hop.from, hop.to);
    }
}
