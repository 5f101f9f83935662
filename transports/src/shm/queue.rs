//! The queues of frames, the slots and the doorbells of a link, as one end sees them.
//!
//! Each end writes its own [`Half`]; the peer only reads it, except to clear `armed` and to collect
//! `returned`. An entry belongs to the sender until it stores the entry's sequence number, and then to
//! the receiver until `consumed` passes it. A slot belongs to one end at a time and moves with a frame.
//!
//! The receiver of a frame keeps its slot, and sends its own next frame from it: those cache lines
//! are already on its core, so they cross once per exchange instead of twice.
//!
//! Every ordering of the transport is in this file. `tests/loom` compiles it against a `region` made
//! of loom's types, so take anything that is shared from there and not from `std`.

use std::sync::atomic::Ordering;

use fanfold_core::memory::prefetch_to_write;

use super::region::{
    AtomicU32, AtomicU64, ENTRIES, ENTRIES_PER_NEWS, KEPT_SLOTS, Region, SLOTS, Shared, fence,
};
use crate::{Header, Interest};

/// Bits of `armed`.
const FRAMES: u32 = 1;
const ROOM: u32 = 2;

/// Keeps a value away from the neighbouring cache line too, which the hardware fetches with it.
#[derive(Default)]
#[repr(C, align(128))]
struct Apart<T>(T);

/// A frame, but for a payload that is elsewhere.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Frame {
    pub header: Header,
    pub inline: [u64; 2],
    /// The payload's length, shifted left by a byte that says where it is.
    pub extent: u32,
}

#[derive(Default)]
#[repr(C, align(128))]
struct Entry {
    header: Shared<Header>,
    inline: Shared<[u64; 2]>,
    extent: Shared<u32>,
    sequence: AtomicU32,
}

/// What one end writes. It starts as zeroes.
#[repr(C)]
pub struct Half {
    entries: [Entry; ENTRIES as usize],
    /// How many of the peer's frames this end has consumed.
    consumed: Apart<AtomicU64>,
    /// A bit for each slot that this end has handed back.
    returned: Apart<AtomicU64>,
    /// What this end wants to be woken for.
    armed: Apart<AtomicU32>,
}

#[cfg(test)]
impl Default for Half {
    fn default() -> Self {
        let (consumed, returned, armed) = Default::default();
        Self { entries: std::array::from_fn(|_| Entry::default()), consumed, returned, armed }
    }
}

#[derive(Debug)]
pub struct Queue {
    region: Region,
    /// The slots that this end may fill, the most recently touched last.
    slots: Vec<u8>,
    sent: u64,
    /// The peer's `consumed`, when last read.
    taken: u64,
    consumed: u64,
    /// What the peer would want to be woken for since the last [`Self::must_wake`].
    news: u32,
}

impl Queue {
    /// Exactly one end is the `creator`.
    pub fn new(region: Region, creator: bool) -> Self {
        let mut slots = Vec::with_capacity(SLOTS.into());
        slots.extend((0..SLOTS).filter(|slot| (slot % 2 == 0) == creator));
        Self { region, slots, sent: 0, taken: 0, consumed: 0, news: 0 }
    }

    #[inline]
    pub fn region(&self) -> &Region {
        &self.region
    }

    /// How many of this end's frames the peer has consumed.
    #[inline]
    pub fn taken(&mut self) -> u64 {
        self.taken = self.region.theirs().consumed.0.load(Ordering::Acquire);
        self.taken
    }

    #[inline]
    pub fn has_entry(&mut self) -> bool {
        self.is_known_to_have_entry() || self.sent.wrapping_sub(self.taken()) < ENTRIES
    }

    /// Like [`Self::has_entry`], with no new look at what the peer has consumed.
    #[inline]
    pub fn is_known_to_have_entry(&self) -> bool {
        self.sent.wrapping_sub(self.taken) < ENTRIES
    }

    /// A slot that this end holds until it publishes a frame that names it.
    #[inline]
    pub fn take_slot(&mut self) -> Option<u8> {
        self.slots.pop().or_else(|| self.collect_slots())
    }

    /// Those that this end handed back count too: a peer that has stopped sending never collects them.
    fn collect_slots(&mut self) -> Option<u8> {
        let halves = [self.region.theirs(), self.region.ours()];
        let half = halves.into_iter().find(|half| half.returned.0.load(Ordering::Relaxed) != 0)?;
        let bits = half.returned.0.swap(0, Ordering::Acquire);
        self.slots.extend((0..SLOTS).filter(|slot| bits >> slot & 1 != 0));
        self.slots.pop()
    }

    /// # Safety
    /// [`Self::has_entry`] must have returned true since the last frame was published.
    #[inline]
    pub unsafe fn publish(&mut self, frame: &Frame) {
        let entry = &self.region.ours().entries[(self.sent % ENTRIES) as usize];
        // SAFETY: the peer is done with the entry, and reads it next after the store below.
        unsafe {
            entry.header.write(frame.header);
            entry.inline.write(frame.inline);
            entry.extent.write(frame.extent);
        }
        self.sent += 1;
        entry.sequence.store(self.sent as u32, Ordering::Release);
        self.news |= FRAMES;
        // Two ranks in step then each find the other's next frame with one transfer instead of two.
        prefetch_to_write(&self.region.ours().entries[(self.sent % ENTRIES) as usize]);
    }

    /// The peer's oldest frame that is not consumed.
    #[inline]
    pub fn front(&self) -> Option<Frame> {
        let entry = &self.region.theirs().entries[(self.consumed % ENTRIES) as usize];
        // SAFETY: the peer has written the entry, and leaves it alone until it is consumed.
        (entry.sequence.load(Ordering::Acquire) == (self.consumed + 1) as u32).then(|| unsafe {
            Frame { header: entry.header.read(), inline: entry.inline.read(), extent: entry.extent.read() }
        })
    }

    /// Lets go of the frame that [`Self::front`] returned, and of the slot that came with it.
    ///
    /// News costs a fence, so the peer gets it only for what it may be waiting for: a frame that it
    /// `lent`, a slot, or now and then the entries.
    #[inline]
    pub fn consume(&mut self, slot: Option<u8>, lent: bool) {
        self.consumed += 1;
        let mut is_news = lent || self.consumed.is_multiple_of(ENTRIES_PER_NEWS);
        match slot {
            Some(slot) if self.slots.len() < KEPT_SLOTS => self.slots.push(slot),
            Some(slot) => {
                self.region.ours().returned.0.fetch_or(1 << slot, Ordering::Release);
                is_news = true;
            }
            None => {}
        }
        self.region.ours().consumed.0.store(self.consumed, Ordering::Release);
        self.news |= if is_news { ROOM } else { 0 };
    }

    /// Whether the peer is armed for what was published or consumed since the last call. If so it is
    /// now unarmed, and the caller must wake it.
    #[inline]
    pub fn must_wake(&mut self) -> bool {
        if self.news == 0 {
            return false;
        }
        // Pairs with the fence in `arm`: either the peer sees the news, or this end sees it armed.
        fence(Ordering::SeqCst);
        let armed = &self.region.theirs().armed.0;
        armed.load(Ordering::Relaxed) & std::mem::take(&mut self.news) != 0
            && armed.swap(0, Ordering::Relaxed) != 0
    }

    #[inline]
    pub fn arm(&self, interest: Interest) {
        let bits = if interest == Interest::FramesAndRoom { FRAMES | ROOM } else { FRAMES };
        self.region.ours().armed.0.store(bits, Ordering::Relaxed);
        fence(Ordering::SeqCst);
    }
}
