//! How a call waits: it spins briefly, yields to its executor and to the kernel, and then sleeps.
//!
//! A call that finishes within a few microseconds never reads the clock or touches its waker.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use fanfold_core::{Error, Result};

use super::manner::{self, SLICE};
use super::node::Node;
use super::turns::{NICS, PortId, Turns};
use crate::clock::Clock;
use crate::nic::{Seat, SleeperId};
use crate::observe::{self, FlightId, Subject};

/// The effort between looks at the clock, where one fruitless attempt on shared memory counts 1.
const EFFORT_PER_LOOK: u32 = 128;
const BYTES_PER_EFFORT: usize = 1 << 10;

/// The outcome of one attempt to advance a call.
pub enum Step<T> {
    Done(T),
    /// It handled about this many bytes, and may or may not be able to go on.
    Moved(usize),
    Stuck,
}

impl<T> Step<T> {
    /// The step of a call that is not done, and has moved so many bytes.
    #[inline]
    pub fn after(moved: usize) -> Self {
        if moved == 0 { Self::Stuck } else { Self::Moved(moved) }
    }
}

/// A call's own part in being polled.
pub trait Work {
    type Output;

    /// Does a bounded amount of work, and flushes the ports it used.
    fn advance(&mut self, turns: &mut Turns<'_>) -> Result<Step<Self::Output>>;

    /// The conversations that the call is in.
    fn seats(&self) -> impl Iterator<Item = (PortId, Seat)>;

    /// The call as the flight recorder is to know it, if it is one of the application's.
    fn subject(&self, _: &Turns<'_>) -> Option<Subject> {
        None
    }

    /// Called before each `Pending`. A call that has been `stuck` for a while clears what blocks it, or
    /// fails if it cannot finish.
    fn review(&mut self, turns: &mut Turns<'_>, wait: &mut Wait, stuck: bool) -> Result<()>;

    /// Arranges to be woken as [`Wait::sleeper`], or by `cx`.
    fn listen(&mut self, turns: &mut Turns<'_>, wait: &mut Wait, cx: &mut Context<'_>);

    /// Gives up all that the call holds in the NIC actors. Called once, also when it is dropped.
    fn conclude(&mut self, turns: &mut Turns<'_>, failure: Option<&Error>);
}

/// The waiting state of one call.
#[derive(Debug)]
pub struct Wait {
    timeout: Option<Duration>,
    /// When to be woken at the latest, if not at the timeout.
    alarm: Option<Duration>,
    /// Made at the first `Pending`.
    times: Option<Times>,
    sleepers: [Option<SleeperId>; NICS],
    flight: Option<FlightId>,
    concluded: bool,
}

#[derive(Debug)]
struct Times {
    started: Instant,
    now: Instant,
    stuck_since: Option<Instant>,
    slept: bool,
    /// It has moved since it last slept, and so serves its links.
    serves: bool,
}

impl Wait {
    #[inline]
    pub fn new(timeout: Option<Duration>) -> Self {
        Self { timeout, alarm: timeout, times: None, sleepers: [None; NICS], flight: None, concluded: false }
    }

    /// Whether the call has yet to be polled.
    #[inline]
    pub fn is_fresh(&self) -> bool {
        self.times.is_none() && !self.concluded
    }

    /// Notes that the call has finished without holding anything.
    #[inline]
    pub fn skip(&mut self) {
        self.concluded = true;
    }

    /// How long ago the call first had to wait.
    pub fn elapsed(&self) -> Duration {
        self.times.as_ref().map_or(Duration::ZERO, |times| times.now - times.started)
    }

    /// Has the call woken once it has waited this long, in place of the timeout.
    pub fn wake_at(&mut self, elapsed: Duration) {
        self.alarm = Some(elapsed);
    }

    /// The timeout, if it has passed.
    pub fn expired(&self) -> Option<Duration> {
        self.timeout.filter(|&timeout| self.elapsed() >= timeout)
    }

    /// The call's name among the sleepers of a NIC.
    pub fn sleeper(&mut self, turns: &mut Turns<'_>, nic: u32) -> SleeperId {
        *self.sleepers[nic as usize].get_or_insert_with(|| turns.nic(nic).sleepers.add())
    }

    #[inline]
    pub fn poll<W: Work>(
        &mut self,
        node: &Node,
        work: &mut W,
        cx: &mut Context<'_>,
    ) -> Poll<Result<W::Output>> {
        if self.concluded {
            return Poll::Ready(Err(Error::Finished));
        }
        manner::note_poll(self.identity());
        let mut turns = node.turns();
        let polled = catch_unwind(AssertUnwindSafe(|| {
            let Some(outcome) = self.work_a_slice(node, &mut turns, work, cx).transpose() else {
                let (subject, since) =
                    work.subject(&turns).zip(self.times.as_ref().map(|times| times.started))?;
                node.recorder.waits(&mut self.flight, subject, since, work.seats());
                return None;
            };
            self.record_end(node, &turns, work, outcome.as_ref().err());
            self.conclude(&mut turns, work, outcome.as_ref().err());
            Some(outcome)
        }));
        match polled {
            Ok(Some(outcome)) => Poll::Ready(outcome),
            Ok(None) => self.pause(node, turns, cx),
            Err(panic) => {
                let failures = turns.nics().map(|(_, nic)| nic.panicked(&*panic));
                let cause = failures.last().unwrap_or(Error::Closed);
                self.flight.take().inspect(|&id| node.recorder.waits_no_more(id));
                if !self.concluded {
                    // Peers may still be at work on what the call lent, so the ports must keep that.
                    _ = catch_unwind(AssertUnwindSafe(|| self.conclude(&mut turns, work, Some(&cause))));
                }
                Poll::Ready(Err(cause))
            }
        }
    }

    /// Concludes a call that is dropped before it has finished.
    #[inline(always)]
    pub fn cancel(&mut self, node: &Node, work: &mut impl Work) {
        if !self.concluded {
            self.conclude_as_cancelled(node, work);
        }
    }

    #[cold]
    fn conclude_as_cancelled(&mut self, node: &Node, work: &mut impl Work) {
        let (mut turns, cause) = (node.turns(), Error::Cancelled { rank: node.rank });
        self.record_end(node, &turns, work, Some(&cause));
        self.conclude(&mut turns, work, Some(&cause));
    }

    #[inline]
    fn record_end(&mut self, node: &Node, turns: &Turns<'_>, work: &impl Work, failure: Option<&Error>) {
        self.flight.take().inspect(|&id| node.recorder.waits_no_more(id));
        let Some(subject) = work.subject(turns) else { return };
        let Some(cause) = failure else { return node.recorder.finished(subject) };
        let waited =
            self.times.as_ref().map_or(Duration::ZERO, |times| node.manner.clock.now() - times.started);
        node.recorder.failed(turns, subject, work.seats(), (cause, waited));
        if let Error::Timeout { .. } | Error::SendTimeout { .. } | Error::RecvTimeout { .. } = cause {
            observe::investigate(node, matches!(cause, Error::RecvTimeout { .. }));
        }
    }

    fn identity(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    #[inline]
    fn conclude(&mut self, turns: &mut Turns<'_>, work: &mut impl Work, failure: Option<&Error>) {
        self.concluded = true;
        manner::note_end(self.identity());
        self.stop_serving(turns, work);
        work.conclude(turns, failure);
        for (nic, sleeper) in (0..).zip(self.sleepers) {
            if let Some(sleeper) = sleeper {
                turns.nic(nic).sleepers.remove(sleeper);
            }
        }
    }

    #[inline]
    fn work_a_slice<W: Work>(
        &mut self,
        node: &Node,
        turns: &mut Turns<'_>,
        work: &mut W,
        cx: &mut Context<'_>,
    ) -> Result<Option<W::Output>> {
        if self.times.is_some() {
            self.rise(node, turns);
        }
        let (mut effort, mut moved, mut started) = (0, false, None);
        loop {
            let stuck = match work.advance(turns)? {
                Step::Done(output) => return Ok(Some(output)),
                Step::Moved(bytes) => {
                    effort += 1 + (bytes / BYTES_PER_EFFORT).min(EFFORT_PER_LOOK as usize) as u32;
                    moved = true;
                    false
                }
                Step::Stuck if !node.manner.may_spin() => true,
                Step::Stuck => {
                    effort += node.manner.relax();
                    true
                }
            };
            let must_stop = stuck && !node.manner.may_spin();
            if must_stop || effort >= EFFORT_PER_LOOK {
                let now = node.manner.clock.now();
                turns.hand_over = node.nics.iter().flatten().any(|nic| nic.is_wanted());
                if must_stop
                    || turns.hand_over
                    || turns.have_woken()
                    || now - *started.get_or_insert(now) >= SLICE
                {
                    let times = Times { started: now, now, stuck_since: None, slept: false, serves: false };
                    let times = self.times.get_or_insert(times);
                    times.now = now;
                    times.serves |= moved && node.manner.clock == Clock::Real;
                    times.stuck_since = stuck.then(|| times.stuck_since.filter(|_| !moved).unwrap_or(now));
                    return self.end_slice(node, turns, work, cx);
                }
                effort = 0;
            }
        }
    }

    #[cold]
    fn rise(&mut self, node: &Node, turns: &mut Turns<'_>) {
        let Some(times) = self.times.as_mut().filter(|times| times.slept) else { return };
        times.slept = false;
        node.manner.learn(times.stuck_since.map_or(Duration::ZERO, |since| node.manner.clock.now() - since));
        for (nic, sleeper) in (0..).zip(self.sleepers) {
            sleeper.and_then(|sleeper| turns.nic(nic).sleepers.rise(sleeper));
        }
    }

    #[inline(never)]
    fn end_slice<W: Work>(
        &mut self,
        node: &Node,
        turns: &mut Turns<'_>,
        work: &mut W,
        cx: &mut Context<'_>,
    ) -> Result<Option<W::Output>> {
        let stuck_for = self.stuck_for();
        self.alarm = self.timeout;
        let stuck_past = |limit| stuck_for.is_some_and(|stuck_for| stuck_for >= limit);
        let is_sleepy = stuck_past(node.manner.patience());
        // Clearing the way costs copies, which the peer or another call here is about to make needless.
        work.review(turns, self, is_sleepy || stuck_past(SLICE))?;
        if !is_sleepy {
            if self.times.as_ref().is_some_and(|times| times.serves) {
                work.seats().for_each(|(port, seat)| turns.nic(port.nic).serve(port.index as usize, seat));
            }
            return Ok(None);
        }
        self.stop_serving(turns, work);
        work.listen(turns, self, cx);
        let alarm =
            self.times.as_ref().zip(self.alarm).and_then(|(times, after)| times.started.checked_add(after));
        for nic in (0..NICS as u32).filter(|&nic| node.nics[nic as usize].is_some()) {
            let sleeper = self.sleeper(turns, nic);
            turns.nic(nic).sleep(sleeper, cx.waker(), alarm);
        }
        // What happened before the links were armed rings no bell.
        let step = work.advance(turns)?;
        if let Step::Done(output) = step {
            return Ok(Some(output));
        }
        let (stuck, alarm) = (matches!(step, Step::Stuck), self.alarm);
        work.review(turns, self, stuck)?;
        let is_listening = work.seats().all(|(port, seat)| turns[port].is_listening(seat));
        if let Some(times) = &mut self.times {
            times.slept = true;
            if !stuck || !is_listening || self.alarm != alarm {
                times.stuck_since = None;
            }
        }
        Ok(None)
    }

    fn stop_serving(&mut self, turns: &mut Turns<'_>, work: &impl Work) {
        if self.times.as_mut().is_some_and(|times| std::mem::take(&mut times.serves)) {
            work.seats().for_each(|(port, _)| turns.nic(port.nic).stop_serving(port.index as usize));
        }
    }

    fn stuck_for(&self) -> Option<Duration> {
        self.times.as_ref().and_then(|times| Some(times.now - times.stuck_since?))
    }

    #[inline(never)]
    fn pause<T>(&mut self, node: &Node, turns: Turns<'_>, cx: &mut Context<'_>) -> Poll<T> {
        drop(turns);
        manner::note_pending(self.identity());
        let stuck_for = self.stuck_for();
        if stuck_for.is_none() || self.times.as_ref().is_some_and(|times| !times.slept) {
            node.manner.give_way(stuck_for.unwrap_or_default());
            cx.waker().wake_by_ref();
        }
        Poll::Pending
    }
}
