//! A collective in the general pipeline: its phases, and how it waits and ends.

use std::hash::{BuildHasher, RandomState};
use std::task::{Context, Poll};
use std::time::Duration;

use fanfold_core::memory::{Buffers, Loan};
use fanfold_core::plan::Algorithm;
use fanfold_core::reduce::Kernel;
use fanfold_core::{DataType, Error, ReduceOp, Result};
use parking_lot::Mutex;

use super::call::{Job, Memory};
use super::device::{DeviceWork, Rest};
use super::layout::Shape;
use super::mapped::{self, Mapped};
use super::node::Node;
use super::reservation::Reservation;
use super::sprint::Handover;
use super::stepper::{Arithmetic, Stepper};
use super::ticket::Ticket;
use super::turns::{PortId, Turns};
use super::wait::{Step, Wait, Work};
use crate::nic::Seat;
use crate::observe::Subject;

/// More calls than this at once are waiting for each other anyway, which dwarfs an allocation.
const SPARE_RUNS: usize = 64;

pub struct Run<'a> {
    ticket: Ticket<'a>,
    arithmetic: Arithmetic,
    /// The input and the output, once peers have been told where they are.
    loans: [Option<Loan>; 2],
    phase: Phase<'a>,
}

enum Phase<'a> {
    /// The ranks agree on the number of a private lane.
    Agreeing(Stepper<'a>, [u64; 1]),
    Mapped(Mapped),
    Device(DeviceWork<'a>),
    Stepping(Stepper<'a>),
}

/// A run on the heap. It is a `Vec` of one, since that can be reused for another lifetime.
pub struct Running<'a>(Vec<(Wait, Run<'a>)>);

/// The memory of runs that have ended.
#[derive(Default)]
pub struct Runs(Mutex<Vec<Vec<(Wait, Run<'static>)>>>);

/// An empty `Vec` with the allocation of another, which `collect` keeps when the layouts are equal.
fn recycle<A, B>(mut used: Vec<A>) -> Vec<B> {
    used.clear();
    used.into_iter().filter_map(|_| None).collect()
}

impl Runs {
    pub fn hold<'a>(&self, run: Run<'a>, timeout: Duration) -> Running<'a> {
        let mut running = self.0.lock().pop().map_or_else(|| Vec::with_capacity(1), recycle);
        running.push((Wait::new(Some(timeout)), run));
        Running(running)
    }
}

/// A run with the parts of its call.
struct Whole<'r, 'a> {
    run: &'r mut Run<'a>,
    place: &'r mut Reservation<'a>,
    job: &'r mut Job<'a>,
}

impl<'a> Running<'a> {
    pub fn poll(
        &mut self,
        place: &mut Reservation<'a>,
        job: &mut Job<'a>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<()>> {
        let (wait, run) = &mut self.0[0];
        wait.poll(&place.lane.node, &mut Whole { run, place, job }, cx)
    }

    /// Cancels the call unless it has concluded.
    pub fn end(mut self, place: &mut Reservation<'a>, job: &mut Job<'a>) {
        let ((wait, run), node) = (&mut self.0[0], &*place.lane.node);
        wait.cancel(node, &mut Whole { run, place, job });
        let spare = recycle(self.0);
        let mut spares = node.runs.0.lock();
        if spares.len() < SPARE_RUNS {
            spares.push(spare);
        }
    }
}

impl<'a> Run<'a> {
    /// Takes over from a sprint, in the same turns.
    pub fn start(
        turns: &mut Turns<'_>,
        place: &mut Reservation<'a>,
        job: &mut Job<'a>,
        arithmetic: Arithmetic,
        handover: Handover,
    ) -> Result<Self> {
        let (node, leaves_graph, mut loans) = (&*place.lane.node, place.places > 1, [None, None]);
        let (ticket, label) = (place.ticket(turns)?, job.description.to_words());
        for (port, seat) in ticket.seats() {
            match handover {
                Handover::Untouched => turns[port].describe(seat, label),
                _ => turns[port].adopt(seat, label),
            }
        }
        let phase = match (&mut job.memory, handover) {
            (Memory::Host(buffers), Handover::Barrier(stage)) => {
                loans = mapped::lend(buffers);
                barrier(turns, &ticket, stage, arithmetic)
            }
            _ if leaves_graph => agree(turns, &ticket)?,
            (Memory::Host(buffers), _)
                if job.factor.is_none() && mapped::suits(node, &job.description, buffers) =>
            {
                loans = mapped::lend(buffers);
                Phase::Mapped(Mapped::offer(turns, &ticket, buffers))
            }
            (_, Handover::Stage(stage)) => step_through(turns, &ticket, job, stage, arithmetic),
            _ => step_through(turns, &ticket, job, 0, arithmetic),
        };
        Ok(Self { ticket, arithmetic, loans, phase })
    }
}

