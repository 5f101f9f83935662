//! The memory that the two ends of a link share.

use std::cell::UnsafeCell;
use std::io;
use std::os::fd::OwnedFd;
use std::ptr::NonNull;
pub use std::sync::atomic::{AtomicU32, AtomicU64, fence};

use fanfold_core::ViewMut;
use fanfold_core::memory::{MappedFile, sealed_file};

use super::ShmLink;
use super::queue::Half;

/// Frames in flight in one direction.
pub const ENTRIES: u64 = 256;
/// A waiting sender is woken each time so many more are consumed, which spares a fence for the rest.
pub const ENTRIES_PER_NEWS: u64 = ENTRIES / 8;
/// A slot's worth of data is copied in and reduced out while it is still in the cache.
pub const SLOT_BYTES: usize = 64 << 10;
/// Slots for both directions together. Only those that get used take memory.
pub const SLOTS: u8 = 32;
/// An end keeps a few slots beyond its half, and returns the rest so that one-way traffic flows.
pub const KEPT_SLOTS: usize = SLOTS as usize / 2 + 2;

/// A value that the two ends take turns at.
#[derive(Default)]
#[repr(transparent)]
pub struct Shared<T>(UnsafeCell<T>);

impl<T: Copy> Shared<T> {
    /// # Safety
    /// It must be this end's turn.
    #[inline]
    pub unsafe fn read(&self) -> T {
        // SAFETY: the peer is not writing.
        unsafe { self.0.get().read() }
    }

    /// # Safety
    /// It must be this end's turn.
    #[inline]
    pub unsafe fn write(&self, value: T) {
        // SAFETY: the peer is neither reading nor writing.
        unsafe { self.0.get().write(value) }
    }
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

impl ShmLink {
    /// Fails, with the reason, if this process cannot make a link's memory. It touches none.
    pub fn probe() -> io::Result<()> {
        Region::create().map(drop)
    }
}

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

    /// # Safety
    /// This end must hold the slot for as long as it uses the view.
    #[inline]
    pub unsafe fn slot(&self, slot: u8) -> ViewMut<'_> {
        // SAFETY: all the slots are mapped, and the caller holds the one that is kept.
        unsafe { ViewMut::from_raw(self.slots.as_ptr(), SLOTS as usize * SLOT_BYTES) }
            .part(usize::from(slot) * SLOT_BYTES, SLOT_BYTES)
    }
}
