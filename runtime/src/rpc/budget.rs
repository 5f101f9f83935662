//! Bounds on the memory that one caller's calls of one method make a server hold. Calls past them wait.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use futures::future::{Either, select};
use tokio::runtime::Handle;
use tokio::sync::Notify;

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
    spent: AtomicUsize,
    room: Notify,
}

impl Budget {
    fn new(bytes: usize) -> Arc<Self> {
        Arc::new(Self { bytes, spent: 0.into(), room: Notify::new() })
    }

    /// A share of nothing, which can grow without waiting.
    pub fn share(self: Arc<Self>) -> Share {
        Share { budget: self, bytes: 0 }
    }

    /// Waits until some of the budget is left, and takes `bytes`.
    pub async fn take(self: Arc<Self>, bytes: usize) -> Share {
        while self.spent.load(Ordering::SeqCst) >= self.bytes {
            self.room.notified().await;
        }
        let mut share = self.share();
        share.resize(bytes);
        share
    }
}

/// Part of a budget, which dropping gives back.
pub struct Share {
    budget: Arc<Budget>,
    bytes: usize,
}

impl Share {
    pub fn resize(&mut self, bytes: usize) {
        let Budget { bytes: whole, spent, room } = &*self.budget;
        let bytes = bytes.min(whole / LEAST_CALLS);
        let change = bytes.wrapping_sub(std::mem::replace(&mut self.bytes, bytes));
        // Whoever this admits passes the word on.
        if spent.fetch_add(change, Ordering::SeqCst).wrapping_add(change) < *whole {
            room.notify_one();
        }
    }

    /// Runs `handler`, and gives the bytes back if it is parked, by the clock of `runtime`.
    pub async fn unless_parked<T>(&mut self, runtime: &Handle, handler: impl Future<Output = T>) -> T {
        let parked = async {
            let timer = {
                let _entered = runtime.enter();
                tokio::time::sleep(PARKED)
            };
            tokio::task::unconstrained(timer).await;
        };
        match select(pin!(handler), pin!(parked)).await {
            Either::Left((outcome, _)) => outcome,
            Either::Right(((), handler)) => {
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
#[derive(Default)]
pub struct ReplySize(AtomicUsize);

impl ReplySize {
    /// `None` if it is likely to be small.
    pub fn expected(&self) -> Option<usize> {
        Some(self.0.load(Ordering::Relaxed)).filter(|&bytes| bytes > MOST_INLINE_BYTES)
    }

    pub fn learn(&self, bytes: usize) {
        let before = self.0.load(Ordering::Relaxed);
        self.0.store(bytes.max(before - before / 16), Ordering::Relaxed);
    }
}