fn step_through<'a>(
    turns: &mut Turns<'_>,
    ticket: &Ticket<'a>,
    job: &Job<'a>,
    stage: usize,
    arithmetic: Arithmetic,
) -> Phase<'a> {
    if let Memory::Device(_) = job.memory {
        return Phase::Device(DeviceWork::new());
    }
    let program = job.program(&ticket.lane.node, turns);
    Phase::Stepping(Stepper::start(turns, ticket, (program, stage), job.shape, arithmetic))
}

/// Ends a call whose ranks have worked on each other's memory.
fn barrier<'a>(
    turns: &mut Turns<'_>,
    ticket: &Ticket<'a>,
    stage: usize,
    arithmetic: Arithmetic,
) -> Phase<'a> {
    let program = ticket.lane.node.program(turns, Algorithm::Barrier, 0, false);
    Phase::Stepping(Stepper::start(turns, ticket, (program, stage), Shape::whole(0), arithmetic))
}

fn agree<'a>(turns: &mut Turns<'_>, ticket: &Ticket<'a>) -> Result<Phase<'a>> {
    let node: &'a Node = &ticket.lane.node;
    let program = node.program(turns, Algorithm::AllReduceExchange, 0, false);
    let kernel = Kernel::new(DataType::U64, ReduceOp::BitXor, node.world)?;
    let arithmetic = Arithmetic { dtype: DataType::U64, kernel, factor: 0 };
    let stepper = Stepper::start(turns, ticket, (program, 0), Shape::whole(1), arithmetic);
    Ok(Phase::Agreeing(stepper, [RandomState::new().hash_one(node.rank)]))
}

impl Work for Whole<'_, '_> {
    type Output = ();

    #[inline]
    fn advance(&mut self, turns: &mut Turns<'_>) -> Result<Step<()>> {
        let (Run { ticket, arithmetic, loans, phase }, job) = (&mut *self.run, &mut *self.job);
        *phase = match (&mut *phase, &mut job.memory) {
            (Phase::Stepping(stepper), Memory::Host(buffers)) => {
                return Ok(stepper.advance(turns, ticket, buffers, loans));
            }
            (Phase::Stepping(stepper), _) => {
                return Ok(stepper.advance(turns, ticket, &mut { Buffers::NONE }, loans));
            }
            (Phase::Agreeing(stepper, number), _) => {
                let step =
                    stepper.advance(turns, ticket, &mut Buffers::in_place((&mut number[..]).into()), loans);
                let Step::Done(()) = step else { return Ok(step) };
                ticket.end(turns);
                *ticket = self.place.ticket(turns)?;
                let ports = &job.program(&ticket.lane.node, turns).ports;
                ticket.widen(turns, ports, number[0])?;
                ticket
                    .seats()
                    .for_each(|(port, seat)| turns[port].describe(seat, job.description.to_words()));
                step_through(turns, ticket, job, 0, *arithmetic)
            }
            (Phase::Mapped(mapped), Memory::Host(buffers)) => {
                match mapped.advance(turns, ticket, buffers, &job.description, *arithmetic)? {
                    Step::Done(true) => barrier(turns, ticket, 0, *arithmetic),
                    Step::Done(false) => step_through(turns, ticket, job, 0, *arithmetic),
                    Step::Moved(bytes) => return Ok(Step::Moved(bytes)),
                    Step::Stuck => return Ok(Step::Stuck),
                }
            }
            (Phase::Device(work), _) => match work.advance(turns, ticket, job)? {
                Step::Done(Rest::Barrier) => barrier(turns, ticket, 0, *arithmetic),
                Step::Done(Rest::Nothing) => return Ok(Step::Done(())),
                Step::Moved(bytes) => return Ok(Step::Moved(bytes)),
                Step::Stuck => return Ok(Step::Stuck),
            },
            (Phase::Mapped(_), _) => unreachable!("a phase is chosen by the job's memory"),
        };
        Ok(Step::Moved(0))
    }

    fn seats(&self) -> impl Iterator<Item = (PortId, Seat)> {
        self.run.ticket.seats()
    }

    fn subject(&self, _: &Turns<'_>) -> Option<Subject> {
        Some(self.place.subject(self.job.description.to_words()))
    }

    fn review(&mut self, turns: &mut Turns<'_>, wait: &mut Wait, stuck: bool) -> Result<()> {
        self.run.ticket.review(turns, wait, stuck)
    }

    fn listen(&mut self, turns: &mut Turns<'_>, wait: &mut Wait, cx: &mut Context<'_>) {
        self.run.ticket.listen(turns, wait);
        if let Phase::Device(work) = &mut self.run.phase {
            work.listen(cx);
        }
    }

    fn conclude(&mut self, turns: &mut Turns<'_>, failure: Option<&Error>) {
        match (failure, &mut self.job.memory) {
            (Some(cause), _) => self.run.ticket.fail(turns, cause, &self.run.loans),
            (None, memory) => {
                self.run.ticket.end(turns);
                if let Memory::Device(buffers) = memory {
                    buffers.settle();
                }
            }
        }
        self.run.loans = [None, None];
    }
}
