//! Sending one message. Its label gives its type and length, and its bytes follow.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use fanfold_core::memory::{Borrowed, Buffers, Loan, Side};
use fanfold_core::{DataType, Error, Result, View};

use super::device::Outbox;
use super::halves::{self, Placing};
use super::lane::Lane;
use super::node::Node;
use super::sprint;
use super::stepper::QUOTA_BYTES;
use super::turns::{PortId, Turns};
use super::wait::{Step, Wait, Work};
use crate::gpu::DeviceRegion;
use crate::nic::{Address, Kind, Payload, Port, Queue, Seat};
use crate::observe::{Activity, STAMP_SHIFT, Span, Subject};

/// A message on its way. If it is dropped, the receiver gets all of it or nothing.
pub struct Transmit<'a> {
    node: &'a Node,
    state: State<'a>,
}

#[expect(clippy::large_enum_variant, reason = "a box would be an allocation in every large send")]
enum State<'a> {
    /// The message went out whole when it was made.
    Sent,
    Refused(Box<Error>),
    Sending(Wait, Outgoing<'a>, Span),
    Downloading(Box<(Wait, Outbox<'a>, Span)>),
}

/// A message's place on its link.
pub(super) struct Conversation {
    pub port: PortId,
    pub seat: Seat,
}

struct Outgoing<'a> {
    conversation: Conversation,
    buffers: Buffers<'a>,
    loan: Option<Loan>,
    placing: Option<Placing>,
}

impl<'a> Transmit<'a> {
    /// Takes the next place among the lane's messages to rank `to`, unless `data` is an error.
    #[inline(always)]
    pub fn new(
        lane: &'a Lane,
        to: usize,
        dtype: DataType,
        data: Result<Borrowed<'a>>,
        timeout: Duration,
    ) -> Self {
        let node = &*lane.node;
        let mut buffers = match node.check_rank(to).and(data) {
            Ok(data) => Buffers::input(data),
            Err(cause) => return Self { node, state: State::Refused(Box::new(cause)) },
        };
        let mut span = begin_span(lane, to, buffers.len(Side::Input));
        let Some((conversation, offers_half)) = start(lane, to, (dtype, span.stamp()), &mut buffers) else {
            span.end(None);
            return Self { node, state: State::Sent };
        };
        let outgoing =
            Outgoing { conversation, buffers, loan: None, placing: offers_half.then(Placing::default) };
        Self { node, state: State::Sending(Wait::new(Some(timeout)), outgoing, span) }
    }

    /// Like [`Self::new`], for a message on a GPU.
    pub fn from_device(
        lane: &'a Lane,
        to: usize,
        dtype: DataType,
        data: Result<DeviceRegion>,
        timeout: Duration,
    ) -> Self {
        let node = &*lane.node;
        let region = match node.check_rank(to).and(data) {
            Ok(region) => region,
            Err(cause) => return Self { node, state: State::Refused(Box::new(cause)) },
        };
        let mut span = begin_span(lane, to, region.len_bytes());
        let label = [dtype as u64 | span.stamp() << STAMP_SHIFT, region.len_bytes() as u64];
        let mut turns = node.turns();
        let port = node.port(&mut turns, to);
        turns[port].begin_whole(lane.channel(Queue::Outgoing));
        let outbox = Outbox::new(node, Conversation::open(&mut turns, lane, port, label), region);
        Self { node, state: State::Downloading(Box::new((Wait::new(Some(timeout)), outbox, span))) }
    }
}

impl Future for Transmit<'_> {
    type Output = Result<()>;

    #[inline(always)]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        match self.state {
            State::Sent => Poll::Ready(Ok(())),
            _ => self.get_mut().go_on(cx),
        }
    }
}

impl Transmit<'_> {
    fn go_on(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        match &mut self.state {
            State::Sent => Poll::Ready(Ok(())),
            State::Refused(cause) => Poll::Ready(Err(Error::clone(cause))),
            State::Sending(wait, outgoing, span) => span.poll(|| wait.poll(self.node, outgoing, cx)),
            State::Downloading(download) => {
                let (wait, outbox, span) = &mut **download;
                span.poll(|| wait.poll(self.node, outbox, cx))
            }
        }
    }
}

impl Drop for Transmit<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        match &mut self.state {
            State::Sent | State::Refused(_) => {}
            State::Sending(wait, outgoing, _) => wait.cancel(self.node, outgoing),
            State::Downloading(download) => download.0.cancel(self.node, &mut download.1),
        }
    }
}

#[inline(always)]
fn begin_span(lane: &Lane, to: usize, bytes: usize) -> Span {
    Span::begin(move || Activity::message("send", &lane.node, lane.id).peer(to).bytes(bytes))
}

/// Sends a small message at once if nothing is before it. Otherwise returns its place, and whether it
/// offers to write [half](halves).
#[inline(never)]
fn start(
    lane: &Lane,
    to: usize,
    (dtype, stamp): (DataType, u64),
    buffers: &mut Buffers<'_>,
) -> Option<(Conversation, bool)> {
    let mut turns = lane.node.turns();
    let (id, channel) = (lane.node.port(&mut turns, to), lane.channel(Queue::Outgoing));
    let (port, bytes) = (&mut turns[id], buffers.len(Side::Input));
    let mut label = [dtype as u64 | stamp << STAMP_SHIFT, bytes as u64];
    if port.begin_whole(channel)
        && sprint::is_small(bytes, buffers)
        && port.send_whole(Address::of(channel), Kind::Paid, label, Payload::or_signal(buffers.views().0))
    {
        turns.flush(id);
        if turns[id].is_flushed() {
            lane.node.record_message(Subject::send(lane.id, to, dtype, bytes));
            return None;
        }
    }
    let port = &mut turns[id];
    let offers_half = bytes >= halves::LEAST_BYTES
        && buffers.heap_offset(Side::Input).is_some()
        && port.peer_heap().is_some();
    label[0] |= if offers_half { halves::OFFERED } else { 0 };
    Some((Conversation::open(&mut turns, lane, id, label), offers_half))
}

