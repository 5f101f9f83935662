//! The memory behind a buffer.

use std::ops::Range;
use std::sync::Arc;

use fanfold_core::Result;
use fanfold_gpu::{Access, Kind};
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
    fn new(whole: DeviceRegion) -> Self {
        Self { len_bytes: whole.len_bytes(), gpu: whole.gpu, allocation: Mutex::new(whole.allocation) }
    }

    /// Allocates `len_bytes` of zeros.
    pub fn zeroed(gpu: &GpuActor, len_bytes: usize) -> Result<Self> {
        gpu.zeroed(Kind::Device, len_bytes).map(Self::new)
    }

    /// Allocates a copy of `bytes`.
    pub fn from_bytes(gpu: &GpuActor, bytes: &[u8]) -> Result<Self> {
        let whole = gpu.scratch(bytes.len())?;
        whole.write(bytes).map(|()| Self::new(whole))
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
