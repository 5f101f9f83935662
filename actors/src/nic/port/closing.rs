//! The end of a lane's use, and the end of the link.
//!
//! Each end sends one `Close` frame for a failed use of a lane, either on its own account or in answer
//! to the other's. That frame divides the stale frames from those of the lane's next use, and it
//! promises that its sender no longer touches the memory lent to the failed calls.

use std::io;
use std::sync::Arc;

use fanfold_core::memory::Loan;
use fanfold_core::{Error, View};

use super::{Alert, Head, Port};
use crate::nic::channel::Seat;
use crate::nic::conversation::Holder;
use crate::nic::frame::{ChannelId, Frame, Kind};

/// An error travels in one small frame, and text from the system or a driver is far shorter.
const LONGEST_CAUSE_BYTES: usize = 8 << 10;

/// Why a rank is gone that hung up without a goodbye.
pub const ENDED: &str = "its process ended";

fn encode(rank: usize, cause: &Error) -> Vec<u8> {
    let fallback = || postcard::to_stdvec(&Error::Cancelled { rank }).unwrap_or_default();
    postcard::to_stdvec(cause)
        .ok()
        .filter(|bytes| bytes.len() <= LONGEST_CAUSE_BYTES)
        .unwrap_or_else(fallback)
}

impl Port {
    /// Fails the calls in a channel, and tells the peer. Does nothing if it is closed already.
    pub fn close_lane(&mut self, channel: u32, cause: &Error) {
        if self.channels[channel].closures.is_empty() {
            self.channels[channel].unanswered += u32::from(self.gone.is_none());
            self.sever(channel, cause.clone(), true);
        }
    }

    pub(super) fn peer_closed_lane(&mut self, frame: &Frame, cause: Error) {
        let index = self.channels.open(frame.channel);
        let channel = &mut self.channels[index];
        for inflow in channel.conversations.iter_mut().map(|conversation| &mut conversation.inflow) {
            inflow.peer_finished |=
                inflow.heard && (inflow.peers_ticket.wrapping_sub(frame.ticket) as i32) < 0;
        }
        match channel.unanswered {
            0 => self.sever(index, cause, false),
            1 => {
                channel.unanswered = 0;
                // Calls that failed since the goodbye sent no `Close`, so this does not answer for them.
                channel.loans.retain(|_| self.gone.is_some());
            }
            _ => channel.unanswered -= 1,
        }
    }

    /// Unless `spoil`, a call that has all its data still finishes: the peer's next one failed.
    fn sever(&mut self, index: u32, cause: Error, spoil: bool) {
        let channel = &mut self.channels[index];
        let (first, count) = (channel.first_ticket(), channel.conversations.len() as u32);
        let frame = Frame { ticket: first, ..Frame::bare(Kind::Close, channel.id) };
        let payload = encode(self.rank, &cause);
        let cause = Arc::new(cause);
        channel.closures.push_back(cause.clone());
        channel.restart();
        for seat in (0..count).map(|offset| Seat { channel: index, ticket: first.wrapping_add(offset) }) {
            let conversation = &mut self.channels[seat];
            if conversation.holder != Holder::Call {
                self.mark_ended(seat);
                continue;
            }
            conversation.fault.get_or_insert_with(|| cause.clone());
            conversation.spoiled |= spoil;
            Self::alert(&mut self.alerts, conversation);
            if spoil {
                self.discard_incoming(seat);
            }
        }
        self.channels.tidy(index);
        self.post(frame, payload[..].into());
    }

    /// Lets a closed lane be used afresh, now that this rank holds no handle to it.
    pub fn reopen_lane(&mut self, id: ChannelId) {
        if let Some(channel) = self.channels.find(id) {
            self.channels[channel].closures.pop_front();
            self.channels.tidy(channel);
        }
    }

    /// Why a channel is closed, if it is.
    #[inline]
    pub fn closure(&self, id: ChannelId) -> Option<&Error> {
        self.channels[self.channels.find(id)?].closures.front().map(|cause| &**cause)
    }

    /// Stands in for a call whose arguments were invalid. If the peer's call is valid, it fails.
    pub fn refuse(&mut self, seat: Seat, cause: &Error) {
        // A peer that has refused it too still waits to hear from this rank.
        self.channels[seat].fault = None;
        self.say(seat, Kind::Refusal, encode(self.rank, cause)[..].into());
        let conversation = &mut self.channels[seat];
        if conversation.inflow.heard {
            self.end(seat);
        } else {
            conversation.holder = Holder::Refusal;
        }
    }

    /// Keeps the memory of an abandoned call until the peer has read the frames lent from it and, if
    /// the lane has just been closed, has answered that.
    pub fn hold(&mut self, seat: Seat, loan: &Loan) {
        if self.link.is_none() {
            return self.give_up([loan.clone()]);
        }
        let last_lent = self.channels[seat].out.last_lent;
        if last_lent > self.count_taken() {
            self.loans.push((last_lent, loan.clone()));
        }
        let channel = &mut self.channels[seat.channel];
        if channel.unanswered > 0 || self.gone.is_some() {
            channel.loans.push(loan.clone());
        }
    }

