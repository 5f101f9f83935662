//! Asks the page cache what it holds, and reads that without waiting for a disk.

use std::fs::File;
use std::io::IoSliceMut;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rustix::io::{Errno, ReadWriteFlags, preadv2};
use rustix::mm::{MapFlags, ProtFlags};

/// Far beyond the end of any real file, so never cached.
const NOWHERE: u64 = 1 << 60;

/// A file that is read and written through the page cache.
pub(super) struct Cached {
    pub file: File,
    /// To a user who may not write the file, `mincore` claims that every page is there.
    is_residency_told: bool,
}

impl Cached {
    pub fn new(file: File) -> Self {
        Self { is_residency_told: is_resident(&file, NOWHERE..NOWHERE + 1) == Some(false), file }
    }

    /// Guesses from one page whether `extent` is cached. Asking about all costs a tenth of reading them.
    pub fn seems_to_hold(&self, extent: Range<u64>) -> bool {
        if self.is_residency_told {
            let middle = extent.start.midpoint(extent.end);
            return is_resident(&self.file, middle..middle + 1) == Some(true);
        }
        // A miss brings that page in, so the next guess must look at another.
        let position = extent.start + fanfold_core::random_bits() % (extent.end - extent.start);
        self.read_now(&mut [0], position) == Ok(1)
    }

    /// Fills `into` if that needs no disk. Otherwise its contents are unspecified.
    pub fn try_read(&self, into: &mut [u8], offset: u64) -> bool {
        match self.read_now(into, offset) {
            // tmpfs and overlayfs cannot be asked not to wait.
            Err(Errno::OPNOTSUPP) => {
                self.is_residency_told
                    && is_resident(&self.file, offset..offset + into.len() as u64) == Some(true)
                    && self.file.read_exact_at(into, offset).is_ok()
            }
            read => read == Ok(into.len()),
        }
    }

    fn read_now(&self, into: &mut [u8], offset: u64) -> rustix::io::Result<usize> {
        preadv2(&self.file, &mut [IoSliceMut::new(into)], offset, ReadWriteFlags::NOWAIT)
    }
}

fn is_resident(file: &File, extent: Range<u64>) -> Option<bool> {
    let page = rustix::param::page_size();
    let start = extent.start - extent.start % page as u64;
    let len = (extent.end - start) as usize;
    let mut pages = vec![0u8; len.div_ceil(page)];
    // SAFETY: the kernel picks the address, the mapping is never touched, and `pages` has a byte for
    // each of its pages.
    let status = unsafe {
        let mapping =
            rustix::mm::mmap(std::ptr::null_mut(), len, ProtFlags::empty(), MapFlags::SHARED, file, start)
                .ok()?;
        let status = libc::mincore(mapping, len, pages.as_mut_ptr());
        let _ = rustix::mm::munmap(mapping, len);
        status
    };
    (status == 0).then(|| pages.iter().all(|page| page & 1 == 1))
}
