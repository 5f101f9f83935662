//! Estimates how long an algorithm takes.

use super::planner::shape;
use super::topology::Tier;
use super::{Algorithm, Topology};

pub(super) struct Model<'a> {
    topology: &'a Topology,
    sharers: f64,
}

impl<'a> Model<'a> {
    pub fn new(topology: &'a Topology) -> Self {
        Self { topology, sharers: topology.hosts.iter().map(Vec::len).max().unwrap_or(1) as f64 }
    }

    pub fn microseconds(&self, algorithm: Algorithm, bytes: f64, widening: f64) -> f64 {
        let shape = shape(self.topology, algorithm);
        let tier = |tier: Tier| {
            let piece = bytes / tier.to.min(shape.spread) as f64;
            let back = if tier.to <= shape.spread { self.round(tier, piece) } else { 0.0 };
            self.round(tier, if tier.from == 1 { piece } else { piece * widening }) + back
        };
        shape.tiers.between(1, shape.trunk).into_iter().map(tier).sum()
    }

    fn round(&self, tier: Tier, bytes: f64) -> f64 {
        let near = (self.topology.run / tier.from).clamp(1, tier.radix());
        let (local, remote) = ((near - 1) as f64, (tier.radix() - near) as f64);
        let latency = if remote > 0.0 { 15.0 } else { 0.25 } + if self.topology.crowded { 10.0 } else { 0.0 };
        latency + local * (0.05 + bytes / 20e3) + remote * (2.5 + bytes * self.sharers / 3e3)
    }
}
