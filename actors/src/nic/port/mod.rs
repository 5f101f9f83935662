//! A link, and the conversations that share it.
//!
//! No method blocks or returns the link's errors. When the link fails, the port records why and moves
//! no more bytes, and a call that is stuck finds out from [`Port::check`].

mod closing;
mod incoming;
mod letters;
mod outgoing;
mod whole;

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use fanfold_core::memory::{Loan, MappedFile};
use fanfold_core::{Description, Error, Result, View};
use fanfold_transports::{Header, Interest, Link};

pub use self::closing::ENDED;
use self::letters::Letters;
pub use self::letters::Tray;
pub use self::outgoing::Payload;
use self::whole::Passed;
use super::budget::Budget;
use super::channel::{Channels, Seat};
use super::conversation::{Backlog, Conversation, Hitch, Holder, Need};
use super::frame::{Frame, Kind, Label, LaneId};
use super::sleepers::SleeperId;

/// Who has a reason to be woken. The NIC actor collects these after each use of a port.
#[derive(Clone, Copy, Debug)]
pub enum Alert {
    Sleeper(SleeperId),
    /// Whoever is next to receive a message from this peer in the lane.
    Receiver(LaneId),
    /// Whoever serves remote calls.
    Server,
    Everyone,
    /// The node's windows, because the peer has begun an access in this lane.
    Access(LaneId),
    /// The node, because this rank has died.
    Death(usize),
    /// The node, because the peer has begun a message in the lane of inquiries.
    Inquiry,
}

/// What is known about the oldest frame on the link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Head {
    Unread,
    DataFor(Seat),
    Unwanted,
}

pub struct Port {
    rank: usize,
    pub peer: usize,
    /// Absent before the link has opened and after it has ended.
    link: Option<Box<dyn Link>>,
    /// Why no call can use this port any more. The link may linger, to say goodbye.
    gone: Option<Error>,
    peer_said_goodbye: bool,
    /// The peer maps this process's heap, and has not hung up.
    peer_may_touch_heap: bool,
    pub channels: Channels,
    budget: Budget,

    head: Head,
    /// The unconsumed payload of that frame, once it has been read.
    head_bytes: usize,
    #[expect(clippy::vec_box, reason = "conversations hold them boxed")]
    spare_backlogs: Vec<Box<Backlog>>,

    /// Frames that the link had no room for.
    outbox: VecDeque<(Header, Vec<u8>)>,
    spare_payloads: Vec<Vec<u8>>,
    /// Counts of frames: accepted from calls, on their way for good, and known to be consumed.
    accepted: u64,
    flushed: u64,
    taken: u64,
    /// Memory of abandoned calls that the peer reads until it has taken so many frames.
    loans: Vec<(u64, Loan)>,

    awaiting_flush: BinaryHeap<Reverse<(u64, SleeperId)>>,
    awaiting_bell: Vec<SleeperId>,
    awaiting_credit: Vec<SleeperId>,
    pub passed: Passed,
    pub letters: Letters,
    pub alerts: Vec<Alert>,
    pub armed: Option<Interest>,
    /// A caller has read from the link since the actor's task last looked.
    pub attended: bool,
    /// A call that is under way has taken it on to read the link for the sleepers, for so many more
    /// looks of the actor's task.
    pub served: u8,
}

impl Port {
    pub fn new(rank: usize, peer: usize, budget_bytes: usize) -> Self {
        Self {
            rank,
            peer,
            link: None,
            gone: None,
            peer_said_goodbye: false,
            peer_may_touch_heap: false,
            channels: Channels::default(),
            budget: Budget::new(budget_bytes),
            head: Head::Unread,
            head_bytes: 0,
            spare_backlogs: Vec::new(),
            outbox: VecDeque::new(),
            spare_payloads: Vec::new(),
            accepted: 0,
            flushed: 0,
            taken: 0,
            loans: Vec::new(),
            awaiting_flush: BinaryHeap::new(),
            awaiting_bell: Vec::new(),
            awaiting_credit: Vec::new(),
            passed: Passed::default(),
            letters: Letters::default(),
            alerts: Vec::new(),
            armed: None,
            attended: false,
            served: 0,
        }
    }

