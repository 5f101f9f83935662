//! Broadcast: a tree for few rounds, or a chain for few bytes.

use super::butterfly::Butterfly;
use super::{Cut, Plan, PlanBuilder, Span, Topology};

/// A [`Butterfly`] run backwards, so that the data crosses the farthest tiers while there are few copies.
pub(super) fn tree(rank: usize, world: usize, root: usize) -> Plan {
    let (mut plan, data) = begin(rank, world, root);
    let pattern = Butterfly::new(world);
    for forward in pattern.hops(rank) {
        let hop = pattern.reverse(forward);
        if pattern.leads_to(forward, root) && hop.to != root {
            plan.transfer(hop.round, hop.from, hop.to, data);
        } else {
            plan.signal(hop.round, hop.from, hop.to);
        }
    }
    plan.finish_synchronized()
}

/// A chain through one rank of each host, and from each of those a chain through the rest of its host.
/// Every NIC carries the data once each way, and every link is busy once enough chunks are under way.
pub(super) fn chain(rank: usize, topology: &Topology, root: usize) -> Plan {
    let (mut plan, data) = begin(rank, topology.world(), root);
    let Topology { hosts, seats, .. } = topology;
    let ((root_host, root_seat), (host, seat)) = (seats[root], seats[rank]);
    let first_seat = |host| if host == root_host { root_seat } else { 0 };
    let rank_at = |across: usize, down: usize| {
        let host = (root_host + across) % hosts.len();
        hosts[host][(first_seat(host) + down) % hosts[host].len()]
    };
    let across = (host + hosts.len() - root_host) % hosts.len();
    let down = (seat + hosts[host].len() - first_seat(host)) % hosts[host].len();

    let round = across + down;
    if rank != root {
        let from = if down > 0 { rank_at(across, down - 1) } else { rank_at(across - 1, 0) };
        plan.receive(round - 1, from, data);
    }
    if down == 0 && across + 1 < hosts.len() {
        plan.send(round, rank_at(across + 1, 0), data);
    }
    if down + 1 < hosts[host].len() {
        plan.send(round, rank_at(across, down + 1), data);
    }
    plan.finish()
}

/// The start of either plan, and where the rank keeps the data.
fn begin(rank: usize, world: usize, root: usize) -> (PlanBuilder, Span) {
    let mut plan = PlanBuilder::new(rank, world, Cut::Even(1));
    if rank != root {
        return (plan, Span::output(0));
    }
    plan.copy(0, Span::input(0), Span::output(0));
    (plan, Span::input(0))
}
