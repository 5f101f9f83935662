//! The built-in algorithms.

use crate::Collective;

/// A way to carry out a collective.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u8)]
#[non_exhaustive]
pub enum Algorithm {
    /// Signals along each tier.
    Barrier,
    /// Direct exchange up to 8 ranks, then recursive doubling.
    AllReduceExchange,
    /// Reduce-scatter and all-gather inside each host, with recursive doubling between hosts.
    AllReduceHierarchy,
    /// Reduce-scatter and all-gather: direct up to 8 ranks, then by halving and doubling.
    AllReduceHalving,
}

impl Algorithm {
    /// Every algorithm, in the order of [`Self::index`].
    pub const ALL: &[Self] =
        &[Self::Barrier, Self::AllReduceExchange, Self::AllReduceHierarchy, Self::AllReduceHalving];

    /// Its position in [`Self::ALL`].
    #[inline]
    pub const fn index(self) -> usize {
        self as usize
    }

    /// The algorithms that can carry out `kind`.
    pub const fn serving(kind: Collective) -> &'static [Self] {
        match kind {
            Collective::Barrier => &[Self::Barrier],
            Collective::AllReduce => {
                &[Self::AllReduceExchange, Self::AllReduceHierarchy, Self::AllReduceHalving]
            }
        }
    }
}
