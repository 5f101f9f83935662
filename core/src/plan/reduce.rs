//! Reduce: a [`Reduction`] that only the root's run of ranks completes, then a gather within that run.

use std::iter;

use super::butterfly::Butterfly;
use super::reduction::Reduction;
use super::topology::others;
use super::{Cut, Place, Plan, PlanBuilder, Span};
use crate::Width;

pub(super) fn plan(rank: usize, world: usize, root: usize, mut shape: Reduction) -> Plan {
    let mut plan = PlanBuilder::new(rank, world, Cut::Even(shape.blocks));
    // The root's counterpart in the trunk collects for it.
    let anchor = root % shape.trunk;
    shape.anchor = Some(anchor);
    let tiers = shape.tiers.between(1, shape.spread);
    let shares = |run: &usize| rank / run == anchor / run;
    let shortest_shared_run = iter::once(1).chain(tiers.iter().map(|tier| tier.to)).find(shares);
    let result = match shortest_shared_run {
        Some(run) if rank != root => plan.scratch(shape.piece(rank, run), Width::Element),
        _ => Span::new(Place::Output, 0..shape.blocks),
    };

    // Starting with the barrier's first tier lets the data stand in for its signals.
    let start = Butterfly::new(world).start();
    let input = Span::new(Place::Input, 0..shape.blocks);
    let start = shape.add_to(&mut plan, start, input, result.at(shape.piece(rank, shape.trunk)));

    for (round, &tier) in (start..).zip(tiers.iter().rev()).filter(|(_, tier)| shares(&tier.to)) {
        let collector = tier.beside(rank, anchor);
        for from in others(tier.members(rank), collector).filter(|&from| rank == from || rank == collector) {
            plan.transfer(round, from, collector, result.at(shape.piece(from, tier.to)));
        }
    }
    if anchor != root && (rank == anchor || rank == root) {
        plan.transfer(start + tiers.len(), anchor, root, result);
    }
    plan.finish()
}
