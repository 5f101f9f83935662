//! All-reduce: a [`Reduction`], then an all-gather that retraces the tiers that divided the data.

use super::reduction::Reduction;
use super::topology::others;
use super::{Cut, Place, Plan, PlanBuilder, Span};

pub(super) fn plan(rank: usize, world: usize, shape: &Reduction) -> Plan {
    let mut plan = PlanBuilder::new(rank, world, Cut::Even(shape.blocks));
    let piece = |rank, run| Span::new(Place::Output, shape.piece(rank, run));
    let input = Span::new(Place::Input, 0..shape.blocks);
    let mut start = shape.add_to(&mut plan, 0, input, piece(rank, shape.trunk));

    // A branch gets its pieces from the trunk as soon as they are large enough, and gathers alone.
    let (inner, outer) = (rank % shape.trunk, rank % shape.trunk + shape.trunk);
    if outer < world {
        let branch = shape.subtree(outer);
        let run = branch.owners.min(shape.spread);
        let round = start + shape.tiers.between(1, shape.spread).iter().filter(|tier| tier.to > run).count();
        if run == 1 || branch.is_owner(outer) {
            plan.transfer(round, inner, outer, piece(outer, run));
        }
        if rank == outer {
            start = round + 1;
        }
    }

    let subtree = shape.subtree(rank);
    let tiers = shape.tiers.between(1, subtree.owners.min(shape.spread));
    for (round, tier) in (start..).zip(tiers.into_iter().rev()) {
        for peer in others(subtree.members(tier, rank), rank) {
            for (from, to) in [(rank, peer), (peer, rank)] {
                if subtree.is_owner(from) {
                    plan.transfer(round, from, to, piece(from, tier.to));
                }
            }
        }
    }
    plan.finish_synchronized()
}
