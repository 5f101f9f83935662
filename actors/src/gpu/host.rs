//! Host memory that a GPU reads and writes.

use std::ops::Range;
use std::sync::Arc;

use fanfold_core::Result;
use fanfold_gpu::Kind;

use super::{DeviceRegion, GpuActor};

/// Pinned host memory from a pool, to which it returns once no region of it and no work on it is left.
pub struct PinnedChunk(DeviceRegion);

impl GpuActor {
    /// Pinned host memory, whose contents are arbitrary. Kernels of any GPU can use it in place.
    pub fn pinned(&self, len_bytes: usize) -> Result<PinnedChunk> {
        self.allocate(Kind::Pinned, len_bytes).map(PinnedChunk)
    }
}

impl PinnedChunk {
    /// Its size in bytes.
    pub fn len(&self) -> usize {
        self.0.len_bytes()
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The address of its first byte. It is aligned to its size or to a page, whichever is less.
    pub(crate) fn as_ptr(&self) -> *mut u8 {
        self.0.address() as *mut u8
    }

    /// All of it, for a GPU to read and write.
    pub(crate) fn whole(&self) -> DeviceRegion {
        self.0.clone()
    }

    /// These of its bytes, for a GPU to read and write.
    pub fn region(&self, bytes: Range<usize>) -> Result<DeviceRegion> {
        self.0.part(bytes)
    }

    /// Its bytes, unless a region of it or work on it is still alive.
    pub fn bytes_mut(&mut self) -> Option<&mut [u8]> {
        Arc::get_mut(&mut self.0.allocation)?;
        // SAFETY: nothing else can reach the memory, which the driver mapped and so initialised.
        Some(unsafe { std::slice::from_raw_parts_mut(self.as_ptr(), self.len()) })
    }
}
