//! An allocator that counts. A test program that reads the counts makes [`Counting`] its global allocator.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);
static LIVE_BYTES: AtomicUsize = AtomicUsize::new(0);
thread_local! {
    static ON_THIS_THREAD: Cell<usize> = const { Cell::new(0) };
    // A thread may free what another allocated.
    static HELD_BYTES: Cell<isize> = const { Cell::new(0) };
    static PEAK_BYTES: Cell<isize> = const { Cell::new(0) };
}

/// The system's allocator, with counts.
pub struct Counting;

impl Counting {
    /// How often this process has allocated.
    pub fn allocations(&self) -> usize {
        ALLOCATIONS.load(Relaxed)
    }

    /// How often the calling thread has.
    pub fn allocations_on_this_thread(&self) -> usize {
        ON_THIS_THREAD.get()
    }

    /// What this process has allocated and not freed.
    pub fn live_bytes(&self) -> usize {
        LIVE_BYTES.load(Relaxed)
    }

    /// The most that `work` held at once on the calling thread.
    pub fn peak_bytes(&self, work: impl FnOnce()) -> usize {
        HELD_BYTES.set(0);
        PEAK_BYTES.set(0);
        work();
        PEAK_BYTES.get() as usize
    }
}

fn count(layout: Layout) {
    ALLOCATIONS.fetch_add(1, Relaxed);
    LIVE_BYTES.fetch_add(layout.size(), Relaxed);
    ON_THIS_THREAD.set(ON_THIS_THREAD.get() + 1);
    HELD_BYTES.set(HELD_BYTES.get() + layout.size() as isize);
    PEAK_BYTES.set(PEAK_BYTES.get().max(HELD_BYTES.get()));
}

// SAFETY: it passes every request on to the system's allocator, and counting allocates nothing.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout);
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    // The default would write to every page of a huge allocation.
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        count(layout);
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        LIVE_BYTES.fetch_sub(layout.size(), Relaxed);
        HELD_BYTES.set(HELD_BYTES.get() - layout.size() as isize);
        // SAFETY: the caller's promises are the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}
