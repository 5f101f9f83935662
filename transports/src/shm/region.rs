//! The memory that the two ends of a link share.
//!
//! Each end writes its own [`Half`]; the peer only reads it, except to clear `armed` and to collect
//! `returned`. An entry belongs to the sender until it stores the entry's sequence number, and then to
//! the receiver until `consumed` passes it. A slot belongs to one end at a time and moves with a frame.

use std::cell::UnsafeCell;
use std::io;
use std::os::fd::OwnedFd;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use fanfold_core::ViewMut;
use fanfold_core::memory::{MappedFile, sealed_file};

use crate::Header;

/// Frames in flight in one direction.
pub const ENTRIES: u64 = 256;
/// A slot's worth of data is copied in and reduced out while it is still in the cache.
pub const SLOT_BYTES: usize = 64 << 10;
/// Slots for both directions together. Only those that get used take memory.
pub const SLOTS: u8 = 32;
/// A payload this small shares the entry's cache line, so one transfer brings everything.
pub const INLINE_BYTES: usize = 16;

/// Keeps a value away from the neighbouring cache line too, which the hardware fetches with it.
#[repr(C, align(128))]
pub struct Apart<T>(pub T);

/// A frame, but for a payload that is elsewhere.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Frame {
    pub header: Header,
    pub inline: [u64; 2],
    /// The payload's length, shifted left by a byte that says where it is.
    pub extent: u32,
}

#[repr(C, align(128))]
struct Entry {
    header: UnsafeCell<Header>,
    inline: UnsafeCell<[u64; 2]>,
    extent: UnsafeCell<u32>,
    sequence: AtomicU32,
}

#[repr(C)]
pub struct Half {
    entries: [Entry; ENTRIES as usize],
    /// How many of the peer's frames this end has consumed.
    pub consumed: Apart<AtomicU64>,
    /// A bit for each slot that this end has handed back.
    pub returned: Apart<AtomicU64>,
    /// What this end wants to be woken for.
    pub armed: Apart<AtomicU32>,
}

const SLOTS_OFFSET: usize = (2 * size_of::<Half>()).next_multiple_of(4096);
const REGION_BYTES: usize = SLOTS_OFFSET + SLOTS as usize * SLOT_BYTES;

#[derive(Debug)]
pub struct Region {
    ours: NonNull<Half>,
    theirs: NonNull<Half>,
    slots: NonNull<u8>,
    _mapped: MappedFile,
}

// SAFETY: the pointers are into `_mapped`, which moves with them.
unsafe impl Send for Region {}

impl Region {
    pub fn create() -> io::Result<OwnedFd> {
        sealed_file("fanfold-link", REGION_BYTES as u64)
    }

    /// Maps the region for the end that created it, or for the other one.
    pub fn map(file: OwnedFd, creator: bool) -> io::Result<Self> {
        let mut mapped = MappedFile::new(file)?;
        let start = mapped.address(0, REGION_BYTES)?;
        // SAFETY: both halves and the slots lie within the `REGION_BYTES` at `start`.
        let (ours, theirs, slots) = unsafe {
            let halves = start.cast::<Half>();
            (halves.add(usize::from(creator)), halves.add(usize::from(!creator)), start.add(SLOTS_OFFSET))
        };
        Ok(Self { ours, theirs, slots, _mapped: mapped })
    }

    #[inline]
    pub fn ours(&self) -> &Half {
        // SAFETY: it is mapped and aligned, zeroes are valid for it, and every field is in a cell.
        unsafe { self.ours.as_ref() }
    }

    #[inline]
    pub fn theirs(&self) -> &Half {
        // SAFETY: as for `ours`.
        unsafe { self.theirs.as_ref() }
    }

    /// Publishes frame number `index`.
    ///
    /// # Safety
    /// The peer must have consumed frame `index - ENTRIES`.
    #[inline]
    pub unsafe fn publish(&self, index: u64, frame: &Frame) {
        let entry = &self.ours().entries[(index % ENTRIES) as usize];
        // SAFETY: the peer is done with the entry, and reads it next after the store below.
        unsafe {
            entry.header.get().write(frame.header);
            entry.inline.get().write(frame.inline);
            entry.extent.get().write(frame.extent);
        }
        entry.sequence.store((index + 1) as u32, Ordering::Release);
    }

    /// The peer's frame number `index`, once it is published.
    ///
    /// # Safety
    /// This end's `consumed` must not be past `index`.
    #[inline]
    pub unsafe fn published(&self, index: u64) -> Option<Frame> {
        let entry = &self.theirs().entries[(index % ENTRIES) as usize];
        // SAFETY: the peer has written the entry, and leaves it alone until it is consumed.
        (entry.sequence.load(Ordering::Acquire) == (index + 1) as u32).then(|| unsafe {
            Frame { header: *entry.header.get(), inline: *entry.inline.get(), extent: *entry.extent.get() }
        })
    }

    /// # Safety
    /// This end must hold the slot for as long as it uses the view.
    #[inline]
    pub unsafe fn slot(&self, slot: u8) -> ViewMut<'_> {
        // SAFETY: all the slots are mapped, and the caller holds the one that is kept.
        unsafe { ViewMut::from_raw(self.slots.as_ptr(), SLOTS as usize * SLOT_BYTES) }
            .part(usize::from(slot) * SLOT_BYTES, SLOT_BYTES)
    }
}
