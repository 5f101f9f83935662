//! The order of a lane's collectives.
//!
//! Making a call only draws a number, which needs no turn. Tickets are issued later, to all the calls
//! up to the one that needs its own, so they are in call order however the calls are polled.

use std::sync::atomic::{AtomicU64, Ordering};

use fanfold_core::{Error, Result};

use super::lane::Lane;
use super::ticket::Ticket;
use super::turns::Turns;
use crate::nic::{Label, Queue};
use crate::observe::Subject;

/// What the handles of one lane share.
#[derive(Debug, Default)]
pub struct Order {
    drawn: AtomicU64,
    /// The calls that have had their tickets or needed none. Touched only during turns.
    seated: AtomicU64,
}

/// A call's place in its lane. Dropping it unused closes the lane.
pub struct Reservation<'a> {
    pub(super) lane: &'a Lane,
    number: u64,
    /// How many consecutive places are left. A call that uses links outside the fixed graph has two, and
    /// spends the first on agreeing on a private lane for those links. They carry only some of the
    /// lane's calls, so after a mismatch their tickets would be out of step.
    pub(super) places: u8,
}

impl<'a> Reservation<'a> {
    /// Takes the next place in `lane`. Every rank must pass the same `leaves_graph`, which must be true
    /// if the call may use links outside the fixed graph.
    #[inline(always)]
    pub fn new(lane: &'a Lane, leaves_graph: bool) -> Self {
        let places = 1 + u8::from(leaves_graph);
        Self { lane, number: lane.order.drawn.fetch_add(places.into(), Ordering::Relaxed), places }
    }

    #[inline(always)]
    pub(super) fn spent(lane: &'a Lane) -> Self {
        Self { lane, number: 0, places: 0 }
    }

    /// Takes the next place only to give it up, for a call whose arguments are invalid.
    #[cold]
    pub fn refuse_next(lane: &'a Lane, cause: Error) -> Box<Error> {
        Box::new(Self::new(lane, false).refuse(cause))
    }

    /// Whether it is a single place, and all before it have their tickets and none after it.
    #[inline(always)]
    pub(super) fn is_next(&self) -> bool {
        self.places == 1 && self.number == self.lane.order.seated.load(Ordering::Relaxed)
    }

    /// The call, as the flight recorder knows it. Its number is that of its last place.
    #[inline(always)]
    pub(super) fn subject(&self, label: Label) -> Subject {
        Subject::collective(self.lane.id, label, self.number + u64::from(self.places) - 1)
    }

    /// Uses up a place that [is next](Self::is_next), for a call that has finished without tickets.
    #[inline(always)]
    pub(super) fn pass(&mut self) {
        self.lane.order.seated.store(self.number + 1, Ordering::Relaxed);
        self.places = 0;
    }

    /// Uses up a place, or fails if the lane is closed.
    pub(super) fn ticket(&mut self, turns: &mut Turns<'_>) -> Result<Ticket<'a>> {
        let (lane, number) = (self.lane, self.number);
        (self.number, self.places) = (number + 1, self.places - 1);
        let ended = turns.nics().find_map(|(_, nic)| nic.ended().cloned());
        if let Some(cause) = ended.or_else(|| lane.spread_closure(turns)) {
            return Err(cause);
        }
        let before = lane.order.seated.load(Ordering::Relaxed);
        let seated = before.max(number + 1);
        lane.order.seated.store(seated, Ordering::Relaxed);
        let seats = lane.node.neighbours.iter().map(|&port| {
            let channels = &mut turns[port].channels;
            let channel = channels.open(lane.channel(Queue::Collectives));
            (before..seated).for_each(|_| channels.reserve(channel));
            channels.claim(channel, (seated - number) as u32)
        });
        Ok(Ticket::new(lane, seats))
    }

    /// Gives up the place because the call's arguments are invalid, and returns the call's error. If
    /// every rank refuses the call, the lane stays open.
    #[cold]
    pub(super) fn refuse(&mut self, cause: Error) -> Error {
        // A rank that refused before it chose a plan has taken only one place.
        if self.places > 1 {
            return self.abandon(cause);
        }
        let mut turns = self.lane.node.turns();
        if let Ok(ticket) = self.ticket(&mut turns) {
            ticket.refuse(&mut turns, &cause);
        }
        cause
    }

    /// Closes the lane because this rank cannot go on, and returns `cause`.
    #[cold]
    pub fn abandon(&mut self, cause: Error) -> Error {
        self.places = 0;
        self.lane.close(&mut self.lane.node.turns(), &self.lane.node.for_peers(&cause));
        cause
    }
}

impl Drop for Reservation<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.places > 0 {
            self.cancel();
        }
    }
}

impl Reservation<'_> {
    #[cold]
    fn cancel(&mut self) {
        self.abandon(Error::Cancelled { rank: self.lane.node.rank });
    }
}
