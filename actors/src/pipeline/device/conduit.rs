//! The blocks of one conversation, on their way between a GPU and a peer.
//!
//! On a [`Staged`] path a block passes through a pinned chunk, and the peer sees plain bytes. On a
//! [`Mapped`] one the peer is only told where it is, and reads it with a kernel of its own.

use std::collections::VecDeque;

use fanfold_core::{Error, Result};

use super::launches::{Launches, Mark};
use super::note::{self, Lent, Note, Topic, Whereabouts};
use super::staged::{Staged, take_signal};
use crate::gpu::{DeviceRegion, GpuActor};
use crate::nic::{Payload, Port, Seat};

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

    /// Queues a block that the work up to `filled` writes.
    pub fn lend(&mut self, block: DeviceRegion, filled: Mark) {
        self.outgoing.push_back((Some(block), filled));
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
