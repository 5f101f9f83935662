//! The built-in algorithms.

use super::gather::Direction::{Gather, Scatter};
use super::reduction::Reduction;
use super::topology::{GROUP, Tiers};
use super::{
    Plan, Topology, all_gather, all_reduce, all_to_all, barrier, broadcast, gather, reduce, reduce_scatter,
};
use crate::Collective;

macro_rules! algorithms {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        /// A way to carry out a collective.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[repr(u8)]
        #[non_exhaustive]
        pub enum Algorithm {
            $($(#[$doc])* $name,)*
        }

        impl Algorithm {
            /// Every algorithm, in the order of [`Self::index`].
            pub const ALL: &[Self] = &[$(Self::$name),*];
        }
    };
}

algorithms! {
    /// Signals within groups of 8, then by doubling.
    Barrier,
    /// Direct exchange within groups of 8, then recursive doubling.
    AllReduceExchange,
    /// Reduce-scatter and all-gather inside each host, with recursive doubling between hosts.
    AllReduceHierarchy,
    /// Reduce-scatter and all-gather: direct within groups of 8, then by halving and doubling.
    AllReduceHalving,
    /// A tree towards the root.
    ReduceTree,
    /// Reduce-scatter inside each host, trees between hosts, and a gather inside the root's.
    ReduceHierarchy,
    /// Reduce-scatter by halving, then a gather.
    ReduceHalving,
    /// A tree from the root.
    BroadcastTree,
    /// A pipelined chain that enters each host once.
    BroadcastChain,
    /// Each block straight to its owner.
    ReduceScatterDirect,
    /// Recursive halving, inside each host first.
    ReduceScatterHalving,
    /// Each block straight to each host, and from there to the host's ranks.
    AllGatherDirect,
    /// Direct exchange within groups of 8, then recursive doubling.
    AllGatherDoubling,
    /// Each block straight to its destination.
    AllToAllDirect,
    /// Blocks relayed in a logarithmic number of messages.
    AllToAllRelay,
    /// Each block straight to the root.
    GatherDirect,
    /// A tree towards the root.
    GatherTree,
    /// Each block straight from the root.
    ScatterDirect,
    /// A tree from the root.
    ScatterTree,
}

impl Algorithm {
    /// Its position in [`Self::ALL`].
    #[inline]
    pub const fn index(self) -> usize {
        self as usize
    }

    /// The algorithms that can carry out `kind`. The first takes one round on two ranks.
    pub const fn serving(kind: Collective) -> &'static [Self] {
        match kind {
            Collective::Barrier => &[Self::Barrier],
            Collective::AllReduce => {
                &[Self::AllReduceExchange, Self::AllReduceHierarchy, Self::AllReduceHalving]
            }
            Collective::Reduce => &[Self::ReduceTree, Self::ReduceHierarchy, Self::ReduceHalving],
            Collective::Broadcast => &[Self::BroadcastTree, Self::BroadcastChain],
            Collective::ReduceScatter => &[Self::ReduceScatterDirect, Self::ReduceScatterHalving],
            Collective::AllGather => &[Self::AllGatherDirect, Self::AllGatherDoubling],
            Collective::AllToAll => &[Self::AllToAllDirect, Self::AllToAllRelay],
            Collective::Gather => &[Self::GatherDirect, Self::GatherTree],
            Collective::Scatter => &[Self::ScatterDirect, Self::ScatterTree],
            Collective::ReduceScatterV => &[Self::ReduceScatterDirect],
            Collective::AllGatherV => &[Self::AllGatherDirect],
            Collective::AllToAllV => &[Self::AllToAllDirect],
            Collective::GatherV => &[Self::GatherDirect],
            Collective::ScatterV => &[Self::ScatterDirect],
            // These bring their own plan, or are made of other collectives.
            Collective::Custom
            | Collective::BroadcastValue
            | Collective::AllGatherValue
            | Collective::Split
            | Collective::Grow => &[],
        }
    }

    /// Whether its plans depend on a root.
    pub fn is_rooted(self) -> bool {
        Collective::ALL.iter().any(|&kind| kind.is_rooted() && Self::serving(kind).contains(&self))
    }

    /// Whether some rank's plan may deal with a rank that is not its neighbour in the fixed graph.
    #[inline]
    pub const fn leaves_graph(self, world: usize) -> bool {
        world > GROUP
            && match self {
                Self::AllToAllRelay => !world.is_power_of_two(),
                Self::BroadcastChain
                | Self::ReduceScatterDirect
                | Self::AllGatherDirect
                | Self::AllToAllDirect
                | Self::GatherDirect
                | Self::ScatterDirect => true,
                _ => false,
            }
    }

    pub(super) fn plan(self, topology: &Topology, rank: usize, root: usize) -> Plan {
        let world = topology.world();
        match self {
            Self::Barrier => barrier::plan(rank, world),
            Self::AllReduceExchange | Self::AllReduceHierarchy | Self::AllReduceHalving => {
                all_reduce::plan(rank, world, &self.reduction(topology))
            }
            Self::ReduceTree | Self::ReduceHierarchy | Self::ReduceHalving => {
                reduce::plan(rank, world, root, self.reduction(topology))
            }
            Self::BroadcastTree => broadcast::tree(rank, world, root),
            Self::BroadcastChain => broadcast::chain(rank, topology, root),
            Self::ReduceScatterDirect => reduce_scatter::direct(rank, world),
            Self::ReduceScatterHalving => reduce_scatter::halving(rank, world, self.reduction(topology)),
            Self::AllGatherDirect => all_gather::direct(rank, topology),
            Self::AllGatherDoubling => all_gather::doubling(rank, world),
            Self::AllToAllDirect => all_to_all::direct(rank, world),
            Self::AllToAllRelay => all_to_all::relay(rank, world),
            Self::GatherDirect => gather::direct(rank, world, root, Gather),
            Self::GatherTree => gather::tree(rank, world, root, Gather),
            Self::ScatterDirect => gather::direct(rank, world, root, Scatter),
            Self::ScatterTree => gather::tree(rank, world, root, Scatter),
        }
    }

    /// The shape of an algorithm that reduces by tiers.
    pub(super) fn reduction(self, topology: &Topology) -> Reduction {
        let (world, run) = (topology.world(), topology.run);
        let (tiers, spread) = match self {
            Self::AllReduceExchange | Self::ReduceTree => (Tiers::FLAT, 1),
            // Where hosts give no hierarchy, a group serves for the sizes between the other two.
            Self::AllReduceHierarchy | Self::ReduceHierarchy => {
                (topology.tiers(), if 1 < run && run < world { run } else { GROUP })
            }
            _ => (topology.tiers(), world),
        };
        Reduction::new(world, tiers, spread)
    }
}
