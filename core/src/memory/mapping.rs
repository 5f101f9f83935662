//! Shared mappings of a memfd.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::NonNull;

use rustix::fs::{MemfdFlags, SealFlags};
use rustix::mm::{MapFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};

use crate::ViewMut;

/// Makes a memfd of `len` zero bytes that may grow but never shrink, so its mappings cannot fault.
pub fn sealed_file(name: &str, len: u64) -> io::Result<OwnedFd> {
    let file = rustix::fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)
        .map_err(|cause| io::Error::new(cause.kind(), format!("memfd_create failed: {cause}")))?;
    grow(&file, len)?;
    rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK)?;
    Ok(file)
}

/// The limit on the size of files covers a memfd too, and the kernel ends a process that passes it.
pub(super) fn grow(file: impl AsFd, len: u64) -> io::Result<()> {
    if let Some(limit) = getrlimit(Resource::Fsize).current.filter(|&limit| limit < len) {
        let problem =
            format!("shared memory needs {len} bytes, and files may have {limit}: raise `ulimit -f`");
        return Err(io::Error::new(io::ErrorKind::FileTooLarge, problem));
    }
    Ok(rustix::fs::ftruncate(file, len)?)
}

/// A [`sealed_file`], mapped as far as it is used. Addresses in it stay valid until it is dropped.
#[derive(Debug)]
pub struct MappedFile {
    file: OwnedFd,
    /// Each starts at offset 0 and is at least twice as long as the one before.
    mappings: Vec<Mapping>,
    /// The bytes that the last mapping covers and the file is known to hold.
    usable: usize,
}

#[derive(Debug)]
struct Mapping {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: a mapping belongs to the process, not to a thread, and this type never touches its bytes.
unsafe impl Send for Mapping {}

impl MappedFile {
    /// Takes a file that this or another process made with [`sealed_file`].
    pub fn new(file: OwnedFd) -> io::Result<Self> {
        if !rustix::fs::fcntl_get_seals(&file)?.contains(SealFlags::SHRINK) {
            return Err(io::Error::other("shared memory is not sealed against shrinking"));
        }
        Ok(Self { file, mappings: Vec::new(), usable: 0 })
    }

    /// The address of the `len` bytes at `offset`, or an error if the file does not hold them.
    #[inline]
    pub fn address(&mut self, offset: u64, len: usize) -> io::Result<NonNull<u8>> {
        let end = (offset as usize).saturating_add(len).max(1);
        if end > self.usable {
            self.extend(end)?;
        }
        let mapping = &self.mappings[self.mappings.len() - 1];
        // SAFETY: `offset <= end <= usable`, which the last mapping covers.
        Ok(unsafe { mapping.start.add(offset as usize) })
    }

    /// The `len` bytes at `offset`, which must have been passed to [`Self::address`] before.
    ///
    /// # Safety
    /// The file's owner must have lent these bytes: see [`ViewMut::from_raw`].
    #[inline]
    pub unsafe fn view(&self, offset: u64, len: usize) -> ViewMut<'_> {
        let mapping = &self.mappings[self.mappings.len() - 1];
        // SAFETY: the mapping covers `usable` bytes for as long as `self`, and the caller vouches for
        // the part that is kept.
        unsafe { ViewMut::from_raw(mapping.start.as_ptr(), self.usable) }.part(offset as usize, len)
    }

    #[cold]
    fn extend(&mut self, end: usize) -> io::Result<()> {
        let size = rustix::fs::fstat(&self.file)?.st_size as usize;
        if end > size {
            return Err(io::Error::other("an offset lies outside the shared memory"));
        }
        let mapped = self.mappings.last().map_or(0, |mapping| mapping.len);
        let len = if end <= mapped { mapped } else { end.next_power_of_two().max(SMALLEST_MAPPING_BYTES) };
        if len > mapped {
            self.mappings.push(Mapping::new(self.file.as_fd(), len)?);
        }
        self.usable = size.min(len);
        Ok(())
    }
}

/// Address space is free, and each new mapping faults its pages in again.
const SMALLEST_MAPPING_BYTES: usize = 4 << 20;

impl AsFd for MappedFile {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

impl Mapping {
    fn new(file: BorrowedFd<'_>, len: usize) -> io::Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks the address, so nothing that exists is replaced.
        let start =
            unsafe { rustix::mm::mmap(std::ptr::null_mut(), len, access, MapFlags::SHARED, file, 0) }?;
        let start = NonNull::new(start.cast()).ok_or_else(|| io::Error::other("mapped at address 0"))?;
        Ok(Self { start, len })
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the range that `new` mapped, and its addresses end with the `MappedFile`.
        let _ = unsafe { rustix::mm::munmap(self.start.as_ptr().cast(), self.len) };
    }
}
