//! The form of a plan.

use std::ops::Range;

use crate::Width;

/// The most values that one stage combines.
pub const MAX_OPERANDS: usize = 8;

/// One rank's share of a collective.
///
/// Stages run in order, and each waits for its data. The pipeline relies on these rules:
/// - Stages are sorted by round, and a round's sends come before its other stages.
/// - A send is received in the round of the same number, in the order sent, at the same width and
///   length. A stage takes data from a peer at most once. A signal that is all one rank sends to
///   another may be received in a later round.
/// - The rank sends at least once to, and receives at least once from, each rank it deals with at
///   all, and it deals with all its neighbours in the fixed graph.
/// - Its last stage depends, through any chain of sends, on every rank having begun.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Plan {
    /// How the buffers divide into blocks.
    pub cut: Cut,
    /// The stages, in the order they run.
    pub stages: Vec<Stage>,
    /// The registers that [`Place::Scratch`] refers to.
    pub scratch: Vec<Register>,
}

/// How buffers divide into blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Cut {
    /// Each element is on its own, as in an all-reduce. A chunk is a contiguous piece of the buffer,
    /// divided into this many blocks. The last ones may be short or empty, so a value keeps its
    /// block number wherever it goes.
    Even(usize),
    /// Block N is the part that belongs to rank N, and a chunk is the same slice of every block. A
    /// buffer that holds one part holds only the block with the rank's own number.
    Parts,
}

impl Cut {
    /// How many blocks a whole buffer has.
    #[inline]
    pub const fn blocks(self, world: usize) -> usize {
        match self {
            Self::Even(blocks) => blocks,
            Self::Parts => world,
        }
    }
}

/// An action and the round it belongs to.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Stage {
    /// Counted alike on every rank, from 0. A rank may have no stage in a round.
    pub round: usize,
    /// What to do.
    pub action: Action,
}

impl Stage {
    /// The key that a plan's stages are sorted by.
    pub(super) fn order(&self) -> (usize, bool) {
        (self.round, self.action.destination().is_none())
    }
}

/// What a stage does.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "the variants explain their fields")]
pub enum Action {
    /// Sends `span` to a rank. [`Span::SIGNAL`] sends no data, but still arrives.
    Send { to: usize, span: Span },
    /// Stores what a rank sent in `span`.
    Receive { from: usize, span: Span },
    /// Copies local blocks to others of the same width.
    Copy { from: Span, into: Span },
    /// Combines up to [`MAX_OPERANDS`] operands as a tree, split at the largest power of two below
    /// their number. A result of [`Width::Element`] is finished: divided if an average, and rounded.
    Reduce { operands: Vec<Operand>, into: Span },
}

impl Action {
    /// The rank it sends to, if any.
    pub fn destination(&self) -> Option<usize> {
        if let Self::Send { to, .. } = self { Some(*to) } else { None }
    }

    /// The ranks it takes a message from.
    pub fn sources(&self) -> impl Iterator<Item = usize> {
        let (received, operands) = match self {
            Self::Receive { from, .. } => (Some(*from), &[][..]),
            Self::Reduce { operands, .. } => (None, &operands[..]),
            Self::Send { .. } | Self::Copy { .. } => (None, &[][..]),
        };
        received.into_iter().chain(operands.iter().filter_map(|operand| match operand {
            Operand::Incoming { from, .. } => Some(*from),
            Operand::Local(_) => None,
        }))
    }

    /// The local blocks it reads.
    pub fn reads(&self) -> impl Iterator<Item = Span> {
        let (single, operands) = match self {
            Self::Send { span, .. } | Self::Copy { from: span, .. } => (Some(*span), &[][..]),
            Self::Reduce { operands, .. } => (None, &operands[..]),
            Self::Receive { .. } => (None, &[][..]),
        };
        single.into_iter().chain(operands.iter().filter_map(|operand| match operand {
            Operand::Local(span) => Some(*span),
            Operand::Incoming { .. } => None,
        }))
    }

    /// The blocks it writes, if any.
    pub fn writes(&self) -> Option<Span> {
        match self {
            Self::Receive { span: into, .. } | Self::Copy { into, .. } | Self::Reduce { into, .. } => {
                Some(*into)
            }
            Self::Send { .. } => None,
        }
    }
}

/// An input of [`Action::Reduce`], as long as its result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "the variants explain their fields")]
pub enum Operand {
    /// Blocks on this rank.
    Local(Span),
    /// What a rank sent, read where it arrives.
    Incoming { from: usize, width: Width },
}

/// A run of consecutive blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Span {
    /// Where the blocks are.
    pub place: Place,
    /// The number of the first.
    pub first: usize,
    /// How many there are.
    pub blocks: usize,
}

impl Span {
    /// No blocks, for a stage that only orders ranks.
    pub const SIGNAL: Self = Self { place: Place::Output, first: 0, blocks: 0 };

    /// The blocks with these numbers in `place`.
    pub fn new(place: Place, blocks: Range<usize>) -> Self {
        Self { place, first: blocks.start, blocks: blocks.len() }
    }

    /// One block of the input.
    pub const fn input(block: usize) -> Self {
        Self { place: Place::Input, first: block, blocks: 1 }
    }

    /// One block of the output.
    pub const fn output(block: usize) -> Self {
        Self { place: Place::Output, first: block, blocks: 1 }
    }

    /// Other blocks of the same place.
    #[must_use]
    pub fn at(self, blocks: Range<usize>) -> Self {
        Self::new(self.place, blocks)
    }

    /// The numbers of its blocks.
    pub fn range(self) -> Range<usize> {
        self.first..self.first.saturating_add(self.blocks)
    }

    /// Whether two spans share memory, in a call that is or is not in place.
    pub fn overlaps(self, other: Self, in_place: bool) -> bool {
        let memory = |place| if in_place && place == Place::Input { Place::Output } else { place };
        memory(self.place) == memory(other.place)
            && self.first.max(other.first) < self.range().end.min(other.range().end)
    }
}

/// Memory that a plan refers to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Place {
    /// The caller's input, never written. In an in-place call it is the same memory as the output.
    Input,
    /// The caller's output.
    Output,
    /// The register with this index in [`Plan::scratch`].
    Scratch(usize),
}

/// Temporary blocks. Every chunk in flight between a register's first and last use has its own copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Register {
    /// The number of its first block.
    pub first: usize,
    /// How many blocks it holds.
    pub blocks: usize,
    /// What it holds.
    pub width: Width,
}

impl Plan {
    /// The width of the values in `place`.
    #[inline]
    pub fn width(&self, place: Place) -> Width {
        match place {
            Place::Input | Place::Output => Width::Element,
            Place::Scratch(index) => self.scratch[index].width,
        }
    }
}
