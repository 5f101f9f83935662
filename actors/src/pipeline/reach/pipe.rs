//! One access's conversation: a stream of bytes each way, in a lane of its own.
//!
//! Its label is the length of the request, which opens the holder's stream. Either end may break off
//! with a refusal, which carries the cause, and the lane is never used again.

use std::future::poll_fn;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll};
use std::time::Duration;

use fanfold_core::{Error, Result, View, ViewMut};

use super::place::{Bytes, Place};
use super::runs::{Cursor, Run, Runs};
use super::staging::{Download, Upload};
use crate::nic::{ChannelId, LaneId, Payload, Port, Queue, Seat};
use crate::pipeline::Node;
use crate::pipeline::stepper::QUOTA_BYTES;
use crate::pipeline::turns::{PortId, Turns};
use crate::pipeline::wait::{Step, Wait, Work};

/// A shorter run is not worth a system call of its own, so it is copied together with its neighbours.
const SHORT_RUN_BYTES: usize = 64 << 10;
/// Short runs are sent this many bytes at a time, which stay in the cache between the two copies.
const GATHERED_BYTES: usize = 256 << 10;

/// See the [module](self). Dropping it breaks the access off.
pub struct Pipe {
    /// Weak, so that a holder which stalls does not keep the owner's communicator open.
    node: Weak<Node>,
    port: PortId,
    /// `None` once it has ended.
    seat: Option<Seat>,
    timeout: Option<Duration>,
}

impl Pipe {
    /// Takes the conversation in `lane`, and returns the length of its request: `request_bytes` for
    /// the end that begins it.
    pub fn new(
        node: &Arc<Node>,
        peer: usize,
        lane: LaneId,
        request_bytes: Option<usize>,
        timeout: Option<Duration>,
    ) -> (Self, usize) {
        let mut turns = node.turns();
        let port = node.port(&mut turns, peer);
        let channels = &mut turns[port].channels;
        let channel = channels.open(ChannelId { lane, queue: Queue::Collectives });
        let seat = channels.issue(channel);
        let label = &mut channels[seat].label[0];
        *label = request_bytes.map_or(*label, |bytes| bytes as u64);
        (Self { node: Arc::downgrade(node), port, seat: Some(seat), timeout }, *label as usize)
    }

    fn with_port(&self, seat: Option<Seat>, work: impl FnOnce(&mut Port, Seat)) {
        if let Some((node, seat)) = self.node.upgrade().zip(seat) {
            let mut turns = node.turns();
            work(&mut turns[self.port], seat);
            turns.flush(self.port);
        }
    }

    /// See [`Port::copy_kept`].
    pub fn copy_kept(&self) {
        self.with_port(self.seat, |port, _| port.copy_kept());
    }

    /// Lifts the timeout.
    pub fn wait_for_ever(&mut self) {
        self.timeout = None;
    }

    /// Says how many bytes go each way in all.
    pub fn expect(&self, outgoing: usize, incoming: usize) {
        self.with_port(self.seat, |port, seat| port.expect(seat, outgoing as u64, incoming as u64, 0));
    }

    /// Raises the count of incoming bytes.
    pub fn expect_more(&self, incoming: usize) {
        self.with_port(self.seat, |port, seat| {
            let conversation = &port.channels[seat];
            port.expect(seat, conversation.out.total, conversation.inflow.total + incoming as u64, 0);
        });
    }

    /// Ends the conversation, and tells the other end of a failure.
    pub fn end(&mut self, failure: Option<&Error>) {
        let seat = self.seat.take();
        self.with_port(seat, |port, seat| {
            let conversation = &port.channels[seat];
            // The other end keeps a conversation that it has refused until it has heard something.
            match failure.filter(|_| conversation.fault.is_none() || !conversation.out.spoke) {
                Some(cause) => port.refuse(seat, cause),
                None => port.end(seat),
            }
            // Nobody is about to read the link again, so the next request must not wait for that.
            port.attended = false;
        });
    }

    pub async fn write_all(&self, bytes: &[u8]) -> Result<()> {
        let whole = [Run { offset: 0, len: bytes.len() }];
        self.write_host(View::from(bytes).into(), Cursor::new(&whole), None).await
    }

    pub async fn read_all(&self, bytes: &mut [u8]) -> Result<()> {
        let whole = [Run { offset: 0, len: bytes.len() }];
        let target = Bytes::from(ViewMut::from(bytes));
        self.run(Reading { target, cursor: Cursor::new(&whole) }).await
    }

    pub async fn write_word(&self, word: u64) -> Result<()> {
        self.write_all(&word.to_le_bytes()).await
    }

    pub async fn read_word(&self) -> Result<u64> {
        let mut bytes = [0; _];
        self.read_all(&mut bytes).await.map(|()| u64::from_le_bytes(bytes))
    }

    pub async fn write(&self, source: &Place<'_>, runs: &Runs) -> Result<()> {
        match source {
            Place::Host(source) => self.write_host(*source, runs.cursor(), None).await,
            Place::Device(source) => {
                let mut download = Download::new(source, runs.cursor(), runs.bytes());
                while let Some(chunk) = download.next().await? {
                    self.write_all(chunk).await?;
                }
                Ok(())
            }
        }
    }

    pub async fn read(&self, target: &Place<'_>, runs: &Runs) -> Result<()> {
        match target {
            Place::Host(target) => self.run(Reading { target: *target, cursor: runs.cursor() }).await,
            Place::Device(target) => {
                let mut upload = Upload::new(target, runs.cursor(), runs.bytes());
                while let Some(chunk) = upload.next().await? {
                    self.read_all(chunk).await?;
                }
                Ok(())
            }
        }
    }

    /// `kept` is the source's offset in the heap, if it stays unchanged until the other end has read it.
    pub async fn write_host(&self, source: Bytes<'_>, cursor: Cursor<'_>, kept: Option<u64>) -> Result<()> {
        self.run(Writing { source, cursor, kept, gathered: Vec::new(), gathered_sent: 0 }).await
    }

    async fn run(&self, flow: impl Flow) -> Result<()> {
        let work = Flowing { port: self.port, seat: self.seat.ok_or(Error::Finished)?, flow };
        let mut running = Running { node: &self.node, wait: Wait::new(self.timeout), work };
        poll_fn(|cx| match running.node.upgrade() {
            Some(node) => running.wait.poll(&node, &mut running.work, cx),
            None => Poll::Ready(Err(Error::Closed)),
        })
        .await
    }
}

impl Drop for Pipe {
    fn drop(&mut self) {
        if let Some(node) = self.seat.and_then(|_| self.node.upgrade()) {
            self.end(Some(&Error::Cancelled { rank: node.rank }));
        }
    }
}

/// Bytes on their way into or out of a conversation.
trait Flow {
    /// Moves what it can of the next frame, and returns how much, or `None` once it is done.
    fn step(&mut self, port: &mut Port, seat: Seat) -> Option<usize>;
}

struct Writing<'a> {
    source: Bytes<'a>,
    cursor: Cursor<'a>,
    kept: Option<u64>,
    gathered: Vec<u8>,
    gathered_sent: usize,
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

struct Reading<'a> {
    target: Bytes<'a>,
    cursor: Cursor<'a>,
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
