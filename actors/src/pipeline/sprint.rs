//! Runs a small call from start to end in one turn, with none of the pipeline's bookkeeping.
//!
//! The whole budget of such a call is some tens of nanoseconds. It runs the same program and sends the
//! same frames as the [`Stepper`](super::stepper::Stepper), and hands over to that between two stages
//! as soon as anything is out of the ordinary, a long wait included.

use std::time::Instant;

use fanfold_core::memory::{Buffers, Side};
use fanfold_core::plan::{Algorithm, MAX_OPERANDS, Place, Span};
use fanfold_core::reduce::{Kernel, Source};
use fanfold_core::{Description, View, ViewMut, Width};

use super::call::{Job, Memory, Recipe};
use super::layout::Blocks;
use super::lockstep::Lockstep;
use super::manner::Spin;
use super::mapped::{self, Offers};
use super::node::Node;
use super::program::{Op, Operand, Program};
use super::reservation::Reservation;
use super::stepper::Arithmetic;
use super::turns::Turns;
use crate::nic::{Address, Kind, Label, Payload, Port, Queue};

/// The work of a mapped call on a buffer or part of this size is a poll's worth.
const MOST_MAPPED_BYTES: usize = 512 << 10;

/// How far a call got.
#[derive(Clone, Copy)]
pub enum Handover {
    Untouched,
    /// Up to this stage of its program, or to some of the offers of a mapped call.
    Stage(usize),
    /// Up to this stage of the barrier that ends a mapped call.
    Barrier(usize),
}

struct Sprint<'s> {
    /// Those of the neighbours, in order.
    ports: &'s mut [Port],
    address: Address,
    label: Label,
    spin: Spin<'s>,
    /// Only for shared memory.
    lockstep: Option<&'s Lockstep>,
    timed_since: Option<Instant>,
}

/// Where the blocks are. Each has `count` elements in `bytes`.
#[derive(Clone, Copy)]
struct Data<'a> {
    input: View<'a>,
    output: ViewMut<'a>,
    /// The bytes between the blocks of the input and of the output: none if it holds just one.
    strides: [usize; 2],
    count: usize,
    bytes: usize,
}

/// Whether a block of so many `bytes` goes in one frame, as a copy.
#[inline(always)]
pub fn is_small(bytes: usize, buffers: &Buffers<'_>) -> bool {
    bytes < Payload::LEAST_LENT_BYTES
        || bytes <= Port::LARGEST_WHOLE_BYTES && buffers.heap_offset(Side::Input).is_none()
}

#[inline(always)]
pub fn run(turns: &mut Turns<'_>, place: &mut Reservation<'_>, job: &mut Job<'_>) -> Result<(), Handover> {
    let (lane, node) = (place.lane, &*place.lane.node);
    let (Some(nic), Memory::Host(buffers), None) = (turns.only_nic(), &mut job.memory, job.factor) else {
        return Err(Handover::Untouched);
    };
    let (count, bytes) = (job.shape.count, job.shape.count * job.dtype.size());
    let is_mapped = mapped::suits(node, &job.description, buffers);
    let program = match job.recipe {
        _ if is_mapped => node.known_program(Algorithm::Barrier, 0),
        Recipe::Algorithm(algorithm) => node.known_program(algorithm, job.description.root as usize),
        Recipe::Program(program) => Some(program),
    };
    let stride = |blocks| match blocks {
        Blocks::All => Some(bytes),
        Blocks::Own(_) => Some(0),
        Blocks::Varied(_) => None,
    };
    let kernel = Kernel::find(job.dtype, job.description.op, node.world);
    let (Some(program), Some(kernel), Some(input_stride), Some(output_stride)) =
        (program, kernel, stride(job.shape.input), stride(job.shape.output))
    else {
        return Err(Handover::Untouched);
    };
    let is_small = if is_mapped { bytes <= MOST_MAPPED_BYTES } else { is_small(bytes, buffers) };
    let (id, is_open) = (lane.channel(Queue::Collectives), nic.ended().is_none());
    let ports = &mut nic.ports[..node.neighbours.len()];
    if !(is_small && is_open && program.is_one_exchange && place.is_next()) {
        return Err(Handover::Untouched);
    }
    for port in &mut *ports {
        if !port.begin_whole(id) {
            return Err(Handover::Untouched);
        }
    }

    let (address, label) = (Address::of(id), job.description.to_words());
    let mut sprint = Sprint {
        ports,
        address,
        label,
        spin: node.manner.spin(),
        lockstep: node.one_host.then_some(&node.lockstep),
        timed_since: None,
    };
    if is_mapped {
        sprint.mapped(node, &job.description, buffers, kernel).ok_or(Handover::Stage(0))?;
    }
    let ((input, output), strides) = (buffers.views(), [input_stride, output_stride]);
    let outcome = sprint.stages(program, Data { input, output, strides, count, bytes }, kernel);
    let mut is_flushed = true;
    for index in 0..node.neighbours.len() {
        nic.flush(index);
        is_flushed &= nic.ports[index].is_flushed();
    }
    match outcome {
        Ok(()) if is_flushed => {
            node.recorder.finished(place.subject(label));
            place.pass();
            Ok(())
        }
        outcome => {
            let stage = outcome.err().unwrap_or(program.stages.len());
            Err(if is_mapped { Handover::Barrier(stage) } else { Handover::Stage(stage) })
        }
    }
}

