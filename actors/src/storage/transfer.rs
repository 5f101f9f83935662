//! A call's side of a transfer: it cuts pieces, keeps a window of them with the actor, and does the
//! copies that touch a slice.

use std::sync::Arc;
use std::task::Poll;

use fanfold_core::{Error, Result};
use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};

use super::cut::{Cut, Cutter, Part};
use super::device::LentRegion;
use super::held::Held;
use super::piece::CORES;
use super::staging::{CHUNKS, Chunk, Parked};
use super::thread::{Reply, run};
use super::{BLOCK_BYTES, CHUNK_BYTES, OpenFile, Place, Route, Runs, device, disk};

/// Chunks are copied out faster if they are few enough to stay in the cache.
const COPIED_WINDOW: usize = 8;

/// Some bytes of a file, and the memory of as many bytes that they go to or come from.
pub struct Span<'a> {
    /// The file.
    pub file: &'a Arc<OpenFile>,
    /// The bytes. A write has one run.
    pub runs: Runs,
    /// The memory. A read's must be writable.
    pub place: Place<'a>,
    /// The tensor to name in an error.
    pub tensor: Option<&'a str>,
}

/// Fills every span's memory from its file.
pub async fn read(mut spans: Vec<Span<'_>>) -> Result<()> {
    Transfer::new(&mut spans, false).run().await
}

/// Writes every span's memory to its file.
pub async fn write(mut spans: Vec<Span<'_>>) -> Result<()> {
    Transfer::new(&mut spans, true).run().await
}

/// Memory that a piece takes to the actor.
enum Lent {
    Host(Held),
    Device(Vec<LentRegion>),
}

/// What a piece is written from.
enum Source {
    Lent(Lent),
    Staged(Chunk),
}

type Landing = (Cut, Result<Option<Parked>>);

struct Transfer<'t, 'a> {
    spans: &'t mut [Span<'a>],
    /// Made for the first piece that leaves the call.
    window: Option<FuturesUnordered<BoxFuture<'static, Landing>>>,
    /// A write's pieces each hold a clone until they have finished.
    writing: Option<Arc<()>>,
    /// What it has copied since it last yielded.
    copied_bytes: usize,
}

