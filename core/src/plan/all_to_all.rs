//! All-to-all: straight to each rank, or relayed in few large messages.

use super::topology::Tiers;
use super::{Cut, Plan, PlanBuilder, Span};
use crate::Width;

/// One round in which every rank sends every other its block. Parts may differ in length.
pub(super) fn direct(rank: usize, world: usize) -> Plan {
    let mut plan = PlanBuilder::new(rank, world, Cut::Parts);
    plan.copy(0, Span::input(rank), Span::output(rank));
    for distance in 1..world {
        let (to, from) = (ahead(rank, distance, world), behind(rank, distance, world));
        plan.send(0, to, Span::input(to));
        plan.receive(0, from, Span::output(from));
    }
    plan.finish_synchronized()
}

/// Bruck's algorithm: at each tier, a block travels one digit of the distance to its destination.
pub(super) fn relay(rank: usize, world: usize) -> Plan {
    let mut plan = PlanBuilder::new(rank, world, Cut::Parts);
    // Where the rank keeps the block whose whole journey is each distance.
    let mut held: Vec<_> = (0..world).map(|distance| Span::input(ahead(rank, distance, world))).collect();
    let tiers = Tiers::FLAT.between(1, world.next_power_of_two());
    for (round, tier) in (1..).zip(&tiers) {
        for stride in (tier.from..tier.to.min(world)).step_by(tier.from) {
            let moves = |distance: &usize| distance % tier.to - distance % tier.from == stride;
            let moving: Vec<_> = (0..world).filter(moves).collect();
            let [outgoing, incoming] = [(); 2].map(|()| plan.scratch(0..moving.len(), Width::Element));
            for (index, distance) in moving.into_iter().enumerate() {
                plan.copy(round - 1, held[distance], outgoing.at(index..index + 1));
                held[distance] = incoming.at(index..index + 1);
            }
            plan.send(round, ahead(rank, stride, world), outgoing);
            plan.receive(round, behind(rank, stride, world), incoming);
        }
    }
    for (distance, span) in held.into_iter().enumerate() {
        plan.copy(tiers.len(), span, Span::output(behind(rank, distance, world)));
    }
    plan.finish_synchronized()
}

/// Where the world allows, distance is measured by exclusive or, which keeps to the fixed graph.
fn ahead(rank: usize, distance: usize, world: usize) -> usize {
    if world.is_power_of_two() { rank ^ distance } else { (rank + distance) % world }
}

fn behind(rank: usize, distance: usize, world: usize) -> usize {
    if world.is_power_of_two() { rank ^ distance } else { (rank + world - distance) % world }
}
