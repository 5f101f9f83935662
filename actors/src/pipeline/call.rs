//! One collective call, from its first poll to its end.

use std::hash::{BuildHasher, RandomState};
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use fanfold_core::memory::{Buffers, Loan};
use fanfold_core::plan::Algorithm;
use fanfold_core::reduce::Kernel;
use fanfold_core::{DataType, Description, Element, Error, ReduceOp, Result};

use super::layout::Shape;
use super::mapped::{DeviceWork, Mapped};
use super::node::{Lane, Node};
use super::program::Program;
use super::stepper::{Arithmetic, Stepper};
use super::ticket::{Rare, Reservation};
use super::turns::Turns;
use super::wait::{Step, Wait, Work};
use crate::gpu::DeviceRegion;

/// The memory that a call works on.
pub enum Memory<'a> {
    /// Slices or host buffers.
    Host(Buffers<'a>),
    /// The input and the output on a GPU.
    Device([DeviceRegion; 2]),
}

/// Where a call's plan comes from.
#[derive(Clone, Copy)]
pub enum Recipe<'a> {
    /// A built-in algorithm, with the root of the call's description.
    Algorithm(Algorithm),
    /// A plan of the caller's own.
    Program(&'a Program),
}

/// What a call does.
pub struct Job<'a> {
    /// What the ranks compare.
    pub description: Description,
    /// The type of the elements in memory.
    pub dtype: DataType,
    /// The plan.
    pub recipe: Recipe<'a>,
    /// Where the plan's blocks are.
    pub shape: Shape<'a>,
    /// The data.
    pub memory: Memory<'a>,
}

impl<'a> Job<'a> {
    /// The job of a built-in collective.
    #[inline]
    pub fn new(node: &Node, description: Description, shape: Shape<'a>, memory: Memory<'a>) -> Self {
        let recipe = Recipe::Algorithm(node.planner.choose(&description));
        Self { description, dtype: description.dtype, recipe, shape, memory }
    }

    /// What [`Reservation::new`] must be told.
    #[inline]
    pub fn leaves_graph(&self, node: &Node) -> bool {
        match self.recipe {
            Recipe::Algorithm(algorithm) => algorithm.leaves_graph(node.world),
            Recipe::Program(_) => node.graph_is_sparse(),
        }
    }
}

/// A collective call. Dropping it before it has finished closes its lane.
pub struct Call<'a> {
    wait: Wait,
    run: Run<'a>,
}

struct Run<'a> {
    place: Reservation<'a>,
    job: Job<'a>,
    factor: Option<u64>,
    /// The input and the output, once peers have been told where they are.
    loans: [Option<Loan>; 2],
    phase: Phase<'a>,
}

enum Phase<'a> {
    New,
    /// The ranks agree on the number of a private lane.
    Agreeing(Stepper<'a>, Box<[u64; 1]>),
    Mapped(Mapped),
    Device(DeviceWork<'a>),
    Stepping(Stepper<'a>),
}

impl<'a> Call<'a> {
    /// A call that runs `job` in the place reserved for it.
    #[inline]
    pub fn new(place: Reservation<'a>, job: Job<'a>, timeout: Duration) -> Self {
        let run = Run { place, job, factor: None, loans: [None, None], phase: Phase::New };
        Self { wait: Wait::new(Some(timeout)), run }
    }

    /// A call with invalid arguments, which resolves to `cause`.
    #[cold]
    pub fn refused(lane: &'a Lane, cause: Error) -> Self {
        let mut place = Reservation::new(lane, false);
        place.refuse(cause);
        let nothing = Description::new(fanfold_core::Collective::Barrier, DataType::U8, 0);
        Self::new(
            place,
            Job::new(&lane.node, nothing, Shape::whole(0), Memory::Host(Buffers::NONE)),
            Duration::ZERO,
        )
    }

    /// Sets the operator, unless the call has been polled.
    #[inline]
    pub fn set_op(&mut self, op: ReduceOp) {
        if let Phase::New = self.run.phase {
            self.run.job.description.op = op;
        }
    }

    /// Has this rank's input multiplied by `factor`, unless the call has been polled.
    pub fn set_factor<T: Element>(&mut self, factor: T) {
        if let Phase::New = self.run.phase {
            self.run.factor = Some(bytemuck::pod_read_unaligned(&bytemuck::bytes_of(&[factor; 8])[..8]));
        }
    }
}

impl Future for Call<'_> {
    type Output = Result<()>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let Self { wait, run } = self.get_mut();
        wait.poll(run.node(), run, cx)
    }
}

impl Drop for Call<'_> {
    #[inline]
    fn drop(&mut self) {
        self.wait.cancel(self.run.node(), &mut self.run);
    }
}

