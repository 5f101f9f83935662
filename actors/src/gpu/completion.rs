//! Work in flight, and the future of its end.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use fanfold_core::{Error, Result};
use fanfold_gpu::{Device, Event, Stream};
use futures::task::AtomicWaker;
use parking_lot::Mutex;
use tokio::task::JoinHandle;

use super::queue::Queue;
use super::region::Claim;
use crate::control;

/// What work needs until it ends. It is used again and again, so launching allocates nothing.
pub(super) struct Launch {
    event: Event,
    waker: AtomicWaker,
    progress: Mutex<Progress>,
}

#[derive(Default)]
struct Progress {
    memory: Vec<Claim>,
    outcome: Option<Result<()>>,
}

impl Launch {
    pub fn new(device: &'static Device) -> Result<Self> {
        Ok(Self { event: Event::new(device)?, waker: AtomicWaker::new(), progress: Mutex::default() })
    }

    pub fn reset(&self) {
        self.progress.lock().outcome = None;
    }

    /// Holds memory until the work has ended.
    pub fn hold(&self, claim: Claim) {
        self.progress.lock().memory.push(claim);
    }

    /// Marks the end of the work, which has all been queued on `stream`.
    pub fn seal(&self, stream: &Stream) {
        if let Err(error) = stream.record(&self.event) {
            self.end(Err(error));
        }
    }

    /// Sleeps until the work has ended.
    pub fn wait(&self) {
        self.end(self.event.wait());
    }

    /// Records the outcome, unless there is one already, and wakes whoever waits for it.
    pub fn end(&self, outcome: Result<()>) {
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
            // Nothing says that the work has stopped, so its memory must never be reused.
            Err(_) => self.memory.drain(..).for_each(std::mem::forget),
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        // Anything still held belongs to work that nobody saw end.
        self.memory.drain(..).for_each(std::mem::forget);
    }
}

/// The end of some work on a GPU.
///
/// # Cancel safety
///
/// Dropping it does not stop the work, whose memory stays allocated until it ends.
#[must_use = "the work's output is not ready until this completes"]
pub struct Completion(Awaited);

enum Awaited {
    Queued {
        queue: Arc<Queue>,
        launch: Arc<Launch>,
        /// Whether the work is known to have ended, or the queue's task has been asked to see to it.
        seen_to: bool,
    },
    /// The application's own work, which may take any time and so must hold up no queue.
    Foreign { events: Vec<Arc<Event>>, sleeper: Option<JoinHandle<Result<()>>> },
}

impl Completion {
    pub(super) fn queued(queue: Arc<Queue>, launch: Arc<Launch>) -> Self {
        Self(Awaited::Queued { queue, launch, seen_to: false })
    }

    /// Done once all of `events` have passed.
    pub fn of(events: Vec<Arc<Event>>) -> Self {
        Self(Awaited::Foreign { events, sleeper: None })
    }

    /// The outcome, if the work has ended. This only asks the driver, and registers no waker.
    pub fn is_done(&mut self) -> Option<Result<()>> {
        match &mut self.0 {
            Awaited::Queued { launch, seen_to, .. } => launch.outcome().inspect(|_| *seen_to = true),
            Awaited::Foreign { events, .. } => {
                match events.iter().map(|event| event.has_passed()).find(|passed| *passed != Ok(true)) {
                    Some(Ok(_)) => None,
                    Some(Err(error)) => Some(Err(error)),
                    None => Some(Ok(())),
                }
            }
        }
    }

    fn hand_to_actor(&mut self) {
        if let Awaited::Queued { queue, launch, seen_to } = &mut self.0
            && !std::mem::replace(seen_to, true)
        {
            queue.watch(launch);
        }
    }
}

impl Future for Completion {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        if let Awaited::Queued { launch, .. } = &self.0 {
            launch.waker.register(cx.waker());
        }
        if let Some(outcome) = self.is_done() {
            return Poll::Ready(outcome);
        }
        self.hand_to_actor();
        let Awaited::Foreign { events, sleeper } = &mut self.0 else { return Poll::Pending };
        // The application may record an event again, so what the sleeper saw pass is forgotten.
        let mut thread = match sleeper.take() {
            Some(thread) => thread,
            None => {
                let events = events.clone();
                control::runtime()?.spawn_blocking(move || events.iter().try_for_each(|event| event.wait()))
            }
        };
        let Poll::Ready(outcome) = Pin::new(&mut thread).poll(cx) else {
            *sleeper = Some(thread);
            return Poll::Pending;
        };
        outcome.map_err(|cause| Error::system("wait for a GPU", cause))??;
        events.clear();
        Poll::Ready(Ok(()))
    }
}

impl Drop for Completion {
    fn drop(&mut self) {
        self.hand_to_actor();
    }
}
