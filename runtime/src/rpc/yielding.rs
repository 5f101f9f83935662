//! Yielding that leaves a task on its thread.
//!
//! Calls wait by waking themselves. On a tokio runtime of several threads that also wakes an idle one, which
//! takes a core from the peer and may steal the task. `yield_now` does neither, so this turns one into the other.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};
use std::task::{Context, Poll, Wake, Waker};

use futures::task::AtomicWaker;
use tokio::runtime::{Handle, RuntimeFlavor};

const IDLE: u8 = 0;
const POLLING: u8 = 1;
const WOKEN_WHILE_POLLING: u8 = 2;

#[derive(Default)]
struct Relay {
    state: AtomicU8,
    task: AtomicWaker,
}

impl Wake for Relay {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        let note = |state| Some(if state == IDLE { IDLE } else { WOKEN_WHILE_POLLING });
        if self.state.fetch_update(Ordering::AcqRel, Ordering::Acquire, note) == Ok(IDLE) {
            self.task.wake();
        }
    }
}

/// The current runtime, if it has several threads.
pub fn threads() -> Option<Handle> {
    Handle::try_current().ok().filter(|runtime| runtime.runtime_flavor() == RuntimeFlavor::MultiThread)
}

/// Stands between a future and its task, from the future's first `Pending` on.
#[derive(Default)]
pub struct Yielder(Option<(Arc<Relay>, Waker)>);

impl Yielder {
    /// Not for a thread that blocks until it is woken: the runtime would never get to do that.
    pub fn poll<T>(
        &mut self,
        cx: &mut Context<'_>,
        poll: impl FnOnce(&mut Context<'_>) -> Poll<T>,
    ) -> Poll<T> {
        let Some((relay, waker)) = &self.0 else {
            let polled = poll(cx);
            if polled.is_pending() && threads().is_some() {
                let relay = Arc::<Relay>::default();
                self.0 = Some((relay.clone(), relay.into()));
            }
            return polled;
        };
        relay.task.register(cx.waker());
        relay.state.swap(POLLING, Ordering::AcqRel);
        let polled = poll(&mut Context::from_waker(waker));
        if relay.state.swap(IDLE, Ordering::AcqRel) == WOKEN_WHILE_POLLING && polled.is_pending() {
            _ = pin!(tokio::task::yield_now()).poll(cx);
        }
        polled
    }
}
