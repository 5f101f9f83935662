//! What the ranks of a collective must agree on.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{DataType, ReduceOp};

macro_rules! collectives {
    ($($(#[$doc:meta])* $variant:ident $name:literal,)*) => {
        /// The kind of a collective.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[repr(u8)]
        #[non_exhaustive]
        pub enum Collective {
            $($(#[$doc])* $variant,)*
        }

        impl Collective {
            /// Every kind, in the order of its discriminant.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The name used in messages.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }
        }
    };
}

collectives! {
    /// Every rank waits for all the others.
    Barrier "barrier",
    /// Every rank gets the reduction of all inputs.
    AllReduce "all_reduce",
    /// The root gets the reduction of all inputs.
    Reduce "reduce",
    /// Every rank gets the root's input.
    Broadcast "broadcast",
    /// Rank N gets the reduction of every rank's part N.
    ReduceScatter "reduce_scatter",
    /// Every rank gets every rank's part.
    AllGather "all_gather",
    /// Rank N gets part N of every rank.
    AllToAll "all_to_all",
    /// The root gets every rank's part.
    Gather "gather",
    /// Rank N gets the root's part N.
    Scatter "scatter",
    /// [`Self::ReduceScatter`] with parts of any lengths.
    ReduceScatterV "reduce_scatter_v",
    /// [`Self::AllGather`] with parts of any lengths.
    AllGatherV "all_gather_v",
    /// [`Self::AllToAll`] with parts of any lengths.
    AllToAllV "all_to_all_v",
    /// [`Self::Gather`] with parts of any lengths.
    GatherV "gather_v",
    /// [`Self::Scatter`] with parts of any lengths.
    ScatterV "scatter_v",
    /// A plan of the caller's own.
    Custom "custom",
    /// [`Self::Broadcast`] of a serialised value.
    BroadcastValue "broadcast_value",
    /// [`Self::AllGather`] of serialised values.
    AllGatherValue "all_gather_value",
    /// The ranks divide into smaller worlds.
    Split "split",
    /// The ranks take in new ones.
    Grow "grow",
}

impl Collective {
    /// Whether it has a root.
    #[inline]
    pub const fn is_rooted(self) -> bool {
        matches!(
            self,
            Self::Reduce | Self::Broadcast | Self::Gather | Self::Scatter | Self::GatherV | Self::ScatterV
        )
    }

    /// Whether it may apply an operator.
    #[inline]
    pub const fn reduces(self) -> bool {
        matches!(
            self,
            Self::AllReduce | Self::Reduce | Self::ReduceScatter | Self::ReduceScatterV | Self::Custom
        )
    }

    /// Whether its parts may differ in length.
    #[inline]
    pub const fn is_variable(self) -> bool {
        matches!(
            self,
            Self::ReduceScatterV | Self::AllGatherV | Self::AllToAllV | Self::GatherV | Self::ScatterV
        )
    }
}

/// A collective call, as far as every rank must make it alike.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Description {
    /// Which collective.
    pub kind: Collective,
    /// The element type.
    pub dtype: DataType,
    /// The operator, for a reduction.
    pub op: ReduceOp,
    /// The root, for a collective that has one. For a custom one, a digest that tells plans apart.
    pub root: u32,
    /// The number of elements, in one part if there are parts. If those vary, a digest of their counts.
    pub count: u64,
}

impl Description {
    /// A call with no root and the default operator.
    #[inline]
    pub const fn new(kind: Collective, dtype: DataType, count: usize) -> Self {
        Self { kind, dtype, op: ReduceOp::Sum, root: 0, count: count as u64 }
    }

    /// The form that travels between ranks.
    #[inline]
    pub const fn to_words(self) -> [u64; 2] {
        let tags = self.kind as u64 | (self.dtype as u64) << 8 | (self.op as u64) << 16;
        [tags | (self.root as u64) << 32, self.count]
    }

    /// The inverse of [`Self::to_words`].
    pub fn from_words([tags, count]: [u64; 2]) -> Option<Self> {
        let [kind, dtype, op, ..] = tags.to_le_bytes().map(usize::from);
        Some(Self {
            kind: *Collective::ALL.get(kind)?,
            dtype: *DataType::ALL.get(dtype)?,
            op: *ReduceOp::ALL.get(op)?,
            root: (tags >> 32) as u32,
            count,
        })
    }
}

impl fmt::Display for Description {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kind, dtype, op, root, count } = *self;
        f.write_str(kind.name())?;
        match kind {
            Collective::Barrier | Collective::AllGatherValue | Collective::Split | Collective::Grow => {
                return Ok(());
            }
            Collective::BroadcastValue => return write!(f, "(root {root})"),
            Collective::AllToAllV => write!(f, "({dtype}")?,
            _ if kind.is_variable() => write!(f, "({dtype}, counts with digest {count:016x}")?,
            _ => write!(f, "({count} x {dtype}")?,
        }
        if kind.reduces() {
            write!(f, ", {op:?}")?;
        }
        if kind.is_rooted() {
            write!(f, ", root {root}")?;
        } else if kind == Collective::Custom {
            write!(f, ", plans with digest {root:08x}")?;
        }
        f.write_str(")")
    }
}
