//! What the actor does with a piece for host memory.

use std::sync::{Arc, LazyLock};

use fanfold_core::Result;
use tokio::sync::Semaphore;

use super::held::Held;
use super::staging::Chunk;
use super::thread::on_helper;
use super::{OpenFile, Route, Runs, disk};

pub(super) static CORES: LazyLock<usize> =
    LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));
/// More copies at once would only keep the actor from giving the disk its next request.
static COPIERS: LazyLock<Semaphore> = LazyLock::new(|| Semaphore::new(*CORES));

/// At most one chunk's worth of a transfer.
#[derive(Clone)]
pub(super) struct Piece {
    pub file: Arc<OpenFile>,
    pub runs: Runs,
    /// Whether the whole transfer is small. Those are often repeated or followed by their neighbours,
    /// which is what the page cache is for.
    pub is_small: bool,
}

impl Piece {
    pub fn extent_bytes(&self) -> usize {
        let extent = self.runs.extent();
        (extent.end - extent.start) as usize
    }

    /// Whether to read it through the page cache, even if there is a direct route.
    pub fn prefers_cache(&self) -> bool {
        self.is_small || self.file.cached.seems_to_hold(self.runs.extent())
    }

    pub fn reads_direct(&self) -> bool {
        self.file.direct().is_some()
            && (self.file.access.route == Some(Route::Uring) || !self.prefers_cache())
    }

    /// Reads its extent into `chunk`.
    pub async fn stage(&self, chunk: Chunk, direct: bool) -> Result<Chunk> {
        chunk.with(async |held| disk::read(&self.file, self.runs.extent(), held, direct).await).await
    }

    /// Reads it into part of a host buffer. Direct reads are staged even if it is aligned: the disk fills
    /// a huge page faster than 512 small ones, and helpers then share the cost of the buffer's page faults.
    pub async fn read_lent(self, mut lent: Held) -> Result<()> {
        let (direct, extent) = (self.reads_direct(), self.runs.extent());
        if !direct && self.runs.is_read_by_run() {
            let read =
                move || self.runs.by_run(lent.bytes_mut(), |into, at| disk::read_plain(&self.file, into, at));
            return on_helper(read).await;
        }
        let mut chunk = self.stage(Chunk::take(self.extent_bytes()).await, direct).await?;
        let _core = COPIERS.acquire().await;
        on_helper(move || {
            self.runs.gather(chunk.held().bytes(), disk::origin(&extent), lent.bytes_mut());
            Ok(())
        })
        .await
    }

    /// Writes it from the start of `chunk`.
    pub async fn write_staged(self, chunk: Chunk) -> Result<()> {
        let (offset, len) = (self.runs.extent().start, self.runs.len_bytes());
        chunk.with(async |held| disk::write(&self.file, offset, len, held).await).await.map(drop)
    }

    /// Writes it from part of a host buffer, with no staging where the route allows.
    pub async fn write_lent(self, lent: Held) -> Result<()> {
        let (offset, len) = (self.runs.extent().start, self.runs.len_bytes());
        if !disk::writes_direct(&self.file, len) || disk::is_aligned(lent.bytes(), offset) {
            return disk::write(&self.file, offset, len, lent).await.map(drop);
        }
        let mut chunk = Chunk::take(len).await;
        let copy = move || {
            chunk.held().bytes_mut()[..len].copy_from_slice(lent.bytes());
            Ok(chunk)
        };
        self.write_staged(on_helper(copy).await?).await
    }
}
