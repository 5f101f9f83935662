//! What the actor does with a piece for host memory.

use std::sync::Arc;

use fanfold_core::Result;

use super::held::Held;
use super::staging::Chunk;
use super::thread::on_helper;
use super::{BLOCK_BYTES, OpenFile, Route, Runs, disk};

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

    /// Whether a call for each run costs less than copying the gaps.
    pub fn is_read_by_run(&self) -> bool {
        !(1..BLOCK_BYTES as u64).contains(&self.runs.gap())
    }

    /// Reads it by calling `read` with each run's place in `into` and in the file.
    pub fn by_run<E>(
        &self,
        into: &mut [u8],
        read: impl Fn(&mut [u8], u64) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut at = 0;
        self.runs.each(0).try_for_each(|run| {
            at += run.len();
            read(&mut into[at - run.len()..at], run.start as u64)
        })
    }

    /// Reads its extent into `chunk`.
    pub async fn stage(&self, chunk: Chunk, direct: bool) -> Result<Chunk> {
        chunk.with(async |held| disk::read(&self.file, self.runs.extent(), held, direct).await).await
    }

    /// Copies it out of the chunk that it was staged in.
    pub fn deliver(&self, mut chunk: Chunk, into: &mut [u8]) {
        self.runs.gather(chunk.held().bytes(), disk::origin(&self.runs.extent()), into);
    }

    /// Reads it into part of a host buffer, with no staging where the route allows.
    pub async fn read_lent(self, mut lent: Held) -> Result<()> {
        let (direct, extent) = (self.reads_direct(), self.runs.extent());
        if !direct && self.is_read_by_run() {
            let read =
                move || self.by_run(lent.bytes_mut(), |into, at| disk::read_plain(&self.file, into, at));
            return on_helper(read).await;
        }
        if self.runs.gap() == 0 && disk::is_aligned(lent.bytes(), extent.start) {
            return disk::read(&self.file, extent, lent, direct).await.map(drop);
        }
        let chunk = self.stage(Chunk::take(self.extent_bytes()).await, direct).await?;
        on_helper(move || {
            self.deliver(chunk, lent.bytes_mut());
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
