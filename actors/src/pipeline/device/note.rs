//! What ranks on one host tell each other about their device memory.

use std::sync::LazyLock;

use bytemuck::{Pod, Zeroable};
use fanfold_core::Result;

use crate::gpu::{DeviceLoan, DeviceRegion, GpuActor, SharedRegion, unsupported};
use crate::nic::{Kind, Port, Seat};

/// Tells this process from every other.
pub static PROCESS: LazyLock<u64> = LazyLock::new(|| {
    let id = fanfold_gpu::process_id();
    (id ^ id >> 64) as u64
});

/// What a note is about.
#[derive(Clone, Copy)]
#[repr(u64)]
pub enum Topic {
    /// The sender's input, then its output, in a collective.
    Offer,
    /// Whether the sender can reach the receiver's memory, and the worst path that it knows of.
    Verdict,
    /// The next block of the conversation, to read in place. Without a length it is a signal.
    Block,
    /// The oldest block that the receiver has lent is free again.
    Taken,
    /// The sender's message is on a GPU.
    Message,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Note {
    topic: u64,
    /// Their meaning depends on the topic.
    pub words: [u64; 2],
    pub memory: Whereabouts,
}

/// How another rank of this host finds a region.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Whereabouts {
    pub process: u64,
    /// Which of that process's GPUs has it.
    pub ordinal: u64,
    pub len_bytes: u64,
    token: u64,
    is_shared: u64,
    shared: SharedRegion,
}

impl Note {
    pub fn new(topic: Topic, words: [u64; 2]) -> Self {
        Self { topic: topic as u64, words, memory: Whereabouts::zeroed() }
    }

    pub fn about(topic: Topic, words: [u64; 2], memory: Whereabouts) -> Self {
        Self { memory, ..Self::new(topic, words) }
    }

    pub fn is(&self, topic: Topic) -> bool {
        self.topic == topic as u64
    }
}

pub fn say(port: &mut Port, seat: Seat, notes: &[Note]) {
    port.say(seat, Kind::Note, notes.into());
}

/// The next note that has been taken off the link.
pub fn next(port: &mut Port, seat: Seat) -> Option<Note> {
    let notes = port.channels[seat].inflow.notes.as_mut()?;
    let note = bytemuck::pod_read_unaligned(notes.unread().get(..size_of::<Note>())?);
    notes.consume(size_of::<Note>());
    Some(note)
}

/// Like [`next`], and looks on the link too.
pub fn receive(port: &mut Port, seat: Seat) -> Option<Note> {
    next(port, seat).or_else(|| {
        port.readable(seat);
        next(port, seat)
    })
}

impl Whereabouts {
    /// The region, for work on `gpu`, or the reason why that cannot reach it.
    pub fn open(&self, gpu: &GpuActor) -> Result<DeviceRegion> {
        if self.process == *PROCESS {
            let region =
                DeviceRegion::claim(self.token).ok_or_else(|| unsupported("a peer took its memory back"))?;
            return gpu.device().reach(region.gpu().device()).map(|()| region);
        }
        match self.is_shared {
            0 => Err(unsupported("a peer's driver cannot share memory between processes")),
            _ => gpu.import(&self.shared),
        }
    }
}

/// A region that peers may be told of. Unless it is settled, they may be at work on it after it has gone.
pub struct Lent {
    region: DeviceRegion,
    loan: DeviceLoan,
}

impl Lent {
    pub fn new(region: DeviceRegion, writable: bool) -> Self {
        Self { loan: region.lend(writable), region }
    }

    /// Where it is, for ranks of this process alone or `for_others` too.
    pub fn whereabouts(&self, for_others: bool) -> Whereabouts {
        let mut found = Whereabouts {
            process: *PROCESS,
            ordinal: self.region.gpu().device().ordinal() as u64,
            len_bytes: self.region.len_bytes() as u64,
            token: self.loan.token(),
            ..Whereabouts::zeroed()
        };
        if for_others {
            match self.region.share() {
                Ok(shared) => (found.shared, found.is_shared) = (shared, 1),
                Err(cause) => tracing::debug!(%cause, "device memory cannot be shared between processes"),
            }
        }
        found
    }

    pub fn settle(self) {
        self.loan.settle();
    }
}
