//! Moves runs of host memory into or out of a [pipe](super::pipe), frame by frame.

use std::future::poll_fn;
use std::sync::Weak;
use std::task::{Context, Poll};
use std::time::Duration;

use fanfold_core::{Error, Result};

use super::place::Bytes;
use super::runs::Cursor;
use crate::nic::{Payload, Port, Seat};
use crate::pipeline::Node;
use crate::pipeline::stepper::QUOTA_BYTES;
use crate::pipeline::turns::{PortId, Turns};
use crate::pipeline::wait::{Step, Wait, Work};

/// A shorter run is not worth a system call of its own, so it is copied together with its neighbours.
const SHORT_RUN_BYTES: usize = 64 << 10;
/// Short runs are sent this many bytes at a time, which stay in the cache between the two copies.
const GATHERED_BYTES: usize = 256 << 10;

/// Runs `flow` to its end, in the conversation at `seat`.
pub async fn run(
    node: &Weak<Node>,
    port: PortId,
    seat: Seat,
    timeout: Option<Duration>,
    flow: impl Flow,
) -> Result<()> {
    let mut running = Running { node, wait: Wait::new(timeout), work: Flowing { port, seat, flow } };
    poll_fn(|cx| match node.upgrade() {
        Some(node) => running.wait.poll(&node, &mut running.work, cx),
        None => Poll::Ready(Err(Error::Closed)),
    })
    .await
}

/// Bytes on their way into or out of a conversation.
pub trait Flow {
    /// Moves what it can of the next frame, and returns how much, or `None` once it is done.
    fn step(&mut self, port: &mut Port, seat: Seat) -> Option<usize>;
}

pub struct Writing<'a> {
    source: Bytes<'a>,
    cursor: Cursor<'a>,
    kept: Option<u64>,
    gathered: Vec<u8>,
    gathered_sent: usize,
}

impl<'a> Writing<'a> {
    pub fn new(source: Bytes<'a>, cursor: Cursor<'a>, kept: Option<u64>) -> Self {
        Self { source, cursor, kept, gathered: Vec::new(), gathered_sent: 0 }
    }
}

impl Flow for Writing<'_> {
    fn step(&mut self, port: &mut Port, seat: Seat) -> Option<usize> {
        let source = self.source.view();
        let is_short = self.cursor.peek().is_some_and(|run| run.len < SHORT_RUN_BYTES);
        if self.gathered_sent == self.gathered.len() && is_short && !self.cursor.is_last() {
            self.gathered.clear();
            self.gathered_sent = 0;
            for (_, run) in self.cursor.take(GATHERED_BYTES) {
                source.part(run.offset, run.len).append_to(&mut self.gathered);
            }
        }
        let mut send = |bytes| port.send(seat, Payload { bytes, heap_offset: None });
        if self.gathered_sent < self.gathered.len() {
            let sent = send(self.gathered[self.gathered_sent..].into());
            self.gathered_sent += sent;
            return Some(sent);
        }
        if let Some(run) = self.cursor.peek().filter(|run| run.len > 0) {
            let bytes = source.part(run.offset, run.len);
            let sent = match self.kept.filter(|_| run.len >= SHORT_RUN_BYTES) {
                Some(offset) => port.send_kept(seat, bytes, offset + run.offset as u64),
                None => send(bytes),
            };
            self.cursor.advance(sent);
            return Some(sent);
        }
        let out = &port.channels[seat].out;
        (out.sent == out.total && !port.is_delivered(seat)).then_some(0)
    }
}

pub struct Reading<'a> {
    pub target: Bytes<'a>,
    pub cursor: Cursor<'a>,
}

impl Flow for Reading<'_> {
    fn step(&mut self, port: &mut Port, seat: Seat) -> Option<usize> {
        let (run, target) = (self.cursor.peek().filter(|run| run.len > 0)?, self.target.view_mut());
        if run.len >= SHORT_RUN_BYTES || self.cursor.is_last() {
            let read = port.read_into(seat, target.part(run.offset, run.len), 0);
            self.cursor.advance(read);
            return Some(read);
        }
        let (arrived, mut read) = (port.readable(seat).min(QUOTA_BYTES), 0);
        for (at, run) in self.cursor.take(arrived) {
            target.skip(run.offset).write(port.bytes(seat).part(at, run.len));
            read += run.len;
        }
        if read > 0 {
            port.consume(seat, read);
        }
        Some(read)
    }
}

struct Flowing<F> {
    port: PortId,
    seat: Seat,
    flow: F,
}

impl<F: Flow> Work for Flowing<F> {
    type Output = ();

    fn advance(&mut self, turns: &mut Turns<'_>) -> Result<Step<()>> {
        let mut moved = 0;
        let step = loop {
            match self.flow.step(&mut turns[self.port], self.seat) {
                None => break Step::Done(()),
                Some(0) => break Step::after(moved),
                Some(bytes) => moved += bytes,
            }
            if moved >= QUOTA_BYTES {
                break Step::Moved(moved);
            }
        };
        turns.flush(self.port);
        Ok(step)
    }

    fn seats(&self) -> impl Iterator<Item = (PortId, Seat)> {
        [(self.port, self.seat)].into_iter()
    }

    fn review(&mut self, turns: &mut Turns<'_>, wait: &mut Wait, stuck: bool) -> Result<()> {
        if stuck {
            turns[self.port].unblock(self.seat);
            turns.flush(self.port);
            // That may have brought the last bytes, and then the end of the link.
            let port = &mut turns[self.port];
            let conversation = &port.channels[self.seat];
            let is_unread =
                conversation.inflow.backlog.is_some() && conversation.out.sent >= conversation.out.total;
            let failure = conversation.fault.as_deref().or(port.gone().filter(|_| !is_unread));
            failure.map_or(Ok(()), |cause| Err(cause.clone()))?;
        }
        let port = &turns[self.port];
        let (rank, entered) = (port.peer, port.channels[self.seat].inflow.heard);
        wait.expired().map_or(Ok(()), |after| Err(Error::Timeout { rank, entered, after }))
    }

    fn listen(&mut self, turns: &mut Turns<'_>, wait: &mut Wait, _: &mut Context<'_>) {
        let sleeper = wait.sleeper(turns, self.port.nic);
        turns[self.port].listen(self.seat, sleeper);
        turns.flush(self.port);
    }

    fn conclude(&mut self, turns: &mut Turns<'_>, _: Option<&Error>) {
        turns[self.port].channels[self.seat].sleeper = None;
    }
}

/// Concludes the wait if its future is dropped.
struct Running<'a, F: Flow> {
    node: &'a Weak<Node>,
    wait: Wait,
    work: Flowing<F>,
}

impl<F: Flow> Drop for Running<'_, F> {
    fn drop(&mut self) {
        if let Some(node) = self.node.upgrade() {
            self.wait.cancel(&node, &mut self.work);
        }
    }
}
