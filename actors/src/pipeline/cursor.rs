//! The order in which a program's stages visit the chunks of a call, and where their bytes lie.
//!
//! The order is fixed: at each step, every stage in turn works on the chunk that its lag gives it. Both
//! ends of a link follow that order, so a conversation needs no framing beyond its bytes.

use fanfold_core::plan::{Place, Span};
use fanfold_core::{DataType, Width};

use super::layout::{Layout, Runs};
use super::program::{Op, Program, Traffic};
use super::ticket::Ticket;
use super::turns::Turns;
use crate::nic::{Port, Seat};
use crate::observe::Stages;

/// A sender is at most this many steps ahead of what its peer has consumed when it needs the peer.
pub const STEPS_IN_FLIGHT: usize = 3;

/// How far a call has got.
pub struct Cursor {
    step: usize,
    stage: usize,
    spans: Stages,
}

/// A program, laid over the elements of one call.
#[derive(Clone, Copy)]
pub struct Places<'a> {
    pub program: &'a Program,
    pub layout: Layout<'a>,
    pub dtype: DataType,
}

impl Cursor {
    /// At this stage of the first step.
    #[inline]
    pub fn new(program: &Program, stage: usize) -> Self {
        Self { step: 0, stage, spans: Stages::new(program.stages.len()) }
    }

    /// The stage to work on and its chunk, unless all are done.
    #[inline(always)]
    pub fn current<'a>(
        &mut self,
        places: &Places<'a>,
        turns: &Turns<'_>,
        ticket: &Ticket<'_>,
    ) -> Option<(&'a Op, usize)> {
        let (program, chunks) = (places.program, places.layout.chunks);
        // A single chunk has nothing to overlap with, and goes through all the stages in one step.
        let steps = if chunks == 1 { 1 } else { chunks + program.last_lag };
        while self.step < steps {
            while let Some(stage) = program.stages.get(self.stage) {
                let chunk = if chunks == 1 { 0 } else { self.step.wrapping_sub(stage.lag) };
                if chunk < chunks {
                    self.spans.begin(self.stage, &ticket.lane.node, || describe(&stage.op, turns, ticket));
                    return Some((&stage.op, chunk));
                }
                self.stage += 1;
            }
            (self.step, self.stage) = (self.step + 1, 0);
        }
        None
    }

    /// Moves on from the current stage, which has done `chunk`.
    #[inline(always)]
    pub fn pass(&mut self, places: &Places<'_>, chunk: usize) {
        self.spans.end_if(self.stage, chunk + 1 == places.layout.chunks);
        self.stage += 1;
    }
}

impl Places<'_> {
    /// Tells a conversation how many bytes its `traffic` makes.
    #[inline]
    pub fn expect(&self, port: &mut Port, seat: Seat, traffic: &Traffic) {
        let Self { layout, dtype, .. } = self;
        let bytes =
            |&(span, width): &(Span, Width)| (layout.total(span) * dtype.size_at(width)).max(1) as u64;
        let step = |&(span, width): &(Span, Width)| span.blocks * layout.block_len * dtype.size_at(width) + 8;
        let in_flight = STEPS_IN_FLIGHT * traffic.incoming.iter().map(step).sum::<usize>();
        let (outgoing, incoming) = (traffic.outgoing.iter().map(bytes), traffic.incoming.iter().map(bytes));
        port.expect(seat, outgoing.sum(), incoming.sum(), in_flight as u64);
    }

    #[inline]
    pub fn scratch_bytes(&self) -> usize {
        self.program.scratch.bytes(self.dtype, self.layout.block_len)
    }

    /// The bytes of `span` in a chunk where it has these `runs`.
    #[inline]
    pub fn bytes_of(&self, span: Span, runs: Runs) -> usize {
        runs.len * runs.pieces * self.dtype.size_at(self.program.width(span))
    }

    pub fn bytes(&self, span: Span, chunk: usize) -> usize {
        self.bytes_of(span, self.layout.runs(span, chunk))
    }

    /// The offset and length in bytes of the run that continues `span` after `done` bytes.
    #[inline]
    pub fn locate(&self, span: Span, chunk: usize, runs: Runs, done: usize) -> (usize, usize) {
        let size = self.dtype.size_at(self.program.width(span));
        if let Place::Scratch(index) = span.place {
            let (register, block_len) = (&self.program.registers[index], self.layout.block_len);
            let copy = chunk % register.copies * register.plan.blocks * block_len;
            let within = (span.first - register.plan.first) * self.layout.packing(span, runs);
            let start = register.before.bytes(self.dtype, block_len) + (copy + within) * size;
            return (start + done, runs.len * runs.pieces * size - done);
        }
        let run = runs.len * size;
        let (piece, within) = if runs.pieces == 1 { (0, done) } else { (done / run, done % run) };
        ((runs.start + piece * runs.stride) * size + within, run - within)
    }

    /// The offset and length in bytes of each run of `span`.
    pub fn pieces(&self, span: Span, chunk: usize) -> impl Iterator<Item = (usize, usize)> {
        let (runs, mut done) = (self.layout.runs(span, chunk), 0);
        std::iter::from_fn(move || {
            let piece = (done < self.bytes_of(span, runs)).then(|| self.locate(span, chunk, runs, done))?;
            done += piece.1;
            Some(piece)
        })
    }
}

/// The name of a stage's span, and its peer if it has just one.
fn describe(op: &Op, turns: &Turns<'_>, ticket: &Ticket<'_>) -> (&'static str, Option<usize>) {
    let peer = |seat| Some(turns[ticket.seat(seat).0].peer);
    match *op {
        Op::Send { seat, .. } => ("send block", peer(seat)),
        Op::Receive { seat, .. } => ("receive block", peer(seat)),
        Op::Copy { .. } => ("copy block", None),
        Op::Scale { .. } => ("scale block", None),
        Op::Reduce { .. } => ("reduce block", None),
    }
}
