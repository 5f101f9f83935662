//! A plan, prepared for one node: ranks resolved to conversations, and scratch laid out.

use std::sync::OnceLock;

use arrayvec::ArrayVec;
use fanfold_core::plan::{
    self, Action, Algorithm, BLOCK_ALIGNMENT, Cut, MAX_OPERANDS, Place, Plan, Span, neighbours,
};
use fanfold_core::{DataType, Width};
use rustc_hash::FxHashMap;

use super::node::Node;
use super::turns::{PortId, Turns};
use crate::nic::Port;

/// The most bytes of a block in one chunk. On shared memory that is a slot, which stays in the cache.
/// A system call or a change of process costs as much as copying that, so then it is more.
const SHARED_BLOCK_BYTES: usize = 64 << 10;
const CROWDED_BLOCK_BYTES: usize = 128 << 10;
const NETWORK_BLOCK_BYTES: usize = 512 << 10;
/// The most bytes of all blocks in one chunk, which bounds the scratch to a few times this.
const CHUNK_BYTES: usize = 2 << 20;
const _: () = assert!(Port::LARGEST_WHOLE_BYTES <= SHARED_BLOCK_BYTES, "a sprint hands over a single chunk");
const SMALLEST_BLOCK_BYTES: usize = 1 << 10;

