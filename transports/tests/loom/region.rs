//! What the queue takes from the real region, in loom's types and small enough to wrap around.

use std::fmt;
use std::rc::Rc;

use loom::cell::UnsafeCell;
pub use loom::sync::atomic::{AtomicU32, AtomicU64, fence};

use crate::queue::Half;

pub const ENTRIES: u64 = 2;
/// More than one, so that some frames are consumed without news.
pub const ENTRIES_PER_NEWS: u64 = 2;
/// One for each end. An end that holds its own hands the other back, and otherwise keeps it.
pub const SLOTS: u8 = 2;
pub const KEPT_SLOTS: usize = 1;

/// Loom fails the model if two accesses to one of these are not ordered, so they are never unsound.
#[derive(Default)]
pub struct Shared<T>(UnsafeCell<T>);

impl<T: Copy> Shared<T> {
    pub fn get(&self) -> T {
        // SAFETY: loom runs one thread at a time.
        self.0.with(|value| unsafe { *value })
    }

    pub fn set(&self, new: T) {
        // SAFETY: loom runs one thread at a time.
        self.0.with_mut(|value| unsafe { *value = new });
    }

    pub unsafe fn read(&self) -> T {
        self.get()
    }

    pub unsafe fn write(&self, new: T) {
        self.set(new);
    }
}

#[derive(Default)]
struct Memory {
    halves: [Half; 2],
    slots: [Shared<u64>; SLOTS as usize],
}

pub struct Region {
    memory: Rc<Memory>,
    end: usize,
}

impl Region {
    pub fn pair() -> [Self; 2] {
        let memory = Rc::<Memory>::default();
        [0, 1].map(|end| Self { memory: memory.clone(), end })
    }

    pub fn ours(&self) -> &Half {
        &self.memory.halves[self.end]
    }

    pub fn theirs(&self) -> &Half {
        &self.memory.halves[1 - self.end]
    }

    pub fn slot(&self, slot: u8) -> &Shared<u64> {
        &self.memory.slots[usize::from(slot)]
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "end {}", self.end)
    }
}
