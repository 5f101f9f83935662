//! One end of a simulated link.
//!
//! It allows itself all that [`Link`] does: payloads arrive in pieces, the end of a frame waits for a
//! flush, and the bell never rings for what happened before it was armed.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::sync::Arc;

use fanfold_core::{View, ViewMut};
use parking_lot::Mutex;

use super::Path;
use super::fabric::{Event, Fabric, Fault, Health};
use crate::reachability::SILENCE;
use crate::{Header, Interest, Link, Ringer};

/// What a frame takes besides its payload, as on TCP.
const PREFIX_BYTES: u64 = 64;
/// Stands in for the payloads that are not carried, and so bounds every payload.
static ZEROES: [u64; 64 << 10] = [0; 64 << 10];

struct Frame {
    header: Header,
    len: usize,
    /// Empty if the payload is not carried.
    bytes: Vec<u8>,
    /// Where the payload ends in the stream.
    end: u64,
}

/// The frames of a pipe, and offsets into their bytes. Each offset is at most the one before.
#[derive(Default)]
pub struct Stream {
    frames: VecDeque<Frame>,
    written: u64,
    flushed: u64,
    /// Passes `flushed` by the one byte that stands for a hang-up.
    pub arrived: u64,
    read: u64,
    pub known_read: u64,
    hung_up: bool,
}

impl Stream {
    /// Hangs up, and the first time returns how far the stream then goes.
    pub fn end(&mut self) -> Option<u64> {
        (!std::mem::replace(&mut self.hung_up, true)).then_some(self.flushed + 1)
    }

    pub fn has_ended(&self) -> bool {
        self.arrived > self.flushed
    }
}

/// See [`Network::link`](super::Network::link).
pub struct SimLink {
    fabric: Arc<Mutex<Fabric>>,
    rank: usize,
    path: Path,
    outgoing: usize,
    incoming: usize,
    /// The frame being read, and how much of its payload is unconsumed.
    frame: Option<Frame>,
    left: usize,
}

impl SimLink {
    pub(super) fn new(shared: Arc<Mutex<Fabric>>, rank: usize, peer: usize, ringer: Ringer) -> Self {
        let mut fabric = shared.lock();
        let (outgoing, path) = (fabric.pipe(rank, peer), fabric.path(rank, peer));
        assert!(!fabric.ranks[rank].outgoing.contains(&outgoing), "rank {rank} has its link to {peer}");
        fabric.ranks[rank].outgoing.push(outgoing);
        fabric.pipes[outgoing ^ 1].ringer = Some(ringer);
        if fabric.ranks[rank].health == Health::Dead {
            fabric.hang_up(outgoing);
        }
        drop(fabric);
        Self { fabric: shared, rank, path, outgoing, incoming: outgoing ^ 1, frame: None, left: 0 }
    }

    /// Whether the rank is running. Fails if it is dead or the link is lost.
    fn is_running(&self, fabric: &Fabric) -> io::Result<bool> {
        match (fabric.ranks[self.rank].health, fabric.pipes[self.outgoing].fault) {
            (Health::Stalled, _) => Ok(false),
            (Health::Dead, _) | (_, Some(Fault::Reset)) => Err(ErrorKind::ConnectionReset.into()),
            (Health::Running, _) => Ok(true),
        }
    }

    fn flush_in(&self, fabric: &mut Fabric) -> io::Result<bool> {
        if !self.is_running(fabric)? {
            let stream = &fabric.pipes[self.outgoing].stream;
            return Ok(stream.flushed == stream.written);
        }
        let stream = &mut fabric.pipes[self.outgoing].stream;
        let (written, limit) = (stream.written, stream.known_read + self.path.room_bytes as u64);
        let flushed = written.min(limit);
        if flushed > stream.flushed {
            if stream.hung_up {
                return Err(ErrorKind::BrokenPipe.into());
            }
            stream.flushed = flushed;
            fabric.hand_over(self.outgoing, flushed);
        }
        Ok(flushed == written)
    }

