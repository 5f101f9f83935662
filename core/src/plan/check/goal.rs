//! What plans are meant to achieve.

use std::fmt;
use std::ops::Range;

use crate::Collective;

/// What a block of a rank's output holds at the end.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the variants explain their fields")]
pub enum Expected {
    /// The block is never touched, and need not exist.
    Nothing,
    /// A block of a rank's input.
    Copy { rank: usize, block: usize },
    /// The finished reduction of one block of these ranks' inputs, as a tree in rank order.
    Reduced { ranks: Range<usize>, block: usize },
}

/// What a collective does, for [`check`](super::check()).
pub struct Goal<'a> {
    pub(super) output: Box<dyn Fn(usize, usize) -> Expected + 'a>,
    pub(super) input: Box<dyn Fn(usize, usize) -> bool + 'a>,
    pub(super) in_place: bool,
    pub(super) variable: bool,
}

impl<'a> Goal<'a> {
    /// A goal in which `output(rank, block)` says what each block of each output ends up holding.
    pub fn new(output: impl Fn(usize, usize) -> Expected + 'a) -> Self {
        Self { output: Box::new(output), input: Box::new(|_, _| true), in_place: false, variable: false }
    }

    /// Says by `exists(rank, block)` which blocks the inputs have. By default they have all.
    #[must_use]
    pub fn input(self, exists: impl Fn(usize, usize) -> bool + 'a) -> Self {
        Self { input: Box::new(exists), ..self }
    }

    /// Says whether the plans must also be right when input and output blocks of the same number are
    /// the same memory.
    #[must_use]
    pub fn in_place(self, in_place: bool) -> Self {
        Self { in_place, ..self }
    }

    /// Says whether parts may differ in length. Spans must then be single blocks, scratch may hold only
    /// the rank's own block, and a value changes its block number only on reaching its goal.
    #[must_use]
    pub fn variable(self, variable: bool) -> Self {
        Self { variable, ..self }
    }

    /// The goal of a built-in collective, or `None` for one that has no built-in plan.
    pub fn of(kind: Collective, world: usize, root: usize) -> Option<Self> {
        use Collective::*;
        let only = |wanted: bool, expected| if wanted { expected } else { Expected::Nothing };
        let copy = |rank, block| Expected::Copy { rank, block };
        let reduced = move |block| Expected::Reduced { ranks: 0..world, block };
        let own = |rank, block| block == rank;
        let at_root = move |rank, _| rank == root;
        let goal = match kind {
            Barrier => Self::new(|_, _| Expected::Nothing).input(|_, _| false),
            AllReduce => Self::new(move |_, block| reduced(block)),
            Reduce => Self::new(move |rank, block| only(rank == root, reduced(block))),
            Broadcast => Self::new(move |_, block| copy(root, block)).input(at_root),
            ReduceScatter | ReduceScatterV => {
                Self::new(move |rank, block| only(block == rank, reduced(block)))
            }
            AllGather | AllGatherV => Self::new(move |_, block| copy(block, block)).input(own),
            AllToAll | AllToAllV => Self::new(move |rank, block| copy(block, rank)),
            Gather | GatherV => {
                Self::new(move |rank, block| only(rank == root, copy(block, block))).input(own)
            }
            Scatter | ScatterV => {
                Self::new(move |rank, block| only(block == rank, copy(root, block))).input(at_root)
            }
            Custom | BroadcastValue | AllGatherValue | Split | Grow => return None,
        };
        Some(goal.in_place(!matches!(kind, AllToAll | AllToAllV)).variable(kind.is_variable()))
    }
}

impl fmt::Debug for Goal<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { in_place, variable, .. } = self;
        f.debug_struct("Goal").field("in_place", in_place).field("variable", variable).finish_non_exhaustive()
    }
}
