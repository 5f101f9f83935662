//! Gather, and scatter, which is a gather run backwards: straight to the root, or along a tree.

use super::butterfly::Butterfly;
use super::topology::{GROUP, others};
use super::{Cut, Place, Plan, PlanBuilder, Span};
use crate::Width;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Direction {
    Gather,
    Scatter,
}

impl Direction {
    /// A pair given in a gather's order, in this direction's order.
    fn orient<T>(self, first: T, second: T) -> (T, T) {
        if self == Self::Gather { (first, second) } else { (second, first) }
    }
}

/// Every rank deals with the root alone. Parts may differ in length.
pub(super) fn direct(rank: usize, world: usize, root: usize, direction: Direction) -> Plan {
    let mut plan = PlanBuilder::new(rank, world, Cut::Parts);
    let (part, all) = direction.orient(Place::Input, Place::Output);
    let block = |place, block: usize| Span::new(place, block..block + 1);
    // Past a group, ranks learn of each other through the root, which must hear before it answers.
    let (data_round, signal_round) = direction.orient(0, usize::from(world > GROUP));
    if rank == root {
        let (from, into) = direction.orient(block(part, rank), block(all, rank));
        plan.copy(data_round, from, into);
    }
    for leaf in others(0..world, root).filter(|&leaf| rank == leaf || rank == root) {
        let (from, to) = direction.orient(leaf, root);
        plan.transfer(data_round, from, to, block(if rank == root { all } else { part }, leaf));
        plan.signal(signal_round, to, from);
    }
    plan.finish_synchronized()
}

/// A [`Butterfly`] with blocks on the hops that lead to the root.
pub(super) fn tree(rank: usize, world: usize, root: usize, direction: Direction) -> Plan {
    let mut plan = PlanBuilder::new(rank, world, Cut::Parts);
    let (part, all) = direction.orient(Place::Input, Place::Output);
    let own = Span::new(part, rank..rank + 1);
    let pattern = Butterfly::new(world);
    let hops = pattern.hops(rank);
    let oriented = |hop| if direction == Direction::Gather { hop } else { pattern.reverse(hop) };

    // The root has room for every block. Another rank makes room for those between it and its parent.
    let to_parent = hops.iter().find(|&&hop| rank != root && hop.from == rank && pattern.leads_to(hop, root));
    let (stores, copy_round) = match to_parent {
        None => (vec![Span::new(all, 0..world)], 0),
        Some(&hop) => {
            let shared = pattern.news(hop).filter(|blocks| *blocks != own.range());
            let round = oriented(hop).round.saturating_sub(usize::from(direction == Direction::Gather));
            (shared.map(|blocks| plan.scratch(blocks, Width::Element)).collect(), round)
        }
    };
    let store = |block| stores.iter().find(|store| store.range().contains(&block));

    for &forward in &hops {
        let hop = oriented(forward);
        plan.signal(hop.round, hop.from, hop.to);
        for blocks in pattern.news(forward).filter(|_| pattern.leads_to(forward, root)) {
            let alone = forward.from == rank && blocks == own.range();
            let span = store(blocks.start).filter(|_| !alone).map_or(own, |store| store.at(blocks));
            plan.transfer(hop.round, hop.from, hop.to, span);
        }
    }
    if let Some(store) = store(rank) {
        let (from, into) = direction.orient(own, store.at(own.range()));
        plan.copy(copy_round, from, into);
    }
    plan.finish_synchronized()
}
