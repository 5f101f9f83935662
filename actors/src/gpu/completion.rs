//! A kernel in flight, and the future of its end.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use fanfold_core::Result;
use fanfold_gpu::{Device, Event, Stream};
use futures::task::AtomicWaker;
use parking_lot::Mutex;
use tokio::sync::mpsc::error::TrySendError;

use super::GpuActor;
use super::region::Allocation;
use crate::control;

/// What a kernel needs until it ends. It is used again and again, so launching allocates nothing.
pub(super) struct Launch {
    event: Event,
    waker: AtomicWaker,
    progress: Mutex<Progress>,
}

#[derive(Default)]
struct Progress {
    memory: Vec<Arc<Allocation>>,
    outcome: Option<Result<()>>,
}

impl Launch {
    pub(super) fn new(device: &'static Device) -> Result<Self> {
        Ok(Self { event: Event::new(device)?, waker: AtomicWaker::new(), progress: Mutex::default() })
    }

    /// Holds `memory` until the kernel that was just queued on `stream` has ended.
    pub(super) fn begin(&mut self, stream: &Stream, memory: impl Iterator<Item = Arc<Allocation>>) {
        let progress = self.progress.get_mut();
        progress.outcome = None;
        progress.memory.extend(memory);
        if let Err(error) = stream.record(&mut self.event) {
            self.end(Err(error));
        }
    }

    /// Sleeps until the kernel has ended.
    pub(super) fn wait(&self) {
        self.end(self.event.wait());
    }

    /// Records the outcome, unless there is one already, and wakes whoever waits for it.
    pub(super) fn end(&self, outcome: Result<()>) {
        self.progress.lock().end(outcome);
        self.waker.wake();
    }

    fn outcome(&self) -> Option<Result<()>> {
        let mut progress = self.progress.lock();
        if progress.outcome.is_none() {
            match self.event.has_passed() {
                Ok(false) => return None,
                ended => progress.end(ended.map(drop)),
            }
        }
        // Nobody is left to wake, and a stale waker would keep its task's memory.
        self.waker.take();
        progress.outcome.clone()
    }
}

impl Progress {
    fn end(&mut self, outcome: Result<()>) {
        match self.outcome.get_or_insert(outcome) {
            Ok(()) => self.memory.clear(),
            // Nothing says that the kernel has stopped, so its memory must never be reused.
            Err(_) => self.memory.drain(..).for_each(std::mem::forget),
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        // Anything still held belongs to a kernel that nobody saw end.
        self.memory.drain(..).for_each(std::mem::forget);
    }
}

/// The end of a kernel.
///
/// # Cancel safety
///
/// Dropping it does not stop the kernel, whose memory stays allocated until it ends.
#[must_use = "the kernel's output is not ready until this completes"]
pub struct Completion {
    /// Absent if there was nothing to launch.
    kernel: Option<(GpuActor, Arc<Launch>)>,
    /// Whether the kernel is known to have ended, or the actor's task has been asked to see to it.
    seen_to: bool,
}

impl Completion {
    pub(super) fn new(kernel: Option<(GpuActor, Arc<Launch>)>) -> Self {
        Self { kernel, seen_to: false }
    }

    /// The kernel's outcome, if it has ended. This is one event query, and registers no waker.
    pub fn is_done(&mut self) -> Option<Result<()>> {
        let outcome = self.kernel.as_ref().map_or(Some(Ok(())), |(_, launch)| launch.outcome());
        self.seen_to |= outcome.is_some();
        outcome
    }

    fn hand_to_actor(&mut self) {
        let Some((gpu, launch)) = self.kernel.as_ref().filter(|_| !self.seen_to) else { return };
        self.seen_to = true;
        let mailbox = gpu.0.actor.mailbox();
        // A closed mailbox means that the task has died, and then its supervisor ends every launch.
        if let Err(TrySendError::Full(launch)) = mailbox.try_send(Arc::clone(launch)) {
            let mailbox = mailbox.clone();
            match control::runtime() {
                Ok(runtime) => drop(runtime.spawn(async move { mailbox.send(launch).await })),
                Err(error) => launch.end(Err(error)),
            }
        }
    }
}

impl Future for Completion {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        if let Some((_, launch)) = &self.kernel {
            launch.waker.register(cx.waker());
        }
        let outcome = self.is_done();
        self.hand_to_actor();
        outcome.map_or(Poll::Pending, Poll::Ready)
    }
}

impl Drop for Completion {
    fn drop(&mut self) {
        self.hand_to_actor();
    }
}
