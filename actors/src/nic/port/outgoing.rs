//! Sending: flow control, and the outbox for frames that the link has no room for.

use std::cmp::Reverse;

use fanfold_core::{View, ViewMut};
use fanfold_transports::{Header, MOST_LENT_BYTES};

use super::{Alert, Head, Port};
use crate::nic::budget::UNIT_BYTES;
use crate::nic::channel::Seat;
use crate::nic::conversation::{Conversation, Hitch};
use crate::nic::frame::{Frame, Kind};

/// A frame this small queues for a full link at once, which puts it ahead of every bulk sender.
const SMALL_BYTES: usize = 16 << 10;
/// Payloads kept for the outbox to reuse.
const SPARE_PAYLOADS: usize = 4;

/// Bytes to send.
#[derive(Clone, Copy)]
pub struct Payload<'a> {
    pub bytes: View<'a>,
    /// Where they are in the heap, if the call keeps them unchanged there until they are delivered.
    pub heap_offset: Option<u64>,
}

impl<'a> Payload<'a> {
    /// Below this, copying is faster than waiting to hear that the peer has read the original.
    pub const LEAST_LENT_BYTES: usize = 32 << 10;

    /// What a stage sends when it has no data, so that a conversation is nothing but bytes.
    #[inline]
    pub fn signal() -> Self {
        Self { bytes: View::from(&[0u8][..]), heap_offset: None }
    }

    /// `bytes`, or those of a signal if there are none.
    #[inline(always)]
    pub fn or_signal(bytes: View<'a>) -> View<'a> {
        if bytes.is_empty() { Self::signal().bytes } else { bytes }
    }
}

impl Port {
    /// Whether a large payload in the heap is sent with no copy.
    #[inline]
    pub fn lends(&self) -> bool {
        self.link.as_ref().is_some_and(|link| link.takes_lent_frames())
    }

    /// Sends as much of `payload` as fits in a frame and is allowed, and returns how much.
    #[inline]
    pub fn send(&mut self, seat: Seat, payload: Payload<'_>) -> usize {
        self.send_part(seat, payload, None)
    }

    /// Like [`Self::send`], for `bytes` at `offset` of the heap that stay unchanged until the peer has answered.
    pub fn send_kept(&mut self, seat: Seat, bytes: View<'_>, offset: u64) -> usize {
        self.send_part(seat, Payload { bytes, heap_offset: None }, Some(offset))
    }

    /// Leaves only the kernel with references to the bytes of [`Self::send_kept`].
    pub fn copy_kept(&mut self) {
        self.with_link(|link| link.copy_kept());
    }

    #[inline(always)]
    fn send_part(&mut self, seat: Seat, payload: Payload<'_>, kept: Option<u64>) -> usize {
        let must_queue = self.channels[seat].out.hitch == Hitch::Queue;
        let lent = payload
            .heap_offset
            .filter(|_| !must_queue && payload.bytes.len() >= Payload::LEAST_LENT_BYTES && self.lends());
        let mut len = payload.bytes.len();
        if len > SMALL_BYTES {
            let copied = self.link.as_ref().map_or(SMALL_BYTES, |link| link.max_payload());
            len = len.min(if lent.is_some() { MOST_LENT_BYTES } else { copied });
        }
        let conversation = &mut self.channels[seat];
        if conversation.fault.is_some() {
            return 0;
        }
        let out = &mut conversation.out;
        let charge = if out.allowed == 0 { self.budget.quote(out.total) } else { 0 };
        let allowed = out.allowed.max(u64::from(charge) * UNIT_BYTES);
        if len as u64 > allowed - out.sent {
            // A frame never ends inside an element.
            len = (allowed - out.sent) as usize & !7;
        }
        if len == 0 {
            self.await_grant(seat);
            return 0;
        }
        let kind = if allowed >= out.total { Kind::Paid } else { Kind::Unpaid };
        let may_queue = len <= SMALL_BYTES || must_queue;
        let frame = Frame { charge, ..self.frame(seat, kind) };
        let is_sent = match (lent, kept) {
            (Some(offset), _) => self.transmit_lent(frame, offset, len),
            (None, Some(offset)) if !may_queue => {
                self.transmit_kept(frame, payload.bytes.part(0, len), offset)
            }
            (None, _) => self.transmit(frame, payload.bytes.part(0, len), may_queue),
        };
        if !is_sent {
            self.channels[seat].out.hitch = Hitch::Room;
            return 0;
        }
        self.count_sent(seat, &frame, len);
        let out = &mut self.channels[seat].out;
        out.allowed = allowed;
        if lent.is_some() {
            out.last_lent = self.accepted;
        }
        len
    }

