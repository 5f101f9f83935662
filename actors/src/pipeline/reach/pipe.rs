//! One access's conversation: a stream of bytes each way, in a lane of its own.
//!
//! Its label is the length of the request, which opens the holder's stream. Either end may break off
//! with a refusal, which carries the cause, and the lane is never used again.

use std::sync::{Arc, Weak};
use std::time::Duration;

use fanfold_core::{Error, Result, View, ViewMut};

use super::flow::{self, Flow, Reading, Writing};
use super::place::{Bytes, Place};
use super::runs::{Cursor, Run, Runs};
use super::staging::{Download, Upload};
use crate::nic::{ChannelId, LaneId, Port, Queue, Seat};
use crate::pipeline::Node;
use crate::pipeline::turns::PortId;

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
        self.run(Writing::new(source, cursor, kept)).await
    }

    async fn run(&self, flow: impl Flow) -> Result<()> {
        flow::run(&self.node, self.port, self.seat.ok_or(Error::Finished)?, self.timeout, flow).await
    }
}

impl Drop for Pipe {
    fn drop(&mut self) {
        if let Some(node) = self.seat.and_then(|_| self.node.upgrade()) {
            self.end(Some(&Error::Cancelled { rank: node.rank }));
        }
    }
}