impl Conversation {
    /// Takes the next place among the lane's messages on a port, with whatever has passed of this one.
    #[inline]
    fn open(turns: &mut Turns<'_>, lane: &Lane, id: PortId, label: [u64; 2]) -> Self {
        let port = &mut turns[id];
        let channel = port.channels.open(lane.channel(Queue::Outgoing));
        let seat = port.channels.issue(channel);
        port.adopt(seat, label);
        port.expect(seat, label[1].max(1), 0, 0);
        Self { port: id, seat }
    }

    pub fn subject(&self, turns: &Turns<'_>) -> Option<Subject> {
        let Port { channels, peer, .. } = &turns[self.port];
        let [tags, bytes] = channels[self.seat].label;
        let dtype = *DataType::ALL.get(usize::from(tags as u8))?;
        Subject::send(channels[self.seat.channel].id.lane, *peer, dtype, bytes as usize)
    }

    pub fn review(&self, turns: &mut Turns<'_>, wait: &Wait, stuck: bool) -> Result<()> {
        if stuck {
            // Two ranks may each be sending to the other, with nobody receiving yet.
            turns[self.port].drain(false);
            turns.flush(self.port);
            turns[self.port].check(self.seat)?;
        }
        let port = &turns[self.port];
        wait.expired().map_or(Ok(()), |after| Err(Error::SendTimeout { rank: port.peer, after }))
    }

    pub fn listen(&self, turns: &mut Turns<'_>, wait: &mut Wait) {
        let sleeper = wait.sleeper(turns, self.port.nic);
        turns[self.port].listen(self.seat, sleeper);
        turns.flush(self.port);
    }

    /// Gives up the place, and withdraws what has been sent of a message that `has_failed`.
    #[inline]
    pub fn end(&self, turns: &mut Turns<'_>, has_failed: bool) {
        let port = &mut turns[self.port];
        let out = &port.channels[self.seat].out;
        if has_failed && out.sent < out.total {
            port.say(self.seat, Kind::Void, View::EMPTY);
        }
        port.end(self.seat);
        turns.flush(self.port);
    }
}

impl Work for Outgoing<'_> {
    type Output = ();

    #[inline]
    fn advance(&mut self, turns: &mut Turns<'_>) -> Result<Step<()>> {
        let Conversation { port: id, seat } = self.conversation;
        if self.loan.is_none() && self.buffers.len(Side::Input) >= Payload::LEAST_LENT_BYTES {
            self.loan = self.buffers.lend(Side::Input, false);
        }
        let heap_offset = self.loan.as_ref().and(self.buffers.heap_offset(Side::Input));
        let (port, (data, _)) = (&mut turns[id], self.buffers.views());
        let (total, mut moved) = (data.len().max(1), 0);
        let end = if self.placing.is_some() { halves::middle(total) } else { total };
        // Lending costs nothing, so it goes as far as it is allowed.
        let quota = if heap_offset.is_some() && port.lends() { usize::MAX } else { QUOTA_BYTES };
        loop {
            let sent = port.channels[seat].out.sent as usize;
            let payload = match data.is_empty() {
                _ if sent == end || moved >= quota => break,
                true => Payload::signal(),
                false => Payload {
                    bytes: data.part(sent, end - sent),
                    heap_offset: heap_offset.map(|start| start + sent as u64),
                },
            };
            match port.send(seat, payload) {
                0 => break,
                bytes => moved += bytes,
            }
        }
        if let Some(placing) = &mut self.placing {
            port.flush();
            let placed = placing.advance(port, seat, data);
            moved += placed.unwrap_or(1);
            self.placing.take_if(|_| placed.is_none());
        }
        let is_done = port.channels[seat].out.sent == total as u64 && port.is_delivered(seat);
        turns.flush(id);
        Ok(if is_done { Step::Done(()) } else { Step::after(moved) })
    }

    fn seats(&self) -> impl Iterator<Item = (PortId, Seat)> {
        [(self.conversation.port, self.conversation.seat)].into_iter()
    }

    fn subject(&self, turns: &Turns<'_>) -> Option<Subject> {
        self.conversation.subject(turns)
    }

    fn review(&mut self, turns: &mut Turns<'_>, wait: &mut Wait, stuck: bool) -> Result<()> {
        self.conversation.review(turns, wait, stuck)
    }

    fn listen(&mut self, turns: &mut Turns<'_>, wait: &mut Wait, _: &mut Context<'_>) {
        self.conversation.listen(turns, wait);
    }

    #[inline]
    fn conclude(&mut self, turns: &mut Turns<'_>, failure: Option<&Error>) {
        let (port, seat) = (&mut turns[self.conversation.port], self.conversation.seat);
        let is_read_in_place = failure.is_some() && port.channels[seat].out.last_lent != 0;
        self.loan.take().filter(|_| is_read_in_place).iter().for_each(|loan| port.hold(seat, loan));
        self.conversation.end(turns, failure.is_some());
    }
}