    #[inline(always)]
    fn count_sent(&mut self, seat: Seat, frame: &Frame, len: usize) {
        self.channels[seat.channel].sent(frame.step);
        let out = &mut self.channels[seat].out;
        (out.spoke, out.announced, out.hitch) = (true, true, Hitch::None);
        out.sent += len as u64;
        out.last_frame = self.accepted;
    }

    /// [`Self::bytes`], if they are a whole frame that may be overwritten and [sent back](Self::send_back).
    #[inline]
    pub fn returnable(&self, seat: Seat) -> Option<ViewMut<'_>> {
        let Conversation { out, inflow, .. } = &self.channels[seat];
        let is_next = self.head == Head::DataFor(seat) && inflow.backlog.is_none() && self.outbox.is_empty();
        let is_allowed = self.is_open(seat) && out.sent + self.head_bytes as u64 <= out.allowed;
        self.link.as_ref().filter(|_| is_next && is_allowed)?.returnable()
    }

    /// Consumes the [returnable](Self::returnable) bytes, and sends what they now hold as the next ones.
    pub fn send_back(&mut self, seat: Seat) {
        let (out, len) = (&self.channels[seat].out, self.head_bytes);
        let frame = self.frame(seat, if out.allowed >= out.total { Kind::Paid } else { Kind::Unpaid });
        let header = self.header(frame);
        self.link.iter_mut().for_each(|link| link.send_back(&header));
        self.accept(frame);
        self.count_sent(seat, &frame, len);
        self.count_off_head(len);
        self.count_consumed(seat, len);
    }

    #[cold]
    fn await_grant(&mut self, seat: Seat) {
        let out = &mut self.channels[seat].out;
        out.hitch = Hitch::Credit;
        if !std::mem::replace(&mut out.announced, true) {
            self.say(seat, Kind::Unpaid, View::EMPTY);
        }
        self.read_notices();
    }

    /// Takes what a frame says the peer has released. Any frame may bring that, and then no credit follows.
    #[inline(always)]
    pub(super) fn refund(&mut self, released: u32) {
        if self.budget.refund(released) && !self.awaiting_credit.is_empty() {
            self.alert_those_awaiting_credit();
        }
    }

    #[cold]
    fn alert_those_awaiting_credit(&mut self) {
        self.alerts.extend(self.awaiting_credit.drain(..).map(Alert::Sleeper));
    }

    /// Whether the call is done with all that it sent: nothing is queued here or still on loan.
    #[inline]
    pub fn is_delivered(&mut self, seat: Seat) -> bool {
        self.flush();
        let out = &self.channels[seat].out;
        let (last_frame, last_lent) = (out.last_frame, out.last_lent);
        last_frame <= self.flushed && (last_lent <= self.taken || last_lent <= self.count_taken())
    }

    pub(super) fn count_taken(&mut self) -> u64 {
        if let Some(heap) = self.link.as_mut().and_then(|link| link.shared_heap()) {
            self.taken = heap.taken();
        }
        self.taken
    }

    /// Sends a frame of a conversation that carries none of its bytes.
    pub fn say(&mut self, seat: Seat, kind: Kind, payload: View<'_>) {
        if self.channels[seat].fault.is_none() {
            let frame = self.frame(seat, kind);
            self.channels[seat.channel].sent(frame.step);
            self.channels[seat].out.spoke = true;
            self.post(frame, payload);
        }
    }

    /// Shows the peer this rank's call, unless another frame has.
    pub fn greet(&mut self, seat: Seat) {
        if !self.channels[seat].out.spoke {
            self.say(seat, Kind::Hello, View::EMPTY);
        }
    }

    #[inline(always)]
    pub(super) fn grant(&mut self, seat: Seat) {
        if self.channels[seat].inflow.needs_grants {
            self.send_grant_if_due(seat);
        }
    }

    fn send_grant_if_due(&mut self, seat: Seat) {
        let conversation = &mut self.channels[seat];
        if let Some(limit) = conversation.inflow.take_grant().filter(|_| conversation.fault.is_none()) {
            self.answer_with(seat, Kind::Grant, limit);
        }
    }

