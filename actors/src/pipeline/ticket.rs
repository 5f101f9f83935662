//! A collective's place in its lane: a conversation with each neighbour.

use std::time::Duration;

use fanfold_core::memory::Loan;
use fanfold_core::{Error, Result, View};
use smallvec::SmallVec;

use super::lane::Lane;
use super::turns::{PortId, Turns};
use super::wait::Wait;
use crate::nic::{ChannelId, ENDED, Kind, LaneId, Queue, Realm, Seat};
use crate::observe;

/// How long a call that is overdue waits to learn which rank is at fault. Those that are running
/// answer well within this.
const INQUIRY: Duration = Duration::from_millis(150);

/// How long a silent neighbour is given after a death. With the news, that is well within a second.
const MOURNING: Duration = Duration::from_millis(500);

/// The neighbours of a rank in a world of 4,096.
const INLINE_SEATS: usize = 16;

pub struct Ticket<'a> {
    pub lane: &'a Lane,
    /// The port of each seat: the neighbours', then those that a plan has added.
    ports: &'a [PortId],
    seats: SmallVec<[Seat; INLINE_SEATS]>,
    /// The lane of the seats that a plan has added.
    private: u64,
    /// Set once the call is overdue, or has heard that another rank's is.
    inquiry: Option<Box<Inquiry>>,
    /// How long the call had waited when it first learnt of a death.
    mourning_since: Option<Duration>,
}

struct Inquiry {
    began: Duration,
    after: Duration,
}

impl<'a> Ticket<'a> {
    /// A ticket with the seats of the lane's neighbours.
    pub fn new(lane: &'a Lane, seats: impl Iterator<Item = Seat>) -> Self {
        Self {
            lane,
            ports: &lane.node.neighbours,
            seats: seats.collect(),
            private: 0,
            inquiry: None,
            mourning_since: None,
        }
    }

    fn private_channel(&self) -> ChannelId {
        ChannelId { lane: LaneId { realm: Realm::Private, number: self.private }, queue: Queue::Collectives }
    }

    /// Adds seats for the `ports` beyond the neighbours', in a lane that no other call uses.
    pub fn widen(&mut self, turns: &mut Turns<'_>, ports: &'a [PortId], private: u64) -> Result<()> {
        (self.ports, self.private) = (ports, private);
        let (id, mut outcome) = (self.private_channel(), Ok(()));
        for &port in &ports[self.seats.len()..] {
            if let Some(cause) = turns[port].closure(id) {
                outcome = Err(cause.clone());
            }
            let channels = &mut turns[port].channels;
            let channel = channels.open(id);
            self.seats.push(channels.issue(channel));
        }
        outcome
    }

    /// The port and seat of the conversation with this index.
    #[inline]
    pub fn seat(&self, index: usize) -> (PortId, Seat) {
        (self.ports[index], self.seats[index])
    }

    #[inline]
    pub fn seats(&self) -> impl Iterator<Item = (PortId, Seat)> {
        self.ports.iter().copied().zip(self.seats.iter().copied())
    }

    #[inline]
    pub fn flush(&self, turns: &mut Turns<'_>) {
        self.seats().for_each(|(port, _)| turns.flush(port));
    }

    #[inline]
    pub fn is_delivered(&self, turns: &mut Turns<'_>) -> bool {
        self.seats().all(|(port, seat)| turns[port].is_delivered(seat))
    }

    pub fn review(&mut self, turns: &mut Turns<'_>, wait: &mut Wait, stuck: bool) -> Result<()> {
        if !turns.first_nic().deaths.is_empty() {
            // A call that never sleeps has greeted nobody, and its neighbours would take it to be absent.
            self.seats().for_each(|(port, seat)| turns[port].greet(seat));
        }
        if stuck {
            self.seats().for_each(|(port, seat)| turns[port].unblock(seat));
            self.check(turns)?;
            self.check_deaths(turns, wait)?;
        }
        let outcome = self.inquire(turns, wait);
        self.flush(turns);
        outcome
    }

    /// Fails if the call cannot finish. A rank that has gone may have gone because of the real fault,
    /// so a closed lane is the better explanation.
    pub fn check(&self, turns: &Turns<'_>) -> Result<()> {
        let failures = self.seats().filter_map(|(port, seat)| turns[port].check(seat).err());
        let failure = failures
            .min_by_key(|failure| matches!(failure, Error::PeerGone { .. } | Error::Unreachable { .. }));
        failure.or_else(|| self.stranded(turns)).map_or(Ok(()), Err)
    }

    /// A rank that failed before it left the graph tells only its neighbours. So while a rank outside
    /// the graph is silent, a closed lane counts even on a link that the call is done with.
    fn stranded(&self, turns: &Turns<'_>) -> Option<Error> {
        let neighbours = self.lane.node.neighbours.len();
        self.seats().skip(neighbours).find(|&(port, seat)| !turns[port].channels[seat].inflow.heard)?;
        // If any rank has finished the call, every rank has left the graph.
        let mut conversations = self.seats().map(|(port, seat)| &turns[port].channels[seat]);
        conversations.find_map(|own| own.fault.as_deref().filter(|_| !own.inflow.peer_finished).cloned())
    }

