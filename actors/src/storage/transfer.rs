//! A call's side of a transfer: it cuts pieces, keeps a window of them with the actor, and does the
//! copies that touch a slice.

use std::ops::Range;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use fanfold_core::{Error, Result};
use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};

use super::piece::Piece;
use super::place::Lent;
use super::staging::{CHUNKS, Chunk, Parked};
use super::thread::{Reply, run};
use super::{BLOCK_BYTES, CHUNK_BYTES, OpenFile, Place, Route, Runs, SMALL_BYTES};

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

/// A piece, and where it lies in which span's memory.
struct Sent {
    piece: Piece,
    span: usize,
    memory: Range<usize>,
}

type Landing = (Sent, Result<Option<Parked>>);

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
        let mut outcome = self.send_all().await;
        // Even after a failure, so that nothing is touched once the call has resolved.
        while self.in_flight() > 0 {
            outcome = outcome.and(self.land().await);
        }
        outcome
    }

    async fn send_all(&mut self) -> Result<()> {
        for span in 0..self.spans.len() {
            let Span { file, runs, .. } = self.spans[span];
            file.settle().await?;
            let (mut at, len) = (0, runs.len_bytes());
            while at < len {
                if self.in_flight() == CHUNKS {
                    self.land().await?;
                }
                let piece =
                    Piece { file: Arc::clone(file), runs: runs.piece(at), is_small: len <= SMALL_BYTES };
                let sent = Sent { memory: at..at + piece.runs.len_bytes(), piece, span };
                at = sent.memory.end;
                match self.writing.clone() {
                    Some(writing) => self.send_write(sent, writing).await?,
                    None => self.send_read(sent)?,
                }
                self.pace().await;
            }
        }
        Ok(())
    }

    fn send_read(&mut self, sent: Sent) -> Result<()> {
        let (place, piece) = (&mut self.spans[sent.span].place, &sent.piece);
        // Helpers fill a large buffer side by side, which one thread could not match.
        let suits_poll = place.is_slice() || piece.is_small;
        if suits_poll
            && piece.file.access.route != Some(Route::Uring)
            && piece.is_read_by_run()
            && piece.prefers_cache()
        {
            // A system call costs about as much as copying a block.
            self.copied_bytes += sent.memory.len().max(BLOCK_BYTES);
            let read = |into: &mut [u8], at| piece.file.cached.try_read(into, at).then_some(()).ok_or(());
            if piece.by_run(place.host_mut(sent.memory.clone()), read).is_ok() {
                return Ok(());
            }
        }
        let (lent, piece) = (place.lend(sent.memory.clone())?, piece.clone());
        let reply = run(async move || match lent {
            Some(Lent::Host(lent)) => piece.read_lent(lent).await.map(|()| None),
            None => {
                let chunk = Chunk::take(piece.extent_bytes()).await;
                piece.stage(chunk, piece.reads_direct()).await.map(|chunk| Some(chunk.park()))
            }
        });
        self.expect(sent, reply);
        Ok(())
    }

    async fn send_write(&mut self, sent: Sent, writing: Arc<()>) -> Result<()> {
        let (place, piece, len) = (&mut self.spans[sent.span].place, sent.piece.clone(), sent.memory.len());
        let source = match place.lend(sent.memory.clone())? {
            Some(lent) => Ok(lent),
            None => {
                let chunk = match Chunk::try_take(len) {
                    None => run(async move || Ok(Chunk::take(len).await.park())).await?.claim(),
                    chunk => chunk,
                };
                let mut chunk = chunk.unwrap_or_else(|| Chunk::private(len));
                chunk.held().bytes_mut()[..len].copy_from_slice(place.host(sent.memory.clone()));
                self.copied_bytes += len;
                Err(chunk)
            }
        };
        let reply = run(async move || {
            let outcome = match source {
                Ok(Lent::Host(lent)) => piece.write_lent(lent).await,
                Err(chunk) => piece.write_staged(chunk).await,
            };
            drop(writing);
            outcome.map(|()| None)
        });
        self.expect(sent, reply);
        Ok(())
    }

    fn expect(&mut self, sent: Sent, reply: Reply<Option<Parked>>) {
        self.window.get_or_insert_default().push(reply.map(|outcome| (sent, outcome)).boxed());
    }

    fn in_flight(&self) -> usize {
        self.window.as_ref().map_or(0, FuturesUnordered::len)
    }

    /// Waits for one piece, and copies it to its slice if it has one.
    async fn land(&mut self) -> Result<()> {
        self.pace().await;
        let Some((sent, outcome)) = self.window.get_or_insert_default().next().await else { return Ok(()) };
        let span = &mut self.spans[sent.span];
        let Some(parked) = outcome.map_err(|cause| span.blame(cause))? else { return Ok(()) };
        let chunk = match parked.claim() {
            Some(chunk) => chunk,
            // A chunk of its own cannot be taken again, so a call that is seldom polled still advances.
            None => {
                let piece = sent.piece.clone();
                let again = async move || {
                    piece.stage(Chunk::private(piece.extent_bytes()), piece.reads_direct()).await
                };
                run(again).await.map_err(|cause| span.blame(cause))?
            }
        };
        self.copied_bytes += sent.memory.len();
        sent.piece.deliver(chunk, span.place.host_mut(sent.memory));
        Ok(())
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

impl OpenFile {
    /// Waits for the pieces of dropped writes, which could otherwise land on top of a later one.
    pub async fn settle(self: &Arc<Self>) -> Result<()> {
        if !self.has_strays() {
            return Ok(());
        }
        let file = Arc::clone(self);
        run(async move || {
            while file.has_strays() {
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
            Ok(())
        })
        .await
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
