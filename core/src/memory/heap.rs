//! The allocator of the process's shared heap.
//!
//! Allocations take a power of two of the file, of which only the pages in use cost memory. Freed
//! ones are reused at the same size, so they stay mapped in this process and in its peers.

use std::any::Any;
use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Once};

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use rustix::fs::FallocateFlags;

use super::mapping::{MappedFile, grow, sealed_file};

/// Two cache lines, which the hardware fetches together: neighbours never share a pair.
const SMALLEST_BYTES: usize = 128;
/// A huge page.
const LARGEST_ALIGNMENT: usize = 2 << 20;
/// Freed memory that keeps its pages, because faulting them in costs more than a call on them.
const WARM_BYTES: usize = 16 << 20;
/// The same while there is a [`Warmth`], unless it is over a sixteenth of the machine.
const MOST_WARM_BYTES: usize = 1 << 30;

static mut HEAP: Mutex<Option<Heap>> = Mutex::new(None);
/// How many forks lie between this process and the first to have a heap.
static GENERATION: AtomicU32 = AtomicU32::new(0);

struct Heap {
    file: MappedFile,
    end: u64,
    /// Indexed by the logarithm of the size.
    free: [Vec<Extent>; usize::BITS as usize],
    /// By offset, the extents that have pages, and what is [`attached`] to those.
    resident: BTreeMap<u64, (Extent, Option<Arc<dyn Any + Send + Sync>>)>,
    warm_bytes: usize,
    warmths: usize,
    machine_bytes: u128,
}

/// A power of two of the heap's bytes.
#[derive(Clone, Copy, Debug)]
pub(super) struct Extent {
    pub offset: u64,
    pub start: NonNull<u8>,
    class: u32,
    generation: u32,
    /// The leading bytes that may be other than zero.
    used: usize,
}

// SAFETY: the address is in the heap's mapping, which lasts as long as the process. Who may touch the
// bytes is decided by the `HostBytes` that owns them.
unsafe impl Send for Extent {}
// SAFETY: as for `Send`.
unsafe impl Sync for Extent {}

impl Extent {
    /// Room for `bytes`. Past the first `zeroed` it holds whatever this process last kept there.
    pub fn take(bytes: u128, zeroed: usize) -> io::Result<Self> {
        let mut extent = heap()?.take(bytes)?;
        // SAFETY: the extent holds at least `bytes`, and nobody else has it.
        unsafe { extent.start.write_bytes(0, extent.used.min(zeroed).min(bytes as usize)) };
        if bytes as usize > extent.used {
            extent.used = bytes as usize;
            heap()?.resident.insert(extent.offset, (extent, None));
        }
        Ok(extent)
    }

    /// Stands for bytes in another process's heap, and counts as inherited.
    pub fn foreign(start: NonNull<u8>) -> Self {
        Self { offset: 0, start, class: 0, generation: u32::MAX, used: 0 }
    }

    /// Whether it is in the heap of a process that this one was forked from.
    #[inline]
    pub fn is_inherited(&self) -> bool {
        self.generation != GENERATION.load(Ordering::Relaxed)
    }

    pub fn give_back(self, is_forfeit: bool) {
        if !self.is_inherited()
            && let Ok(mut heap) = heap()
        {
            heap.give_back(self, is_forfeit);
        }
    }
}

/// A descriptor of the heap, for a peer to map.
pub fn heap_file() -> io::Result<OwnedFd> {
    heap()?.file.as_fd().try_clone_to_owned()
}

/// The value that goes with the pages of the allocation at `offset`, such as their registration with a
/// network card. It outlives the allocation for as long as the heap keeps the same pages for reuse.
///
/// `attach` makes it from the pages' offsets and address. Neither that nor dropping it may use the heap.
pub fn attached<T: Any + Send + Sync>(
    offset: u64,
    attach: impl FnOnce(Range<u64>, NonNull<u8>) -> T,
) -> Option<Arc<T>> {
    let mut heap = heap().ok()?;
    let (_, (extent, attachment)) = heap.resident.range_mut(..=offset).next_back()?;
    let offsets = Some(extent.offset..extent.offset + extent.used as u64).filter(|all| offset < all.end)?;
    attachment.get_or_insert_with(|| Arc::new(attach(offsets, extent.start))).clone().downcast().ok()
}

