//! Sending one message. Its label gives its type and length, and its bytes follow.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use fanfold_core::memory::{Borrowed, Buffers, Loan, Side};
use fanfold_core::{DataType, Error, Result, View};

use super::lane::Lane;
use super::node::Node;
use super::sprint;
use super::stepper::QUOTA_BYTES;
use super::turns::{PortId, Turns};
use super::wait::{Step, Wait, Work};
use crate::nic::{Address, Kind, Payload, Queue, Seat};

/// A message on its way. If it is dropped, the receiver gets all of it or nothing.
pub struct Transmit<'a> {
    node: &'a Node,
    wait: Wait,
    /// `None` if the message went out whole when it was made.
    work: Result<Option<Outgoing<'a>>, Box<Error>>,
}

struct Outgoing<'a> {
    port: PortId,
    seat: Seat,
    buffers: Buffers<'a>,
    loan: Option<Loan>,
}

impl<'a> Transmit<'a> {
    /// Takes the next place among the lane's messages to rank `to`, unless `data` is an error.
    #[inline]
    pub fn new(
        lane: &'a Lane,
        to: usize,
        dtype: DataType,
        data: Result<Borrowed<'a>>,
        timeout: Duration,
    ) -> Self {
        let node = &*lane.node;
        let work = node
            .check_rank(to)
            .and(data)
            .map_err(Box::new)
            .map(|data| Outgoing::start(lane, to, dtype, data));
        Self { node, wait: Wait::new(Some(timeout)), work }
    }
}

impl Future for Transmit<'_> {
    type Output = Result<()>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let Self { node, wait, work } = self.get_mut();
        match work {
            Ok(None) => Poll::Ready(Ok(())),
            Ok(Some(work)) => wait.poll(node, work, cx),
            Err(cause) => Poll::Ready(Err(Error::clone(cause))),
        }
    }
}

impl Drop for Transmit<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Ok(Some(work)) = &mut self.work {
            self.wait.cancel(self.node, work);
        }
    }
}

impl<'a> Outgoing<'a> {
    /// Sends a small message at once if nothing is before it, and otherwise gives it a ticket.
    fn start(lane: &Lane, to: usize, dtype: DataType, data: Borrowed<'a>) -> Option<Self> {
        let (mut turns, mut buffers) = (lane.node.turns(), Buffers::input(data));
        let (id, channel) = (lane.node.port(&mut turns, to), lane.channel(Queue::Outgoing));
        let (port, bytes) = (&mut turns[id], buffers.len(Side::Input));
        let label = [dtype as u64, bytes as u64];
        if port.begin_whole(channel)
            && sprint::is_small(bytes, &buffers)
            && port.send_whole(Address::of(channel), Kind::Paid, label, Payload::or_signal(buffers.views().0))
        {
            turns.flush(id);
            if turns[id].is_flushed() {
                return None;
            }
        }
        let port = &mut turns[id];
        let channel = port.channels.open(channel);
        let seat = port.channels.issue(channel);
        port.adopt(seat, label);
        port.expect(seat, bytes.max(1) as u64, 0, 0);
        Some(Self { port: id, seat, buffers, loan: None })
    }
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
        let mut moved = 0;
        let is_sent = loop {
            let out = &port.channels[self.seat].out;
            let payload = match out.sent {
                sent if sent == out.total => break true,
                _ if moved >= QUOTA_BYTES => break false,
                _ if data.is_empty() => Payload::signal(),
                sent => Payload {
                    bytes: data.skip(sent as usize),
                    heap_offset: heap_offset.map(|start| start + sent),
                },
            };
            match port.send(self.seat, payload) {
                0 => break false,
                bytes => moved += bytes,
            }
        };
        let is_done = is_sent && port.is_delivered(self.seat);
        turns.flush(self.port);
        Ok(if is_done { Step::Done(()) } else { Step::after(moved) })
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
    fn conclude(&mut self, turns: &mut Turns<'_>, _: &mut Wait, failure: Option<&Error>) {
        let (port, loan) = (&mut turns[self.port], self.loan.take());
        if failure.is_some() {
            let out = &port.channels[self.seat].out;
            if out.sent < out.total {
                port.say(self.seat, Kind::Void, View::EMPTY);
            }
            loan.iter().for_each(|loan| port.hold(self.seat, loan));
        }
        port.end(self.seat);
        turns.flush(self.port);
    }
}