    /// Fails if some rank has died and a neighbour has not entered the call, since then the dead rank
    /// cannot have finished it. Where all have entered, the lane is closed by a rank nearer the gap.
    fn check_deaths(&mut self, turns: &mut Turns<'_>, wait: &mut Wait) -> Result<()> {
        let Some(&dead) = turns.first_nic().deaths.first() else { return Ok(()) };
        let mut neighbours = self.seats().take(self.lane.node.neighbours.len());
        if neighbours.all(|(port, seat)| turns[port].channels[seat].inflow.heard) {
            return Ok(());
        }
        drop(neighbours);
        // A neighbour that has entered may not have had cause to speak yet.
        let limit = *self.mourning_since.get_or_insert(wait.elapsed()) + MOURNING;
        wait.wake_at(limit);
        if wait.elapsed() < limit { Ok(()) } else { Err(Error::peer_gone(dead, ENDED)) }
    }

    /// Past the deadline, finds the rank at fault. Only its neighbours can tell, so the question spreads
    /// through the graph, and their answer comes back as the reason for closing the lane.
    fn inquire(&mut self, turns: &mut Turns<'_>, wait: &mut Wait) -> Result<()> {
        if self.inquiry.is_none() {
            let asked = self.seats().find_map(|(port, seat)| turns[port].channels[seat].inflow.overdue);
            let asked = asked.map(|nanos| Duration::from_nanos(nanos.get()));
            let Some(after) = wait.expired().or(asked) else { return Ok(()) };
            observe::investigate(&self.lane.node, false);
            self.inquiry = Some(Box::new(Inquiry { began: wait.elapsed(), after }));
            for (port, seat) in self.seats() {
                turns[port].say(seat, Kind::Overdue, View::from(&[after.as_nanos() as u64][..]));
            }
        }
        let Some(inquiry) = self.inquiry.as_deref() else { return Ok(()) };
        let neighbours = || self.seats().take(self.lane.node.neighbours.len());
        let inflow = |&(port, seat): &(PortId, Seat)| &turns[port].channels[seat].inflow;
        let owes = |seat: &(PortId, Seat)| turns[seat.0].is_needed(seat.1);
        let is_silent = |seat: &(PortId, Seat)| {
            inflow(seat).overdue.is_none() && !turns[seat.0].channels[seat.1.channel].peer_is_held_up
        };
        let absent = neighbours().filter(is_silent).find(|seat| !inflow(seat).heard);
        let silent = self.seats().filter(is_silent).min_by_key(|seat| !owes(seat));
        // The less a rank knows, the longer it leaves the answer to others. A rank outside the graph
        // may be silent only because it is held up before it widens its ticket.
        let patience = match silent.filter(owes) {
            _ if absent.is_some() => INQUIRY,
            Some(seat) if neighbours().any(|neighbour| neighbour.0 == seat.0) => INQUIRY,
            Some(_) => 2 * INQUIRY,
            None => 3 * INQUIRY,
        };
        if wait.elapsed() < inquiry.began + patience {
            wait.wake_at(inquiry.began + patience);
            return Ok(());
        }
        let culprit = absent.or(silent.filter(owes)).or(self.seats().find(owes)).or(silent);
        let rank = culprit.map_or(self.lane.node.rank, |(port, _)| turns[port].peer);
        Err(Error::Timeout { rank, entered: absent.is_none(), after: inquiry.after })
    }

    /// Greets the peers that have heard nothing yet, so that a mismatch is seen whatever the plans.
    pub fn listen(&self, turns: &mut Turns<'_>, wait: &mut Wait) {
        for (port, seat) in self.seats() {
            let sleeper = wait.sleeper(turns, port.nic);
            turns[port].greet(seat);
            turns[port].listen(seat, sleeper);
            turns.flush(port);
        }
    }

    /// Gives up the seats of a call that has finished.
    #[inline]
    pub fn end(&mut self, turns: &mut Turns<'_>) {
        for (port, seat) in self.seats() {
            turns[port].end(seat);
            turns.flush(port);
        }
        for &port in self.ports.get(self.lane.node.neighbours.len()..self.seats.len()).unwrap_or_default() {
            turns[port].reopen_lane(self.private_channel());
        }
        self.seats.clear();
    }

    /// Closes the lane, and leaves `loans` with the ports for as long as the peers may touch them.
    #[cold]
    pub fn fail(&mut self, turns: &mut Turns<'_>, cause: &Error, loans: &[Option<Loan>]) {
        let cause = self.lane.node.for_peers(cause);
        for (port, seat) in self.seats() {
            turns[port].close_lane(seat.channel, &cause);
            loans.iter().flatten().for_each(|loan| turns[port].hold(seat, loan));
        }
        self.end(turns);
    }

    /// Answers for a call with invalid arguments. If every rank refuses it, the lane stays open.
    #[cold]
    pub fn refuse(self, turns: &mut Turns<'_>, cause: &Error) {
        let cause = Error::Failed { rank: self.lane.node.rank, cause: cause.to_string() };
        for (port, seat) in self.seats() {
            turns[port].refuse(seat, &cause);
            turns.flush(port);
        }
    }
}
