//! The memory behind a buffer.

use std::ops::Range;
use std::sync::Arc;

use fanfold_core::Result;
use fanfold_gpu::Access;
use parking_lot::Mutex;

use super::region::{Allocation, inside};
use super::{DeviceRegion, GpuActor};

/// A buffer's device memory. It moves to a fresh allocation when it is touched while still lent.
pub struct DeviceStorage {
    gpu: GpuActor,
    len_bytes: usize,
    allocation: Mutex<Arc<Allocation>>,
}

impl DeviceStorage {
    /// Allocates `len_bytes` whose contents are arbitrary, without waiting for the GPU.
    pub fn unwritten(gpu: &GpuActor, len_bytes: usize) -> Result<Self> {
        Ok(Self { gpu: gpu.clone(), len_bytes, allocation: Mutex::new(gpu.scratch(len_bytes)?.allocation) })
    }

    /// Allocates `len_bytes` of zeros.
    pub fn zeroed(gpu: &GpuActor, len_bytes: usize) -> Result<Self> {
        let storage = Self::unwritten(gpu, len_bytes)?;
        // SAFETY: the allocation has at least one byte, and lives until `complete` returns.
        gpu.complete(|stream| unsafe { stream.fill(storage.unmoved(0..0).address(), 0, len_bytes.max(1)) })?;
        Ok(storage)
    }

    /// Allocates a copy of `bytes`.
    pub fn from_bytes(gpu: &GpuActor, bytes: &[u8]) -> Result<Self> {
        let mut storage = Self::unwritten(gpu, bytes.len())?;
        storage.region_mut(0..bytes.len())?.write(bytes).map(|()| storage)
    }

    /// The actor that allocated it.
    pub fn gpu(&self) -> &GpuActor {
        &self.gpu
    }

    /// These `bytes`, to read.
    pub fn region(&self, bytes: Range<usize>) -> Result<DeviceRegion> {
        self.touch(bytes, Access::Read)
    }

    /// These `bytes`, to read and write.
    pub fn region_mut(&mut self, bytes: Range<usize>) -> Result<DeviceRegion> {
        if let Some(memory) = self.allocation.get_mut().memory() {
            memory.forget_finished();
        }
        self.touch(bytes, Access::Write)
    }

    /// These `bytes` where they are now, even if a borrower may be at work on them.
    pub fn unmoved(&self, bytes: Range<usize>) -> DeviceRegion {
        DeviceRegion::new(&self.gpu, self.allocation.lock().clone(), bytes, Access::Read)
    }

    fn touch(&self, bytes: Range<usize>, access: Access) -> Result<DeviceRegion> {
        let (bytes, mut allocation) = (inside(bytes, self.len_bytes)?, self.allocation.lock());
        if allocation.conflicts(access) {
            match Arc::get_mut(&mut allocation) {
                // Every borrower has let go and all work has ended, so it can stay.
                Some(unshared) if !unshared.memory().is_some_and(|memory| memory.segment().is_exported()) => {
                    (unshared.readers, unshared.writers) = Default::default();
                }
                _ => *allocation = self.duplicate(&allocation)?,
            }
        }
        Ok(DeviceRegion::new(&self.gpu, allocation.clone(), bytes, access))
    }

    fn duplicate(&self, allocation: &Arc<Allocation>) -> Result<Arc<Allocation>> {
        let old = DeviceRegion::new(&self.gpu, allocation.clone(), 0..self.len_bytes, Access::Read);
        let fresh = self.gpu.scratch(self.len_bytes)?;
        // SAFETY: both are as long.
        unsafe { old.copy_now(fresh.address(), old.address(), Access::Read) }?;
        Ok(fresh.allocation)
    }
}
