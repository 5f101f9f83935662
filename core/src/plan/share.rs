//! The direct plans for ranks that can reach each other's buffers, which need no sends at all.

use std::ops::Range;

use crate::Collective;

/// Blocks start on a cache line, so two ranks never write the same one.
pub const BLOCK_ALIGNMENT: usize = 64;

/// What one rank does with everybody's buffers. No two ranks' shares write the same element, and none
/// reads an element that another writes, in place or not.
///
/// Where there is a choice a rank writes to its peers rather than reads from them, which measured twice
/// as fast, and all ranks get equal work.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Share {
    /// The ranks whose inputs it combines, or the one whose input it copies.
    pub sources: Range<usize>,
    /// The first element read, for a target of rank 0.
    pub from: usize,
    /// How much further on it reads for each higher target.
    pub stride: usize,
    /// The ranks whose outputs it writes.
    pub targets: Range<usize>,
    /// The first element written.
    pub to: usize,
    /// How many elements each target gets.
    pub len: usize,
}

impl Share {
    /// The share of `rank` in a call on `count` elements, unless that kind of call has none.
    #[inline(always)]
    pub fn of(kind: Collective, rank: usize, world: usize, root: usize, count: usize) -> Option<Self> {
        let (all, own, root) = (0..world, rank..rank + 1, root..root + 1);
        let block = |sources, targets| {
            let len = count.div_ceil(world).next_multiple_of(BLOCK_ALIGNMENT);
            let start = count.min(rank * len);
            Self { sources, from: start, stride: 0, targets, to: start, len: len.min(count - start) }
        };
        let part = |sources, from, targets, to| Self { sources, from, stride: 0, targets, to, len: count };
        Some(match kind {
            Collective::AllReduce => block(all.clone(), all),
            Collective::Reduce => block(all, root),
            Collective::Broadcast => block(root, all),
            Collective::ReduceScatter => part(all, rank * count, own, 0),
            Collective::Scatter => part(root, rank * count, own, 0),
            Collective::AllGather => part(own, 0, all, rank * count),
            Collective::Gather => part(own, 0, root, rank * count),
            Collective::AllToAll => Self { stride: count, ..part(own, 0, all, rank * count) },
            _ => return None,
        })
    }

    /// Whether other ranks' shares read the input of a rank, and whether they write its output.
    #[inline(always)]
    pub fn exposes(kind: Collective, is_root: bool) -> Option<[bool; 2]> {
        Some(match kind {
            Collective::AllReduce => [true, true],
            Collective::Reduce => [true, is_root],
            Collective::Broadcast => [is_root, true],
            Collective::ReduceScatter => [true, false],
            Collective::Scatter => [is_root, false],
            Collective::AllGather | Collective::AllToAll => [false, true],
            Collective::Gather => [false, is_root],
            _ => return None,
        })
    }
}
