//! Chooses an algorithm for a call, and builds its plan.

use super::cost::Model;
use super::reduction::Reduction;
use super::topology::{GROUP, Tiers};
use super::{Algorithm, Cut, Plan, PlanBuilder, Topology, all_reduce, butterfly};
use crate::{Collective, DataType, Description, Width};

/// Sizes are told apart by their number of bits, up to a terabyte. No choice changes beyond that.
const SIZES: usize = 41;

/// The plans of one world.
#[derive(Clone, Debug)]
pub struct Planner {
    topology: Topology,
    /// The cheapest algorithm by kind, element size as a power of two, whether partial sums are wider
    /// than elements, and bits in the count.
    choices: Box<[[[Algorithm; SIZES]; DataType::ALL.len()]; Collective::ALL.len()]>,
}

impl Planner {
    /// Works out which algorithm is cheapest for each call.
    pub fn new(topology: Topology) -> Self {
        let model = Model::new(&topology);
        let mut choices =
            Box::new([[[Algorithm::Barrier; SIZES]; DataType::ALL.len()]; Collective::ALL.len()]);
        for &kind in Collective::ALL {
            for &dtype in DataType::ALL {
                let widening = (dtype.size_at(Width::Partial) / dtype.size()) as f64;
                choices[kind as usize][dtype as usize] = std::array::from_fn(|bits| {
                    let bytes = dtype.size() as f64 * (bits as f64 - 0.5).exp2();
                    let cost = |algorithm| model.microseconds(algorithm, bytes, widening);
                    let candidates = Algorithm::serving(kind).iter().copied();
                    candidates.min_by(|&a, &b| cost(a).total_cmp(&cost(b))).unwrap_or(Algorithm::Barrier)
                });
            }
        }
        Self { topology, choices }
    }

    /// The topology it plans for.
    pub fn topology(&self) -> &Topology {
        &self.topology
    }

    /// The algorithm for a call. Every rank gets the same answer, whatever the operator and root.
    #[inline]
    pub fn choose(&self, call: &Description) -> Algorithm {
        let bits = (u64::BITS - call.count.leading_zeros()) as usize;
        self.choices[call.kind as usize][call.dtype as usize][bits.min(SIZES - 1)]
    }

    /// The plan that `rank` runs. `rank` and `root` must be inside the world.
    pub fn plan(&self, algorithm: Algorithm, rank: usize, _root: usize) -> Plan {
        let world = self.topology.world();
        match algorithm {
            Algorithm::Barrier => {
                let mut plan = PlanBuilder::new(rank, world, Cut::Even(1));
                butterfly::barrier(&mut plan);
                plan.finish_synchronized()
            }
            _ => all_reduce::plan(rank, world, &shape(&self.topology, algorithm)),
        }
    }
}

/// The shape of an algorithm that reduces by tiers.
pub(super) fn shape(topology: &Topology, algorithm: Algorithm) -> Reduction {
    let (world, run) = (topology.world(), topology.run);
    match algorithm {
        Algorithm::AllReduceExchange => Reduction::new(world, Tiers::FLAT, 1),
        Algorithm::AllReduceHierarchy => {
            Reduction::new(world, topology.tiers(), if 1 < run && run < world { run } else { GROUP })
        }
        _ => Reduction::new(world, topology.tiers(), world),
    }
}