impl<'t, 'a> Transfer<'t, 'a> {
    fn new(spans: &'t mut [Span<'a>], is_write: bool) -> Self {
        Self { spans, window: None, writing: is_write.then(Arc::default), copied_bytes: 0 }
    }

    async fn run(&mut self) -> Result<()> {
        for span in &*self.spans {
            span.check(self.writing.is_some()).map_err(|cause| span.blame(cause))?;
        }
        for of_one_file in self.spans.chunk_by_mut(|one, next| Arc::ptr_eq(one.file, next.file)) {
            of_one_file.sort_unstable_by_key(|span| span.runs);
            of_one_file[0].file.settle().await?;
        }
        for region in self.spans.iter().filter_map(|span| span.place.region()) {
            region.ready().await?;
        }
        let mut outcome = self.send_all().await;
        // Even after a failure, so that nothing is touched once the call has resolved.
        while self.in_flight() > 0 {
            outcome = outcome.and(self.land().await);
        }
        outcome
    }

    async fn send_all(&mut self) -> Result<()> {
        let mut cutter = Cutter::default();
        while let Some(cut) = cutter.next(self.spans, self.writing.is_some()) {
            while self.in_flight() >= self.window_for(&cut) {
                self.land().await?;
            }
            match self.writing.clone() {
                Some(writing) => self.send_write(cut, writing).await?,
                None if self.read_from_cache(&cut) => {}
                None => self.send_read(cut)?,
            }
            self.pace().await;
        }
        Ok(())
    }

    fn window_for(&self, Cut { piece, parts }: &Cut) -> usize {
        let place = &self.spans[parts[0].span].place;
        if self.writing.is_some() || place.region().is_some() || piece.extent_bytes() <= CHUNK_BYTES / 2 {
            return CHUNKS;
        }
        // One thread fills a slice, and every core a buffer.
        let copiers = if place.is_slice() { 1 } else { *CORES };
        (2 * copiers).clamp(COPIED_WINDOW, CHUNKS)
    }

    /// Returns whether the page cache had all of the piece, and this thread was the one to copy it.
    fn read_from_cache(&mut self, Cut { piece, parts }: &Cut) -> bool {
        let place = &self.spans[parts[0].span].place;
        // Helpers fill a large buffer side by side, which one thread could not match.
        let suits_poll = place.is_slice() || place.region().is_none() && (piece.is_small || parts.len() > 1);
        let read = |into: &mut [u8], at| piece.file.cached.try_read(into, at).then_some(()).ok_or(());
        suits_poll
            && piece.file.access.route != Some(Route::Uring)
            && parts.iter().all(|part| part.runs.is_read_by_run())
            && piece.prefers_cache()
            && parts.iter().all(|Part { span, runs, memory }| {
                // A system call costs about as much as copying a block.
                self.copied_bytes += memory.len().max(BLOCK_BYTES);
                runs.by_run(self.spans[*span].place.host_mut(memory.clone()), read).is_ok()
            })
    }

    fn send_read(&mut self, cut: Cut) -> Result<()> {
        let (lent, piece) = (self.lend(&cut)?, cut.piece.clone());
        let reply = run(async move || match lent {
            Some(Lent::Host(lent)) => piece.read_lent(lent).await.map(|()| None),
            Some(Lent::Device(parts)) => device::read(piece, parts).await.map(|()| None),
            None => {
                let chunk = Chunk::take(piece.extent_bytes()).await;
                piece.stage(chunk, piece.reads_direct()).await.map(|chunk| Some(chunk.park()))
            }
        });
        self.expect(cut, reply);
        Ok(())
    }

    async fn send_write(&mut self, cut: Cut, writing: Arc<()>) -> Result<()> {
        let piece = cut.piece.clone();
        let source = match self.lend(&cut)? {
            Some(lent) => Source::Lent(lent),
            None => Source::Staged(self.copy_to_chunk(&cut).await?),
        };
        let reply = run(async move || {
            let outcome = match source {
                Source::Lent(Lent::Host(lent)) => piece.write_lent(lent).await,
                Source::Lent(Lent::Device(parts)) => device::write(piece, parts).await,
                Source::Staged(chunk) => piece.write_staged(chunk).await,
            };
            drop(writing);
            outcome.map(|()| None)
        });
        self.expect(cut, reply);
        Ok(())
    }

    /// The piece's memory, unless the call must copy it.
    fn lend(&mut self, cut: &Cut) -> Result<Option<Lent>> {
        let on_device = |part: &Part| {
            let region = self.spans[part.span].place.region()?.part(part.memory.clone());
            Some(region.map(|region| LentRegion::new(region, part.runs)))
        };
        match (cut.parts.iter().map(on_device).collect::<Option<Result<_>>>(), &cut.parts[..]) {
            (Some(parts), _) => parts.map(Lent::Device).map(Some),
            (None, [only]) => Ok(self.spans[only.span].place.lend(only.memory.clone()).map(Lent::Host)),
            (None, _) => Ok(None),
        }
    }

    async fn copy_to_chunk(&mut self, cut: &Cut) -> Result<Chunk> {
        let len = cut.piece.runs.len_bytes();
        let chunk = match Chunk::try_take(len) {
            None => run(async move || Ok(Chunk::take(len).await.park())).await?.claim(),
            chunk => chunk,
        };
        let (mut chunk, mut at) = (chunk.unwrap_or_else(|| Chunk::private(len)), 0);
        for Part { span, memory, .. } in &cut.parts {
            let bytes = self.spans[*span].place.host(memory.clone());
            chunk.held().bytes_mut()[at..][..bytes.len()].copy_from_slice(bytes);
            at += bytes.len();
        }
        self.copied_bytes += len;
        Ok(chunk)
    }

    fn expect(&mut self, cut: Cut, reply: Reply<Option<Parked>>) {
        self.window.get_or_insert_default().push(reply.map(|outcome| (cut, outcome)).boxed());
    }

    fn in_flight(&self) -> usize {
        self.window.as_ref().map_or(0, FuturesUnordered::len)
    }

    /// Waits for one piece, and copies it out if it was staged.
    async fn land(&mut self) -> Result<()> {
        self.pace().await;
        let Some((cut, outcome)) = self.window.get_or_insert_default().next().await else { return Ok(()) };
        let Some(parked) = outcome.map_err(|cause| self.blame(&cut, cause))? else { return Ok(()) };
        let mut chunk = match parked.claim() {
            Some(chunk) => chunk,
            // A chunk of its own cannot be taken again, so a call that is seldom polled still advances.
            None => {
                let piece = cut.piece.clone();
                let again = async move || {
                    piece.stage(Chunk::private(piece.extent_bytes()), piece.reads_direct()).await
                };
                run(again).await.map_err(|cause| self.blame(&cut, cause))?
            }
        };
        let origin = disk::origin(&cut.piece.runs.extent());
        for Part { span, runs, memory } in cut.parts {
            self.copied_bytes += memory.len();
            runs.gather(chunk.held().bytes(), origin, self.spans[span].place.host_mut(memory));
        }
        Ok(())
    }

    /// Names the piece's first tensor that the file is too short for, or else its first.
    fn blame(&self, cut: &Cut, cause: Error) -> Error {
        let len = cut.piece.file.len_bytes().unwrap_or(u64::MAX);
        let part = cut.parts.iter().find(|part| part.runs.extent().end > len).unwrap_or(&cut.parts[0]);
        self.spans[part.span].blame(cause)
    }

    /// Lets the executor's other tasks run after each chunk's worth of copying.
    async fn pace(&mut self) {
        std::future::poll_fn(|cx| {
            if self.copied_bytes < CHUNK_BYTES {
                return Poll::Ready(());
            }
            self.copied_bytes = 0;
            cx.waker().wake_by_ref();
            Poll::Pending
        })
        .await;
    }
}

impl Drop for Transfer<'_, '_> {
    fn drop(&mut self) {
        if let Some(writing) = self.writing.as_ref().filter(|writing| Arc::strong_count(writing) > 1) {
            self.spans.iter().for_each(|span| span.file.add_stray(writing));
        }
    }
}

impl Span<'_> {
    fn check(&self, is_write: bool) -> Result<()> {
        assert!(self.runs.len_bytes() == self.place.len_bytes() && !(is_write && self.runs.gap() > 0));
        let extent = self.runs.extent();
        if extent.end > i64::MAX as u64 - CHUNK_BYTES as u64 {
            return Err(self.file.error(format_args!("has no offset as large as {}", extent.start)));
        }
        if is_write && !self.file.access.write {
            return Err(self.file.error("could not be written: it was opened only to read"));
        }
        Ok(())
    }

    fn blame(&self, cause: Error) -> Error {
        match (cause, self.tensor) {
            (Error::File { path, problem }, Some(tensor)) => {
                Error::Tensor { path, tensor: tensor.into(), problem }
            }
            (cause, _) => cause,
        }
    }
}
