//! Cuts a call's buffers into chunks, and finds a plan's blocks in them. Everything counts elements.

use fanfold_core::plan::{BLOCK_ALIGNMENT, Cut, Place, Span};

/// Which blocks a buffer holds.
#[derive(Clone, Copy, Debug)]
pub enum Blocks<'a> {
    /// All of them. If they are parts, each has [`Shape::count`] elements.
    All,
    /// Only the rank's own part, of this many elements.
    Own(usize),
    /// All parts, each from its offset to the next.
    Varied(&'a [usize]),
}

/// How a call's elements are arranged.
#[derive(Clone, Copy, Debug)]
pub struct Shape<'a> {
    /// The elements of a buffer, or of the longest part that this rank handles.
    pub count: usize,
    /// What the input holds.
    pub input: Blocks<'a>,
    /// What the output holds.
    pub output: Blocks<'a>,
}

impl Shape<'_> {
    /// Two buffers that hold all the blocks.
    #[inline]
    pub const fn whole(count: usize) -> Self {
        Self { count, input: Blocks::All, output: Blocks::All }
    }
}

/// Where a span lies in one chunk: `pieces` runs of `len` elements, `stride` apart.
#[derive(Clone, Copy, Debug)]
pub struct Runs {
    pub start: usize,
    pub len: usize,
    pub pieces: usize,
    pub stride: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct Layout<'a> {
    shape: Shape<'a>,
    cut: Cut,
    /// The elements of a block in one full chunk.
    pub block_len: usize,
    pub chunks: usize,
}

impl<'a> Layout<'a> {
    /// `longest_block` must be the same on every rank, and a multiple of [`BLOCK_ALIGNMENT`].
    #[inline]
    pub fn new(cut: Cut, shape: Shape<'a>, longest_block: usize) -> Self {
        let count = shape.count;
        let (block_len, chunks) = match cut {
            Cut::Even(1) | Cut::Parts if count <= longest_block => (count, 1),
            Cut::Parts => (longest_block, count.div_ceil(longest_block)),
            Cut::Even(blocks) => {
                // Chunks of equal size keep the last one's blocks, and so the ranks' work, balanced.
                let chunks = count.div_ceil(blocks * longest_block).max(1);
                let block_len = count.div_ceil(blocks * chunks).max(1).next_multiple_of(BLOCK_ALIGNMENT);
                (block_len, count.div_ceil(blocks * block_len).max(1))
            }
        };
        Self { shape, cut, block_len, chunks }
    }

    /// The start and length of a part in the buffer of `place`.
    #[inline]
    fn part(&self, place: Place, block: usize) -> (usize, usize) {
        match if place == Place::Input { self.shape.input } else { self.shape.output } {
            Blocks::All => (block * self.shape.count, self.shape.count),
            Blocks::Own(len) => (0, len),
            Blocks::Varied(offsets) => (offsets[block], offsets[block + 1] - offsets[block]),
        }
    }

    /// Where `span` lies in `chunk`. Only the lengths hold for a span in scratch.
    #[inline]
    pub fn runs(&self, span: Span, chunk: usize) -> Runs {
        let one_run = |start, len| Runs { start, len, pieces: 1, stride: 0 };
        match self.cut {
            Cut::Even(blocks) => {
                let start = ((chunk * blocks + span.first) * self.block_len).min(self.shape.count);
                one_run(start, (span.blocks * self.block_len).min(self.shape.count - start))
            }
            Cut::Parts if span.blocks == 0 => one_run(0, 0),
            Cut::Parts => {
                let (start, part_len) = self.part(span.place, span.first);
                let skipped = (chunk * self.block_len).min(part_len);
                match self.block_len.min(part_len - skipped) {
                    len if len == part_len => one_run(start, len * span.blocks),
                    len => Runs { start: start + skipped, len, pieces: span.blocks, stride: part_len },
                }
            }
        }
    }

    /// The distance between the blocks of a register, in a chunk where `span` has these `runs`.
    #[inline]
    pub fn packing(&self, span: Span, runs: Runs) -> usize {
        match self.cut {
            Cut::Even(_) => self.block_len,
            Cut::Parts => runs.len * runs.pieces / span.blocks.max(1),
        }
    }

    /// The elements of `span` in all chunks together.
    #[inline]
    pub fn total(&self, span: Span) -> usize {
        match self.cut {
            Cut::Even(_) => {
                (self.chunks - 1) * span.blocks * self.block_len + self.runs(span, self.chunks - 1).len
            }
            Cut::Parts if span.blocks == 0 => 0,
            Cut::Parts => span.blocks * self.part(span.place, span.first).1,
        }
    }
}
