//! Where a handler runs: in its connection's own task while it is quick, and otherwise in one of its own.
//!
//! A task for every call would cost more than a small call does, and a handler that computes in the
//! connection's task would hold up the client's other calls.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use fanfold_core::RpcError;
use tokio::runtime::Handle;
use tokio::task::JoinSet;

/// Several times what a task of its own costs.
const LONG_POLL: Duration = Duration::from_micros(100);
/// How many quick calls it takes to trust a method: a new one, and one that has been slow.
const FIRST_PROBATION: u32 = 1;
const PROBATION: u32 = 32;

/// What is known about the speed of one method's handler.
pub struct Pace {
    probation: AtomicU32,
}

impl Default for Pace {
    fn default() -> Self {
        Self { probation: FIRST_PROBATION.into() }
    }
}

impl Pace {
    /// Runs `work`, on `threads` if it is slow and there are any. Dropping this drops it.
    pub async fn run<T: Send + 'static>(
        self: &Arc<Self>,
        threads: Option<&Handle>,
        work: impl Future<Output = Result<T, RpcError>> + Send + 'static,
    ) -> Result<T, RpcError> {
        let mut work = Box::pin(work);
        let Some(threads) = threads else { return work.await };
        let mut was_slow = false;
        if self.probation.load(Ordering::Relaxed) == 0 {
            let here = poll_fn(|cx| match self.time(work.as_mut(), cx, &mut was_slow) {
                Poll::Pending if was_slow => Poll::Ready(None),
                polled => polled.map(Some),
            });
            if let Some(outcome) = here.await {
                return outcome;
            }
        }
        let (pace, mut task) = (self.clone(), JoinSet::new());
        let elsewhere = async move {
            let outcome = poll_fn(|cx| pace.time(work.as_mut(), cx, &mut was_slow)).await;
            let shorten = |left: u32| left.checked_sub(1).filter(|_| !was_slow);
            _ = pace.probation.fetch_update(Ordering::Relaxed, Ordering::Relaxed, shorten);
            outcome
        };
        task.spawn_on(elsewhere, threads);
        task.join_next().await.and_then(Result::ok).unwrap_or(Err(RpcError::Stopped))
    }

    fn time<F: Future>(
        &self,
        work: Pin<&mut F>,
        cx: &mut Context<'_>,
        was_slow: &mut bool,
    ) -> Poll<F::Output> {
        let started = Instant::now();
        let polled = work.poll(cx);
        if started.elapsed() > LONG_POLL {
            *was_slow = true;
            self.probation.store(PROBATION, Ordering::Relaxed);
        }
        polled
    }
}
