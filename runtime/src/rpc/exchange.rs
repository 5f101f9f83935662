//! The calls from one node to one server: an actor that sends their letters and sorts the replies.
//!
//! One waiting call at a time is the **driver**, and reads the replies for all in its own poll. A new call
//! takes that over, so that the driver is one that is being polled. When the driver runs out of patience or
//! stops being polled, the actor's task takes its place.

use std::collections::{BTreeSet, VecDeque};
use std::convert::Infallible;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use fanfold_actors::actor::Behaviour;
use fanfold_actors::pipeline::{Desk, Letterbox};
use fanfold_core::{Error, Result, RpcError};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::MAX_CALLS;
use super::letter::{self, Malformed, Outbox, Reply, Request, reply_lane};
use super::parcel::Incoming;

/// How long replies can lie unread after their driver has stopped being polled.
const TICK: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Stage {
    /// Too many calls are in flight.
    #[default]
    Queued,
    /// It has been given a place, and has not been polled since.
    Summoned,
    Admitted,
    Sent,
    /// The server's last letter has come, or it was overdue before it was admitted.
    Ended,
}

/// What the exchange keeps for one call.
#[derive(Default)]
pub struct Slot {
    pub stage: Stage,
    pub replies: VecDeque<Incoming>,
    pub failure: Option<RpcError>,
    pub is_overdue: bool,
    /// Its argument has messages, and whether it is still at them.
    pub has_messages: bool,
    pub is_sending: bool,
    /// It has had its only reply, so there is nothing to cancel.
    pub is_satisfied: bool,
    has_had_messages: bool,
    has_driven: bool,
    deadline: Option<Instant>,
    pub waker: Option<Waker>,
}

impl Slot {
    /// Takes the place that a queued call has been given. Returns whether its wait is over.
    pub fn leave_queue(&mut self) -> bool {
        if self.stage == Stage::Summoned {
            self.stage = Stage::Admitted;
        }
        self.stage != Stage::Queued
    }

    /// Whether the server may have refused the call before its messages came.
    fn has_stranded_messages(&self) -> bool {
        self.has_messages && self.failure.is_some()
    }
}

pub struct Exchange {
    desk: Desk,
    letterbox: Arc<Letterbox>,
    pub outbox: Outbox,
    slots: FxHashMap<u64, Slot>,
    next_id: u64,
    /// The calls that are admitted and whose last letter has not come, abandoned ones included.
    in_flight: usize,
    queued: BTreeSet<u64>,
    /// By waiter, so that each holds one waker however often it asks.
    awaiting_room: FxHashMap<u64, Waker>,
    last_waiter: u64,
    deadlines: BTreeSet<(Instant, u64)>,
    driver: Option<u64>,
    /// A driver has looked since the task did.
    attended: bool,
    is_ticking: bool,
    /// The deadline that the task will wake for.
    alarm: Option<Instant>,
    task: Waker,
    /// To be woken once the turn has ended.
    pub woken: SmallVec<[Waker; 2]>,
    pub gone: Option<Error>,
}

impl Exchange {
    /// `task` wakes the actor's task.
    pub fn new(desk: Desk, letterbox: Arc<Letterbox>, task: Waker) -> Self {
        Self {
            desk,
            outbox: Outbox::new(letterbox.clone()),
            letterbox,
            slots: FxHashMap::default(),
            next_id: 0,
            in_flight: 0,
            queued: BTreeSet::new(),
            awaiting_room: FxHashMap::default(),
            last_waiter: 0,
            deadlines: BTreeSet::new(),
            driver: None,
            attended: false,
            is_ticking: false,
            alarm: None,
            task,
            woken: SmallVec::new(),
            gone: None,
        }
    }

    /// Enters a call, and returns its id and whether it may be sent at once.
    pub fn enter(&mut self, deadline: Option<Instant>) -> (u64, bool) {
        let (id, is_admitted) = (self.next_id, self.in_flight < MAX_CALLS);
        self.next_id += 1;
        let stage = if is_admitted { Stage::Admitted } else { Stage::Queued };
        self.slots.insert(id, Slot { stage, deadline, ..Slot::default() });
        if is_admitted {
            self.in_flight += 1;
        } else {
            self.queued.insert(id);
        }
        if let Some(deadline) = deadline {
            self.deadlines.insert((deadline, id));
            if self.alarm.is_none_or(|alarm| deadline < alarm) {
                self.alarm = Some(deadline);
                self.task.wake_by_ref();
            }
        }
        (id, is_admitted)
    }

