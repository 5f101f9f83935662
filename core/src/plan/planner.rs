//! Chooses an algorithm for a call, and builds its plan.

use std::array;
use std::ops::Range;

use super::cost::Model;
use super::{Algorithm, Plan, Topology};
use crate::{Collective, Description, Width};

/// Sizes are told apart by their number of bits, up to a terabyte. No choice changes beyond that.
const SIZES: usize = 41;
/// A partial sum is 1, 2 or 4 times as wide as an element.
const WIDENINGS: usize = 3;
/// By widening, the bytes at which two ranks on shared memory gain more from reducing half each than a
/// second round costs them. Wide elements wait for memory once they have outgrown the cache.
const HALVED: [Range<u64>; WIDENINGS] = [256 << 10..2 << 20, 128 << 10..u64::MAX, 8 << 10..u64::MAX];

/// The plans of one world.
#[derive(Clone, Debug)]
pub struct Planner {
    topology: Topology,
    choices: [[[Algorithm; SIZES]; WIDENINGS]; Collective::ALL.len()],
}

impl Planner {
    /// Works out which algorithm is cheapest for each kind and size of call.
    pub fn new(topology: Topology) -> Self {
        let model = Model::new(&topology);
        let is_close_pair = topology.world() == 2 && topology.share_a_host(0, 1) && !topology.is_crowded();
        let cheapest = |kind: usize, widening: usize, bits: usize| {
            let (kind, bytes) = (Collective::ALL[kind], (bits as f64 - 0.5).exp2());
            if is_close_pair && kind == Collective::AllReduce && HALVED[widening].contains(&(bytes as u64)) {
                return Algorithm::AllReduceHalving;
            }
            let cost = |algorithm| model.microseconds(algorithm, bytes, f64::from(1 << widening));
            // Otherwise a single round measured fastest on two ranks.
            let considered = if topology.world() > 2 { usize::MAX } else { 1 };
            let candidates = Algorithm::serving(kind).iter().copied().take(considered);
            candidates.min_by(|&a, &b| cost(a).total_cmp(&cost(b))).unwrap_or(Algorithm::Barrier)
        };
        let choices = array::from_fn(|kind| {
            array::from_fn(|widening| array::from_fn(|bits| cheapest(kind, widening, bits)))
        });
        Self { topology, choices }
    }

    /// The topology it plans for.
    pub fn topology(&self) -> &Topology {
        &self.topology
    }

    /// The algorithm for a call. Every rank gets the same answer, whatever the operator and root.
    /// A [`Collective::Custom`] call brings its own plan, so the answer for one means nothing.
    #[inline]
    pub fn choose(&self, call: &Description) -> Algorithm {
        let size_bits = |width| call.dtype.size_at(width).trailing_zeros() as usize;
        let bits = (u64::BITS - call.count.leading_zeros()) as usize + size_bits(Width::Element);
        let widening = size_bits(Width::Partial) - size_bits(Width::Element);
        self.choices[call.kind as usize][widening][bits.min(SIZES - 1)]
    }

    /// The plan that `rank` runs. An algorithm without a root ignores `root`.
    ///
    /// # Panics
    ///
    /// If `rank` or `root` is outside the world.
    pub fn plan(&self, algorithm: Algorithm, rank: usize, root: usize) -> Plan {
        let world = self.topology.world();
        assert!(rank < world && root < world, "rank {rank} or root {root} is outside a world of {world}");
        algorithm.plan(&self.topology, rank, root)
    }
}
