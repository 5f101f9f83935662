//! A buffer's device memory, and the regions of it that calls work on.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use fanfold_core::{Error, Result};
use fanfold_gpu::Memory;
use parking_lot::Mutex;

use super::GpuActor;

/// Device memory, with a count of the loans of it that have not been settled.
pub(super) struct Allocation {
    memory: Memory,
    readers: AtomicUsize,
    writers: AtomicUsize,
}

impl Allocation {
    fn new(memory: Memory) -> Arc<Self> {
        Arc::new(Self { memory, readers: AtomicUsize::new(0), writers: AtomicUsize::new(0) })
    }

    pub(super) fn loans(&self, writable: bool) -> &AtomicUsize {
        if writable { &self.writers } else { &self.readers }
    }

    /// Whether a borrower could disturb this access, or be disturbed by it.
    fn conflicts(&self, writable: bool) -> bool {
        self.writers.load(Ordering::Acquire) != 0 || writable && self.readers.load(Ordering::Acquire) != 0
    }
}

/// The memory behind a buffer. It moves to a fresh allocation when it is touched while still lent.
pub struct DeviceStorage {
    gpu: GpuActor,
    allocation: Mutex<Arc<Allocation>>,
}

impl DeviceStorage {
    /// Allocates `len_bytes` of zeros.
    pub fn zeroed(gpu: &GpuActor, len_bytes: usize) -> Result<Self> {
        let memory = Memory::new(gpu.device(), len_bytes)?;
        gpu.0.stream.zero(&memory)?;
        Ok(Self { gpu: gpu.clone(), allocation: Mutex::new(Allocation::new(memory)) })
    }

    /// Allocates a copy of `bytes`.
    pub fn from_bytes(gpu: &GpuActor, bytes: &[u8]) -> Result<Self> {
        let memory = Memory::new(gpu.device(), bytes.len())?;
        gpu.0.stream.write(&memory, 0, bytes)?;
        Ok(Self { gpu: gpu.clone(), allocation: Mutex::new(Allocation::new(memory)) })
    }

    /// These `bytes`, to read.
    pub fn region(&self, bytes: Range<usize>) -> Result<DeviceRegion> {
        self.touch(bytes, false)
    }

    /// These `bytes`, to read and write.
    pub fn region_mut(&mut self, bytes: Range<usize>) -> Result<DeviceRegion> {
        self.touch(bytes, true)
    }

    fn touch(&self, bytes: Range<usize>, writable: bool) -> Result<DeviceRegion> {
        let mut allocation = self.allocation.lock();
        let len = allocation.memory.len_bytes();
        if bytes.start > bytes.end || bytes.end > len {
            return Err(Error::Range { start: bytes.start, end: bytes.end, len });
        }
        if allocation.conflicts(writable) {
            match Arc::get_mut(&mut allocation) {
                // Every borrower has let go and every kernel has ended, so it can stay.
                Some(unshared) => (unshared.readers, unshared.writers) = Default::default(),
                None => *allocation = Allocation::new(self.gpu.0.stream.duplicate(&allocation.memory)?),
            }
        }
        Ok(DeviceRegion { gpu: self.gpu.clone(), allocation: Arc::clone(&allocation), bytes, writable })
    }
}

/// Some bytes of device memory. It keeps their allocation and its actor alive.
#[derive(Clone)]
pub struct DeviceRegion {
    pub(super) gpu: GpuActor,
    pub(super) allocation: Arc<Allocation>,
    bytes: Range<usize>,
    pub(super) writable: bool,
}

impl DeviceRegion {
    /// Its size.
    pub fn len_bytes(&self) -> usize {
        self.bytes.len()
    }

    /// Copies it to `to`, which must be as long, and blocks until that is done.
    pub fn read(&self, to: &mut [u8]) -> Result<()> {
        assert_eq!(to.len(), self.len_bytes());
        self.gpu.0.stream.read(&self.allocation.memory, self.bytes.start, to)
    }

    /// Copies `from`, which must be as long, to this writable region, and blocks until that is done.
    pub fn write(&self, from: &[u8]) -> Result<()> {
        assert!(self.writable && from.len() == self.len_bytes());
        self.gpu.0.stream.write(&self.allocation.memory, self.bytes.start, from)
    }

    pub(super) fn address(&self) -> u64 {
        self.allocation.memory.address() + self.bytes.start as u64
    }
}
