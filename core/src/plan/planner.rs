//! Chooses an algorithm for a call, and builds its plan.

use std::array;

use super::cost::Model;
use super::{Algorithm, Plan, Topology};
use crate::{Collective, Description, Width};

/// Sizes are told apart by their number of bits, up to a terabyte. No choice changes beyond that.
const SIZES: usize = 41;
/// A partial sum is 1, 2 or 4 times as wide as an element.
const WIDENINGS: usize = 3;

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
        let cheapest = |kind: usize, widening: usize, bits: usize| {
            let (bytes, widening) = ((bits as f64 - 0.5).exp2(), f64::from(1 << widening));
            let cost = |algorithm| model.microseconds(algorithm, bytes, widening);
            // On two ranks a single round measured fastest at every size.
            let considered = if topology.world() > 2 { usize::MAX } else { 1 };
            let candidates = Algorithm::serving(Collective::ALL[kind]).iter().copied().take(considered);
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
