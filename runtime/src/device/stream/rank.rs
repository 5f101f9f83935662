//! What a rank's handles share, and the order in which they enqueue.

use std::sync::Arc;
use std::thread::{self, ThreadId};

use fanfold_core::{Description, Error, Result};
use fanfold_gpu::kernel::{Message, Team};
use fanfold_gpu::{Event, Stream};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::carrier::{Carrier, Carry};
use super::data::Target;
use super::farewell::{Farewell, Remains};
use super::health::Health;
use super::messages::Sequence;

pub(super) struct Rank {
    pub target: Target,
    pub health: Arc<Health>,
    pub route: Route,
    order: Mutex<Order>,
    /// Taken when it is dropped.
    farewell: Option<oneshot::Sender<Farewell>>,
}

pub(super) enum Route {
    Team(Team),
    Carried(Carrier),
}

/// Held while a call is enqueued.
#[derive(Default)]
struct Order {
    was_captured: bool,
    /// On the per-thread stream, who made the last call and where it ends.
    last_call: Option<(ThreadId, Event)>,
}

impl Rank {
    pub fn new(
        target: Target,
        health: Arc<Health>,
        route: Route,
        farewell: oneshot::Sender<Farewell>,
    ) -> Self {
        Self { target, health, route, order: Mutex::default(), farewell: Some(farewell) }
    }

    /// Runs `enqueue` in this rank's order, for a call with `ranks`. An error closes the communicator,
    /// since the others would match their call with this one's next. During a capture nothing has run, so it
    /// stays open.
    pub fn call(
        &self,
        ranks: impl IntoIterator<Item = usize>,
        enqueue: impl FnOnce(bool) -> Result<()>,
    ) -> Result<()> {
        let mut order = self.order.lock();
        self.health.admit(ranks)?;
        let stream = &self.target.stream;
        if stream.is_capturing().map_err(|error| self.health.fail(error))? {
            order.was_captured |= matches!(self.route, Route::Team(_));
            return enqueue(true);
        }
        let enqueued = order.resume(stream).and_then(|()| enqueue(false)).and_then(|()| order.note(stream));
        enqueued.map_err(|error| self.health.fail(error)).inspect_err(|_| _ = self.disarm())
    }

    /// # Safety
    /// The addresses must hold what `description` needs, on this GPU, until the stream has passed the call.
    pub unsafe fn enqueue(&self, description: Description, ends: [u64; 2], carry: Carry) -> Result<()> {
        let stream = &self.target.stream;
        // SAFETY: the watcher keeps the route's own memory until the stream has passed the farewell.
        unsafe {
            match &self.route {
                Route::Team(team) => stream.launch(&team.call(&description, ends[0], ends[1])),
                Route::Carried(carrier) => carrier.enqueue(stream, description, ends, carry),
            }
        }
    }

    /// # Safety
    /// The messages' elements must be on this GPU until the stream has passed the call.
    pub unsafe fn enqueue_messages(
        &self,
        sequence: Sequence,
        send: Option<Message>,
        receive: Option<Message>,
    ) -> Result<()> {
        let stream = &self.target.stream;
        // SAFETY: as in `enqueue`.
        unsafe {
            match &self.route {
                Route::Team(team) => stream.launch(&team.messages(send, receive)),
                Route::Carried(carrier) => carrier.enqueue_messages(stream, sequence, send, receive),
            }
        }
    }

    /// An event after everything that has been enqueued.
    pub fn mark(&self) -> Result<Event> {
        let (order, stream) = (self.order.lock(), &self.target.stream);
        if stream.is_capturing().map_err(|error| self.health.fail(error))? {
            let problem = "a stream that is being captured cannot be waited for: end the capture first";
            return Err(Error::Unsupported { problem: problem.into() });
        }
        order.resume(stream).and_then(|()| stream.mark())
    }

    /// Keeps graphs that are replayed from now on away from the other ranks.
    fn disarm(&self) -> Result<()> {
        match &self.route {
            // SAFETY: the counters are kept until the stream has passed the farewell.
            Route::Team(team) => unsafe { self.target.stream.fill(team.counters, 1, 1) },
            Route::Carried(_) => Ok(()),
        }
    }

    fn take_leave(&self) -> Farewell {
        let (Target { stream, cudarc }, has_graphs) = (&self.target, self.order.lock().was_captured);
        let is_capturing = stream.is_capturing();
        // A raw stream may be destroyed once this returns, and no other thread can name the per-thread one.
        if let Some(kept) = cudarc.as_ref().filter(|_| is_capturing == Ok(true) && !stream.is_per_thread()) {
            return Farewell::Capturing { stream: kept.clone(), has_graphs };
        }
        let remains = match has_graphs {
            false => Remains::Nothing,
            // Another thread may be replaying one on a stream that this thread cannot name.
            true if stream.is_per_thread() || is_capturing != Ok(false) => Remains::Everything,
            true => self.disarm().map_or(Remains::Everything, |()| Remains::Counters),
        };
        self.mark().map_or(Farewell::Unmarked, |end| Farewell::Marked(end, remains))
    }
}

impl Order {
    /// Orders this thread's stream after the last call, if that was on another's.
    fn resume(&self, stream: &Stream) -> Result<()> {
        match &self.last_call {
            Some((caller, end)) if *caller != thread::current().id() => stream.follow(end),
            _ => Ok(()),
        }
    }

    fn note(&mut self, stream: &Stream) -> Result<()> {
        if !stream.is_per_thread() {
            return Ok(());
        }
        let end = self.last_call.take().map_or_else(|| Event::new(stream.device()), |(_, end)| Ok(end))?;
        stream.record(&self.last_call.insert((thread::current().id(), end)).1)
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        let farewell = self.take_leave();
        self.farewell.take().map(|watcher| watcher.send(farewell));
    }
}