impl<'a> Data<'a> {
    #[inline(always)]
    fn target(&self, span: Span) -> ViewMut<'a> {
        self.output.part(span.first * self.strides[1], span.blocks * self.bytes)
    }

    #[inline(always)]
    fn source(&self, span: Span) -> View<'a> {
        match span.place {
            Place::Input => self.input.part(span.first * self.strides[0], span.blocks * self.bytes),
            _ => *self.target(span),
        }
    }
}

impl Sprint<'_> {
    /// Runs all the stages, or fails with the index of the first that is left.
    #[inline(always)]
    fn stages(&mut self, program: &Program, data: Data<'_>, kernel: Kernel) -> Result<(), usize> {
        let (sends, others) = program.stages.split_at(self.ports.len());
        for (index, stage) in sends.iter().enumerate() {
            let Op::Send { seat, span, .. } = stage.op else { return Err(index) };
            let bytes = Payload::or_signal(data.source(span));
            if !self.ports[seat].send_whole(self.address, Kind::Paid, self.label, bytes) {
                return Err(index);
            }
        }
        self.turn_round();
        for (index, stage) in others.iter().enumerate() {
            let is_done = match stage.op {
                Op::Reduce { ref operands, into, .. } => {
                    self.reduce(operands, data, data.target(into), kernel)
                }
                Op::Receive { seat, span } => self.receive(seat, data.target(span)),
                Op::Copy { from, into } => {
                    data.target(into).write(data.source(from));
                    true
                }
                Op::Send { .. } | Op::Scale { .. } => false,
            };
            if !is_done {
                return Err(sends.len() + index);
            }
        }
        Ok(())
    }

    /// Goes from sending to receiving. A flush waits for its cache line, so it follows all the sends.
    #[inline(always)]
    fn turn_round(&mut self) {
        self.timed_since = self.lockstep.and_then(Lockstep::hold_back);
        for port in &mut *self.ports {
            port.flush();
        }
    }

    #[inline(always)]
    fn arrives(&mut self, seat: usize, kind: Kind, len: usize) -> bool {
        let found = self.ports[seat].await_whole(
            self.address,
            kind,
            #[inline(always)]
            || self.spin.again(),
        );
        if let (Some(since), Some(lockstep)) = (self.timed_since.take(), self.lockstep) {
            lockstep.answered(since);
        }
        found == Some((self.label, len))
    }

    #[inline(always)]
    fn receive(&mut self, seat: usize, target: ViewMut<'_>) -> bool {
        let len = target.len().max(1);
        let has_arrived = self.arrives(seat, Kind::Paid, len);
        if has_arrived {
            if !target.is_empty() {
                target.write(self.ports[seat].whole());
            }
            self.ports[seat].take_whole(len);
        }
        has_arrived
    }

    #[inline(always)]
    fn reduce(&mut self, operands: &[Operand], data: Data<'_>, target: ViewMut<'_>, kernel: Kernel) -> bool {
        let len = target.len().max(1);
        for operand in operands {
            if matches!(*operand, Operand::Incoming { seat, .. } if !self.arrives(seat, Kind::Paid, len)) {
                return false;
            }
        }
        match operands {
            _ if target.is_empty() => {}
            [first, second] => kernel.reduce(
                data.count,
                &[self.source(first, data), self.source(second, data)],
                &[target],
                Width::Element,
            ),
            _ => {
                let sources: arrayvec::ArrayVec<_, MAX_OPERANDS> =
                    operands.iter().map(|operand| self.source(operand, data)).collect();
                kernel.reduce(data.count, &sources, &[target], Width::Element);
            }
        }
        for operand in operands {
            if let Operand::Incoming { seat, .. } = *operand {
                self.ports[seat].take_whole(len);
            }
        }
        true
    }

    #[inline(always)]
    fn source<'v>(&'v self, operand: &Operand, data: Data<'v>) -> Source<'v> {
        let bytes = match *operand {
            Operand::Local(span) => data.source(span),
            Operand::Incoming { seat, .. } => self.ports[seat].whole(),
        };
        Source { bytes, width: Width::Element }
    }

    /// Exchanges offers and does the rank's share. The buffers need no loan before the turn ends.
    #[inline(never)]
    fn mapped(
        &mut self,
        node: &Node,
        call: &Description,
        buffers: &mut Buffers<'_>,
        kernel: Kernel,
    ) -> Option<()> {
        let own = mapped::offsets(buffers);
        let send = |port: &mut Port| port.send_whole(self.address, Kind::Offer, self.label, own[..].into());
        let is_sent = self.ports.iter_mut().all(send);
        self.turn_round();
        let mut offers = Offers::default();
        for seat in 0..self.ports.len() {
            if !(is_sent && self.arrives(seat, Kind::Offer, size_of_val(&own))) {
                return None;
            }
            let port = &mut self.ports[seat];
            let offer = &mut offers[port.peer];
            ViewMut::from(&mut offer[..]).write(port.whole());
            port.take_whole(0);
            port.passed.offer = Some(*offer);
        }
        let (share, arithmetic) =
            (mapped::share(node, call), Arithmetic { dtype: call.dtype, kernel, factor: 0 });
        // SAFETY: each peer's offer was the last frame taken from it, so none has closed the lane since.
        unsafe {
            mapped::work(
                self.ports,
                &offers,
                buffers,
                (&share, call.kind.reduces()),
                arithmetic,
                0..share.len,
            )
        }
        .ok()
    }
}
