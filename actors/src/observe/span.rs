//! The hook: a stretch of time in which something was going on.

use std::cell::Cell;
use std::fmt::Display;
use std::pin::pin;
use std::sync::{Arc, OnceLock};
use std::task::Poll;

use fanfold_core::{Error, Result};
use fanfold_gpu::cupti::nvtx;
use tracing::field::{self, Empty};

use super::context::TraceContext;
use super::tape::{Event, Kind, Tape, now};
use super::{has_recorder, has_timeline, is_on};
use crate::pipeline::{LaneId, Node, Realm};

thread_local! {
    static CURRENT: Cell<u64> = const { Cell::new(0) };
    static CONTEXT: Cell<Option<TraceContext>> = const { Cell::new(None) };
}

/// What a span is about.
#[derive(Debug)]
#[must_use]
pub struct Activity {
    event: Event,
    rank: Option<usize>,
    tape: Option<Arc<Tape>>,
    is_hidden: bool,
    /// Set if it is part of a distributed trace, to its parent there if it has one.
    parent: Option<Option<TraceContext>>,
}

impl Activity {
    #[inline]
    fn new(kind: Kind, name: &'static str) -> Self {
        let event = Event::new(kind, name);
        Self { event, rank: None, tape: None, is_hidden: false, parent: None }
    }

    /// Something that the application asked for. `name` is its method's, and labels its metrics.
    pub fn call(name: &'static str) -> Self {
        Self::new(Kind::Call, name)
    }

    /// Work that the actor `name` does on a thread of its own. The task of an `Actor` needs none.
    pub fn actor(name: &'static str) -> Self {
        Self::new(Kind::Actor, name)
    }

    /// It is the rank of `node` that does it. Otherwise it goes on the track of this process's first rank.
    #[inline]
    pub fn on(self, node: &Node) -> Self {
        Self { rank: Some(node.rank()), ..self.on_tape(&node.recorder.tape) }
    }

    pub(crate) fn on_tape(self, tape: &OnceLock<Option<Arc<Tape>>>) -> Self {
        Self { tape: tape.get().cloned().flatten(), is_hidden: matches!(tape.get(), Some(None)), ..self }
    }

    /// A message is hidden in the library's own lanes, where whatever it serves has the span.
    pub(crate) fn message(name: &'static str, node: &Node, lane: LaneId) -> Self {
        let activity = Self::call(name).on(node).lane(lane);
        Self { is_hidden: activity.is_hidden || !lane.is_users(), ..activity }
    }

    pub(crate) fn lane(mut self, lane: LaneId) -> Self {
        self.event.lane = (lane.realm == Realm::Numbered).then_some(lane.number);
        self
    }

    /// The other rank.
    pub fn peer(mut self, peer: impl Into<Option<usize>>) -> Self {
        self.event.peer = peer.into().map(|peer| peer as u32);
        self
    }

    /// How much it moves.
    pub fn bytes(mut self, bytes: usize) -> Self {
        self.event.bytes = bytes as u64;
        self
    }

    /// Any text, such as a method or a path.
    pub fn detail(mut self, detail: impl Display) -> Self {
        self.event.text.get_or_insert_default()[0] = detail.to_string();
        self
    }

    /// Makes it part of the distributed trace of `parent`, else of the entered span, else of a new one.
    pub fn in_trace(mut self, parent: Option<TraceContext>) -> Self {
        self.event.cause = parent.map_or(0, |parent| parent.stamp());
        Self { parent: Some(parent.or(CONTEXT.get())), ..self }
    }
}

impl LaneId {
    #[inline(always)]
    pub(crate) fn is_users(self) -> bool {
        matches!(self.realm, Realm::Main | Realm::Numbered)
    }
}

/// See the [module](super). A call's span that is dropped before its [end](Self::end) counts as cancelled.
#[derive(Debug, Default)]
pub struct Span(Option<Box<Live>>);

