//! What the ranks of a collective must agree on.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{DataType, ReduceOp};

/// The kind of a collective.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[repr(u8)]
#[non_exhaustive]
pub enum Collective {
    /// Every rank waits for all the others.
    Barrier,
    /// Every rank gets the reduction of all inputs.
    AllReduce,
}

impl Collective {
    /// Every kind, in the order of its discriminant.
    pub const ALL: &[Self] = &[Self::Barrier, Self::AllReduce];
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
    /// The root, for a collective that has one.
    pub root: u32,
    /// The number of elements.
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
        let Self { kind, dtype, op, count, .. } = self;
        match kind {
            Collective::Barrier => write!(f, "barrier"),
            Collective::AllReduce => write!(f, "all_reduce({count} x {dtype}, {op:?})"),
        }
    }
}
