//! Receiving: hands each frame to its conversation, in place if that is the one being polled.

use std::io;
use std::num::NonZeroU64;
use std::sync::Arc;

use fanfold_core::{Error, View, ViewMut};
use smallvec::SmallVec;

use super::{Alert, Head, Port};
use crate::nic::budget::UNIT_BYTES;
use crate::nic::channel::Seat;
use crate::nic::conversation::{Backlog, Holder};
use crate::nic::frame::{Frame, Kind, Queue, Realm};
use crate::observe::INQUIRY_LANE;

/// The most calls that a peer may have skipped on one link. Each costs this rank a conversation.
const MOST_SKIPPED: usize = 1 << 16;
/// A step up to this allocates too little to be worth counting what has been skipped.
const SHORT_STEP: i32 = 64;
/// Emptied backlogs are kept for reuse, if there are few and they are no larger than a budget.
const SPARE_BACKLOGS: usize = 2;
/// A call has a few notes in flight for each of its stages, and each is some hundred bytes.
const MOST_NOTE_BYTES: usize = 1 << 20;

impl Port {
    /// How many of the conversation's next bytes [`Self::bytes`] would show.
    #[inline]
    pub fn readable(&mut self, seat: Seat) -> usize {
        self.read(seat, |port| Ok(if port.fill()? { port.head_bytes } else { 0 }))
            .unwrap_or_else(|| self.set_aside_len(seat))
    }

