//! Estimates how long an algorithm takes: its busiest rank's rounds, messages and bytes.
//!
//! Only the order of the estimates matters, and near a crossover either choice is about as good. So
//! the figures are fixed, which also keeps every rank's choice the same.

use super::topology::{GROUP, Tier, Tiers};
use super::{Algorithm, Topology};

/// What a path costs, in microseconds.
struct Path {
    latency: f64,
    per_message: f64,
    per_byte: f64,
}

/// As measured between two cores: 20 GB/s for each rank. A local copy costs what a message does.
const SHARED_MEMORY: Path = Path { latency: 0.25, per_message: 0.05, per_byte: 1.0 / 20e3 };
/// The middle of what clusters have, 5 to 25 µs and 1 to 12 GB/s. A host's ranks share the bandwidth.
const NETWORK: Path = Path { latency: 15.0, per_message: 2.5, per_byte: 1.0 / 3e3 };
/// What a round adds when ranks must take turns on the cores.
const SCHEDULING_PASS: f64 = 10.0;
/// About what a link of a chain takes in before it can pass anything on.
const CHUNK_BYTES: f64 = 256e3;

pub(super) struct Model<'a> {
    topology: &'a Topology,
    /// The most ranks on one host.
    housemates: usize,
}

impl<'a> Model<'a> {
    pub fn new(topology: &'a Topology) -> Self {
        Self { topology, housemates: topology.hosts.iter().map(Vec::len).max().unwrap_or(1) }
    }

    /// The estimate for a call whose count comes to `bytes`, if partial sums are `widening` times as wide.
    pub fn microseconds(&self, algorithm: Algorithm, bytes: f64, widening: f64) -> f64 {
        use Algorithm::*;
        let (world, hosts, all) = (self.topology.world(), self.topology.hosts.len(), self.housemates);
        let times = |blocks: usize| bytes * blocks as f64;
        let width = |tier: Tier| if tier.from == 1 { 1.0 } else { widening };
        let over =
            |tiers: Tiers, cost: &dyn Fn(Tier) -> f64| tiers.between(1, world).into_iter().map(cost).sum();
        let copy_all = world as f64 * (SHARED_MEMORY.per_message + bytes * SHARED_MEMORY.per_byte);
        let shape = algorithm.reduction(self.topology);
        let piece = |tier: Tier| bytes / tier.to.min(shape.spread) as f64;
        let gather = |tier: Tier, senders| {
            if tier.from < shape.spread { self.tier(tier, piece(tier), senders) } else { 0.0 }
        };
        match algorithm {
            Barrier => over(Tiers::FLAT, &|tier| self.tier(tier, 0.0, all)),
            AllReduceExchange | AllReduceHierarchy | AllReduceHalving => {
                over(shape.tiers, &|tier| self.tier(tier, piece(tier) * width(tier), all) + gather(tier, all))
            }
            ReduceTree | ReduceHierarchy | ReduceHalving => over(shape.tiers, &|tier| {
                self.tier(tier, piece(tier) * width(tier), shape.spread) + gather(tier, tier.from)
            }),
            BroadcastTree => over(Tiers::FLAT, &|tier| self.tier(tier, bytes, 1)),
            BroadcastChain => {
                let chunk = bytes.min(CHUNK_BYTES);
                let filling = (hosts - 1) as f64 * self.round(0, 1, chunk, 1)
                    + (all - 1) as f64 * self.round(1, 0, chunk, 1);
                filling + (bytes - chunk) * if hosts > 1 { NETWORK.per_byte } else { SHARED_MEMORY.per_byte }
            }
            ReduceScatterDirect | AllToAllDirect => self.round(all - 1, world - all, bytes, all),
            ReduceScatterHalving => {
                let halve = |tier: Tier| self.tier(tier, times(world.div_ceil(tier.to)) * width(tier), all);
                copy_all + over(shape.tiers, &halve)
            }
            AllGatherDirect => {
                self.round(all - 1, hosts - 1, bytes, all)
                    + self.round((all - 1) * (hosts - 1), 0, bytes, all)
            }
            AllGatherDoubling => over(Tiers::FLAT, &|tier| self.tier(tier, times(tier.from), all)),
            AllToAllRelay => {
                copy_all
                    + over(Tiers::FLAT, &|tier| copy_all + self.tier(tier, times(world / tier.radix()), all))
            }
            GatherDirect | ScatterDirect => {
                let signals = if world > GROUP { self.round(all - 1, world - all, 0.0, 1) } else { 0.0 };
                self.round(all - 1, world - all, bytes, 1) + signals
            }
            GatherTree | ScatterTree => {
                copy_all + over(Tiers::FLAT, &|tier| self.tier(tier, times(tier.from), 1))
            }
        }
    }

    /// A round in which a rank deals with each of its counterparts at `tier`.
    fn tier(&self, tier: Tier, bytes: f64, senders: usize) -> f64 {
        let near = (self.topology.run / tier.from).clamp(1, tier.radix());
        self.round(near - 1, tier.radix() - near, bytes, senders)
    }

    /// A round of `local` and `remote` messages of `bytes` each, by up to `senders` ranks of a host at once.
    fn round(&self, local: usize, remote: usize, bytes: f64, senders: usize) -> f64 {
        let latency = match (local, remote) {
            (0, 0) => return 0.0,
            (_, 0) => SHARED_MEMORY.latency,
            _ => NETWORK.latency,
        };
        let through_nic = bytes * senders.min(self.housemates) as f64;
        latency
            + if self.topology.crowded { SCHEDULING_PASS } else { 0.0 }
            + local as f64 * (SHARED_MEMORY.per_message + bytes * SHARED_MEMORY.per_byte)
            + remote as f64 * (NETWORK.per_message + through_nic * NETWORK.per_byte)
    }
}