#[derive(Debug)]
struct Live {
    event: Event,
    tape: Option<Arc<Tape>>,
    span: tracing::Span,
    context: Option<TraceContext>,
    _range: Option<nvtx::Range>,
}

/// While this lives, the thread works for a span. It must not be held across an `await`.
#[must_use]
pub struct Entered<'a> {
    outer: Option<(u64, Option<TraceContext>)>,
    _span: Option<tracing::span::Entered<'a>>,
}

/// The span that this thread works for, or 0. Kernels and copies that it launches are tied to that.
pub fn current() -> u64 {
    CURRENT.get()
}

/// Has this thread work for the span that was [`current`] on another.
pub fn on_behalf_of(id: u64) -> Entered<'static> {
    Entered { outer: Some((CURRENT.replace(id), CONTEXT.get())), _span: None }
}

impl Drop for Entered<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some((id, context)) = self.outer {
            CURRENT.set(id);
            CONTEXT.set(context);
        }
    }
}

/// Runs `call` inside a span, which begins at the first poll. Dropping it drops `call`, as cancelled.
pub async fn watch<T>(
    activity: impl FnOnce() -> Activity,
    call: impl Future<Output = Result<T>>,
) -> Result<T> {
    let (mut span, mut call) = (Span::begin(activity), pin!(call));
    std::future::poll_fn(|cx| span.poll(|| call.as_mut().poll(cx))).await
}

/// Runs `work` in a span of the actor `name`, on behalf of the span that was [`current`] for its `caller`.
pub(crate) async fn serve<T>(name: &'static str, caller: u64, work: impl Future<Output = T>) -> T {
    let begin = |_entered| Span::begin(|| Activity::actor(name));
    let (_span, mut work) = (begin(on_behalf_of(caller)), pin!(work));
    std::future::poll_fn(|cx| {
        let _entered = on_behalf_of(caller);
        work.as_mut().poll(cx)
    })
    .await
}

impl Span {
    /// Begins a child of the current `tracing` span. `activity` runs only if somebody may be watching.
    #[inline(always)]
    pub fn begin(activity: impl FnOnce() -> Activity) -> Self {
        if is_on() { Self::start(activity) } else { Self(None) }
    }

    #[cold]
    #[inline(never)]
    pub(crate) fn start(activity: impl FnOnce() -> Activity) -> Self {
        Self(Live::start(activity()))
    }

    /// Whether somebody is watching it.
    #[inline(always)]
    pub fn is_live(&self) -> bool {
        self.0.is_some()
    }

    /// Makes it the parent of the spans, kernels and copies that this thread starts.
    #[inline(always)]
    pub fn enter(&self) -> Entered<'_> {
        let live = self.0.as_deref();
        Entered {
            outer: live.map(|live| {
                (CURRENT.replace(live.event.id), CONTEXT.replace(live.context.or(CONTEXT.get())))
            }),
            _span: live.map(|live| live.span.enter()),
        }
    }

    /// Runs `work` while it is [entered](Self::enter).
    #[inline(always)]
    pub fn within<T>(&self, work: impl FnOnce() -> T) -> T {
        let _entered = self.enter();
        work()
    }

    /// Polls a call while it is entered, and ends with the call.
    #[inline(always)]
    pub fn poll<T>(&mut self, poll: impl FnOnce() -> Poll<Result<T>>) -> Poll<Result<T>> {
        let polled = self.within(poll);
        if let Poll::Ready(outcome) = &polled {
            self.end(outcome.as_ref().err());
        }
        polled
    }

    /// A number of 48 bits to send along, for [`Self::learn`]. It is 0 unless a trace is recorded.
    #[inline(always)]
    pub fn stamp(&mut self) -> u64 {
        let Some(live) = &mut self.0 else { return 0 };
        live.event.is_cause = true;
        live.event.id
    }

    /// What to send along for [`Activity::in_trace`], if it is in one and somebody is watching.
    pub fn context(&mut self) -> Option<TraceContext> {
        self.stamp();
        self.0.as_ref()?.context
    }

    /// Adds what was not known when it began. Unless `stamp` is 0, an arrow leads here from its span.
    #[inline(always)]
    pub fn learn(&mut self, peer: Option<usize>, bytes: usize, stamp: u64) {
        if let Some(Live { event, .. }) = self.0.as_deref_mut() {
            (event.peer, event.bytes) = (peer.map(|peer| peer as u32).or(event.peer), bytes as u64);
            if stamp != 0 {
                (event.cause, event.awaits_cause) = (stamp, true);
            }
        }
    }

    /// Ends it, unless it has ended.
    #[inline(always)]
    pub fn end(&mut self, failure: Option<&Error>) {
        if let Some(live) = self.0.take() {
            live.end(failure.map_or(Outcome::Ok, Outcome::Failed));
        }
    }
}

