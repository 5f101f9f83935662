//! What a rank's host and its waiting kernels tell each other.

use std::sync::atomic::{AtomicU64, Ordering};

use fanfold_core::{Description, Result};

use crate::{Device, Kind, Memory};

/// Its fields are explained in `kernels/round.h`.
#[repr(C)]
struct Words {
    absent: AtomicU64,
    carried: AtomicU64,
    delivered: AtomicU64,
    cause: AtomicU64,
    peer: AtomicU64,
    calls: [[AtomicU64; 2]; 2],
}

/// Words in pinned memory, so that neither side needs the driver to reach the other.
pub struct Status(Memory);

/// Why a kernel gave up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    /// It waited too long for this rank.
    Timeout(usize),
    /// This rank is absent, or gave up first.
    Abandoned(usize),
    /// This rank made the second call, where the kernel's own made the first.
    Mismatch(usize, [Description; 2]),
    /// This rank described its end of a message as the second, and the kernel its own as the first.
    MessageEnds(usize, [Description; 2]),
    /// It waited too long for its own host.
    StalledHost,
}

impl Status {
    /// A status of which nothing has been said.
    pub fn new(device: &'static Device) -> Result<Self> {
        let memory = Memory::new(device, Kind::Pinned, size_of::<Words>())?;
        // SAFETY: it is this long and on the host, and nothing else has it.
        unsafe { (memory.address() as *mut u8).write_bytes(0, size_of::<Words>()) };
        Ok(Self(memory))
    }

    /// Where kernels find it.
    pub fn address(&self) -> u64 {
        self.0.address()
    }

    fn words(&self) -> &Words {
        // SAFETY: the memory is aligned and initialised, and kernels write only whole words.
        unsafe { &*(self.address() as *const Words) }
    }

    /// Ends every wait, now and later, for something that `rank` of a team has not yet posted.
    pub fn stop_waiting_for(&self, rank: usize) {
        self.words().absent.fetch_or(1 << rank, Ordering::Release);
    }

    /// Ends every wait, now and later, for any rank and for the host.
    pub fn stop_waiting(&self) {
        self.words().absent.store(u64::MAX, Ordering::Release);
    }

    /// How many chunks a [`Hold`](super::Hold) has said are on the host.
    pub fn delivered(&self) -> u64 {
        self.words().delivered.load(Ordering::Acquire)
    }

    /// Says that the results of this many chunks are ready.
    pub fn set_carried(&self, chunks: u64) {
        self.words().carried.store(chunks, Ordering::Release);
    }

    /// Why the first kernel to give up did so.
    pub fn failure(&self) -> Option<Failure> {
        let words = self.words();
        let cause = words.cause.load(Ordering::Acquire);
        let peer = words.peer.load(Ordering::Relaxed) as usize;
        let call = |side: usize| {
            Description::from_words(words.calls[side].each_ref().map(|word| word.load(Ordering::Relaxed)))
        };
        match (cause, call(0).zip(call(1))) {
            (0, _) => None,
            (1, _) => Some(Failure::Timeout(peer)),
            (3, Some(calls)) => Some(Failure::Mismatch(peer, calls.into())),
            (4, _) => Some(Failure::StalledHost),
            (5, Some(ends)) => Some(Failure::MessageEnds(peer, ends.into())),
            _ => Some(Failure::Abandoned(peer)),
        }
    }
}
