//! One collective call, from its first poll to its end.
//!
//! The future is small, because it is moved about before its first poll. A call that does not end in a
//! [sprint](super::sprint) keeps the rest of its state in a [`Run`], whose memory the node recycles.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use fanfold_core::memory::{Buffers, Side};
use fanfold_core::plan::Algorithm;
use fanfold_core::reduce::Kernel;
use fanfold_core::{Collective, DataType, Description, Element, Error, ReduceOp, Result};

use super::device::DeviceBuffers;
use super::lane::Lane;
use super::layout::Shape;
use super::mapped;
use super::node::Node;
use super::program::Program;
use super::reservation::Reservation;
use super::run::{Run, Running};
use super::sprint::{self, Handover};
use super::stepper::{self, Arithmetic, QUOTA_BYTES};
use super::turns::Turns;
use crate::observe::{self, Activity, Span};

/// The memory that a call works on.
pub enum Memory<'a> {
    /// Slices or host buffers.
    Host(Buffers<'a>),
    /// Device buffers, on one side or both.
    Device(Box<DeviceBuffers<'a>>),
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
    /// The rank's scale factor, repeated to fill the word.
    pub factor: Option<u64>,
    /// The plan.
    pub recipe: Recipe<'a>,
    /// Where the plan's blocks are.
    pub shape: Shape<'a>,
    /// The data.
    pub memory: Memory<'a>,
}

impl<'a> Job<'a> {
    /// The job of a built-in collective.
    #[inline(always)]
    pub fn new(node: &Node, description: Description, shape: Shape<'a>, memory: Memory<'a>) -> Self {
        let recipe = Recipe::Algorithm(node.planner.choose(&description));
        Self { description, dtype: description.dtype, factor: None, recipe, shape, memory }
    }

    /// What [`Reservation::new`] must be told.
    #[inline(always)]
    pub fn leaves_graph(&self, node: &Node) -> bool {
        match self.recipe {
            Recipe::Algorithm(algorithm) => algorithm.leaves_graph(node.world),
            Recipe::Program(_) => node.graph_is_sparse(),
        }
    }

    pub(super) fn arithmetic(&self, node: &Node) -> Result<Arithmetic> {
        if self.factor.is_some() && matches!(self.recipe, Recipe::Program(_)) {
            let problem = "a custom collective cannot be scaled: scale its input first".into();
            return Err(Error::Unsupported { problem });
        }
        let kernel = Kernel::new(self.dtype, self.description.op, node.world)?;
        Ok(Arithmetic { dtype: self.dtype, kernel, factor: self.factor.unwrap_or(0) })
    }

    pub(super) fn program(&self, node: &'a Node, turns: &mut Turns<'_>) -> &'a Program {
        match self.recipe {
            Recipe::Algorithm(algorithm) => {
                node.program(turns, algorithm, self.description.root as usize, self.factor.is_some())
            }
            Recipe::Program(program) => program,
        }
    }
}

/// A collective call. Dropping it before it has finished closes its lane.
pub struct Call<'a> {
    place: Reservation<'a>,
    job: Job<'a>,
    timeout: &'a Duration,
    state: State<'a>,
}

enum State<'a> {
    New,
    /// So many bytes of the input have been multiplied where they are.
    Scaling(usize),
    Refused(Box<Error>),
    Running(Running<'a>, Span),
    Finished,
}

impl<'a> Call<'a> {
    /// A call that runs `job` in the place reserved for it.
    #[inline(always)]
    pub fn new(place: Reservation<'a>, job: Job<'a>, timeout: &'a Duration) -> Self {
        Self { place, job, timeout, state: State::New }
    }

    /// A call with invalid arguments, which resolves to `cause`.
    ///
    /// Inlining it lets the compiler build every call where it will stay, instead of copying it there.
    #[inline(always)]
    pub fn refused(lane: &'a Lane, cause: Error) -> Self {
        let (place, state) =
            (Reservation::spent(lane), State::Refused(Reservation::refuse_next(lane, cause)));
        let nothing = Description::new(Collective::Barrier, DataType::U8, 0);
        let job = Job::new(&lane.node, nothing, Shape::whole(0), Memory::Host(Buffers::NONE));
        Self { place, job, timeout: &Duration::ZERO, state }
    }

    /// Sets the operator, unless the call has been polled.
    #[inline]
    pub fn set_op(&mut self, op: ReduceOp) {
        if let State::New = self.state {
            self.job.description.op = op;
        }
    }