impl Drop for Span {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(live) = self.0.take() {
            live.end(Outcome::Dropped);
        }
    }
}

#[derive(Clone, Copy)]
enum Outcome<'a> {
    Ok,
    Failed(&'a Error),
    Dropped,
}

impl Live {
    fn start(Activity { mut event, rank, tape, is_hidden, parent }: Activity) -> Option<Box<Self>> {
        if is_hidden {
            return None;
        }
        let (op, lane, is_call) = (event.name, event.lane, event.kind == Kind::Call);
        let detail = event.text.as_deref().map(|[detail, _]| detail.as_str());
        // A span's name is fixed when it is compiled. OpenTelemetry's layer takes `otel.name` instead.
        let span = match event.kind {
            Kind::Call => tracing::debug_span!(
                target: "fanfold", "call", op, rank, lane, detail, peer = Empty, bytes = Empty, error = Empty,
                traceparent = Empty, remote_parent = Empty, otel.name = op
            ),
            _ => tracing::trace_span!(target: "fanfold", parent: None, "actor", actor = op, detail),
        };
        if span.is_disabled() && !has_timeline() && !(is_call && has_recorder()) {
            return None;
        }
        let tape = tape.or_else(|| Tape::nearest_to(current()));
        (event.id, event.start) = (tape.as_ref().map_or(0, |tape| tape.next_id()), now());
        let context = parent.map(|parent| TraceContext::below(parent, event.id));
        if let Some(context) = context {
            span.record("traceparent", field::display(context));
            span.record("remote_parent", parent.flatten().map(field::display));
        }
        let _range = is_call.then(|| nvtx::Range::start(op)).flatten();
        Some(Box::new(Self { event, tape, span, context, _range }))
    }

    #[cold]
    #[inline(never)]
    fn end(self: Box<Self>, outcome: Outcome<'_>) {
        let Self { mut event, tape, span, _range, .. } = *self;
        event.end = now();
        if event.kind == Kind::Call {
            let (label, error): (_, Option<&dyn Display>) = match outcome {
                Outcome::Ok => ("ok", None),
                Outcome::Failed(cause) => ("error", Some(cause)),
                Outcome::Dropped => ("cancelled", Some(&"cancelled")),
            };
            if !span.is_disabled() {
                span.record("peer", event.peer).record("bytes", event.bytes);
                span.record("error", error.map(field::display));
            }
            if has_recorder() {
                count(&event, label);
            }
            if let Some(error) = error.filter(|_| tape.is_some()) {
                event.text.get_or_insert_default()[1] = error.to_string();
            }
        }
        if let Some(tape) = tape {
            tape.push(event);
        }
    }
}

fn count(&Event { name, bytes, start, end, .. }: &Event, outcome: &'static str) {
    metrics::counter!("fanfold_calls_total", "op" => name, "outcome" => outcome).increment(1);
    if outcome == "ok" {
        metrics::counter!("fanfold_bytes_total", "op" => name).increment(bytes);
        metrics::histogram!("fanfold_call_seconds", "op" => name).record((end - start) as f64 / 1e9);
    }
}
