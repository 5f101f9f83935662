//! An allocation of device memory.

use cudarc::driver::sys::CUresult;
use cudarc::driver::{DriverError, result};
use fanfold_core::{Error, Result};

use super::device::{Device, failure};

/// Device memory, aligned for any access. Dropping it may wait for the GPU to go idle.
pub struct Memory {
    device: &'static Device,
    address: u64,
    len_bytes: usize,
}

impl Memory {
    /// Allocates memory whose contents are arbitrary.
    pub fn new(device: &'static Device, len_bytes: usize) -> Result<Self> {
        // SAFETY: the host only ever sees the contents as bytes. The driver refuses a size of zero.
        match device.enter(|| unsafe { result::malloc_sync(len_bytes.max(1)) }) {
            Ok(address) => Ok(Self { device, address, len_bytes }),
            Err(DriverError(CUresult::CUDA_ERROR_OUT_OF_MEMORY)) => {
                let cause = format!("GPU {} has too little free", device.ordinal());
                Err(Error::OutOfMemory { bytes: len_bytes as u128, cause })
            }
            Err(error) => Err(failure(device.ordinal(), format_args!("allocate {len_bytes} bytes"), error)),
        }
    }

    /// The GPU that it is on.
    pub fn device(&self) -> &'static Device {
        self.device
    }

    /// Its size.
    pub fn len_bytes(&self) -> usize {
        self.len_bytes
    }

    /// The address of its first byte, which is the same on every GPU that can reach it.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The address of `len` bytes at `offset`, if they are inside.
    pub(super) fn address_of(&self, offset: usize, len: usize) -> Result<u64> {
        match offset.checked_add(len) {
            Some(end) if end <= self.len_bytes => Ok(self.address + offset as u64),
            _ => Err(Error::Range { start: offset, end: offset.saturating_add(len), len: self.len_bytes }),
        }
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: copies end before they return, and whoever launches a kernel keeps its memory alive.
        let _ = self.device.enter(|| unsafe { result::free_sync(self.address) });
    }
}