    /// Keeps the destination of a cancelled receive until its sender is done with the message.
    pub fn hold_destination(&mut self, seat: Seat, loan: Loan) {
        match self.gone {
            None => self.channels[seat].inflow.loan = Some(loan),
            Some(_) => self.hold(seat, &loan),
        }
    }

    /// Memory that the peer may still touch is leaked, because nothing will say when it stops.
    fn give_up(&self, loans: impl IntoIterator<Item = Loan>) {
        if self.peer_may_touch_heap {
            loans.into_iter().for_each(std::mem::forget);
        }
    }

    /// Fails every call. The link lingers until all that was sent is out and the peer has hung up.
    pub fn say_goodbye(&mut self) {
        self.post(Frame::about_link(Kind::Goodbye), View::EMPTY);
        self.fail(Error::Closed);
    }

    /// Tells the peer that a third rank has died.
    pub fn announce_death(&mut self, dead: usize) {
        self.post(Frame { label: [dead as u64, 0], ..Frame::about_link(Kind::Death) }, View::EMPTY);
    }

    /// Takes the port out of use if the peer's host has stopped answering.
    pub fn check_reachable(&mut self) {
        self.with_link(|link| link.check_reachable());
    }

    /// Fails every call with `cause`.
    pub fn fail(&mut self, cause: Error) {
        self.gone = Some(cause);
        if self.head != Head::Unread {
            self.head = Head::Unwanted;
        }
        for channel in self.channels.iter_mut() {
            for conversation in &mut channel.conversations {
                (conversation.spoiled, conversation.inflow.backlog) = (true, None);
                channel.loans.extend(conversation.inflow.loan.take());
            }
        }
        self.alerts.push(Alert::Everyone);
    }

    /// Takes the link's failure. What was set aside can still be read.
    #[cold]
    pub(super) fn lose_link(&mut self, cause: &io::Error) {
        let hung_up = cause.kind() == io::ErrorKind::UnexpectedEof;
        self.peer_may_touch_heap &= !hung_up;
        let gone = match cause.kind() {
            _ if self.peer_said_goodbye => Error::peer_gone(self.peer, "it closed its communicator"),
            io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset => {
                self.alerts.extend(self.gone.is_none().then_some(Alert::Death(self.peer)));
                Error::peer_gone(self.peer, ENDED)
            }
            _ => Error::Unreachable { rank: self.peer, from: self.rank, cause: cause.to_string() },
        };
        tracing::debug!(rank = self.rank, %gone, "a link ended");
        self.gone.get_or_insert(gone);
        self.drop_link();
    }

    /// Drops the link at once, whatever it has yet to send.
    pub fn drop_link(&mut self) {
        self.count_taken();
        self.link = None;
        self.outbox.clear();
        if let Head::DataFor(seat) = std::mem::replace(&mut self.head, Head::Unread) {
            self.channels[seat].spoiled = true;
        }
        let mut loans: Vec<_> = self.loans.drain(..).map(|(_, loan)| loan).collect();
        for channel in self.channels.iter_mut() {
            channel.unanswered = 0;
            loans.append(&mut channel.loans);
            loans.extend(
                channel.conversations.iter_mut().filter_map(|conversation| conversation.inflow.loan.take()),
            );
        }
        self.give_up(loans);
        self.alerts.push(Alert::Everyone);
    }
}

impl Drop for Port {
    fn drop(&mut self) {
        self.drop_link();
    }
}

#[cfg(test)]
mod tests {
    use fanfold_core::memory::{Buffers, HostBytes, Side};
    use fanfold_transports::{Bell, LoopLink};

    use super::*;
    use crate::nic::frame::{LaneId, Queue};

    #[tokio::test]
    async fn after_a_goodbye_the_answer_about_an_earlier_use_returns_no_loan() {
        let (mut port, cause) = (Port::new(0, 1, 1 << 20), Error::Cancelled { rank: 0 });
        port.connect(Ok(Box::new(LoopLink::new(Bell::new().unwrap().ringer(1)))));
        let id = ChannelId { lane: LaneId::MAIN, queue: Queue::Collectives };
        let channel = port.channels.open(id);
        port.close_lane(channel, &cause);
        port.reopen_lane(id);

        let (seat, mut bytes) = (port.channels.issue(channel), HostBytes::zeroed(100, 1).unwrap());
        let address = bytes.as_slice().as_ptr();
        let loan = Buffers::in_place(bytes.borrow_mut(0..100)).lend(Side::Output, true).unwrap();
        port.say_goodbye();
        port.close_lane(channel, &cause);
        port.hold(seat, &loan);
        drop(loan);
        port.peer_closed_lane(&Frame::bare(Kind::Close, id), cause);
        assert_ne!(bytes.as_slice().as_ptr(), address, "the peer may still write to it");
    }
}