fn heap() -> io::Result<MappedMutexGuard<'static, Heap>> {
    static HANDLER: Once = Once::new();
    // SAFETY: the handler only stores to memory.
    HANDLER.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(leave_to_parent)) });
    let heap = &raw const HEAP;
    // SAFETY: only `leave_to_parent` replaces it.
    let mut heap = unsafe { &*heap }.lock();
    let made = heap.take().map_or_else(Heap::new, Ok)?;
    Ok(MutexGuard::map(heap, |heap| heap.insert(made)))
}

/// A forked child shares its parent's heap, whose lock may be held by a thread that the child lacks.
extern "C" fn leave_to_parent() {
    GENERATION.fetch_add(1, Ordering::Relaxed);
    // SAFETY: the child's only thread is inside `fork`, which nothing calls with the heap in hand.
    unsafe { (&raw mut HEAP).write(Mutex::new(None)) };
}

impl Heap {
    fn new() -> io::Result<Self> {
        let machine = rustix::system::sysinfo();
        Ok(Self {
            file: MappedFile::new(sealed_file("fanfold-heap", 0)?)?,
            end: 0,
            free: [const { Vec::new() }; _],
            resident: BTreeMap::new(),
            warm_bytes: 0,
            warmths: 0,
            machine_bytes: (machine.totalram as u128 + machine.totalswap as u128) * machine.mem_unit as u128,
        })
    }

    fn take(&mut self, bytes: u128) -> io::Result<Extent> {
        // The kernel would grant any size, and kill the process once it touched too much of it.
        if bytes > self.machine_bytes {
            return Err(io::Error::other(format!("this machine has {} bytes", self.machine_bytes)));
        }
        let size = (bytes as usize).next_power_of_two().max(SMALLEST_BYTES);
        if let Some(extent) = self.free[size.ilog2() as usize].pop() {
            self.warm_bytes -= extent.used;
            return Ok(extent);
        }
        let offset = self.end.next_multiple_of(size.min(LARGEST_ALIGNMENT) as u64);
        grow(&self.file, offset + size as u64)?;
        self.end = offset + size as u64;
        Ok(Extent {
            offset,
            start: self.file.address(offset, size)?,
            class: size.ilog2(),
            generation: GENERATION.load(Ordering::Relaxed),
            used: 0,
        })
    }

    /// Pages that are [forfeit](super::Loan::forfeit) are never used again.
    fn give_back(&mut self, mut extent: Extent, is_forfeit: bool) {
        let size = 1 << extent.class;
        let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        let most =
            if self.warmths == 0 { 0 } else { MOST_WARM_BYTES.min((self.machine_bytes / 16) as usize) };
        if (is_forfeit || self.warm_bytes + extent.used > most.max(WARM_BYTES))
            && size >= rustix::param::page_size() as u64
            && rustix::fs::fallocate(&self.file, hole, extent.offset, size).is_ok()
        {
            extent.used = 0;
            self.resident.remove(&extent.offset);
        } else if is_forfeit {
            return;
        }
        self.warm_bytes += extent.used;
        self.free[extent.class as usize].push(extent);
    }
}

/// While one lives, the heap keeps the pages of far more freed memory. Dropping the last releases them.
#[derive(Debug)]
pub struct Warmth(());

impl Warmth {
    /// For as long as large buffers are likely to come and go.
    pub fn keep() -> io::Result<Self> {
        heap()?.warmths += 1;
        Ok(Self(()))
    }
}

impl Drop for Warmth {
    fn drop(&mut self) {
        let Ok(mut heap) = heap() else { return };
        (heap.warmths, heap.warm_bytes) = (heap.warmths.saturating_sub(1), 0);
        let free = std::mem::replace(&mut heap.free, [const { Vec::new() }; _]);
        free.into_iter().flatten().for_each(|extent| heap.give_back(extent, false));
    }
}
