//! Barrier: a [`Butterfly`] of signals.

use super::butterfly::Butterfly;
use super::{Cut, Plan, PlanBuilder};

pub(super) fn plan(rank: usize, world: usize) -> Plan {
    let mut plan = PlanBuilder::new(rank, world, Cut::Even(1));
    Butterfly::new(world).barrier(&mut plan);
    plan.finish_synchronized()
}
