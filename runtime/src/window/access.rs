//! The futures of puts, gets and atomics. A short one on mapped memory ends in its first poll.

use std::marker::PhantomData;
use std::mem::replace;
use std::task::{Context, Poll, ready};

use fanfold_actors::observe::{self, Activity};
use fanfold_actors::pipeline::reach::{Atomic, Direction, Held, Local, Run, Runs};
use fanfold_core::{Element, Error, Result, WindowError};
use futures::FutureExt;
use futures::future::BoxFuture;

use super::Span;
use crate::futures::call_future;

/// The elements of a grant that a put or a get is for.
#[derive(Clone, Copy)]
pub(super) enum Target<'a> {
    /// As many from here on as the caller's data has.
    At(usize),
    Spans(&'a [Span]),
}

enum Progress<'a, Call, Output> {
    Fresh(Call),
    Going(BoxFuture<'a, Result<Output>>),
    Finished,
}

impl<'a, Call, Output> Progress<'a, Call, Output> {
    /// Polls the long way, after making its future with `start` if need be.
    #[inline(never)]
    fn go_on(
        &mut self,
        cx: &mut Context<'_>,
        start: impl FnOnce(Call) -> BoxFuture<'a, Result<Output>>,
    ) -> Poll<Result<Output>> {
        let mut going = match replace(self, Self::Finished) {
            Self::Fresh(call) => start(call),
            Self::Going(going) => going,
            Self::Finished => return Poll::Ready(Err(Error::Finished)),
        };
        // The budget has been charged. An exhausted one would stall `wait` for ever.
        let polled = tokio::task::unconstrained(&mut going).poll_unpin(cx);
        if polled.is_pending() {
            *self = Self::Going(going);
        }
        polled
    }
}

/// The bytes of `len` elements from `start`, if they are among the first `limit`.
#[inline]
fn run_of<T>(start: usize, len: usize, limit: usize) -> Result<Run, (usize, usize)> {
    match start.checked_add(len) {
        Some(end) if end <= limit => Ok(Run { offset: start * size_of::<T>(), len: len * size_of::<T>() }),
        end => Err((start, end.unwrap_or(usize::MAX))),
    }
}

fn granted_run<T>(held: &Held, start: usize, count: usize) -> Result<Run> {
    let len = held.len_bytes() / size_of::<T>();
    run_of::<T>(start, count, len).map_err(|(start, end)| WindowError::OutOfRange { start, end, len }.into())
}

fn activity(name: &'static str, held: &Held, bytes: usize) -> Activity {
    let activity = Activity::call(name).bytes(bytes);
    match held.owner() {
        Some((node, owner)) => activity.on(node).peer(owner),
        None => activity,
    }
}

/// The future of a put or a get.
///
/// # Cancel safety
///
/// If it is dropped or leaked, what it was to write is unspecified, and a put may still land until the
/// grant has come back. Nothing touches the caller's data afterwards, and other accesses go on.
#[must_use = "a call does nothing until it is awaited, or `wait` is called"]
pub struct Transfer<'a, T> {
    held: &'a Held,
    direction: Direction,
    progress: Progress<'a, (Local<'a>, Target<'a>), ()>,
    element: PhantomData<fn(T)>,
}

impl<'a, T: Element> Transfer<'a, T> {
    #[inline(always)]
    pub(super) fn new(
        held: &'a Held,
        direction: Direction,
        local: Result<Local<'a>>,
        target: Target<'a>,
    ) -> Self {
        let progress = match local {
            Ok(local) => Progress::Fresh((local, target)),
            Err(cause) => Progress::Going(std::future::ready(Err(cause)).boxed()),
        };
        Self { held, direction, progress, element: PhantomData }
    }

    #[inline(always)]
    fn drive(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let (held, direction) = (self.held, self.direction);
        if let Progress::Fresh((Local::Host(buffers), Target::At(at))) = &mut self.progress
            && !observe::is_on()
            && held.transfer_at_once(direction, buffers, at.saturating_mul(size_of::<T>()))
        {
            // It holds only borrows, and dropping it would be a call.
            std::mem::forget(replace(&mut self.progress, Progress::Finished));
            return Poll::Ready(Ok(()));
        }
        self.progress.go_on(cx, |(local, target)| Self::transfer(held, direction, local, target).boxed())
    }

    async fn transfer(held: &Held, direction: Direction, local: Local<'_>, target: Target<'_>) -> Result<()> {
        let len = local.len_bytes(direction) / size_of::<T>();
        let spans = match target {
            Target::At(remote) => &[Span { local: 0, remote, len }],
            Target::Spans(spans) => spans,
        };
        Runs::check_count(spans.len())?;
        let (mut local_runs, mut runs) = (Runs::with_capacity(spans.len()), Runs::with_capacity(spans.len()));
        for span in spans {
            let outside = |(start, end)| Error::Range { start, end, len };
            local_runs.push(run_of::<T>(span.local, span.len, len).map_err(outside)?);
            runs.push(granted_run::<T>(held, span.remote, span.len)?);
        }
        let name = if direction == Direction::Put { "put" } else { "get" };
        let bytes = || spans.iter().map(|span| span.len * size_of::<T>()).sum();
        observe::watch(|| activity(name, held, bytes()), held.transfer(direction, local, local_runs, runs))
            .await
    }
}

call_future!([T: Element] Transfer<'_, T> => ());

/// The future of an atomic, which resolves to what its element held before.
///
/// # Cancel safety
///
/// If it is dropped or leaked, it takes effect once or not at all.
#[must_use = "a call does nothing until it is awaited, or `wait` is called"]
pub struct Fetch<'a, T> {
    held: &'a Held,
    progress: Progress<'a, (usize, Atomic), u64>,
    element: PhantomData<fn(T)>,
}

impl<'a, T: Element> Fetch<'a, T> {
    #[inline(always)]
    pub(super) fn new(held: &'a Held, at: usize, atomic: Atomic) -> Self {
        Self { held, progress: Progress::Fresh((at, atomic)), element: PhantomData }
    }

    #[inline(always)]
    fn drive(&mut self, cx: &mut Context<'_>) -> Poll<Result<T>> {
        let held = self.held;
        if let Progress::Fresh((at, atomic)) = self.progress
            && !observe::is_on()
            && let Some(before) = held.change_at_once(at.saturating_mul(size_of::<T>()), atomic)
        {
            self.progress = Progress::Finished;
            return Poll::Ready(Ok(bytemuck::cast(before)));
        }
        let change = |(at, atomic)| {
            let name = if let Atomic::Add(_) = atomic { "fetch_add" } else { "compare_swap" };
            let change = async move { held.change(granted_run::<T>(held, at, 1)?.offset, atomic).await };
            observe::watch(move || activity(name, held, size_of::<T>()), change).boxed()
        };
        Poll::Ready(ready!(self.progress.go_on(cx, change)).map(bytemuck::cast))
    }
}

call_future!([T: Element] Fetch<'_, T> => T);
