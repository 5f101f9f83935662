//! Bounds on the memory that one caller's calls of one method make a server hold. Calls past them wait.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Poll, Waker};
use std::time::Duration;

use fanfold_actors::control;
use futures::future::{Either, select};
use parking_lot::Mutex;
use tokio::runtime::Handle;

use super::parcel::MOST_INLINE_BYTES;

/// For the arguments that have been copied to the server, until their handlers end.
const ARGUMENTS_BYTES: usize = 256 << 20;
/// For large replies, from the start of their handlers until they have been delivered.
const REPLIES_BYTES: usize = 64 << 20;
/// So many calls always fit in a budget, however large.
const LEAST_CALLS: usize = 8;
/// A handler that has no reply after this may be waiting for a later call, so it makes way for that.
const PARKED: Duration = Duration::from_millis(50);

#[derive(Clone)]
pub struct Budgets {
    pub arguments: Arc<Budget>,
    pub replies: Arc<Budget>,
}

impl Default for Budgets {
    fn default() -> Self {
        Self { arguments: Budget::new(ARGUMENTS_BYTES), replies: Budget::new(REPLIES_BYTES) }
    }
}

pub struct Budget {
    bytes: usize,
    books: Mutex<Books>,
}

/// Calls are known by their ids, which rise in the order they were made.
#[derive(Default)]
struct Books {
    spent: usize,
    holders: BTreeMap<u64, usize>,
    waiting: BTreeMap<u64, Waker>,
}

impl Budget {
    fn new(bytes: usize) -> Arc<Self> {
        Arc::new(Self { bytes, books: Mutex::default() })
    }

    /// A share of nothing for call `id`, which can grow without waiting.
    pub fn share(self: Arc<Self>, id: u64) -> Share {
        Share { budget: self, id }
    }

    /// Waits until call `id` is admitted, and takes what `bytes` then says.
    pub async fn take(self: Arc<Self>, id: u64, bytes: impl FnOnce() -> usize) -> Share {
        let mut share = self.share(id);
        let admitted = poll_fn(|cx| {
            let mut books = share.budget.books.lock();
            books.waiting.insert(id, cx.waker().clone());
            if share.budget.next(&books).is_some_and(|(&next, _)| next == id) {
                Poll::Ready(())
            } else {
                Poll::Pending
            }
        });
        admitted.await;
        share.resize(bytes());
        share
    }

    /// The call to admit now. One that has been overtaken need not wait for room, since its caller may await
    /// it before it reads the later ones.
    fn next<'a>(&self, books: &'a Books) -> Option<(&'a u64, &'a Waker)> {
        let is_earliest = |id| books.holders.keys().next().is_none_or(|holder| id < holder);
        books.waiting.first_key_value().filter(|&(id, _)| books.spent < self.bytes || is_earliest(id))
    }
}

/// Part of a budget, which dropping gives back.
pub struct Share {
    budget: Arc<Budget>,
    id: u64,
}

impl Share {
    pub fn resize(&mut self, bytes: usize) {
        let (bytes, mut books) = (bytes.min(self.budget.bytes / LEAST_CALLS), self.budget.books.lock());
        books.waiting.remove(&self.id);
        let before =
            if bytes == 0 { books.holders.remove(&self.id) } else { books.holders.insert(self.id, bytes) };
        books.spent = books.spent + bytes - before.unwrap_or(0);
        let next = self.budget.next(&books).map(|(_, waker)| waker.clone());
        drop(books);
        next.into_iter().for_each(Waker::wake);
    }

    /// Runs `handler`, and gives the bytes back if it is parked, by the clock of `runtime`.
    pub async fn unless_parked<T>(
        &mut self,
        runtime: &Handle,
        size: &ReplySize,
        handler: impl Future<Output = T>,
    ) -> T {
        let parked = async { tokio::task::unconstrained(control::sleep(runtime, PARKED)).await };
        match select(pin!(handler), pin!(parked)).await {
            Either::Left((outcome, _)) => outcome,
            Either::Right(((), handler)) => {
                size.note_parked();
                self.resize(0);
                handler.await
            }
        }
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.resize(0);
    }
}

/// About the size of a method's largest recent reply. It stands in for the next, which is known too late.
pub struct ReplySize(AtomicUsize);

/// Until a method has replied, each of its calls takes as large a share as any can.
const UNKNOWN: usize = usize::MAX;

impl Default for ReplySize {
    fn default() -> Self {
        Self(UNKNOWN.into())
    }
}

impl ReplySize {
    /// `None` if it is likely to be small.
    pub fn expected(&self) -> Option<usize> {
        Some(self.0.load(Ordering::Relaxed)).filter(|&bytes| bytes > MOST_INLINE_BYTES)
    }

    pub fn learn(&self, bytes: usize) {
        let recent = match self.0.load(Ordering::Relaxed) {
            UNKNOWN => 0,
            before => before - before / 16,
        };
        self.0.store(bytes.max(recent), Ordering::Relaxed);
    }

    /// A method whose handlers wait may not reply for long, and its calls must not start a few at a time.
    fn note_parked(&self) {
        _ = self.0.compare_exchange(UNKNOWN, 0, Ordering::Relaxed, Ordering::Relaxed);
    }
}
