//! The rings that frames pass through, and how a frame lies in one.
//!
//! Each direction has two rings of one size. The sender lays a frame into its own, and a card writes it
//! to the same place in the receiver's. A frame's **position** counts the bytes before it, without
//! wrapping. One that crosses the end runs on into an overhang, so every frame is in one piece.

use std::io;
use std::ptr::NonNull;

use fanfold_core::ViewMut;
use rustix::mm::{Advice, MapFlags, ProtFlags};

use crate::{Header, MOST_LENT_BYTES};

/// Large enough that a work request costs nothing beside it, and small enough to stripe.
pub const MAX_PAYLOAD: usize = MOST_LENT_BYTES;
/// 40 µs of a 400 Gb/s link, which covers a credit's round trip.
pub const RING_BYTES: usize = 2 << 20;
/// The frames that a receiver may have unconsumed.
pub const MOST_FRAMES: usize = 64;
/// Frames start on cache lines.
pub const LINE_BYTES: usize = 64;
pub const MAPPED_BYTES: usize = RING_BYTES + PREFIX_BYTES + MAX_PAYLOAD;
pub const PREFIX_BYTES: usize = size_of::<Prefix>();

/// What precedes a payload.
#[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Prefix {
    pub len: u32,
    /// Not 0 if the sender waits to hear that this frame has been consumed.
    pub is_awaited: u32,
    /// On an encrypted link, the seal of all that follows it.
    pub tag: [u8; 16],
    pub header: Header,
}

/// The room that a frame takes.
pub fn extent(payload_bytes: usize) -> u64 {
    (PREFIX_BYTES + payload_bytes).next_multiple_of(LINE_BYTES) as u64
}

pub fn offset(position: u64) -> usize {
    position as usize % RING_BYTES
}

/// Memory of its own, so that registering it exposes nothing else.
pub struct Ring(NonNull<u8>);

// SAFETY: a mapping belongs to the process, not to a thread.
unsafe impl Send for Ring {}
// SAFETY: only `unsafe` code reaches the bytes.
unsafe impl Sync for Ring {}

impl Ring {
    pub fn new() -> io::Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks the address, so nothing that exists is replaced.
        let start = unsafe {
            rustix::mm::mmap_anonymous(std::ptr::null_mut(), MAPPED_BYTES, access, MapFlags::PRIVATE)
        }?;
        let ring = Self(NonNull::new(start.cast()).ok_or_else(|| io::Error::other("mapped at address 0"))?);
        // After a fork, an older kernel would move the parent off the pages that the card has pinned.
        // SAFETY: this is the new mapping, and nothing in a child relies on its bytes.
        unsafe { rustix::mm::madvise(start, MAPPED_BYTES, Advice::LinuxWipeOnFork) }?;
        Ok(ring)
    }

    pub fn address(&self) -> u64 {
        self.0.as_ptr().expose_provenance() as u64
    }

    /// The first `len` bytes of the frame at `position`.
    ///
    /// # Safety
    /// No card may be writing them, nor have yet to deliver them if they are written through the view.
    #[inline]
    pub unsafe fn frame(&self, position: u64, len: usize) -> ViewMut<'_> {
        // SAFETY: the mapping lasts as long as `self`, and the caller vouches for the part that is kept.
        unsafe { ViewMut::from_raw(self.0.as_ptr(), MAPPED_BYTES) }.part(offset(position), len)
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        // SAFETY: this is the range that `new` mapped, and no view outlives `self`.
        let _ = unsafe { rustix::mm::munmap(self.0.as_ptr().cast(), MAPPED_BYTES) };
    }
}