    /// Takes the link, or the reason why there will be none.
    pub fn connect(&mut self, link: Result<Box<dyn Link>>) {
        match link {
            _ if self.gone.is_some() => {}
            Ok(link) => (self.peer_may_touch_heap, self.link) = (link.peer_heap().is_some(), Some(link)),
            Err(cause) => self.gone = Some(cause),
        }
        self.alerts.push(Alert::Everyone);
    }

    pub fn has_link(&self) -> bool {
        self.link.is_some()
    }

    pub fn gone(&self) -> Option<&Error> {
        self.gone.as_ref()
    }

    pub fn peer_said_goodbye(&self) -> bool {
        self.peer_said_goodbye
    }

    /// Says what this rank's call is. A peer that calls something else closes the lane.
    #[inline(always)]
    pub fn describe(&mut self, seat: Seat, label: Label) {
        let conversation = &mut self.channels[seat];
        conversation.described = true;
        let theirs = std::mem::replace(&mut conversation.label, label);
        if conversation.inflow.heard && theirs != label && conversation.fault.is_none() {
            self.mismatch(seat, label, theirs);
        }
    }

    #[cold]
    fn mismatch(&mut self, seat: Seat, ours: Label, theirs: Label) {
        let (mut ranks, calls) = ([self.rank, self.peer], [ours, theirs].map(Description::from_words));
        let cause = match calls {
            [Some(ours), Some(theirs)] => {
                let calls = if self.rank < self.peer { [ours, theirs] } else { [theirs, ours] };
                ranks.sort_unstable();
                Error::Mismatch { ranks, calls }
            }
            _ => Error::Failed { rank: self.peer, cause: "it made a call of an unknown kind".into() },
        };
        self.close_lane(seat.channel, &cause);
    }

    /// Says how many bytes go each way, and how many incoming ones the call needs in flight.
    #[inline]
    pub fn expect(&mut self, seat: Seat, outgoing: u64, incoming: u64, in_flight: u64) {
        let window = self.budget.share_bytes().max(2 * in_flight);
        let conversation = &mut self.channels[seat];
        conversation.out.total = outgoing;
        (conversation.inflow.total, conversation.inflow.window) = (incoming, window);
        self.grant(seat);
    }

    /// Whether the conversation cannot finish without the peer.
    pub fn is_needed(&self, seat: Seat) -> bool {
        let conversation = &self.channels[seat];
        let out = &conversation.out;
        // A frame counts as arrived with its header, and its payload may still be on the way.
        !conversation.is_complete()
            || self.head == Head::DataFor(seat)
            || out.last_frame > self.flushed
            || out.last_lent > self.taken
    }

    /// Fails if the conversation can no longer finish.
    pub fn check(&self, seat: Seat) -> Result<()> {
        let conversation = &self.channels[seat];
        match (&conversation.fault, &self.gone) {
            (Some(fault), _) if !conversation.is_complete() => Err(Error::clone(fault)),
            (_, Some(gone)) if self.is_needed(seat) => Err(gone.clone()),
            _ => Ok(()),
        }
    }

    /// Does for a stuck call what is too slow for every attempt.
    pub fn unblock(&mut self, seat: Seat) {
        if self.channels[seat].out.hitch == Hitch::None {
            self.readable(seat);
        } else {
            // The grant may be behind other frames, or the peer may be waiting for room too.
            self.drain(false);
        }
    }

    /// Arranges for `sleeper` to be woken by whatever lets the conversation go on.
    pub fn listen(&mut self, seat: Seat, sleeper: SleeperId) {
        let need = self.need(seat);
        let conversation = &mut self.channels[seat];
        (conversation.sleeper, conversation.out.awaited) = (Some(sleeper), need);
        let out = &mut conversation.out;
        let others_wait = self.awaiting_bell.iter().any(|&other| other != sleeper);
        match need {
            Need::Flush => self.awaiting_flush.push(Reverse((out.last_frame, sleeper))),
            // Queueing costs a copy, but waking every sender for each free slot would cost more.
            Need::Room if out.hitch == Hitch::Room && others_wait => out.hitch = Hitch::Queue,
            Need::Room => self.awaiting_bell.push(sleeper),
            Need::Nothing => {}
        }
        if out.awaits_credit() && !self.awaiting_credit.contains(&sleeper) {
            self.awaiting_credit.push(sleeper);
        }
    }