    pub fn slot(&mut self, id: u64) -> &mut Slot {
        self.slots.get_mut(&id).expect("a call has its slot until it leaves")
    }

    /// Removes a call, which has dropped its sends and receives, and cancels it unless it is over.
    pub fn leave(&mut self, id: u64) -> Option<Slot> {
        let slot = self.slots.remove(&id)?;
        slot.deadline.inspect(|&deadline| _ = self.deadlines.remove(&(deadline, id)));
        match slot.stage {
            Stage::Queued => _ = self.queued.remove(&id),
            Stage::Summoned | Stage::Admitted => self.admit_next(),
            Stage::Ended if slot.has_had_messages => self.letterbox.discard(reply_lane(id)),
            Stage::Sent | Stage::Ended => {}
        }
        if slot.stage == Stage::Sent && !slot.is_satisfied || slot.has_stranded_messages() {
            self.outbox.say(&Request::Cancel { id });
            self.flush();
        }
        self.stand_down(id);
        Some(slot)
    }

    /// Whether another call would be sent at once. One that has to wait is given a number in `waiter`.
    pub fn poll_room(&mut self, waiter: &mut Option<u64>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        match &self.gone {
            Some(gone) => Poll::Ready(Err(gone.clone())),
            None if self.in_flight < MAX_CALLS => Poll::Ready(Ok(())),
            None => {
                let waiter = *waiter.get_or_insert_with(|| {
                    self.last_waiter += 1;
                    self.last_waiter
                });
                self.awaiting_room.insert(waiter, cx.waker().clone());
                Poll::Pending
            }
        }
    }

    pub fn stop_awaiting_room(&mut self, waiter: u64) -> Option<Waker> {
        self.awaiting_room.remove(&waiter)
    }

    pub fn flush(&mut self) {
        if self.outbox.flush() {
            self.desk.expect();
            self.keep_ticking();
        }
    }

    fn keep_ticking(&mut self) {
        if !std::mem::replace(&mut self.is_ticking, true) {
            self.task.wake_by_ref();
        }
    }

    /// Reads for all calls, unless another is doing that, and returns whether there was news. It spins if
    /// it is told how to see that the turn is wanted.
    pub fn drive(&mut self, id: u64, is_alone: bool, spin: Option<&dyn Fn() -> bool>, waker: &Waker) -> bool {
        let is_new = !std::mem::replace(&mut self.slot(id).has_driven, true);
        let has_driver = self.driver.is_some_and(|driver| driver != id);
        if self.in_flight == 0 || has_driver && !is_new && self.outbox.is_empty() {
            return false;
        }
        (self.driver, self.attended) = (Some(id), true);
        self.keep_ticking();
        if is_new && !is_alone {
            // The thread's other calls get to add their letters first.
            self.woken.push(waker.clone());
            return false;
        }
        self.flush();
        let has_news = match spin {
            Some(is_wanted) => self.desk.watch(is_wanted),
            None => self.desk.glance(),
        };
        if has_news {
            self.sort();
            return true;
        }
        if self.desk.rest(&self.task) {
            self.driver = None;
        } else {
            self.woken.push(waker.clone());
        }
        false
    }

    /// Finds another driver, if `id` was the one and replies are still to come.
    pub fn stand_down(&mut self, id: u64) {
        if self.driver.is_some_and(|driver| driver != id) {
            return;
        }
        self.driver = None;
        if self.in_flight > 0 && !self.desk.is_asleep() {
            let mut others = self.slots.iter_mut().filter(|(other, _)| **other != id);
            let heir = others.find_map(|(&other, slot)| Some((other, slot.waker.take()?)));
            self.driver = heir.as_ref().map(|(heir, _)| *heir);
            self.woken.extend(heir.map(|(_, waker)| waker));
        }
    }

    /// Gives the letters that have come to their calls.
    fn sort(&mut self) {
        let mut bytes = std::mem::take(&mut self.desk.correspondents[0].unread);
        let mut unread = &bytes[..];
        let gone = loop {
            match letter::next(&mut unread) {
                Ok(Some((reply, body))) => self.deliver(reply, body),
                Ok(None) => break self.desk.correspondents[0].gone.clone(),
                Err(Malformed) => {
                    let rank = self.desk.correspondents[0].peer;
                    break Some(Error::peer_gone(rank, "it sent a malformed reply"));
                }
            }
        };
        bytes.drain(..bytes.len() - unread.len());
        self.desk.correspondents[0].unread = bytes;
        gone.into_iter().for_each(|cause| self.end(cause));
    }

