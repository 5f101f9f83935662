//! What one call and one peer say to each other: a stream of bytes in each direction.

use std::num::NonZeroU64;
use std::sync::Arc;

use fanfold_core::memory::Loan;
use fanfold_core::{Error, View};

use super::frame::Label;
use super::sleepers::SleeperId;

/// Who looks after a conversation on this rank.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Holder {
    /// No call has started: the peer is ahead, or a later call is.
    #[default]
    Nobody,
    Call,
    /// A call with invalid arguments, which returned at once. The peer's first frame ends it.
    Refusal,
    /// It is over, and stays only until those before it are.
    Ended,
}

/// Why the last attempt to send moved nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Hitch {
    #[default]
    None,
    /// The budget or the peer's grant is used up.
    Credit,
    /// The link is full.
    Room,
    /// The link is full and in demand, so the next frame should queue for it whatever its size.
    Queue,
}

/// What a conversation waits for, besides its own frames.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Need {
    #[default]
    Nothing,
    /// Its last frame has yet to leave.
    Flush,
    /// The peer must take frames off the link.
    Room,
}

#[derive(Debug, Default)]
pub struct Conversation {
    pub holder: Holder,
    pub sleeper: Option<SleeperId>,
    /// Set by whichever end speaks first, and checked against the other.
    pub label: Label,
    pub described: bool,
    /// Why nothing more will be sent or arrive.
    pub fault: Option<Arc<Error>>,
    /// What did arrive is incomplete or must not be used.
    pub spoiled: bool,
    pub out: Outflow,
    pub inflow: Inflow,
}

#[derive(Debug, Default)]
pub struct Outflow {
    pub spoke: bool,
    /// The peer knows that bytes are waiting for a grant.
    pub announced: bool,
    pub hitch: Hitch,
    /// What its sleeper last asked to be woken for.
    pub awaited: Need,
    /// All the bytes there will be, or 0 while the call does not know.
    pub total: u64,
    pub sent: u64,
    pub allowed: u64,
    /// The link's count of frames after the last one with data, and after the last lent one.
    pub last_frame: u64,
    pub last_lent: u64,
    /// Where in its heap the peer is reading a message into.
    pub destination: Option<u64>,
}

#[derive(Debug, Default)]
pub struct Inflow {
    pub heard: bool,
    pub needs_grants: bool,
    /// The timeout that the peer has reported as passed, in nanoseconds.
    pub overdue: Option<NonZeroU64>,
    pub voided: bool,
    /// The peer closed the lane only after it had finished this call.
    pub peer_finished: bool,
    /// A cancelled receive gave this message back, so the next one takes it in one piece.
    pub returned: bool,
    pub peers_ticket: u32,
    pub charged: u32,
    pub offer: Option<[u64; 2]>,
    /// All the bytes there will be, or 0 while no call has said.
    pub total: u64,
    pub arrived: u64,
    pub consumed: u64,
    pub granted: u64,
    /// How far grants run ahead of what is consumed.
    pub window: u64,
    /// The peer has been told a destination, and has put half of the message there.
    pub invited: bool,
    pub placed: bool,
    /// That destination, if its receive was cancelled.
    pub loan: Option<Loan>,
    pub backlog: Option<Box<Backlog>>,
    /// The payloads of the peer's notes, one after the other.
    pub notes: Option<Box<Backlog>>,
}

impl Conversation {
    /// Whether every byte has been sent and has arrived, so that the peer is no longer needed.
    pub fn is_complete(&self) -> bool {
        let planned = self.out.total != 0 || self.inflow.total != 0;
        planned
            && !self.spoiled
            && self.out.sent >= self.out.total
            && self.inflow.arrived >= self.inflow.total
    }
}

impl Outflow {
    /// Whether a refund of the budget would let it start.
    pub fn awaits_credit(&self) -> bool {
        self.hitch == Hitch::Credit && self.allowed == 0
    }
}

impl Inflow {
    /// The grant to send now, if any. The sender needs every one, the last included, so none can
    /// reach it after it has finished.
    #[inline]
    pub fn take_grant(&mut self) -> Option<u64> {
        let limit = self.total.min(self.consumed.saturating_add(self.window));
        let due = limit > self.granted && (limit == self.total || limit - self.granted >= self.window / 2);
        if due {
            self.granted = limit;
        }
        due.then_some(limit)
    }
}

/// Bytes that were set aside, because they were in the way on the link or nobody was polling.
#[derive(Debug, Default)]
pub struct Backlog {
    bytes: Vec<u8>,
    read: usize,
}

impl Backlog {
    #[inline]
    pub fn unread(&self) -> &[u8] {
        &self.bytes[self.read..]
    }

    pub fn capacity(&self) -> usize {
        self.bytes.capacity()
    }

    pub fn push(&mut self, bytes: View<'_>) {
        if self.read > self.bytes.len() / 2 {
            self.bytes.drain(..std::mem::take(&mut self.read));
        }
        bytes.append_to(&mut self.bytes);
    }

    /// Puts bytes that were consumed back in front.
    pub fn unread_again(&mut self, consumed: View<'_>) {
        let mut bytes = Vec::with_capacity(consumed.len() + self.unread().len());
        consumed.append_to(&mut bytes);
        bytes.extend_from_slice(self.unread());
        *self = Self { bytes, read: 0 };
    }

    #[inline]
    pub fn consume(&mut self, bytes: usize) {
        self.read += bytes;
    }

    pub fn clear(&mut self) {
        self.bytes.clear();
        self.read = 0;
    }
}
