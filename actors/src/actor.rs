//! An actor: state that one party at a time may touch, a bounded mailbox, and a supervisor.
//!
//! An actor has no thread of its own. A caller takes a [`Turn`] and does its work in place, which
//! spares it a thread hop. The actor's task does the rest: it handles the mailbox, and whatever the
//! device reports while nobody is polling.

use std::any::Any;
use std::ops::{Deref, DerefMut};
use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock, Weak};

use fanfold_core::Error;
use futures::FutureExt;
use parking_lot::{Mutex, MutexGuard};
use tokio::runtime::Handle;
use tokio::sync::mpsc;

use crate::observe::{Activity, Span, Tape};

/// Mail is rare or one item per call in flight, so senders seldom wait for room.
const MAILBOX_MESSAGES: usize = 256;

/// The state of an actor.
pub trait Behaviour: Send + 'static {
    /// What the mailbox carries.
    type Message: Send + 'static;

    /// The actor's name in errors.
    fn name(&self) -> String;

    /// Its name in spans, and that of its track in a trace.
    fn title(&self) -> &'static str {
        "actor"
    }

    /// Fails the calls that depend on this actor, because a turn or its task panicked.
    fn fail(&mut self, cause: Error);
}

/// See the [module](self).
pub struct Actor<B: Behaviour> {
    state: Mutex<B>,
    queueing: AtomicUsize,
    mailbox: mpsc::Sender<B::Message>,
    tape: Arc<OnceLock<Option<Arc<Tape>>>>,
}

/// Sole access to an actor's state. It is never held across an `await`.
pub struct Turn<'a, B: Behaviour>(MutexGuard<'a, B>);

impl<B: Behaviour> Actor<B> {
    /// Starts `task` under a supervisor. The mailbox closes when the last handle is dropped.
    pub fn spawn<F>(
        runtime: &Handle,
        state: B,
        task: impl FnOnce(Weak<Self>, mpsc::Receiver<B::Message>) -> F,
    ) -> Arc<Self>
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let (mailbox, mail) = mpsc::channel(MAILBOX_MESSAGES);
        let (title, tape) = (state.title(), Arc::new(OnceLock::new()));
        let (state, queueing) = (Mutex::new(state), AtomicUsize::new(0));
        let actor = Arc::new(Self { state, queueing, mailbox, tape: tape.clone() });
        let supervised = Arc::downgrade(&actor);
        let task = AssertUnwindSafe(task(Arc::downgrade(&actor), mail)).catch_unwind();
        runtime.spawn(async move {
            let mut task = pin!(task);
            let task = std::future::poll_fn(|cx| {
                Span::begin(|| Activity::actor(title).on_tape(&tape)).within(|| task.as_mut().poll(cx))
            });
            if let (Err(panic), Some(actor)) = (task.await, supervised.upgrade()) {
                fail(&mut *actor.turn(), panic_message(&*panic));
            }
        });
        actor
    }

    /// Sends the spans of its task to `tape`. With `None` it has no spans.
    pub(crate) fn record_on(&self, tape: Option<Arc<Tape>>) {
        let _ = self.tape.set(tape);
    }

    /// Takes a turn, after the one in progress. Turns are short: see [`Self::is_wanted`].
    #[inline]
    pub fn turn(&self) -> Turn<'_, B> {
        Turn(self.state.try_lock().unwrap_or_else(|| self.queue()))
    }

    #[cold]
    fn queue(&self) -> MutexGuard<'_, B> {
        self.queueing.fetch_add(1, Ordering::Relaxed);
        let state = self.state.lock();
        self.queueing.fetch_sub(1, Ordering::Relaxed);
        state
    }

    /// Whether somebody is waiting for a turn, in which case the current one should end soon.
    #[inline]
    pub fn is_wanted(&self) -> bool {
        self.queueing.load(Ordering::Relaxed) != 0
    }

    /// The mailbox, which the actor's task reads.
    pub fn mailbox(&self) -> &mpsc::Sender<B::Message> {
        &self.mailbox
    }
}

impl<B: Behaviour> Turn<'_, B> {
    /// Ends the turn and gives the next one to whoever has waited longest.
    pub fn hand_over(self) {
        MutexGuard::unlock_fair(self.0);
    }

    /// Fails the actor because work done in this turn panicked, and returns the error.
    #[cold]
    pub fn panicked(&mut self, panic: &(dyn Any + Send)) -> Error {
        fail(&mut *self.0, panic_message(panic))
    }
}

fn fail(state: &mut impl Behaviour, cause: &str) -> Error {
    let error = Error::ActorFailed { actor: state.name(), cause: cause.to_owned() };
    state.fail(error.clone());
    error
}

fn panic_message(panic: &(dyn Any + Send)) -> &str {
    let formatted = panic.downcast_ref::<String>().map(String::as_str);
    formatted.or(panic.downcast_ref::<&str>().copied()).unwrap_or("it panicked")
}

impl<B: Behaviour> Deref for Turn<'_, B> {
    type Target = B;

    #[inline]
    fn deref(&self) -> &B {
        &self.0
    }
}

impl<B: Behaviour> DerefMut for Turn<'_, B> {
    #[inline]
    fn deref_mut(&mut self) -> &mut B {
        &mut self.0
    }
}