    /// Whether the conversation still waits for what [`Self::listen`] arranged. It can come to need
    /// something else without moving a byte, as when a grant arrives while the link is full, and a
    /// refund that is too small takes it off the list for the next.
    pub fn is_listening(&self, seat: Seat) -> bool {
        let Conversation { sleeper: Some(sleeper), out, .. } = &self.channels[seat] else { return false };
        out.awaited == self.need(seat) && (!out.awaits_credit() || self.awaiting_credit.contains(sleeper))
    }

    fn need(&self, seat: Seat) -> Need {
        let out = &self.channels[seat].out;
        if out.last_frame > self.flushed {
            Need::Flush
        } else if matches!(out.hitch, Hitch::Room | Hitch::Queue) || out.last_lent > self.taken {
            Need::Room
        } else {
            Need::Nothing
        }
    }

    /// Ends this rank's part in a conversation.
    #[inline(always)]
    pub fn end(&mut self, seat: Seat) {
        self.mark_ended(seat);
        self.channels.tidy(seat.channel);
        self.send_credit_if_due();
    }

    #[inline]
    fn send_credit_if_due(&mut self) {
        if self.budget.take_credit_due() {
            self.post(Frame::about_link(Kind::Credit), View::EMPTY);
        }
    }

    #[inline(always)]
    fn mark_ended(&mut self, seat: Seat) {
        let conversation = &mut self.channels[seat];
        conversation.holder = Holder::Ended;
        self.budget.release_held(std::mem::take(&mut conversation.inflow.charged));
        if conversation.inflow.backlog.is_some() || self.head != Head::Unread {
            self.discard_incoming(seat);
        }
    }

    /// Maps `len` bytes at `offset` of the peer's heap.
    #[inline]
    pub fn reach(&mut self, offset: u64, len: usize) -> Result<()> {
        let Some(heap) = self.link.as_mut().and_then(|link| link.shared_heap()) else {
            return Err(self.gone.clone().unwrap_or(Error::Closed));
        };
        heap.reach(offset, len)
            .map_err(|cause| Error::system(format!("map rank {}'s buffer", self.peer), cause))
    }

    #[inline]
    pub fn peer_heap(&self) -> Option<&MappedFile> {
        self.link.as_ref()?.peer_heap()
    }

    /// The way to the memory that the peer exposes to RDMA cards.
    pub fn remote(&self) -> Option<fanfold_transports::rdma::Remote> {
        self.link.as_ref()?.remote()
    }

    /// Whether neither end has closed the conversation's lane or the link.
    pub fn is_open(&self, seat: Seat) -> bool {
        self.gone.is_none() && self.channels[seat].fault.is_none()
    }

    /// Acknowledges the bell, and returns whether the peer has hung up.
    pub fn answer(&mut self) -> bool {
        self.alerts.extend(self.awaiting_bell.drain(..).map(Alert::Sleeper));
        self.with_link(|link| link.answer()).unwrap_or(true)
    }

    /// Whether the link is armed for all that the port is waiting for.
    #[inline(always)]
    pub fn is_armed(&self) -> bool {
        self.armed == Some(Interest::FramesAndRoom) || self.armed == Some(self.interest())
    }

    #[inline]
    fn interest(&self) -> Interest {
        let sending =
            self.flushed < self.accepted || !self.awaiting_bell.is_empty() || !self.loans.is_empty();
        if sending { Interest::FramesAndRoom } else { Interest::Frames }
    }

    /// Whether a call that is under way will see to all that the sleepers are waiting for.
    pub fn is_served(&self) -> bool {
        self.served > 0 && self.interest() == Interest::Frames
    }

    pub fn arm(&mut self) {
        let interest = self.interest();
        self.with_link(|link| link.arm(interest));
        self.armed = Some(interest);
    }

    fn alert(alerts: &mut Vec<Alert>, conversation: &Conversation) {
        alerts.extend(conversation.sleeper.map(Alert::Sleeper));
    }

    /// Runs an operation that does not read frames, and takes the port out of use if it fails.
    #[inline]
    fn with_link<T>(&mut self, operation: impl FnOnce(&mut dyn Link) -> std::io::Result<T>) -> Option<T> {
        match operation(self.link.as_deref_mut()?) {
            Ok(value) => Some(value),
            Err(cause) => {
                self.drain(false);
                self.lose_link(&cause);
                None
            }
        }
    }
}
