//! Lets an owner find out that nobody is touching its memory any more, without their help.
//!
//! A gate lies in memory that the owner and one other process share. The threads of that process pass
//! it for each copy, and the owner opens and shuts it. Passing costs one atomic exchange, and leaving a
//! plain store.
//!
//! The owner looks at each counter with a read-modify-write. Whoever enters after that has therefore
//! synchronised with it, and finds the gate shut.
//!
//! A reader need not pass it. It looks at the key before and after, as with a seqlock.
//!
//! `tests/tests/windows/models.rs` compiles this file with loom's atomics, so take them from the parent.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use super::{AtomicU32, AtomicU64, fence};

/// Counts the threads that are touching some memory. All zeroes is a gate that is shut and empty.
#[derive(Debug, Default)]
#[repr(C, align(128))]
pub struct Gate {
    /// The key that it is open for, or 0.
    key: AtomicU64,
    /// Whether the thread that came first is inside.
    first: AtomicU32,
    /// How many are inside that found `first` taken.
    others: AtomicU32,
}

/// A stay inside a [`Gate`].
#[derive(Debug)]
pub struct Pass<'a> {
    gate: &'a Gate,
    is_first: bool,
}

impl Gate {
    /// Opens it for `key`, which is not 0 and has never been used for it.
    pub fn open(&self, key: u64) {
        self.key.store(key, Release);
    }

    /// Lets nobody else in.
    pub fn shut(&self) {
        self.key.store(0, Relaxed);
        fence(Release);
    }

    /// Whether it is open for `key`. If so, nothing that was read before saw a write made after shutting.
    #[inline(always)]
    pub fn is_open(&self, key: u64) -> bool {
        fence(Acquire);
        self.key.load(Acquire) == key
    }

    /// Whether all have left since it was shut. If so, all that they did can be seen.
    pub fn is_empty(&self) -> bool {
        self.first.fetch_add(0, AcqRel) == 0 && self.others.fetch_add(0, AcqRel) == 0
    }

    /// Enters, if it is open for `key`.
    #[inline(always)]
    pub fn enter(&self, key: u64) -> Option<Pass<'_>> {
        // Otherwise those who keep trying a shut gate could keep it from ever looking empty.
        if self.key.load(Relaxed) != key {
            return None;
        }
        let pass = Pass { gate: self, is_first: self.first.swap(1, Acquire) == 0 };
        if !pass.is_first {
            self.others.fetch_add(1, Acquire);
        }
        (self.key.load(Acquire) == key).then_some(pass)
    }
}

impl Drop for Pass<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.is_first {
            self.gate.first.store(0, Release);
        } else {
            self.gate.others.fetch_sub(1, Release);
        }
    }
}
