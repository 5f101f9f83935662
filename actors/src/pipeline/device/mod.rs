//! Calls on device memory.
//!
//! A collective first finds a [path](paths) to each peer. If all ranks can reach each other's memory,
//! each does its [share](shared) straight on it. Otherwise the [stepper] runs the same program as a host
//! rank would, with each block going through its pair's [conduit].
//!
//! Ranks speak of device memory in [notes](note), which a host rank never reads. To a host rank, and to
//! any other that cannot reach its memory, a device rank sends exactly the bytes that a host rank would.

mod buffers;
mod conduit;
mod inbox;
mod launches;
mod note;
mod outbox;
mod paths;
mod shared;
mod staged;
mod stepper;

use std::task::Context;

use fanfold_core::Result;

pub use self::buffers::DeviceBuffers;
pub use self::inbox::Inbox;
use self::launches::Launches;
pub(super) use self::note::{Lent, PROCESS, Whereabouts};
pub(super) use self::outbox::Outbox;
use self::paths::Paths;
pub(super) use self::paths::{Fallback, log_fallback};
use self::stepper::DeviceStepper;
use super::call::{Job, Memory};
use super::ticket::Ticket;
use super::turns::Turns;
use super::wait::Step;

/// A collective on device memory.
pub(super) struct DeviceWork<'a> {
    launches: Launches,
    phase: Phase<'a>,
}

enum Phase<'a> {
    New,
    Probing(Paths),
    Sharing,
    Stepping(Box<DeviceStepper<'a>>),
}

/// What is left to do once a [`DeviceWork`] is done.
pub(super) enum Rest {
    Nothing,
    /// Other ranks may still be at work on this one's memory.
    Barrier,
}

impl<'a> DeviceWork<'a> {
    pub fn new() -> Self {
        Self { launches: Launches::default(), phase: Phase::New }
    }

    pub fn advance(
        &mut self,
        turns: &mut Turns<'_>,
        ticket: &Ticket<'a>,
        job: &mut Job<'a>,
    ) -> Result<Step<Rest>> {
        let step = self.step(turns, ticket, job).or_else(|problem| {
            // A peer's memory also vanishes when it gives up the call, and then it says why.
            ticket.seats().for_each(|(port, _)| _ = turns[port].drain(false));
            ticket.check(turns).and(Err(problem))
        });
        ticket.flush(turns);
        step
    }

    fn step(&mut self, turns: &mut Turns<'_>, ticket: &Ticket<'a>, job: &mut Job<'a>) -> Result<Step<Rest>> {
        let Memory::Device(buffers) = &mut job.memory else {
            unreachable!("a phase is chosen by the job's memory")
        };
        let launches = &mut self.launches;
        let mut moved = launches.retire()?;
        self.phase = match &mut self.phase {
            Phase::New => Phase::Probing(Paths::offer(turns, ticket, buffers, job.factor, launches)?),
            Phase::Probing(paths) => {
                if !paths.advance(turns, ticket, buffers, launches, &mut moved) {
                    return Ok(Step::after(moved));
                }
                let node = &*ticket.lane.node;
                if shared::launch(node, &job.description, paths, buffers, job.factor, launches)? {
                    Phase::Sharing
                } else {
                    let program = job.program(node, turns);
                    Phase::Stepping(Box::new(DeviceStepper::start(turns, ticket, program, job, paths)))
                }
            }
            Phase::Sharing if launches.is_idle() => return Ok(Step::Done(Rest::Barrier)),
            Phase::Sharing => return Ok(Step::after(moved)),
            Phase::Stepping(stepper) => {
                let is_done = stepper.advance(turns, ticket, buffers, launches, &mut moved)?;
                return Ok(if is_done { Step::Done(Rest::Nothing) } else { Step::after(moved) });
            }
        };
        Ok(Step::Moved(0))
    }

    pub fn listen(&mut self, cx: &mut Context<'_>) {
        self.launches.listen(cx);
    }
}