    /// Sends a frame about the peer's bytes of a conversation, which the peer's own ticket names.
    pub fn answer_with(&mut self, seat: Seat, kind: Kind, value: u64) {
        let (ticket, bare) =
            (self.channels[seat].inflow.peers_ticket, Frame::bare(kind, self.channels[seat.channel].id));
        self.post(Frame { ticket, label: [value, 0], ..bare }, View::EMPTY);
    }

    #[inline]
    fn frame(&self, seat: Seat, kind: Kind) -> Frame {
        let channel = &self.channels[seat.channel];
        let (label, step) = (self.channels[seat].label, channel.step_to(seat.ticket));
        Frame { label, ticket: seat.ticket, step, ..Frame::bare(kind, channel.id) }
    }

    #[inline]
    fn header(&self, frame: Frame) -> Header {
        Frame { released: self.budget.released(), ..frame }.encode()
    }

    /// Sends or queues a frame that flow control does not cover.
    #[inline(never)]
    pub(super) fn post(&mut self, frame: Frame, payload: View<'_>) {
        self.transmit(frame, payload, true);
    }

    #[inline]
    fn transmit(&mut self, frame: Frame, payload: View<'_>, may_queue: bool) -> bool {
        let header = self.header(frame);
        if self.gone.is_some() {
            return false;
        }
        // A link that cannot be written to is found dead by reading, after the frames that say why.
        let is_sent = self.empty_outbox()
            && self.link.as_mut().is_some_and(|link| link.send(&header, payload).unwrap_or(false));
        if !is_sent {
            if !may_queue {
                return false;
            }
            let mut bytes = self.spare_payloads.pop().unwrap_or_default();
            payload.append_to(&mut bytes);
            self.outbox.push_back((header, bytes));
        }
        self.accept(frame);
        true
    }

    fn transmit_kept(&mut self, frame: Frame, payload: View<'_>, offset: u64) -> bool {
        let header = self.header(frame);
        let is_sent = self.gone.is_none()
            && self.empty_outbox()
            && self
                .link
                .as_mut()
                .is_some_and(|link| link.send_kept(&header, payload, offset).unwrap_or(false));
        if is_sent {
            self.accept(frame);
        }
        is_sent
    }

    fn transmit_lent(&mut self, frame: Frame, offset: u64, len: usize) -> bool {
        let header = self.header(frame);
        let is_sent = self.gone.is_none()
            && self.empty_outbox()
            && (self.link.as_mut().and_then(|link| link.shared_heap()))
                .is_some_and(|heap| heap.send_lent(&header, offset, len));
        if is_sent {
            self.accept(frame);
        }
        is_sent
    }

    #[inline]
    fn accept(&mut self, frame: Frame) {
        self.budget.sent(frame.charge);
        self.accepted += 1;
    }

    #[inline(always)]
    fn empty_outbox(&mut self) -> bool {
        self.outbox.is_empty() || self.send_queued()
    }

    #[cold]
    fn send_queued(&mut self) -> bool {
        while let Some((header, payload)) = self.outbox.front() {
            if !self.link.as_mut().is_some_and(|link| link.send(header, payload[..].into()).unwrap_or(false))
            {
                return false;
            }
            if let Some((_, mut payload)) = self.outbox.pop_front()
                && self.spare_payloads.len() < SPARE_PAYLOADS
            {
                payload.clear();
                self.spare_payloads.push(payload);
            }
        }
        true
    }

    /// Pushes out what is queued. It must follow every use of the port, or the peer may sleep on.
    #[inline(always)]
    pub fn flush(&mut self) {
        self.empty_outbox();
        let Some(link) = &mut self.link else { return };
        let last_is_out = link.flush().unwrap_or(false);
        let handed_over = self.accepted - self.outbox.len() as u64;
        self.flushed = self.flushed.max(handed_over.saturating_sub((!last_is_out).into()));
        if !(self.awaiting_flush.is_empty() && self.loans.is_empty() && self.gone.is_none()) {
            self.after_flush();
        }
    }

    #[cold]
    fn after_flush(&mut self) {
        while let Some(&Reverse((frame, sleeper))) = self.awaiting_flush.peek()
            && frame <= self.flushed
        {
            self.awaiting_flush.pop();
            self.alerts.push(Alert::Sleeper(sleeper));
        }
        let taken = self.count_taken();
        self.loans.retain(|(frame, _)| *frame > taken);
        if let Some(link) =
            self.link.as_mut().filter(|_| self.gone.is_some() && self.flushed == self.accepted)
        {
            link.hang_up();
        }
    }
}
