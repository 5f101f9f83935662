//! Values in each kind of memory.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::OnceLock;

use fanfold::{DataMut, DeviceBuffer, Element, Gpu, HostBuffer};

use crate::values::{assert_same, cycle, from_bits};

/// A kind of memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Memory {
    /// A slice that starts so many elements into a `Vec`.
    Slice(usize),
    /// A whole `HostBuffer`.
    Buffer,
    /// A range that starts so many elements into a `HostBuffer`.
    Range(usize),
    /// A range that starts `margin` elements into a `DeviceBuffer` on this GPU, or else all of one.
    Device {
        /// Its ordinal.
        gpu: usize,
        /// May be 0.
        margin: usize,
    },
}

/// Values between margins, which no call may touch.
pub struct Held<T> {
    storage: Storage<T>,
    margin: usize,
    len: usize,
}

enum Storage<T> {
    Vec(Vec<T>),
    Buffer(HostBuffer<T>),
    /// With its values, if they have been read since it was last borrowed.
    Device(DeviceBuffer<T>, OnceLock<Vec<T>>),
}

/// `len` elements that stand for what was in memory before.
pub fn junk<T: Element>(len: usize) -> Vec<T> {
    cycle(&[from_bits(0x5a5a_5a5a_5a5a_5a5a)], len)
}

/// Opening a GPU makes streams and a thread, so each test's thread does it once.
fn opened(ordinal: usize) -> Gpu {
    thread_local!(static OPENED: RefCell<BTreeMap<usize, Gpu>> = RefCell::default());
    OPENED.with_borrow_mut(|opened| {
        opened.entry(ordinal).or_insert_with(|| Gpu::open(ordinal).unwrap()).clone()
    })
}

impl<T: Element> Held<T> {
    /// A copy of `values` in `memory`.
    pub fn new(memory: Memory, values: &[T]) -> Self {
        let (Memory::Slice(margin) | Memory::Range(margin) | Memory::Device { margin, .. }) = memory else {
            return Self::new(Memory::Range(0), values);
        };
        let all = [&junk(margin), values, &junk(margin)].concat();
        let storage = match memory {
            Memory::Slice(_) => Storage::Vec(all),
            Memory::Device { gpu, .. } => {
                Storage::Device(DeviceBuffer::from_slice(&opened(gpu), &all).unwrap(), OnceLock::new())
            }
            _ => Storage::Buffer(HostBuffer::from_slice(&all).unwrap()),
        };
        Self { storage, margin, len: values.len() }
    }

    /// The argument to pass to a call.
    pub fn data(&mut self) -> Box<dyn DataMut<T> + '_> {
        let inside = self.margin..self.margin + self.len;
        match &mut self.storage {
            Storage::Vec(all) => Box::new(&mut all[inside]),
            Storage::Buffer(all) => match self.margin {
                0 => Box::new(all),
                _ => Box::new(all.range_mut(inside).unwrap()),
            },
            Storage::Device(all, read) => {
                read.take();
                match self.margin {
                    0 => Box::new(all),
                    _ => Box::new(all.range_mut(inside).unwrap()),
                }
            }
        }
    }

    /// The values. Panics if a margin has changed.
    pub fn values(&self) -> &[T] {
        let all: &[T] = match &self.storage {
            Storage::Vec(all) => all,
            Storage::Buffer(all) => all,
            Storage::Device(all, read) => read.get_or_init(|| all.to_vec().unwrap()),
        };
        assert_same(&[&all[..self.margin], &all[self.margin + self.len..]].concat(), &junk(2 * self.margin));
        &all[self.margin..][..self.len]
    }

    /// Overwrites the values with [`junk`].
    pub fn scribble(&mut self) {
        let all: &mut [T] = match &mut self.storage {
            Storage::Vec(all) => all,
            Storage::Buffer(all) => all,
            Storage::Device(all, read) => {
                read.take();
                let mut inside = all.range_mut(self.margin..self.margin + self.len).unwrap();
                return inside.copy_from_slice(&junk(self.len)).unwrap();
            }
        };
        all[self.margin..][..self.len].copy_from_slice(&junk(self.len));
    }

    /// Frees the memory, and takes as much again for [`junk`]. An allocator would hand the same out.
    pub(crate) fn reallocate(&mut self) {
        let memory = match std::mem::replace(&mut self.storage, Storage::Vec(Vec::new())) {
            Storage::Vec(_) => Memory::Slice(self.margin),
            Storage::Buffer(_) => Memory::Range(self.margin),
            Storage::Device(all, _) => Memory::Device { gpu: all.gpu().ordinal(), margin: self.margin },
        };
        *self = Self::new(memory, &junk(self.len));
    }

    /// Panics unless the values are all [`junk`].
    #[track_caller]
    pub fn assert_is_junk(&self) {
        assert_same(self.values(), &junk(self.len));
    }
}