/// A stage whose peers are indices of conversations.
#[derive(Debug)]
pub enum Op {
    /// `stable` says whether nothing overwrites the span afterwards: out of place, and in place.
    Send {
        seat: usize,
        span: Span,
        stable: [bool; 2],
    },
    Receive {
        seat: usize,
        span: Span,
    },
    Copy {
        from: Span,
        into: Span,
    },
    /// Multiplies by the rank's scale factor.
    Scale {
        from: Span,
        into: Span,
    },
    /// `answers` is the seat of an operand to which the next stage sends the result, at the same width.
    Reduce {
        operands: Box<ArrayVec<Operand, MAX_OPERANDS>>,
        into: Span,
        answers: Option<usize>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operand {
    Local(Span),
    Incoming { seat: usize, width: Width },
}

/// At step N of the pipeline, `op` works on chunk N - `lag`. Receiving trails sending by a step, so a
/// rank has the next chunk on its way before it waits for one.
#[derive(Debug)]
pub struct Stage {
    pub lag: usize,
    pub op: Op,
}

/// The spans that go each way in one conversation.
#[derive(Debug, Default)]
pub struct Traffic {
    pub outgoing: Vec<(Span, Width)>,
    pub incoming: Vec<(Span, Width)>,
}

#[derive(Debug)]
pub struct Register {
    pub plan: plan::Register,
    /// How many chunks use it at once.
    pub copies: usize,
    /// The blocks of each width that lie before it in the scratch.
    pub before: BlockCounts,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct BlockCounts {
    element: usize,
    partial: usize,
}

impl BlockCounts {
    #[inline]
    pub fn bytes(self, dtype: DataType, block_len: usize) -> usize {
        (self.element * dtype.size() + self.partial * dtype.size_at(Width::Partial)) * block_len
    }
}

/// A plan, prepared for one node.
#[derive(Debug)]
pub struct Program {
    pub(super) cut: Cut,
    pub(super) stages: Vec<Stage>,
    pub(super) last_lag: usize,
    /// It sends each neighbour at most a block, and then takes at most one from each.
    pub(super) is_one_exchange: bool,
    /// The neighbours' ports, then those of the other ranks that the plan deals with.
    pub(super) ports: Vec<PortId>,
    pub(super) traffic: Vec<Traffic>,
    pub(super) registers: Vec<Register>,
    pub(super) scratch: BlockCounts,
    /// The most that a block holds in one chunk, when its values have this width.
    block_bytes: usize,
    block_width: Width,
}

impl Program {
    /// Prepares a plan for the rank of `node`. All ranks' plans must have passed [`plan::check`].
    pub fn custom(node: &Node, plan: Plan) -> Self {
        Self::new(node, &mut node.turns(), plan, false)
    }

    fn new(node: &Node, turns: &mut Turns<'_>, mut plan: Plan, scaled: bool) -> Self {
        let blocks = plan.cut.blocks(node.world);
        let scale = scaled.then(|| read_input_from_scratch(&mut plan, blocks));
        let plan = &plan;
        let mut seats: FxHashMap<_, _> = neighbours(node.rank, node.world).zip(0..).collect();
        let mut ports = node.neighbours.clone();
        let mut seat_of = |peer: usize| {
            *seats.entry(peer).or_insert_with(|| {
                ports.push(node.port(turns, peer));
                ports.len() - 1
            })
        };
        let planned = plan.stages.iter().map(|stage| Stage::new(stage, &mut seat_of));
        let mut stages: Vec<_> = scale.into_iter().chain(planned).collect();
        mark_stable_sends(&mut stages);
        mark_answers(plan, &mut stages);
        let (registers, scratch) = lay_out_scratch(plan, &stages);
        let block_bytes = match (node.one_host, node.planner.topology().is_crowded()) {
            (true, false) => SHARED_BLOCK_BYTES,
            (true, true) => CROWDED_BLOCK_BYTES,
            (false, _) => NETWORK_BLOCK_BYTES,
        };
        let block_bytes = block_bytes.min(CHUNK_BYTES / blocks.next_power_of_two()).max(SMALLEST_BLOCK_BYTES);
        let traffic = traffic(plan, &stages, ports.len());
        let is_one_exchange = matches!(plan.cut, Cut::Even(1) | Cut::Parts)
            && registers.is_empty()
            && !node.graph_is_sparse()
            && traffic.iter().all(|traffic| traffic.outgoing.len() == 1 && traffic.incoming.len() == 1)
            && stages.iter().take(ports.len()).all(|stage| matches!(stage.op, Op::Send { .. }))
            && stages.iter().all(|stage| stage.op.span().blocks <= 1);
        Self {
            cut: plan.cut,
            is_one_exchange,
            last_lag: stages.iter().map(|stage| stage.lag).max().unwrap_or(0),
            traffic,
            stages,
            ports,
            registers,
            scratch,
            block_bytes,
            // The plans of large worlds hold many partial results, which may be wider than elements.
            block_width: if node.graph_is_sparse() { Width::Partial } else { Width::Element },
        }
    }

    /// The most elements of a block in one chunk. It is the same on every rank.
    #[inline]
    pub(super) fn longest_block(&self, dtype: DataType) -> usize {
        (self.block_bytes >> dtype.size_at(self.block_width).ilog2()).max(BLOCK_ALIGNMENT)
    }

    #[inline]
    pub(super) fn width(&self, span: Span) -> Width {
        match span.place {
            Place::Input | Place::Output => Width::Element,
            Place::Scratch(index) => self.registers[index].plan.width,
        }
    }
}

impl Stage {
    fn new(stage: &plan::Stage, seat_of: &mut impl FnMut(usize) -> usize) -> Self {
        let op = match stage.action {
            Action::Send { to, span } => Op::Send { seat: seat_of(to), span, stable: [false; 2] },
            Action::Receive { from, span } => Op::Receive { seat: seat_of(from), span },
            Action::Copy { from, into } => Op::Copy { from, into },
            Action::Reduce { ref operands, into } => {
                let operands = operands.iter().map(|&operand| match operand {
                    plan::Operand::Local(span) => Operand::Local(span),
                    plan::Operand::Incoming { from, width } => {
                        Operand::Incoming { seat: seat_of(from), width }
                    }
                });
                Op::Reduce { operands: Box::new(operands.collect()), into, answers: None }
            }
        };
        Self { lag: stage.round + usize::from(!matches!(op, Op::Send { .. })), op }
    }
}

impl Op {
    /// The span whose length is the stage's: what it sends, or what it writes.
    #[inline]
    pub fn span(&self) -> Span {
        match *self {
            Op::Send { span, .. } | Op::Receive { span, .. } => span,
            Op::Copy { into, .. } | Op::Scale { into, .. } | Op::Reduce { into, .. } => into,
        }
    }

    fn local_spans(&self) -> Vec<Span> {
        let mut spans = vec![self.span()];
        match self {
            Op::Copy { from, .. } | Op::Scale { from, .. } => spans.push(*from),
            Op::Reduce { operands, .. } => {
                spans.extend(operands.iter().filter_map(|operand| match operand {
                    Operand::Local(span) => Some(*span),
                    Operand::Incoming { .. } => None,
                }))
            }
            Op::Send { .. } | Op::Receive { .. } => {}
        }
        spans
    }
}

/// Returns the stage that fills the register with the scaled input.
fn read_input_from_scratch(plan: &mut Plan, blocks: usize) -> Stage {
    let place = Place::Scratch(plan.scratch.len());
    plan.scratch.push(plan::Register { first: 0, blocks, width: Width::Element });
    let redirect = |span: &mut Span| {
        if span.place == Place::Input {
            span.place = place;
        }
    };
    for stage in &mut plan.stages {
        match &mut stage.action {
            Action::Send { span, .. } | Action::Copy { from: span, .. } => redirect(span),
            Action::Receive { .. } => {}
            Action::Reduce { operands, .. } => operands.iter_mut().for_each(|operand| {
                if let plan::Operand::Local(span) = operand {
                    redirect(span);
                }
            }),
        }
    }
    let from = Span { place: Place::Input, first: 0, blocks };
    Stage { lag: 0, op: Op::Scale { from, into: Span { place, ..from } } }
}

fn mark_stable_sends(stages: &mut [Stage]) {
    let blocks = stages.iter().map(|stage| stage.op.span()).map(|span| span.first + span.blocks).max();
    let mut written_later = vec![false; blocks.unwrap_or(0)];
    for stage in stages.iter_mut().rev() {
        let span = stage.op.span();
        let written_later = &mut written_later[span.first..][..span.blocks];
        match (&mut stage.op, span.place) {
            (_, Place::Scratch(_)) => {}
            (Op::Send { stable, .. }, place) => {
                let untouched = !written_later.contains(&true);
                *stable = [untouched || place == Place::Input, untouched];
            }
            // In place, this copies a block onto itself, which the pipeline skips.
            (Op::Copy { from, .. }, _) if from.place == Place::Input && from.first == span.first => {}
            _ => written_later.fill(true),
        }
    }
}

fn mark_answers(plan: &Plan, stages: &mut [Stage]) {
    for index in 1..stages.len() {
        let Stage { lag, op: Op::Send { seat, span, .. } } = stages[index] else { continue };
        let before = &mut stages[index - 1];
        let Op::Reduce { operands, into, answers } = &mut before.op else { continue };
        let is_asked = operands.contains(&Operand::Incoming { seat, width: plan.width(span.place) });
        *answers = (is_asked && before.lag == lag && *into == span).then_some(seat);
    }
}

fn lay_out_scratch(plan: &Plan, stages: &[Stage]) -> (Vec<Register>, BlockCounts) {
    let mut lags = vec![(usize::MAX, 0); plan.scratch.len()];
    for stage in stages {
        for span in stage.op.local_spans() {
            if let Place::Scratch(index) = span.place {
                lags[index] = (lags[index].0.min(stage.lag), lags[index].1.max(stage.lag));
            }
        }
    }
    let mut total = BlockCounts::default();
    let registers = plan.scratch.iter().zip(lags).map(|(&plan, (first, last))| {
        let register = Register { plan, copies: last.saturating_sub(first) + 1, before: total };
        let count = if plan.width == Width::Element { &mut total.element } else { &mut total.partial };
        *count += register.copies * plan.blocks;
        register
    });
    (registers.collect(), total)
}

fn traffic(plan: &Plan, stages: &[Stage], seats: usize) -> Vec<Traffic> {
    let mut traffic: Vec<_> = (0..seats).map(|_| Traffic::default()).collect();
    for stage in stages {
        let span = stage.op.span();
        match &stage.op {
            Op::Send { seat, .. } => traffic[*seat].outgoing.push((span, plan.width(span.place))),
            Op::Receive { seat, .. } => traffic[*seat].incoming.push((span, plan.width(span.place))),
            Op::Copy { .. } | Op::Scale { .. } => {}
            Op::Reduce { operands, .. } => {
                for operand in operands.iter() {
                    if let Operand::Incoming { seat, width } = *operand {
                        traffic[seat].incoming.push((span, width));
                    }
                }
            }
        }
    }
    traffic
}

/// The programs of the built-in algorithms, plain and scaled, each made on first use.
#[derive(Default)]
pub struct Programs([[OnceLock<ByRoot>; 2]; Algorithm::ALL.len()]);

type ByRoot = Box<[OnceLock<Box<Program>>]>;

impl Node {
    /// The plain program, if it has been made.
    #[inline(always)]
    pub(super) fn known_program(&self, algorithm: Algorithm, root: usize) -> Option<&Program> {
        self.programs.0[algorithm.index()][0].get()?.get(root)?.get().map(|program| &**program)
    }

    /// Only callers that hold the turns make programs, so none waits here for another.
    #[inline]
    pub(super) fn program(
        &self,
        turns: &mut Turns<'_>,
        algorithm: Algorithm,
        root: usize,
        scaled: bool,
    ) -> &Program {
        let by_root = &self.programs.0[algorithm.index()][usize::from(scaled)];
        let roots = || if algorithm.is_rooted() { self.world } else { 1 };
        by_root.get_or_init(|| (0..roots()).map(|_| OnceLock::new()).collect())[root].get_or_init(|| {
            Box::new(Program::new(self, turns, self.planner.plan(algorithm, self.rank, root), scaled))
        })
    }
}
