//! All-gather: once into each host, or by doubling.

use super::butterfly::Butterfly;
use super::topology::others;
use super::{Cut, Place, Plan, PlanBuilder, Span, Topology};

/// Each block goes straight to the ranks of its own host, and to one rank of every other host, which
/// passes it on there. So it enters each host once. Parts may differ in length.
pub(super) fn direct(rank: usize, topology: &Topology) -> Plan {
    let Topology { hosts, seats, .. } = topology;
    let world = topology.world();
    let mut plan = PlanBuilder::new(rank, world, Cut::Parts);
    let here = seats[rank].0;
    let entry = |block: usize, host: usize| hosts[host][seats[block].1 % hosts[host].len()];
    let housemates = || others(hosts[here].iter().copied(), rank);

    for peer in others(0..hosts.len(), here).map(|host| entry(rank, host)).chain(housemates()) {
        plan.send(0, peer, Span::input(rank));
    }
    plan.copy(0, Span::input(rank), Span::output(rank));
    for block in (0..world).filter(|&block| block != rank) {
        let span = Span::output(block);
        if seats[block].0 == here {
            plan.receive(0, block, span);
        } else if entry(block, here) == rank {
            plan.receive(0, block, span);
            housemates().for_each(|peer| plan.send(1, peer, span));
        } else {
            plan.receive(1, entry(block, here), span);
        }
    }
    plan.finish_synchronized()
}

/// A [`Butterfly`] whose hops carry the blocks of the ranks they bring news of.
pub(super) fn doubling(rank: usize, world: usize) -> Plan {
    let mut plan = PlanBuilder::new(rank, world, Cut::Parts);
    let own = Span::input(rank);
    plan.copy(0, own, Span::output(rank));
    let pattern = Butterfly::new(world);
    for hop in pattern.hops(rank) {
        for blocks in pattern.news(hop) {
            let span = if hop.from == rank && blocks == own.range() {
                own
            } else {
                Span::new(Place::Output, blocks)
            };
            plan.transfer(hop.round, hop.from, hop.to, span);
        }
    }
    plan.finish_synchronized()
}
