//! Moves one piece between a file and held memory, by io_uring or plain calls. It runs on the actor.

use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use fanfold_core::{Error, Result};
use tokio_uring::buf::BoundedBuf;

use super::held::Held;
use super::thread::on_helper;
use super::{BLOCK_BYTES, CHUNK_BYTES, OpenFile, Route, SMALL_BYTES};

const BLOCK: u64 = BLOCK_BYTES as u64;

/// The position in the file of a chunk's first byte, when `extent` is read into it.
pub(super) fn origin(extent: &Range<u64>) -> u64 {
    extent.start - extent.start % BLOCK
}

/// Whether direct I/O can use `bytes` as they are, for the file's bytes at `offset`.
pub(super) fn is_aligned(bytes: &[u8], offset: u64) -> bool {
    (bytes.as_ptr().addr() | bytes.len() | offset as usize).is_multiple_of(BLOCK_BYTES)
}

/// Reads `extent` into `held`, whose first byte stands for the extent's [`origin`].
pub(super) async fn read(
    file: &Arc<OpenFile>,
    extent: Range<u64>,
    mut held: Held,
    direct: bool,
) -> Result<Held> {
    let origin = origin(&extent);
    let wanted = (extent.start - origin) as usize..(extent.end - origin) as usize;
    if direct && let Some(ring) = on_ring(file) {
        let mut done = 0;
        let cause = loop {
            let blocks = held.slice(done..wanted.end.next_multiple_of(BLOCK_BYTES));
            let (outcome, blocks) = ring.read_at(blocks, origin + done as u64).await;
            held = blocks.into_inner();
            match outcome {
                Ok(len) if done + len >= wanted.end => return Ok(held),
                Ok(len) if len > 0 && len.is_multiple_of(BLOCK_BYTES) => done += len,
                Ok(_) => break io::ErrorKind::UnexpectedEof.into(),
                Err(cause) => break cause,
            }
        };
        fall_back(file, &cause).unwrap_or_else(|| Err(unreadable(file, cause)))?;
    }
    let file = Arc::clone(file);
    on_helper(move || read_plain(&file, &mut held.bytes_mut()[wanted], extent.start).map(|()| held)).await
}

pub(super) fn read_plain(file: &OpenFile, into: &mut [u8], offset: u64) -> Result<()> {
    file.plain().read_exact_at(into, offset).map_err(|cause| unreadable(file, cause))
}

/// Whether a piece is written around the page cache. Only whole chunks are, so no write ever reads
/// its neighbours' bytes and puts them back.
pub(super) fn writes_direct(file: &OpenFile, len: usize) -> bool {
    len == CHUNK_BYTES && file.direct().is_some()
}

/// Writes the first `len` bytes of `held` at `offset`.
pub(super) async fn write(file: &Arc<OpenFile>, offset: u64, len: usize, mut held: Held) -> Result<Held> {
    if writes_direct(file, len)
        && is_aligned(&held.bytes()[..len], offset)
        && let Some(ring) = on_ring(file)
    {
        let (outcome, blocks) = ring.write_at(held.slice(..len), offset).submit().await;
        held = blocks.into_inner();
        match outcome {
            Ok(written) if written == len => return Ok(held),
            // The plain write either finishes it or finds the cause.
            Ok(_) => {}
            Err(cause) => fall_back(file, &cause).unwrap_or_else(|| Err(unwritable(file, cause)))?,
        }
    }
    let file = Arc::clone(file);
    on_helper(move || {
        file.plain().write_all_at(&held.bytes()[..len], offset).map_err(|cause| unwritable(&file, cause))?;
        if len > SMALL_BYTES {
            // Starts the disk now, or it would stand idle until the sync.
            let descriptor = file.plain().as_raw_fd();
            // SAFETY: it takes no pointer.
            unsafe {
                libc::sync_file_range(descriptor, offset as i64, len as i64, libc::SYNC_FILE_RANGE_WRITE)
            };
        }
        Ok(held)
    })
    .await
}

/// tokio-uring must own its descriptor. If there is none to spare, plain calls need none.
fn on_ring(file: &OpenFile) -> Option<tokio_uring::fs::File> {
    file.direct()?.try_clone().ok().map(tokio_uring::fs::File::from_std)
}

/// Gives up io_uring, if `cause` is a refusal of the route rather than a failure of the disk.
fn fall_back(file: &OpenFile, cause: &io::Error) -> Option<Result<()>> {
    match cause.raw_os_error()? {
        libc::EINVAL | libc::EOPNOTSUPP | libc::EFAULT | libc::EPERM => {
            Some(file.refuse(Route::Uring, &format!("a direct transfer was refused: {cause}")))
        }
        libc::EAGAIN | libc::EINTR => Some(Ok(())),
        _ => None,
    }
}

fn unreadable(file: &OpenFile, cause: io::Error) -> Error {
    match (cause.kind(), file.len_bytes()) {
        (io::ErrorKind::UnexpectedEof, Ok(len)) => {
            file.error(format_args!("could not be read: the file ends too soon, after {len} bytes"))
        }
        _ => file.error(format_args!("could not be read: {cause}")),
    }
}

fn unwritable(file: &OpenFile, cause: io::Error) -> Error {
    file.error(format_args!("could not be written: {cause}"))
}