    /// Has this rank's input multiplied by `factor`, unless the call has been polled.
    pub fn set_factor<T: Element>(&mut self, factor: T) {
        if let State::New = self.state {
            self.job.factor = Some(bytemuck::pod_read_unaligned(&bytemuck::bytes_of(&[factor; 8])[..8]));
        }
    }

    /// Returns whether the call has finished. Otherwise it is running, or has failed.
    #[inline(always)]
    fn start(&mut self) -> bool {
        if self.job.factor.is_some() && !self.scale_in_place() {
            return false;
        }
        if observe::is_on() { self.start_in_span() } else { self.start_bare() }
    }

    /// Multiplies some more of an input that the call overwrites anyway, and returns whether it may start.
    /// It then needs no scratch, and can sprint or be mapped. Large slices would only gain a pass.
    #[cold]
    fn scale_in_place(&mut self) -> bool {
        let Job { description, dtype, factor, recipe, memory, .. } = &mut self.job;
        let (Memory::Host(buffers), Recipe::Algorithm(_), Some(by)) = (memory, recipe, *factor) else {
            return true;
        };
        let len = buffers.len(Side::Input);
        let gains =
            sprint::is_small(len, buffers) || mapped::suits(&self.place.lane.node, description, buffers);
        // A call that is going to be refused leaves its input alone.
        let overwrites = description.kind == Collective::AllReduce && description.op.check(*dtype).is_ok();
        if !(gains && overwrites && buffers.is_in_place()) {
            return true;
        }
        let done = if let State::Scaling(done) = self.state { done } else { 0 };
        let piece = buffers.views().1.part(done, QUOTA_BYTES.min(len - done));
        let done = done + stepper::scale(*dtype, by, *piece, piece);
        factor.take_if(|_| done == len);
        self.state = State::Scaling(done);
        done == len
    }

    #[cold]
    #[inline(never)]
    fn start_in_span(&mut self) -> bool {
        let (lane, Job { description, dtype, shape, .. }) = (self.place.lane, &self.job);
        let mut span = Span::start(|| {
            let activity = Activity::call(description.kind.name()).on(&lane.node).lane(lane.id);
            activity.bytes(shape.count * dtype.size())
        });
        let has_finished = span.within(|| self.start_bare());
        match &mut self.state {
            State::Running(_, own) => *own = span,
            State::Refused(cause) => span.end(Some(cause)),
            State::New | State::Scaling(_) | State::Finished => span.end(None),
        }
        has_finished
    }

    #[inline(never)]
    fn start_bare(&mut self) -> bool {
        let node = &*self.place.lane.node;
        let mut turns = node.turns();
        let handover = match sprint::run(&mut turns, &mut self.place, &mut self.job) {
            Ok(()) => return true,
            Err(handover) => handover,
        };
        self.hand_over(turns, handover);
        false
    }

    #[inline(never)]
    fn hand_over(&mut self, mut turns: Turns<'_>, handover: Handover) {
        let node = &*self.place.lane.node;
        self.state = match self.job.arithmetic(node) {
            Ok(arithmetic) => {
                let run = Run::start(&mut turns, &mut self.place, &mut self.job, arithmetic, handover);
                run.map_or_else(
                    |cause| State::Refused(Box::new(cause)),
                    |run| State::Running(node.runs.hold(run, *self.timeout), Span::default()),
                )
            }
            Err(cause) => {
                drop(turns);
                State::Refused(Box::new(self.place.refuse(cause)))
            }
        };
    }

    #[inline(never)]
    fn go_on(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let outcome = match &mut self.state {
            State::Running(running, span) => {
                std::task::ready!(span.poll(|| running.poll(&mut self.place, &mut self.job, cx)))
            }
            State::Scaling(_) => {
                cx.waker().wake_by_ref();
                return Poll::Pending;
            }
            State::Refused(cause) => Err(Error::clone(cause)),
            State::New | State::Finished => Err(Error::Finished),
        };
        self.finish();
        Poll::Ready(outcome)
    }

    #[inline(never)]
    fn finish(&mut self) {
        if let State::Running(running, _span) = std::mem::replace(&mut self.state, State::Finished) {
            running.end(&mut self.place, &mut self.job);
        }
    }
}

impl Future for Call<'_> {
    type Output = Result<()>;

    #[inline(always)]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let call = self.get_mut();
        if matches!(call.state, State::New | State::Scaling(_)) && call.start() {
            // Assigning would first look for something to drop.
            std::mem::forget(std::mem::replace(&mut call.state, State::Finished));
            return Poll::Ready(Ok(()));
        }
        call.go_on(cx)
    }
}

impl Drop for Call<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if let State::Running(..) = self.state {
            self.finish();
        }
    }
}
