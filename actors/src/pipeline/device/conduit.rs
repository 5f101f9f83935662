//! The blocks of one conversation, on their way between a GPU and a peer.
//!
//! On a [`Staged`] path a block passes through a pinned chunk, and the peer sees plain bytes. On a
//! [`Mapped`] one the peer is only told where it is, and reads it with a kernel of its own.

use std::collections::VecDeque;

use fanfold_core::{Error, Result, View};

use super::launches::{Launches, Mark};
use super::note::{self, Lent, Note, Topic, Whereabouts};
use crate::gpu::{DeviceRegion, GpuActor, PinnedChunk};
use crate::nic::{Payload, Port, Seat};
use crate::pipeline::stepper::QUOTA_BYTES;

/// The first `len` bytes of a pinned chunk.
pub struct Pinned {
    chunk: PinnedChunk,
    len: usize,
}

impl Pinned {
    pub fn new(gpu: &GpuActor, len: usize) -> Result<Self> {
        Ok(Self { chunk: gpu.pinned(len)?, len })
    }

    pub fn region(&self) -> Result<DeviceRegion> {
        self.chunk.region(0..self.len)
    }

    /// The bytes, to fill before the GPU has been given them.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        &mut self.chunk.bytes_mut().expect("a chunk is filled before it has a region")[..self.len]
    }

    /// # Safety
    /// No work that writes to it may be running.
    pub unsafe fn view(&self) -> View<'_> {
        // SAFETY: the chunk holds `len` bytes for as long as it is borrowed, and the caller rules out writes.
        unsafe { View::from_raw(self.chunk.as_ptr(), self.len) }
    }
}

#[derive(Default)]
pub struct Staged {
    /// Each block with the work that fills it. One without a chunk is a signal.
    outgoing: VecDeque<(Option<Pinned>, Mark)>,
    /// The bytes of the first that have been sent.
    sent: usize,
    /// The next incoming block, and how many of its bytes have arrived.
    incoming: Option<(Pinned, usize)>,
}

impl Staged {
    pub fn queued(&self) -> usize {
        self.outgoing.len()
    }

    /// Queues a block that the work up to `filled` writes, and no later work.
    pub fn push(&mut self, block: Option<Pinned>, filled: Mark) {
        self.outgoing.push_back((block, filled));
    }

    /// Sends what is ready, and returns how many bytes.
    pub fn pump(&mut self, port: &mut Port, seat: Seat, launches: &Launches) -> usize {
        let mut moved = 0;
        while let Some((block, filled)) = self.outgoing.front()
            && launches.has_passed(*filled)
            && moved < QUOTA_BYTES
        {
            // SAFETY: the work that fills it has ended.
            let bytes = block.as_ref().map_or(Payload::signal().bytes, |block| unsafe { block.view() });
            let more = port.send(seat, Payload { bytes: bytes.skip(self.sent), heap_offset: None });
            if more == 0 {
                break;
            }
            (self.sent, moved) = (self.sent + more, moved + more);
            if self.sent == bytes.len() {
                self.outgoing.pop_front();
                self.sent = 0;
            }
        }
        moved
    }

    /// Reads on in the next block, of `len` bytes, and returns it once it is whole.
    pub fn fill(
        &mut self,
        (port, seat): (&mut Port, Seat),
        gpu: &GpuActor,
        len: usize,
        moved: &mut usize,
    ) -> Result<Option<DeviceRegion>> {
        let (block, arrived) = match &mut self.incoming {
            Some(incoming) => incoming,
            none => none.insert((Pinned::new(gpu, len)?, 0)),
        };
        while *arrived < len {
            match port.read_into(seat, (&mut block.bytes_mut()[*arrived..]).into(), 0) {
                0 => return Ok(None),
                more => (*arrived, *moved) = (*arrived + more, *moved + more),
            }
        }
        block.region().map(Some)
    }

    /// Gives up the block that [`Self::fill`] has been reading, with how many bytes of it have arrived.
    pub fn take(&mut self) -> Option<(Pinned, usize)> {
        self.incoming.take()
    }
}

/// Takes the byte that stands for a stage without data.
pub fn take_signal(port: &mut Port, seat: Seat) -> bool {
    port.read_into(seat, (&mut [0u8][..]).into(), 0) == 1
}

#[derive(Default)]
pub struct Mapped {
    /// The peer is in another process.
    is_abroad: bool,
    /// Each block with the work that fills it. One without a region is a signal.
    outgoing: VecDeque<(Option<DeviceRegion>, Mark)>,
    /// The blocks that the peer has been told of and has not given back.
    lent: VecDeque<Lent>,
    incoming: VecDeque<Whereabouts>,
    /// The work that reads each of the peer's blocks.
    reading: VecDeque<((), Mark)>,
    /// The conversation's only bytes are one each way, which says that its sender needs nothing more.
    has_said_last: bool,
    has_heard_last: bool,
}

