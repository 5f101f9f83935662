//! Sending a message from device memory.
//!
//! The sender cannot know where its receiver wants the message, or when. So it starts to send the bytes,
//! as a host rank would, after a note that says they are on a GPU. A receiver that has a GPU of its own
//! and is in time [asks](Answer) where they are, and copies them itself.

use std::task::Context;

use fanfold_core::{Error, Result};

use super::launches::{Footprint, Launches, Mark};
use super::note::{self, Lent, Note, PROCESS, Topic};
use super::paths::is_near;
use super::staged::Staged;
use crate::gpu::DeviceRegion;
use crate::nic::Seat;
use crate::observe::Subject;
use crate::pipeline::node::Node;
use crate::pipeline::send::Conversation;
use crate::pipeline::turns::{PortId, Turns};
use crate::pipeline::wait::{Step, Wait, Work};

/// The bytes that cross PCIe in one copy. Its fixed cost is a fifth of this, and a message's first chunk
/// overlaps with nothing.
pub const CHUNK_BYTES: usize = 512 << 10;
/// One being downloaded, one being sent, and one to spare.
const CHUNKS_IN_FLIGHT: usize = 3;

/// What the receiver of a message on a GPU may say. Each replaces the one before.
#[derive(Clone, Copy)]
pub enum Answer {
    /// Stop sending, and tell this process where the message is.
    Where = 1,
    /// The same, from another process.
    WhereAbroad,
    /// Send the bytes after all.
    Bytes,
    /// The receiver has it.
    Taken,
}

pub struct Outbox<'a> {
    node: &'a Node,
    conversation: Conversation,
    region: DeviceRegion,
    /// Made at the first poll, with the caller's work on the region.
    loan: Option<(Lent, Mark)>,
    launches: Launches,
    staged: Staged,
    /// The bytes that have been queued there.
    queued: usize,
    has_begun: bool,
    has_told_where: bool,
}

impl<'a> Outbox<'a> {
    pub fn new(node: &'a Node, conversation: Conversation, region: DeviceRegion) -> Self {
        let (launches, staged) = Default::default();
        Self {
            node,
            conversation,
            region,
            loan: None,
            launches,
            staged,
            queued: 0,
            has_begun: false,
            has_told_where: false,
        }
    }

    fn step(&mut self, turns: &mut Turns<'_>) -> Result<Step<()>> {
        let (lent, ready) = match &mut self.loan {
            Some(loan) => loan,
            none => {
                none.insert((Lent::new(self.region.clone(), false), self.launches.await_caller(&self.region)))
            }
        };
        let mut moved = self.launches.retire()?;
        if !self.launches.has_passed(*ready) {
            return Ok(Step::Stuck);
        }
        let (port, seat, len) =
            (&mut turns[self.conversation.port], self.conversation.seat, self.region.len_bytes());
        if !std::mem::replace(&mut self.has_begun, true) {
            if len == 0 {
                self.staged.push(None, Mark::default());
            } else if is_near(self.node, port.peer) {
                note::say(port, seat, &[Note::new(Topic::Message, [*PROCESS, 0])]);
                port.flush();
            }
        }
        port.read_notices();
        let is = |answer: Answer| port.channels[seat].out.destination == Some(answer as u64);
        if is(Answer::Taken) {
            // A download that is still running would make the buffer move when it is next written.
            if !self.launches.is_idle() {
                return Ok(Step::after(moved));
            }
            self.loan.take().into_iter().for_each(|(lent, _)| lent.settle());
            return Ok(Step::Done(()));
        } else if (is(Answer::Where) || is(Answer::WhereAbroad)) && port.channels[seat].out.sent < len as u64
        {
            let is_abroad = is(Answer::WhereAbroad);
            if !std::mem::replace(&mut self.has_told_where, true) {
                note::say(port, seat, &[Note::about(Topic::Block, [0; 2], lent.whereabouts(is_abroad))]);
                moved += 1;
            }
            return Ok(Step::after(moved));
        }

        while self.queued < len && self.staged.queued() < CHUNKS_IN_FLIGHT {
            let (gpu, end) = (self.region.gpu(), len.min(self.queued + CHUNK_BYTES));
            let chunk = gpu.pinned(end - self.queued)?;
            let download = gpu.copy(&[(self.region.part(self.queued..end)?, chunk.whole())])?;
            self.staged.push(Some(chunk), self.launches.push(download, Footprint::default()));
            (self.queued, moved) = (end, moved + 1);
        }
        moved += self.staged.pump(port, seat, &self.launches);
        if !(self.queued == len && self.staged.queued() == 0 && port.is_delivered(seat)) {
            return Ok(Step::after(moved));
        }
        // A receive that was told where it is, and then cancelled, may still be reading it.
        self.loan.take().filter(|_| !self.has_told_where).into_iter().for_each(|(lent, _)| lent.settle());
        Ok(Step::Done(()))
    }
}

impl Work for Outbox<'_> {
    type Output = ();

    fn advance(&mut self, turns: &mut Turns<'_>) -> Result<Step<()>> {
        let step = self.step(turns);
        turns.flush(self.conversation.port);
        step
    }

    fn seats(&self) -> impl Iterator<Item = (PortId, Seat)> {
        [(self.conversation.port, self.conversation.seat)].into_iter()
    }

    fn subject(&self, turns: &Turns<'_>) -> Option<Subject> {
        self.conversation.subject(turns)
    }

    fn review(&mut self, turns: &mut Turns<'_>, wait: &mut Wait, stuck: bool) -> Result<()> {
        let (port, seat) = (self.conversation.port, self.conversation.seat);
        // A receiver may take the message and leave before this rank has looked.
        let outcome = self.conversation.review(turns, wait, stuck);
        if turns[port].channels[seat].out.destination != Some(Answer::Taken as u64) {
            return outcome;
        }
        if self.launches.is_idle() {
            wait.wake_at(wait.elapsed());
        }
        outcome.or_else(|cause| if wait.expired().is_some() { Err(cause) } else { Ok(()) })
    }

    fn listen(&mut self, turns: &mut Turns<'_>, wait: &mut Wait, cx: &mut Context<'_>) {
        self.conversation.listen(turns, wait);
        self.launches.listen(cx);
    }

    fn conclude(&mut self, turns: &mut Turns<'_>, failure: Option<&Error>) {
        self.conversation.end(turns, failure.is_some());
    }
}
