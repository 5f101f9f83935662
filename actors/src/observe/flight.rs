//! The flight recorder: a node's last calls, and those that wait.
//!
//! It is written and read only during the node's turns, which order the relaxed accesses to the ring.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use fanfold_core::{DataType, Description, Error};
use parking_lot::Mutex;
use slab::Slab;
use smallvec::SmallVec;

use super::inquiry::Desk;
use super::report::{Awaited, CallOutcome, CallRecord, Operation, RankReport};
use super::tape::{Event, Kind, Tape, now};
use crate::nic::{Label, Seat};
use crate::pipeline::{LaneId, Node, PortId, Realm, Turns};

/// Two kilobytes, which stay in the cache beside a small call's own lines.
const KEPT_CALLS: usize = 64;
/// Keeps an answer to some kilobytes, however many requests a service has in flight.
const LISTED_CALLS: usize = 256;

const COLLECTIVE: u64 = 0;
const SEND: u64 = 1;
const RECV: u64 = 2;
const ANY_RANK: u64 = u64::MAX;

/// A call, in the words that are at hand on the hot path: a label, the lane's number, and then a
/// collective's number above the lane's realm and the sort of call.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Subject([u64; 4]);

impl Subject {
    #[inline(always)]
    fn new(sort: u64, lane: LaneId, [first, second]: Label, number: u64) -> Self {
        Self([first, second, lane.number, number << 16 | sort << 8 | lane.realm as u64])
    }

    #[inline(always)]
    pub fn collective(lane: LaneId, label: Label, number: u64) -> Self {
        Self::new(COLLECTIVE, lane, label, number)
    }

    /// The library's own messages are left out.
    #[inline(always)]
    pub fn send(lane: LaneId, to: usize, dtype: DataType, bytes: usize) -> Option<Self> {
        lane.is_users().then(|| Self::new(SEND, lane, [to as u64, bytes as u64], dtype as u64))
    }

    #[inline(always)]
    pub fn recv(lane: LaneId, from: Option<usize>, dtype: DataType, bytes: usize) -> Option<Self> {
        let from = from.map_or(ANY_RANK, |from| from as u64);
        lane.is_users().then(|| Self::new(RECV, lane, [from, bytes as u64], dtype as u64))
    }

    fn record(self, outcome: CallOutcome, awaited: Vec<Awaited>, waited: Duration) -> Option<CallRecord> {
        let Self([first, second, lane, tags]) = self;
        let (number, sort) = (tags >> 16, tags >> 8 & 255);
        let operation = if sort == COLLECTIVE {
            Operation::Collective { call: Description::from_words([first, second])?, number }
        } else {
            let dtype = *DataType::ALL.get(number as usize)?;
            let (peer, count) = (first as usize, second / dtype.size() as u64);
            match sort {
                SEND => Operation::Send { to: peer, dtype, count },
                _ => Operation::Recv { from: (first != ANY_RANK).then_some(peer), dtype, count },
            }
        };
        let lane = (tags as u8 == Realm::Numbered as u8).then_some(lane);
        Some(CallRecord { operation, lane, outcome, awaited, waited })
    }

    /// The ranks that it cannot finish without, given its conversations.
    fn awaited(self, turns: &Turns<'_>, seats: impl Iterator<Item = (PortId, Seat)>) -> Vec<Awaited> {
        let Self([from, _, _, tags]) = self;
        let mut seats = seats.peekable();
        if tags >> 8 & 255 == RECV && from != ANY_RANK && seats.peek().is_none() {
            return vec![Awaited { rank: from as usize, entered: false }];
        }
        let needed = seats.filter(|&(port, seat)| turns[port].is_needed(seat));
        let mut awaited: Vec<_> = needed
            .map(|(port, seat)| Awaited {
                rank: turns[port].peer,
                entered: turns[port].channels[seat].inflow.heard,
            })
            .collect();
        awaited.sort_by_key(|awaited| awaited.rank);
        awaited
    }
}

/// Names a waiting call.
pub(crate) type FlightId = u32;

#[derive(Debug)]
struct Flight {
    subject: Subject,
    since: Instant,
    /// They change only in the call's own polls, each of which updates this or removes it.
    seats: SmallVec<[(PortId, Seat); 2]>,
}

#[derive(Debug, Default)]
struct Slow {
    waiting: Slab<Flight>,
    /// The calls of the ring that failed, by how many had ended before them.
    failures: VecDeque<(u64, CallRecord)>,
}

/// What a node keeps for those who look inside.
#[derive(Debug)]
pub(crate) struct Recorder {
    ring: [[AtomicU64; 4]; KEPT_CALLS],
    ended: AtomicU64,
    slow: Mutex<Slow>,
    /// The tape of its spans, or `None` if it is to have no spans at all.
    pub(super) tape: OnceLock<Option<Arc<Tape>>>,
    pub(super) desk: Desk,
}