    fn deliver(&mut self, reply: Reply, body: &[u8]) {
        let (id, label, is_last, failure) = match reply {
            Reply::Item { id, label } => (id, Some(label), false, None),
            Reply::Only { id, label } => (id, Some(label), true, None),
            Reply::End { id, failure } => (id, None, true, failure),
        };
        let parcel = label.map(|label| Incoming::new(label, body, self.desk.correspondents[0].heap.as_ref()));
        match self.slots.get_mut(&id) {
            Some(slot) => {
                slot.has_had_messages |= parcel.as_ref().is_some_and(Incoming::has_messages);
                slot.replies.extend(parcel);
                if is_last {
                    (slot.stage, slot.failure) = (Stage::Ended, failure);
                }
                self.woken.extend(slot.waker.take());
            }
            None if is_last => self.letterbox.discard(reply_lane(id)),
            None => {}
        }
        if is_last {
            self.admit_next();
        }
    }

    /// Passes on the place of a call that is no longer in flight.
    fn admit_next(&mut self) {
        match self.queued.pop_first().and_then(|id| self.slots.get_mut(&id)) {
            Some(slot) => {
                slot.stage = Stage::Summoned;
                self.woken.extend(slot.waker.take());
            }
            None => {
                self.in_flight = self.in_flight.saturating_sub(1);
                self.wake_those_awaiting_room();
            }
        }
    }

    fn wake_those_awaiting_room(&mut self) {
        // Draining costs the map's capacity, and this runs at the end of most calls.
        if !self.awaiting_room.is_empty() {
            self.woken.extend(self.awaiting_room.drain().map(|(_, waker)| waker));
        }
    }

    fn end(&mut self, cause: Error) {
        self.gone.get_or_insert(cause);
        self.woken.extend(self.slots.values_mut().filter_map(|slot| slot.waker.take()));
        self.wake_those_awaiting_room();
    }

    /// The task's work. Returns when it is to look again.
    pub fn attend(&mut self) -> Option<Instant> {
        let (now, attended) = (Instant::now(), std::mem::take(&mut self.attended));
        if (!attended || self.driver.is_none()) && self.gone.is_none() && self.in_flight > 0 {
            self.driver = None;
            self.outbox.flush();
            if self.desk.glance() {
                self.sort();
            }
            if self.in_flight > 0 && self.gone.is_none() && !self.desk.sleep(&self.task) {
                self.task.wake_by_ref();
            }
        }
        while let Some(&(deadline, id)) = self.deadlines.first()
            && deadline <= now
        {
            self.deadlines.pop_first();
            self.expire(id);
        }
        self.alarm =
            self.deadlines.first().map(|&(deadline, _)| deadline).or(self.alarm.filter(|&alarm| alarm > now));
        self.is_ticking = attended;
        self.alarm.into_iter().chain(attended.then(|| now + TICK)).min()
    }

    fn expire(&mut self, id: u64) {
        let Some(slot) = self.slots.get_mut(&id).filter(|slot| slot.stage != Stage::Ended) else { return };
        slot.is_overdue = true;
        self.woken.extend(slot.waker.take());
        // The handler stops and the place is passed on even if the call is not polled.
        match slot.stage {
            Stage::Queued => {
                slot.stage = Stage::Ended;
                self.queued.remove(&id);
            }
            Stage::Summoned => {
                slot.stage = Stage::Ended;
                self.admit_next();
            }
            Stage::Sent if !slot.is_sending => {
                self.outbox.say(&Request::Cancel { id });
                self.outbox.flush();
            }
            Stage::Admitted | Stage::Sent | Stage::Ended => {}
        }
    }
}

impl Behaviour for Exchange {
    type Message = Infallible;

    fn name(&self) -> String {
        "remote calls'".into()
    }

    fn fail(&mut self, cause: Error) {
        self.end(cause);
        let woken = std::mem::take(&mut self.woken);
        // Only the task's supervisor calls this, in a turn, and a waker may want one of its own.
        tokio::spawn(async { woken.into_iter().for_each(Waker::wake) });
    }
}
