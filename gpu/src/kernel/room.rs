//! The budget of thread blocks that may wait for other ranks.

use std::sync::atomic::Ordering;

use super::team::MAX_BLOCKS;
use crate::Device;

/// How many blocks may wait on a GPU at once, over all its teams.
///
/// Each may have a multiprocessor to itself, and a late rank's earlier kernels may need whole ones.
pub(crate) fn waiting_room(multiprocessors: u32) -> u32 {
    multiprocessors - multiprocessors.div_ceil(8)
}

/// A rank's claim to keep some thread blocks waiting. All claims on a GPU can be resident at once, so
/// kernels of different teams cannot keep each other from starting.
pub struct WaitingBlocks {
    device: &'static Device,
    count: u32,
}

impl WaitingBlocks {
    /// How many are unclaimed on `device`.
    pub fn available(device: &Device) -> u32 {
        device.waiting_room.load(Ordering::Relaxed)
    }

    /// What each of `ranks` that share `available` blocks should claim. Most are left for later teams.
    /// A send and a receive at once need two.
    pub fn fair_share(available: u32, ranks: usize) -> u32 {
        (available / (3 * ranks as u32)).clamp(2, MAX_BLOCKS)
    }

    /// Claims `count`, if that many are left.
    pub fn claim(device: &'static Device, count: u32) -> Option<Self> {
        let room = &device.waiting_room;
        room.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |left| left.checked_sub(count)).ok()?;
        Some(Self { device, count })
    }
}

impl Drop for WaitingBlocks {
    fn drop(&mut self) {
        self.device.waiting_room.fetch_add(self.count, Ordering::Relaxed);
    }
}
