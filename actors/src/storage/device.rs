//! What the actor does with a piece for device memory: cuFile, or else a pinned chunk.
//!
//! Pieces are tasks of their own, so one is on the disk while another crosses the bus.

use std::sync::Arc;

use fanfold_core::Result;
use tokio::sync::Semaphore;

use super::held::Held;
use super::piece::Piece;
use super::staging::CHUNKS;
use super::thread::on_helper;
use super::{CHUNK_BYTES, Route, Runs, disk};
use crate::gpu::{DeviceRegion, PinnedChunk, SettlingLoan};

static PINNED: Semaphore = Semaphore::const_new(CHUNKS);

/// Part of a device buffer, which moves away if it is touched before this is dropped.
pub(super) struct LentRegion {
    _loan: SettlingLoan,
    region: DeviceRegion,
    /// Its bytes in the file.
    runs: Runs,
}

impl LentRegion {
    pub fn new(region: DeviceRegion, runs: Runs) -> Self {
        Self { _loan: region.lend(region.is_writable()).settling(), region, runs }
    }

    /// Where its bytes lie, with no gaps, in a chunk that holds the file from `origin` on.
    fn in_chunk(&self, chunk: &PinnedChunk, origin: u64) -> Result<DeviceRegion> {
        let start = (self.runs.extent().start - origin) as usize;
        chunk.region(start..start + self.runs.len_bytes())
    }
}

pub(super) async fn read(piece: Piece, parts: Vec<LentRegion>) -> Result<()> {
    let (first, is_asked) = (parts[0].region.clone(), piece.file.access.route == Some(Route::CuFile));
    if piece.file.may_use_cufile() && parts.iter().all(|part| part.runs.gap() == 0) {
        // cuFile takes a request for each part.
        let suits = is_asked || parts.len() == 1 && !piece.prefers_cache();
        if suits && by_cufile(&piece, &parts, true).await? {
            return Ok(());
        }
    }
    let (_place, extent) = (PINNED.acquire().await, piece.runs.extent());
    let origin = disk::origin(&extent);
    let chunk = Held::pinned(pinned(&first).await?);
    let mut chunk = disk::read(&piece.file, extent, chunk, piece.reads_direct()).await?;
    let gapped: Vec<_> = parts.iter().map(|part| part.runs).filter(|runs| runs.gap() > 0).collect();
    if !gapped.is_empty() {
        let close_gaps = move || {
            gapped.iter().for_each(|runs| runs.close_gaps(chunk.bytes_mut(), origin));
            Ok(chunk)
        };
        chunk = on_helper(close_gaps).await?;
    }
    let chunk = chunk.into_pinned();
    let pairs = parts.iter().map(|part| Ok((part.in_chunk(&chunk, origin)?, part.region.clone())));
    copy(&first, pairs.collect::<Result<_>>()?).await
}

pub(super) async fn write(piece: Piece, parts: Vec<LentRegion>) -> Result<()> {
    let (first, offset, len) = (&parts[0].region, piece.runs.extent().start, piece.runs.len_bytes());
    // For less than whole blocks cuFile would read the neighbouring bytes and put them back.
    if first.len_bytes() == CHUNK_BYTES
        && piece.file.may_use_cufile()
        && by_cufile(&piece, &parts, false).await?
    {
        return Ok(());
    }
    let _place = PINNED.acquire().await;
    let chunk = pinned(first).await?;
    let pairs = parts.iter().map(|part| Ok((part.region.clone(), part.in_chunk(&chunk, offset)?)));
    copy(first, pairs.collect::<Result<_>>()?).await?;
    disk::write(&piece.file, offset, len, Held::pinned(chunk)).await.map(drop)
}

/// Pinning a chunk that the GPU's pool lacks takes the driver a while.
async fn pinned(region: &DeviceRegion) -> Result<PinnedChunk> {
    let gpu = region.gpu().clone();
    on_helper(move || gpu.pinned(CHUNK_BYTES)).await
}

/// Copies on the GPU of `owner`, and lets go of both sides.
pub(super) async fn copy(owner: &DeviceRegion, pairs: Vec<(DeviceRegion, DeviceRegion)>) -> Result<()> {
    owner.gpu().copy(&pairs)?.await
}

/// Returns whether cuFile moved the piece. If not, the next route does, or finds what is wrong.
async fn by_cufile(piece: &Piece, parts: &[LentRegion], is_read: bool) -> Result<bool> {
    let file = Arc::clone(&piece.file);
    let transfer = move |(region, offset): (DeviceRegion, u64)| {
        let (Some(handle), Some(memory)) = (file.cufile(region.gpu().device())?, region.memory()) else {
            return Ok(false);
        };
        let start = (region.address() - memory.address()) as usize;
        let bytes = start..start + region.len_bytes();
        match if is_read { handle.read(memory, bytes, offset) } else { handle.write(memory, bytes, offset) } {
            Ok(len) => Ok(len == region.len_bytes()),
            Err(reason) => file.refuse(Route::CuFile, &reason).map(|()| false),
        }
    };
    let parts: Vec<_> = parts.iter().map(|part| (part.region.clone(), part.runs.extent().start)).collect();
    on_helper(move || parts.into_iter().map(transfer).find(|moved| *moved != Ok(true)).unwrap_or(Ok(true)))
        .await
}