impl Default for Recorder {
    fn default() -> Self {
        super::gpu::attach_profiler();
        let (ended, slow, tape, desk) = Default::default();
        Self { ring: std::array::from_fn(|_| Default::default()), ended, slow, tape, desk }
    }
}

impl Recorder {
    /// Notes a call that has succeeded.
    #[inline(always)]
    pub(crate) fn finished(&self, Subject(words): Subject) {
        let ended = self.ended.load(Relaxed);
        let entry = &self.ring[ended as usize % KEPT_CALLS];
        entry.iter().zip(words).for_each(|(slot, word)| slot.store(word, Relaxed));
        self.ended.store(ended + 1, Relaxed);
    }

    /// Notes a call that has failed, while it still has its `seats`.
    #[cold]
    pub(crate) fn failed(
        &self,
        turns: &Turns<'_>,
        subject: Subject,
        seats: impl Iterator<Item = (PortId, Seat)>,
        (cause, waited): (&Error, Duration),
    ) {
        let record =
            subject.record(CallOutcome::Failed(cause.clone()), subject.awaited(turns, seats), waited);
        let failures = &mut self.slow.lock().failures;
        if failures.len() == KEPT_CALLS {
            failures.pop_front();
        }
        failures.extend(record.map(|record| (self.ended.load(Relaxed), record)));
        self.finished(subject);
    }

    /// Notes that a call waits, or what it waits in now.
    pub(crate) fn waits(
        &self,
        id: &mut Option<FlightId>,
        subject: Subject,
        since: Instant,
        seats: impl Iterator<Item = (PortId, Seat)>,
    ) {
        let (flight, waiting) =
            (Flight { subject, since, seats: seats.collect() }, &mut self.slow.lock().waiting);
        match *id {
            Some(id) => waiting[id as usize] = flight,
            None => *id = Some(waiting.insert(flight) as FlightId),
        }
    }

    pub(crate) fn waits_no_more(&self, id: FlightId) {
        self.slow.lock().waiting.remove(id as usize);
    }
}

impl Node {
    /// Notes a message that went the short way. Call it during the turns.
    #[inline(always)]
    pub(crate) fn record_message(&self, subject: Option<Subject>) {
        subject.into_iter().for_each(|subject| self.recorder.finished(subject));
    }

    /// Sends its spans and those of its actors to `tape`. With `None` it has no spans for anybody.
    pub fn record_on(&self, tape: Option<Arc<Tape>>) {
        self.nics.iter().flatten().for_each(|nic| nic.record_on(tape.clone()));
        let _ = self.recorder.tape.set(tape);
    }

    /// Puts the calls that still wait on its tape, since the process is exiting and they will never end.
    pub fn record_unfinished(&self) {
        let Some(Some(tape)) = self.recorder.tape.get() else { return };
        for call in self.flight_report().waiting {
            let name = match call.operation {
                Operation::Collective { call, .. } => call.kind.name(),
                Operation::Send { .. } => "send",
                Operation::Recv { .. } => "recv",
            };
            let (end, text) = (now(), Some(Box::new([call.to_string(), "unfinished at exit".into()])));
            let start = end.saturating_sub(call.waited.as_nanos() as u64);
            tape.push(Event {
                start,
                end,
                text,
                lane: call.lane,
                id: tape.next_id(),
                ..Event::new(Kind::Call, name)
            });
        }
    }

    /// What this rank waits for, and its last calls.
    pub(super) fn flight_report(&self) -> RankReport {
        let turns = self.turns();
        let (Recorder { ring, ended, slow, .. }, now) = (&self.recorder, self.manner.clock.now());
        let (slow, ended) = (slow.lock(), ended.load(Relaxed));
        let mut flights: Vec<_> = slow.waiting.iter().map(|(_, flight)| flight).collect();
        flights.sort_by_key(|flight| flight.since);
        let waiting = flights.iter().take(LISTED_CALLS).filter_map(|Flight { subject, since, seats }| {
            subject.record(CallOutcome::Waiting, subject.awaited(&turns, seats.iter().copied()), now - *since)
        });
        let finished = (ended.saturating_sub(KEPT_CALLS as u64)..ended).filter_map(|before| {
            let subject =
                Subject(ring[before as usize % KEPT_CALLS].each_ref().map(|word| word.load(Relaxed)));
            match slow.failures.iter().find(|failure| failure.0 == before) {
                Some((_, record)) => Some(record.clone()),
                None => subject.record(CallOutcome::Done, Vec::new(), Duration::ZERO),
            }
        });
        RankReport {
            rank: self.rank(),
            waiting: waiting.collect(),
            unlisted: flights.len().saturating_sub(LISTED_CALLS),
            finished: finished.collect(),
        }
    }
}