    /// Reads the stream up to `offset` or as far as it has arrived, which makes room. Returns how far
    /// that is, or fails if it falls short and neither has brought nor will bring anything new.
    fn read_to(&self, fabric: &mut Fabric, offset: u64) -> io::Result<u64> {
        let is_running = self.is_running(fabric)?;
        let stream = &mut fabric.pipes[self.incoming].stream;
        let reached = offset.min(stream.arrived).min(stream.flushed);
        if is_running && reached > stream.read {
            stream.read = reached;
            fabric.after(self.path.latency.as_nanos() as u64, Event::Room(self.incoming, reached));
        } else if is_running && reached < offset && stream.has_ended() {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        Ok(fabric.pipes[self.incoming].stream.read.min(offset))
    }

    /// How many of the unconsumed payload's first `wanted` bytes are here.
    fn available(&self, wanted: usize) -> io::Result<usize> {
        let start = self.frame.as_ref().expect("a frame is peeked before it is read").end - self.left as u64;
        Ok((self.read_to(&mut self.fabric.lock(), start + wanted as u64)? - start) as usize)
    }
}

impl Link for SimLink {
    fn max_payload(&self) -> usize {
        self.path.max_payload.min(size_of_val(&ZEROES))
    }

    fn send(&mut self, header: &Header, payload: View<'_>) -> io::Result<bool> {
        assert!(payload.len() <= self.max_payload(), "a payload is at most `max_payload` long");
        let fabric = &mut *self.fabric.lock();
        if !(self.flush_in(fabric)? && self.is_running(fabric)?) {
            fabric.refusals += 1;
            return Ok(false);
        }
        let (len, mut bytes) = (payload.len(), Vec::new());
        if len <= fabric.layout.carried_bytes {
            payload.append_to(&mut bytes);
        }
        let stream = &mut fabric.pipes[self.outgoing].stream;
        stream.written += PREFIX_BYTES + len as u64;
        stream.frames.push_back(Frame { header: *header, len, bytes, end: stream.written });
        self.flush_in(fabric).map(|_| true)
    }

    fn flush(&mut self) -> io::Result<bool> {
        self.flush_in(&mut self.fabric.lock())
    }

    fn peek(&mut self) -> io::Result<Option<(&Header, usize)>> {
        if self.frame.is_none() {
            let fabric = &mut *self.fabric.lock();
            let next = fabric.pipes[self.incoming].stream.frames.front();
            let payload_start = next.map_or(u64::MAX, |frame| frame.end - frame.len as u64);
            if self.read_to(fabric, payload_start)? == payload_start {
                self.frame = fabric.pipes[self.incoming].stream.frames.pop_front();
                self.left = self.frame.as_ref().map_or(0, |frame| frame.len);
            }
        }
        Ok(self.frame.as_ref().map(|frame| (&frame.header, self.left)))
    }

    fn fill(&mut self) -> io::Result<bool> {
        Ok(self.available(self.left)? == self.left)
    }

    fn payload(&self) -> View<'_> {
        let frame = self.frame.as_ref().expect("a frame is peeked before it is read");
        let whole = if frame.bytes.is_empty() { View::from(&ZEROES[..]) } else { frame.bytes[..].into() };
        whole.part(frame.len - self.left, self.left)
    }

    fn consume(&mut self, bytes: usize) {
        self.left -= bytes;
        if self.left == 0 {
            self.frame = None;
        }
    }

    fn read_into(&mut self, target: ViewMut<'_>) -> io::Result<usize> {
        let bytes = self.available(self.left.min(target.len()))?;
        target.write(self.payload().part(0, bytes));
        self.consume(bytes);
        Ok(bytes)
    }

    fn arm(&mut self, interest: Interest) -> io::Result<()> {
        self.fabric.lock().pipes[self.incoming].armed = Some(interest);
        Ok(())
    }

    fn answer(&mut self) -> io::Result<bool> {
        let fabric = &mut *self.fabric.lock();
        fabric.pipes[self.incoming].armed = None;
        Ok(self
            .is_running(fabric)
            .map_or(true, |running| running && fabric.pipes[self.incoming].stream.has_ended()))
    }

    fn check_reachable(&mut self) -> io::Result<()> {
        let fabric = &*self.fabric.lock();
        let is_long_ago = |at| u128::from(fabric.now() - at) >= SILENCE.as_nanos();
        match fabric.pipes[self.outgoing].fault {
            Some(Fault::Cut { at }) if is_long_ago(at) && self.is_running(fabric)? => {
                Err(ErrorKind::TimedOut.into())
            }
            _ => Ok(()),
        }
    }

    fn hang_up(&mut self) {
        self.fabric.lock().hang_up(self.outgoing);
    }
}

impl Drop for SimLink {
    fn drop(&mut self) {
        self.hang_up();
        self.fabric.lock().pipes[self.incoming].ringer = None;
    }
}