impl<'a> Run<'a> {
    #[inline]
    fn node(&self) -> &'a Node {
        &self.place.ticket.lane.node
    }

    #[inline]
    fn arithmetic(&self) -> Result<Arithmetic> {
        let kernel = Kernel::new(self.job.dtype, self.job.description.op, self.node().world)?;
        Ok(Arithmetic { dtype: self.job.dtype, kernel, factor: self.factor.unwrap_or(0) })
    }

    #[inline]
    fn start(&mut self, turns: &mut Turns<'_>) -> Result<()> {
        if let Some(Rare::Failed(cause)) = self.place.rare.as_deref() {
            return Err(cause.clone());
        }
        if self.factor.is_some() && matches!(self.job.recipe, Recipe::Program(_)) {
            let problem = "a custom collective cannot be scaled: scale its input first".into();
            return Err(self.place.refuse_in(turns, Error::Unsupported { problem }));
        }
        let arithmetic = self.arithmetic().map_err(|cause| self.place.refuse_in(turns, cause))?;
        let (node, ticket, description) = (self.node(), &self.place.ticket, &self.job.description);
        ticket.describe(turns, description.to_words());
        match &self.job.memory {
            Memory::Device(regions) => {
                let supported = DeviceWork::check(node, description, self.factor.is_some());
                self.phase = Phase::Device(supported.map(|()| DeviceWork::offer(turns, ticket, regions))?);
            }
            Memory::Host(_) if self.place.rare.is_some() => self.agree(turns)?,
            Memory::Host(buffers) if self.factor.is_none() && Mapped::suits(node, description, buffers) => {
                self.phase = Phase::Mapped(Mapped::offer(turns, ticket, buffers, &mut self.loans));
            }
            Memory::Host(_) => self.step_through(turns, arithmetic),
        }
        Ok(())
    }

    #[inline]
    fn program(&self, turns: &mut Turns<'_>) -> &'a Program {
        match self.job.recipe {
            Recipe::Algorithm(algorithm) => self.node().program(
                turns,
                algorithm,
                self.job.description.root as usize,
                self.factor.is_some(),
            ),
            Recipe::Program(program) => program,
        }
    }

    #[inline]
    fn step_through(&mut self, turns: &mut Turns<'_>, arithmetic: Arithmetic) {
        let program = self.program(turns);
        self.phase =
            Phase::Stepping(Stepper::start(turns, &self.place.ticket, program, self.job.shape, arithmetic));
    }

    #[cold]
    fn agree(&mut self, turns: &mut Turns<'_>) -> Result<()> {
        let node = self.node();
        let program = node.program(turns, Algorithm::AllReduceExchange, 0, false);
        let kernel = Kernel::new(DataType::U64, ReduceOp::BitXor, node.world)?;
        let arithmetic = Arithmetic { dtype: DataType::U64, kernel, factor: 0 };
        let stepper = Stepper::start(turns, &self.place.ticket, program, Shape::whole(1), arithmetic);
        self.phase = Phase::Agreeing(stepper, Box::new([RandomState::new().hash_one(node.rank)]));
        Ok(())
    }

    #[cold]
    fn leave_graph(&mut self, turns: &mut Turns<'_>, private: u64) -> Result<()> {
        self.place.ticket.end(turns);
        if let Some(Rare::SecondTicket(second)) = self.place.rare.take().map(|rare| *rare) {
            self.place.ticket = second;
        }
        let ports = &self.program(turns).ports;
        self.place.ticket.widen(turns, ports, private)?;
        self.place.ticket.describe(turns, self.job.description.to_words());
        self.arithmetic().map(|arithmetic| self.step_through(turns, arithmetic))
    }

    /// The phases that most calls do not have.
    #[inline(never)]
    fn advance_prelude(&mut self, turns: &mut Turns<'_>) -> Result<Step<()>> {
        let (node, arithmetic) = (self.node(), self.arithmetic()?);
        let ticket = &self.place.ticket;
        let barrier = |turns: &mut Turns<'_>| {
            let program = node.program(turns, Algorithm::Barrier, 0, false);
            Stepper::start(turns, ticket, program, Shape::whole(0), arithmetic)
        };
        match (&mut self.phase, &mut self.job.memory) {
            (Phase::Agreeing(stepper, number), _) => {
                let mut buffers = Buffers::in_place((&mut number[..]).into());
                match stepper.advance(turns, ticket, &mut buffers, &mut self.loans) {
                    Step::Done(()) => {
                        let private = number[0];
                        self.leave_graph(turns, private)?;
                    }
                    step => return Ok(step),
                }
            }
            (Phase::Mapped(mapped), Memory::Host(buffers)) => {
                match mapped.advance(turns, ticket, buffers, arithmetic)? {
                    Step::Done(true) => self.phase = Phase::Stepping(barrier(turns)),
                    Step::Done(false) => self.step_through(turns, arithmetic),
                    Step::Moved(bytes) => return Ok(Step::Moved(bytes)),
                    Step::Stuck => return Ok(Step::Stuck),
                }
            }
            (Phase::Device(work), Memory::Device(regions)) => {
                return work.advance(turns, ticket, regions, &self.job.description, barrier);
            }
            _ => {}
        }
        Ok(Step::Moved(0))
    }
}

impl Work for Run<'_> {
    type Output = ();

    #[inline]
    fn advance(&mut self, turns: &mut Turns<'_>) -> Result<Step<()>> {
        if let Phase::New = self.phase {
            self.start(turns)?;
        }
        match (&mut self.phase, &mut self.job.memory) {
            (Phase::Stepping(stepper), Memory::Host(buffers)) => {
                Ok(stepper.advance(turns, &self.place.ticket, buffers, &mut self.loans))
            }
            _ => self.advance_prelude(turns),
        }
    }

    fn review(&mut self, turns: &mut Turns<'_>, wait: &mut Wait, stuck: bool) -> Result<()> {
        self.place.ticket.review(turns, wait, stuck)
    }

    fn listen(&mut self, turns: &mut Turns<'_>, wait: &mut Wait, cx: &mut Context<'_>) {
        self.place.ticket.listen(turns, wait);
        if let Phase::Device(work) = &mut self.phase {
            work.listen(cx);
        }
    }

    #[inline]
    fn conclude(&mut self, turns: &mut Turns<'_>, _: &mut Wait, failure: Option<&Error>) {
        match failure {
            None => self.place.ticket.end(turns),
            Some(cause) => self.place.fail(turns, cause, &self.loans),
        }
        self.loans = [None, None];
    }
}
