//! GPUDirect Storage, through a cuFile that is loaded at run time. Errors are reasons to fall back.

mod library;

use std::ffi::c_void;
use std::fs::File;
use std::ops::Range;
use std::os::fd::AsRawFd;

use self::library::{Description, Functions, Transfer, describe};
use crate::{Device, Memory};

/// A file that cuFile moves straight to and from device memory, never through the host's.
pub struct Handle {
    functions: &'static Functions,
    raw: *mut c_void,
    /// cuFile uses the descriptor until the handle is deregistered.
    _file: File,
}

// SAFETY: cuFile's functions are thread-safe, and a handle belongs to no thread.
unsafe impl Send for Handle {}
// SAFETY: as above.
unsafe impl Sync for Handle {}

impl Handle {
    /// Registers a file that was opened with `O_DIRECT`. This blocks.
    pub fn register(file: &File, device: &'static Device) -> Result<Self, String> {
        let functions = library::functions(device)?;
        let file = file.try_clone().map_err(|cause| cause.to_string())?;
        let (mut raw, mut description) = (std::ptr::null_mut(), Description::of(file.as_raw_fd()));
        // SAFETY: both pointers are valid.
        let register = || unsafe { (functions.register)(&mut raw, &mut description) }.code;
        match device.with_context(register).map_err(|cause| cause.to_string())? {
            0 => Ok(Self { functions, raw, _file: file }),
            code => Err(format!("the file could not be registered: {}", describe(code))),
        }
    }

    /// Reads from `offset` into `bytes` of `memory`, and returns how many there were. This blocks.
    pub fn read(&self, memory: &Memory, bytes: Range<usize>, offset: u64) -> Result<usize, String> {
        self.transfer(self.functions.read, memory, bytes, offset)
    }

    /// Writes `bytes` of `memory` at `offset`, and returns how many were written. This blocks.
    pub fn write(&self, memory: &Memory, bytes: Range<usize>, offset: u64) -> Result<usize, String> {
        self.transfer(self.functions.write, memory, bytes, offset)
    }

    /// The memory is not registered: that pays only for a buffer that is filled again and again.
    fn transfer(
        &self,
        call: Transfer,
        memory: &Memory,
        bytes: Range<usize>,
        offset: u64,
    ) -> Result<usize, String> {
        assert!(bytes.start <= bytes.end && bytes.end <= memory.len_bytes());
        let base = memory.address() as *mut c_void;
        let transfer = || {
            // SAFETY: the bytes are inside the memory, which is borrowed until the call has returned.
            match unsafe { call(self.raw, base, bytes.len(), offset as i64, bytes.start as i64) } {
                -1 => Err(std::io::Error::last_os_error().to_string()),
                code @ ..0 => Err(describe(-code as i32)),
                len => Ok(len as usize),
            }
        };
        let outcome = memory.device().with_context(transfer).map_err(|cause| cause.to_string())?;
        outcome.map_err(|cause| format!("a transfer failed: {cause}"))
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: it is registered, and no transfer borrows it.
        unsafe { (self.functions.deregister)(self.raw) }
    }
}