impl Mapped {
    pub fn new(port: &mut Port, seat: Seat, is_abroad: bool) -> Self {
        port.expect(seat, 1, 1, 1);
        Self { is_abroad, ..Self::default() }
    }

    fn pump(&mut self, port: &mut Port, seat: Seat, launches: &Launches) -> usize {
        let mut moved = 0;
        while let Some((block, _)) = launches.pop_passed(&mut self.outgoing) {
            let mut note = Note::new(Topic::Block, [0; 2]);
            if let Some(block) = block {
                let lent = Lent::new(block, false);
                note.memory = lent.whereabouts(self.is_abroad);
                self.lent.push_back(lent);
            }
            note::say(port, seat, &[note]);
            moved += 1;
        }
        while launches.pop_passed(&mut self.reading).is_some() {
            note::say(port, seat, &[Note::new(Topic::Taken, [0; 2])]);
            moved += 1;
        }
        while let Some(note) = note::receive(port, seat) {
            match note.is(Topic::Taken) {
                true => self.lent.pop_front().into_iter().for_each(Lent::settle),
                false => self.incoming.push_back(note.memory),
            }
            moved += 1;
        }
        moved
    }

    fn finish(&mut self, port: &mut Port, seat: Seat, moved: &mut usize) -> bool {
        let before = (self.has_said_last, self.has_heard_last);
        self.has_said_last = before.0 || self.outgoing.is_empty() && port.send(seat, Payload::signal()) == 1;
        self.has_heard_last = before.1 || take_signal(port, seat);
        *moved += usize::from(before != (self.has_said_last, self.has_heard_last));
        if self.has_heard_last {
            self.lent.drain(..).for_each(Lent::settle);
        }
        self.has_said_last && self.has_heard_last
    }
}

pub enum Conduit {
    Staged(Staged),
    Mapped(Mapped),
}

impl Conduit {
    /// How many outgoing blocks it holds memory for.
    pub fn held(&self) -> usize {
        match self {
            Self::Staged(staged) => staged.queued(),
            Self::Mapped(mapped) => mapped.outgoing.len() + mapped.lent.len(),
        }
    }

    /// Queues a block for a mapped peer, once the work up to `filled` has written it.
    pub fn lend(&mut self, block: DeviceRegion, filled: Mark) {
        if let Self::Mapped(mapped) = self {
            mapped.outgoing.push_back((Some(block), filled));
        }
    }

    pub fn send_signal(&mut self) {
        match self {
            Self::Staged(staged) => staged.push(None, Mark::default()),
            Self::Mapped(mapped) => mapped.outgoing.push_back((None, Mark::default())),
        }
    }

    pub fn receive_signal(&mut self, port: &mut Port, seat: Seat) -> bool {
        match self {
            Self::Staged(_) => take_signal(port, seat),
            Self::Mapped(mapped) => mapped.incoming.pop_front().is_some(),
        }
    }

    /// Passes on whatever the ended work has made ready, and returns about how many bytes that took.
    pub fn pump(&mut self, port: &mut Port, seat: Seat, launches: &Launches) -> usize {
        match self {
            Self::Staged(staged) => staged.pump(port, seat, launches),
            Self::Mapped(mapped) => mapped.pump(port, seat, launches),
        }
    }

    /// The next incoming block, of `len` bytes, once it is there. It stays until it is [used](Self::used).
    pub fn peek(
        &mut self,
        (port, seat): (&mut Port, Seat),
        gpu: &GpuActor,
        len: usize,
        moved: &mut usize,
    ) -> Result<Option<DeviceRegion>> {
        match self {
            Self::Staged(staged) => staged.fill((port, seat), gpu, len, moved),
            Self::Mapped(mapped) => match mapped.incoming.front() {
                Some(block) if block.len_bytes != len as u64 => {
                    let cause = format!("it lent a block of {} bytes in place of {len}", block.len_bytes);
                    Err(Error::Failed { rank: port.peer, cause })
                }
                block => block.map(|block| block.open(gpu)).transpose(),
            },
        }
    }

    /// Moves on from the block that the work up to `read` reads.
    pub fn used(&mut self, read: Mark) {
        match self {
            Self::Staged(staged) => drop(staged.take()),
            Self::Mapped(mapped) => {
                mapped.incoming.pop_front();
                mapped.reading.push_back(((), read));
            }
        }
    }

    /// Ends the conversation of a rank whose work has all ended, and returns whether it is over.
    pub fn finish(&mut self, port: &mut Port, seat: Seat, moved: &mut usize) -> bool {
        match self {
            Self::Staged(staged) => staged.queued() == 0,
            Self::Mapped(mapped) => mapped.finish(port, seat, moved),
        }
    }
}