    /// The bytes that [`Self::readable`] counted.
    #[inline]
    pub fn bytes(&self, seat: Seat) -> View<'_> {
        match (&self.channels[seat].inflow.backlog, &self.link) {
            (Some(backlog), _) => backlog.unread().into(),
            (None, Some(link)) if self.head == Head::DataFor(seat) => link.payload(),
            _ => View::EMPTY,
        }
    }

    /// Discards the first of [`Self::bytes`].
    #[inline]
    pub fn consume(&mut self, seat: Seat, bytes: usize) {
        match (&mut self.channels[seat].inflow.backlog, &mut self.link) {
            (Some(backlog), _) => {
                backlog.consume(bytes);
                if backlog.unread().is_empty() {
                    self.recycle_backlog(seat);
                }
            }
            (None, Some(link)) => {
                link.consume(bytes);
                self.count_off_head(bytes);
            }
            (None, None) => {}
        }
        self.count_consumed(seat, bytes);
    }

    /// Moves the conversation's next bytes into `target`, and returns how many. `total` is as in
    /// [`ViewMut::write_part_of`], or 0.
    #[inline]
    pub fn read_into(&mut self, seat: Seat, target: ViewMut<'_>, total: usize) -> usize {
        if total < ViewMut::UNCACHED_BYTES || self.peer_heap().is_none() {
            let from_link =
                self.read(seat, |port| port.link.as_mut().map_or(Ok(0), |link| link.read_into(target)));
            if let Some(bytes) = from_link {
                self.count_off_head(bytes);
                self.count_consumed(seat, bytes);
                return bytes;
            }
            if self.set_aside_len(seat) == 0 {
                return 0;
            }
        }
        let bytes = self.readable(seat).min(target.len());
        if bytes > 0 {
            target.write_part_of(total, self.bytes(seat).part(0, bytes));
            self.consume(seat, bytes);
        }
        bytes
    }

    #[inline]
    fn set_aside_len(&self, seat: Seat) -> usize {
        self.channels[seat].inflow.backlog.as_ref().map_or(0, |backlog| backlog.unread().len())
    }

    /// Runs `in_place` if the conversation's next bytes are in the link's oldest frame, after setting
    /// aside the frames of other calls that come before it.
    #[inline]
    fn read<T>(&mut self, seat: Seat, in_place: impl FnOnce(&mut Self) -> io::Result<T>) -> Option<T> {
        self.attended = true;
        let attempt = || {
            while self.channels[seat].inflow.backlog.is_none() {
                match self.next_data()? {
                    Some(owner) if owner == seat => return in_place(self).map(Some),
                    Some(owner) if self.set_aside(owner)? => {}
                    _ => break,
                }
            }
            Ok(None)
        };
        let outcome = attempt();
        self.unless_lost(outcome)
    }

    #[inline]
    fn unless_lost<T>(&mut self, outcome: io::Result<Option<T>>) -> Option<T> {
        outcome.unwrap_or_else(|cause| {
            self.lose_link(&cause);
            None
        })
    }

    /// Handles the frames before the next one with data, and returns whose that is.
    #[inline]
    pub fn read_notices(&mut self) -> Option<Seat> {
        self.attended = true;
        let outcome = self.next_data();
        self.unless_lost(outcome)
    }

    /// Sets aside the frame that [`Self::read_notices`] found, if all of it has arrived.
    pub fn skip_frame(&mut self, owner: Seat) -> bool {
        let outcome = self.set_aside(owner).map(Some);
        self.unless_lost(outcome).unwrap_or(false)
    }

    /// Sets aside all that has arrived, or stops at the first frame that someone is to be woken for.
    /// Returns whether it got to the end.
    pub fn drain(&mut self, stop_at_alert: bool) -> bool {
        let attended = self.attended;
        let mut is_drained = true;
        while let Some(owner) = self.read_notices() {
            is_drained = !stop_at_alert || self.alerts.is_empty();
            if !(is_drained && self.skip_frame(owner)) {
                break;
            }
        }
        self.attended = attended;
        is_drained
    }

    #[inline]
    fn fill(&mut self) -> io::Result<bool> {
        self.link.as_mut().map_or(Ok(false), |link| link.fill())
    }

    #[inline]
    fn next_data(&mut self) -> io::Result<Option<Seat>> {
        loop {
            let Some(link) = &mut self.link else { return Ok(None) };
            match self.head {
                Head::DataFor(seat) => return Ok(Some(seat)),
                Head::Unwanted if link.fill()? => {
                    link.consume(self.head_bytes);
                    self.head = Head::Unread;
                }
                Head::Unwanted => return Ok(None),
                Head::Unread => {
                    let Some((header, len)) = link.peek()? else { return Ok(None) };
                    let frame =
                        Frame::decode(header).ok_or_else(|| io::Error::other("it sent a malformed frame"))?;
                    if frame.step > SHORT_STEP && self.channels.skipped() + frame.step as usize > MOST_SKIPPED
                    {
                        return Err(io::Error::other(format!("it skipped more than {MOST_SKIPPED} calls")));
                    }
                    self.refund(frame.released);
                    if let Kind::Paid | Kind::Unpaid = frame.kind {
                        self.admit_data(&frame, len)?;
                    } else if !self.read_notice(&frame, len)? {
                        return Ok(None);
                    }
                }
            }
        }
    }

    #[inline]
    pub(super) fn count_off_head(&mut self, bytes: usize) {
        self.head_bytes -= bytes;
        if self.head_bytes == 0 {
            self.head = Head::Unread;
        }
    }

    #[inline]
    pub(super) fn count_consumed(&mut self, seat: Seat, bytes: usize) {
        self.channels[seat].inflow.consumed += bytes as u64;
        self.grant(seat);
    }

    #[inline]
    fn admit_data(&mut self, frame: &Frame, len: usize) -> io::Result<()> {
        (self.head, self.head_bytes) = (Head::Unwanted, len);
        if len == 0 {
            self.budget.note_peer_is_short();
        }
        let Some(seat) = self.admit(frame) else {
            self.budget.release(frame.charge.into());
            self.send_credit_if_due();
            return Ok(());
        };
        let inflow = &mut self.channels[seat].inflow;
        inflow.peers_ticket = frame.ticket;
        inflow.charged += u32::from(frame.charge);
        inflow.granted = inflow.granted.max(u64::from(frame.charge) * UNIT_BYTES);
        inflow.needs_grants = frame.kind == Kind::Unpaid;
        inflow.arrived += len as u64;
        if !self.budget.hold(frame.charge) || inflow.arrived > inflow.granted {
            self.channels[seat].spoiled = true;
            return Err(io::Error::other("it sent more than its budget and grants allow"));
        }
        self.grant(seat);
        if len == 0 {
            self.send_credit_if_due();
        } else {
            self.head = Head::DataFor(seat);
        }
        Ok(())
    }

    /// Finds the conversation of a frame, and checks that the two ranks made the same call.
    #[inline]
    fn admit(&mut self, frame: &Frame) -> Option<Seat> {
        let index = self.channels.open(frame.channel);
        let channel = &mut self.channels[index];
        if channel.unanswered > 0 || self.gone.is_some() {
            return None;
        }
        let seat = Seat { channel: index, ticket: channel.heard(frame.step)? };
        let conversation = &mut self.channels[seat];
        Self::alert(&mut self.alerts, conversation);
        if frame.channel.queue == Queue::Incoming {
            self.alerts.push(Alert::Receiver(frame.channel.lane));
        }
        if !std::mem::replace(&mut conversation.inflow.heard, true) {
            if frame.channel.lane.realm == Realm::Window && conversation.holder == Holder::Nobody {
                self.alerts.push(Alert::Access(frame.channel.lane));
            } else if frame.channel.lane == INQUIRY_LANE {
                self.alerts.push(Alert::Inquiry);
            }
            if conversation.holder == Holder::Refusal {
                self.end(seat);
                return None;
            } else if !conversation.described {
                conversation.label = frame.label;
            } else if conversation.label != frame.label && frame.kind != Kind::Refusal {
                let ours = conversation.label;
                self.mismatch(seat, ours, frame.label);
                return None;
            }
        }
        Some(seat)
    }

    #[inline(never)]
    fn read_notice(&mut self, frame: &Frame, len: usize) -> io::Result<bool> {
        let Some(link) = &mut self.link else { return Ok(false) };
        if !link.fill()? {
            return Ok(false);
        }
        if frame.kind == Kind::Letters {
            return self.file_letters(frame, len).map(|()| true);
        }
        let mut payload = SmallVec::<[u8; 16]>::from_elem(0, len);
        ViewMut::from(&mut payload[..]).write(link.payload());
        link.consume(len);
        let cause = || postcard::from_bytes::<Error>(&payload).map_err(io::Error::other);
        match frame.kind {
            Kind::Goodbye => self.peer_said_goodbye = true,
            Kind::Credit => {}
            Kind::Death => self.alerts.push(Alert::Death(frame.label[0] as usize)),
            Kind::Close => self.peer_closed_lane(frame, cause()?),
            Kind::Grant | Kind::Destination => self.answered(frame),
            Kind::Void if frame.channel.queue != Queue::Incoming => {
                return Err(io::Error::other("it sent a withdrawal of something that is not a message"));
            }
            kind => {
                let Some(seat) = self.admit(frame) else {
                    let index = self.channels.open(frame.channel);
                    let channel = &mut self.channels[index];
                    channel.peer_is_held_up |= kind == Kind::Overdue && channel.unanswered == 0;
                    return Ok(true);
                };
                let conversation = &mut self.channels[seat];
                match kind {
                    Kind::Overdue => {
                        let nanos = bytemuck::try_pod_read_unaligned::<u64>(&payload).unwrap_or(0);
                        conversation.inflow.overdue = NonZeroU64::new(nanos.max(1));
                    }
                    Kind::Refusal => {
                        (conversation.fault, conversation.spoiled) = (Some(Arc::new(cause()?)), true)
                    }
                    Kind::Placed => conversation.inflow.placed = true,
                    Kind::Note => {
                        conversation.inflow.peers_ticket = frame.ticket;
                        let notes = conversation.inflow.notes.get_or_insert_default();
                        if notes.unread().len() + len > MOST_NOTE_BYTES {
                            return Err(io::Error::other("it sent more notes than a call needs"));
                        }
                        notes.push(payload[..].into());
                    }
                    Kind::Void => self.voided(seat),
                    Kind::Offer => {
                        conversation.inflow.offer = bytemuck::try_pod_read_unaligned(&payload).ok()
                    }
                    _ => {}
                }
            }
        }
        Ok(true)
    }

    fn answered(&mut self, frame: &Frame) {
        let channel = self.channels.find(frame.channel);
        if let Some(conversation) = channel.and_then(|index| self.channels[index].get_mut(frame.ticket)) {
            match frame.kind {
                Kind::Grant => conversation.out.allowed = conversation.out.allowed.max(frame.label[0]),
                _ => conversation.out.destination = Some(frame.label[0]),
            }
            Self::alert(&mut self.alerts, conversation);
        }
    }

    fn voided(&mut self, seat: Seat) {
        let conversation = &mut self.channels[seat];
        conversation.inflow.voided = true;
        if conversation.holder == Holder::Nobody {
            self.end(seat);
        }
    }

    #[inline(never)]
    fn set_aside(&mut self, seat: Seat) -> io::Result<bool> {
        let Some(link) = &mut self.link else { return Ok(false) };
        if !link.fill()? {
            return Ok(false);
        }
        let conversation = &mut self.channels[seat];
        let spare = || self.spare_backlogs.pop().unwrap_or_default();
        conversation.inflow.backlog.get_or_insert_with(spare).push(link.payload());
        link.consume(self.head_bytes);
        self.head = Head::Unread;
        Self::alert(&mut self.alerts, conversation);
        Ok(true)
    }

    /// Takes back the start of a message from a receive that was cancelled, and asks for all the rest.
    pub fn unread(&mut self, seat: Seat, consumed: View<'_>) {
        let conversation = &mut self.channels[seat];
        (conversation.holder, conversation.sleeper) = (Holder::Nobody, None);
        let inflow = &mut conversation.inflow;
        if inflow.voided {
            self.end(seat);
        } else if !consumed.is_empty() {
            inflow.backlog.get_or_insert_with(Box::<Backlog>::default).unread_again(consumed);
            (inflow.consumed, inflow.window, inflow.returned) = (0, inflow.total, true);
            self.grant(seat);
        }
    }

    pub(super) fn discard_incoming(&mut self, seat: Seat) {
        if self.head == Head::DataFor(seat) {
            self.head = Head::Unwanted;
        }
        if self.channels[seat].inflow.backlog.is_some() {
            self.recycle_backlog(seat);
        }
    }

    fn recycle_backlog(&mut self, seat: Seat) {
        if let Some(mut backlog) = self.channels[seat].inflow.backlog.take()
            && self.spare_backlogs.len() < SPARE_BACKLOGS
            && backlog.capacity() as u64 <= 2 * self.budget.share_bytes()
        {
            backlog.clear();
            self.spare_backlogs.push(backlog);
        }
    }
}
