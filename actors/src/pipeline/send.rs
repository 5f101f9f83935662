//! Sending one message. Its label gives its type and length, and its bytes follow.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use fanfold_core::memory::{Borrowed, Buffers, Loan, Side};
use fanfold_core::{DataType, Error, Result, View};

use super::halves::{self, Placing};
use super::lane::Lane;
use super::node::Node;
use super::sprint;
use super::stepper::QUOTA_BYTES;
use super::turns::{PortId, Turns};
use super::wait::{Step, Wait, Work};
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
}

struct Outgoing<'a> {
    port: PortId,
    seat: Seat,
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
        let bytes = buffers.len(Side::Input);
        let mut span = Span::begin(move || Activity::message("send", node, lane.id).peer(to).bytes(bytes));
        let Some((port, seat, offers_half)) = start(lane, to, (dtype, span.stamp()), &mut buffers) else {
            span.end(None);
            return Self { node, state: State::Sent };
        };
        let outgoing =
            Outgoing { port, seat, buffers, loan: None, placing: offers_half.then(Placing::default) };
        Self { node, state: State::Sending(Wait::new(Some(timeout)), outgoing, span) }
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
        }
    }
}

impl Drop for Transmit<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if let State::Sending(wait, outgoing, _) = &mut self.state {
            wait.cancel(self.node, outgoing);
        }
    }
}

/// Sends a small message at once if nothing is before it. Otherwise returns its place, and whether it
/// offers to write [half](halves).
#[inline(never)]
fn start(
    lane: &Lane,
    to: usize,
    (dtype, stamp): (DataType, u64),
    buffers: &mut Buffers<'_>,
) -> Option<(PortId, Seat, bool)> {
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
    let channel = port.channels.open(channel);
    let seat = port.channels.issue(channel);
    port.adopt(seat, label);
    port.expect(seat, bytes.max(1) as u64, 0, 0);
    Some((id, seat, offers_half))
}

impl Work for Outgoing<'_> {
    type Output = ();

    #[inline]
    fn advance(&mut self, turns: &mut Turns<'_>) -> Result<Step<()>> {
        if self.loan.is_none() && self.buffers.len(Side::Input) >= Payload::LEAST_LENT_BYTES {
            self.loan = self.buffers.lend(Side::Input, false);
        }
        let heap_offset = self.loan.as_ref().and(self.buffers.heap_offset(Side::Input));
        let (port, (data, _)) = (&mut turns[self.port], self.buffers.views());
        let (total, mut moved) = (data.len().max(1), 0);
        let end = if self.placing.is_some() { halves::middle(total) } else { total };
        // Lending costs nothing, so it goes as far as it is allowed.
        let quota =
            if heap_offset.is_some() && port.peer_heap().is_some() { usize::MAX } else { QUOTA_BYTES };
        loop {
            let sent = port.channels[self.seat].out.sent as usize;
            let payload = match data.is_empty() {
                _ if sent == end || moved >= quota => break,
                true => Payload::signal(),
                false => Payload {
                    bytes: data.part(sent, end - sent),
                    heap_offset: heap_offset.map(|start| start + sent as u64),
                },
            };
            match port.send(self.seat, payload) {
                0 => break,
                bytes => moved += bytes,
            }
        }
        if let Some(placing) = &mut self.placing {
            port.flush();
            let placed = placing.advance(port, self.seat, data);
            moved += placed.unwrap_or(1);
            self.placing.take_if(|_| placed.is_none());
        }
        let is_done = port.channels[self.seat].out.sent == total as u64 && port.is_delivered(self.seat);
        turns.flush(self.port);
        Ok(if is_done { Step::Done(()) } else { Step::after(moved) })
    }

    fn seats(&self) -> impl Iterator<Item = (PortId, Seat)> {
        [(self.port, self.seat)].into_iter()
    }

    fn subject(&self, turns: &Turns<'_>) -> Option<Subject> {
        let Port { channels, peer, .. } = &turns[self.port];
        let [tags, bytes] = channels[self.seat].label;
        let dtype = *DataType::ALL.get(usize::from(tags as u8))?;
        Subject::send(channels[self.seat.channel].id.lane, *peer, dtype, bytes as usize)
    }

    fn review(&mut self, turns: &mut Turns<'_>, wait: &mut Wait, stuck: bool) -> Result<()> {
        if stuck {
            // Two ranks may each be sending to the other, with nobody receiving yet.
            turns[self.port].drain(false);
            turns.flush(self.port);
            turns[self.port].check(self.seat)?;
        }
        let port = &turns[self.port];
        wait.expired().map_or(Ok(()), |after| Err(Error::SendTimeout { rank: port.peer, after }))
    }

    fn listen(&mut self, turns: &mut Turns<'_>, wait: &mut Wait, _: &mut Context<'_>) {
        let sleeper = wait.sleeper(turns, self.port.nic);
        turns[self.port].listen(self.seat, sleeper);
        turns.flush(self.port);
    }

    #[inline]
    fn conclude(&mut self, turns: &mut Turns<'_>, failure: Option<&Error>) {
        let (port, loan) = (&mut turns[self.port], self.loan.take());
        if failure.is_some() {
            let out = &port.channels[self.seat].out;
            let loan = loan.filter(|_| out.last_lent != 0);
            if out.sent < out.total {
                port.say(self.seat, Kind::Void, View::EMPTY);
            }
            loan.iter().for_each(|loan| port.hold(self.seat, loan));
        }
        port.end(self.seat);
        turns.flush(self.port);
    }
}
