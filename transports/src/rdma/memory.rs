//! Memory that cards read and write in place, and the parts of it that peers may reach.

use std::ffi::c_uint;
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{fmt, io};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::MOST_RAILS;
use super::card::Card;
use super::nearness::Slot;
use super::verbs::sys::{IBV_ACCESS_LOCAL_WRITE, IBV_ACCESS_REMOTE_READ, IBV_ACCESS_REMOTE_WRITE};
use super::verbs::{Pages, Region};

/// A card can use a huge page only if its address for it is aligned alike.
const HUGE_PAGE_BYTES: u64 = 2 << 20;

/// An allocation on a GPU.
#[derive(Debug)]
pub struct DeviceMemory {
    /// Its address on the device.
    pub address: u64,
    /// Its length in bytes.
    pub len: usize,
    /// A dmabuf that holds it, and its offset there. Without one, only nvidia-peermem can register it.
    pub dmabuf: Option<(OwnedFd, u64)>,
    /// The GPU's PCI id, as in `0000:3b:00.0`.
    pub pci: Option<String>,
}

/// An allocation, which is registered with a card once, when that first uses it. This gives peers no rights.
#[derive(Clone)]
pub struct Memory(Arc<Allocation>);

struct Allocation {
    /// By the card's index.
    regions: Mutex<Vec<(u8, Registration)>>,
    /// What callers name its bytes by: offsets in the heap, or addresses on the device.
    positions: Range<u64>,
    address: u64,
    device: Option<OnGpu>,
}

/// A refusal is remembered too.
type Registration = Result<Arc<Region>, String>;

struct OnGpu {
    dmabuf: Option<(OwnedFd, u64)>,
    slot: Option<Slot>,
}

impl Memory {
    /// The allocation that holds `offset` of the heap. Its bytes are named by their offsets in the heap.
    pub fn of_heap(offset: u64) -> Option<Self> {
        let allocation = fanfold_core::memory::attached(offset, |positions, start| Allocation {
            regions: Mutex::default(),
            positions,
            address: start.as_ptr().expose_provenance() as u64,
            device: None,
        });
        allocation.map(Self)
    }

    /// An allocation on a GPU. Its bytes are named by their addresses on the device.
    ///
    /// # Safety
    /// It must not be freed while a clone, an [`Exposure`] or a transfer of this exists.
    pub unsafe fn of_device(DeviceMemory { address, len, dmabuf, pci }: DeviceMemory) -> Self {
        let device = Some(OnGpu { dmabuf, slot: pci.as_deref().and_then(Slot::of_pci_id) });
        let positions = address..address + len as u64;
        Self(Arc::new(Allocation { regions: Mutex::default(), positions, address, device }))
    }

    /// The address of `len` bytes at `position`, if they lie inside.
    pub(super) fn address(&self, position: u64, len: usize) -> Option<u64> {
        let Range { start, end } = self.0.positions;
        (start <= position && position.checked_add(len as u64)? <= end)
            .then(|| position - start + self.0.address)
    }

    /// How far a card is from the GPU that has this memory. The same for all cards, on the host.
    pub(super) fn distance(&self, card: &Card) -> u8 {
        Slot::distance(self.0.device.as_ref().and_then(|gpu| gpu.slot.as_ref()), card.slot.as_ref())
    }

    /// The registration for this process's own requests, which use its real addresses.
    pub(super) fn region(&self, card: &Card) -> io::Result<Arc<Region>> {
        let mut regions = self.0.regions.lock();
        let known = regions.iter().position(|(index, _)| *index == card.index).unwrap_or_else(|| {
            let (address, len) = (self.0.address, (self.0.positions.end - self.0.positions.start) as usize);
            // SAFETY: it gives no remote rights.
            let region = unsafe { self.register(card, address, len, address, IBV_ACCESS_LOCAL_WRITE) };
            regions.push((card.index, region.map(Arc::new).map_err(|cause| cause.to_string())));
            regions.len() - 1
        });
        regions[known].1.clone().map_err(io::Error::other)
    }

    /// Lets whoever has the key read `range`, and write it if `writable`.
    ///
    /// `None` if the process has no unencrypted RDMA link, or if no card takes the memory, which is logged.
    ///
    /// # Safety
    /// The range must stay allocated, and peers be free to do that at any time, until the result is dropped.
    pub unsafe fn expose(&self, range: Range<u64>, writable: bool) -> Option<Exposure> {
        let mut cards: Vec<_> =
            Card::opened().iter().filter(|card| card.serves_windows.load(Ordering::Relaxed)).collect();
        cards.sort_by_key(|card| self.distance(card));
        let len = range.end.checked_sub(range.start).filter(|&len| len > 0 && !cards.is_empty())?;
        let address = self.address(range.start, len as usize)?;
        let mut key = Key { address: fresh_base(address).ok()?, len, cards: [None; MOST_RAILS] };
        let writing = if writable { IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE } else { 0 };
        let (access, mut regions) = (IBV_ACCESS_REMOTE_READ | writing, Vec::new());
        for (card, entry) in cards.into_iter().zip(&mut key.cards) {
            // SAFETY: the caller's conditions.
            if let Ok(region) = unsafe { self.register(card, address, len as usize, key.address, access) } {
                *entry = Some((card.index, region.remote_key));
                regions.push(region);
            }
        }
        (!regions.is_empty()).then_some(Exposure { key, _regions: regions })
    }

    /// # Safety
    /// As for [`Domain::register`](super::verbs::Domain::register).
    unsafe fn register(
        &self,
        card: &Card,
        address: u64,
        len: usize,
        base: u64,
        access: c_uint,
    ) -> io::Result<Region> {
        // SAFETY: the caller's conditions.
        let register = |pages: Pages<'_>| unsafe { card.domain.register(pages, len, base, access) };
        let region = match &self.0.device {
            None => register(Pages::At(address)),
            Some(OnGpu { dmabuf, .. }) => {
                let by_dmabuf = match dmabuf {
                    Some((file, offset)) => {
                        register(Pages::In(file.as_fd(), offset + (address - self.0.address)))
                    }
                    None => Err(io::Error::other("the GPU's driver exports none")),
                };
                by_dmabuf.or_else(|first| {
                    register(Pages::At(address)).map_err(|second| {
                        io::Error::other(format!("dmabuf: {first}; nvidia-peermem: {second}"))
                    })
                })
            }
        };
        region.inspect_err(|why| self.report(card, why))
    }

    /// Warns once for each kind of memory, since the cause is likely to hold for every buffer.
    fn report(&self, card: &Card, why: &io::Error) {
        static HAS_WARNED: [AtomicBool; 2] = [const { AtomicBool::new(false) }; 2];
        let (card, is_device) = (card.name(), self.0.device.is_some());
        let outcome = match is_device {
            true => "GPU memory cannot be registered for RDMA, so it is staged in pinned host memory",
            false => "a buffer cannot be registered for RDMA, so it is copied",
        };
        match HAS_WARNED[usize::from(is_device)].swap(true, Ordering::Relaxed) {
            false => tracing::warn!(card, %why, "{outcome}"),
            true => tracing::debug!(card, %why, "{outcome}"),
        }
    }
}

impl fmt::Debug for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Memory").field(&self.0.positions).finish()
    }
}

/// Where peers are to find the bytes at `address`.
///
/// A card's keys are easy to guess and soon reused. This has 41 random bits more, so neither a stale key
/// nor what a peer knows of one registration reaches another.
pub(super) fn fresh_base(address: u64) -> io::Result<u64> {
    let page = (u64::from_le_bytes(super::random()?) >> 2) / HUGE_PAGE_BYTES;
    Ok(page * HUGE_PAGE_BYTES + address % HUGE_PAGE_BYTES)
}

/// What a peer needs to reach an [`Exposure`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Key {
    pub(super) address: u64,
    pub(super) len: u64,
    /// Cards of the owner by their index, and each one's key.
    cards: [Option<(u8, u32)>; MOST_RAILS],
}

impl Key {
    pub(super) fn on(&self, card: u8) -> Option<u32> {
        self.cards.iter().flatten().find(|(index, _)| *index == card).map(|&(_, key)| key)
    }
}

/// A range that peers can reach. Once it has been dropped, no card touches the range for them any more.
pub struct Exposure {
    key: Key,
    _regions: Vec<Region>,
}

impl Exposure {
    /// What to give to peers.
    pub fn key(&self) -> &Key {
        &self.key
    }
}

impl fmt::Debug for Exposure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Exposure").field("len", &self.key.len).finish_non_exhaustive()
    }
}
