//! The futures of collectives, and what all of Fanfold's futures share.

use std::cell::Cell;
use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};

use fanfold_actors::pipeline::Call;
use fanfold_core::{Element, ReduceOp, Result};

/// Makes a public future of a type with a method `drive`, and gives it `wait`.
macro_rules! call_future {
    ([$($generics:tt)*] $type:ty => $output:ty) => {
        impl<$($generics)*> Future for $type {
            type Output = fanfold_core::Result<$output>;

            #[inline(always)]
            fn poll(self: std::pin::Pin<&mut Self>, cx: &mut std::task::Context<'_>) -> std::task::Poll<Self::Output> {
                $crate::futures::cooperate(cx, |cx| self.get_mut().drive(cx))
            }
        }

        impl<$($generics)*> Unpin for $type {}

        impl<$($generics)*> $type {
            /// Blocks this thread until the call has finished. It needs no runtime.
            #[inline(always)]
            pub fn wait(mut self) -> fanfold_core::Result<$output> {
                $crate::futures::block_on(&mut |cx| self.drive(cx))
            }
        }
    };
}

pub(crate) use call_future;

/// Charges tokio's budget, or a task whose calls never wait would starve its siblings.
#[inline(always)]
pub(crate) fn cooperate<T>(cx: &mut Context<'_>, poll: impl FnOnce(&mut Context<'_>) -> Poll<T>) -> Poll<T> {
    let Poll::Ready(budget) = tokio::task::coop::poll_proceed(cx) else { return refuse(cx) };
    budget.made_progress();
    poll(cx)
}

/// Tokio defers the wake of a call that is over budget. `FuturesUnordered` takes that for a wait, and polls
/// all its other calls in vain each time, which is quadratic. It stops for calls that wake at once. Only a
/// few do, since such a wake does not let the runtime look at its sockets and timers.
#[cold]
fn refuse<T>(cx: &mut Context<'_>) -> Poll<T> {
    const REFUSALS_PER_WAKE: u8 = 32;
    thread_local! {
        static REFUSALS: Cell<u8> = const { Cell::new(0) };
    }
    REFUSALS.set((REFUSALS.get() + 1) % REFUSALS_PER_WAKE);
    if REFUSALS.get() == 0 {
        cx.waker().wake_by_ref();
    }
    Poll::Pending
}

/// Unlike the `futures` crate's, this may be called from inside any executor.
#[inline(always)]
pub(crate) fn block_on<T>(poll: &mut impl FnMut(&mut Context<'_>) -> Poll<T>) -> T {
    struct Unpark(Thread);

    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }

    fn unparker() -> Waker {
        Arc::new(Unpark(thread::current())).into()
    }

    thread_local! {
        static WAKER: Waker = unparker();
    }

    let mut run = |waker: &Waker| loop {
        match poll(&mut Context::from_waker(waker)) {
            Poll::Ready(output) => break output,
            Poll::Pending => thread::park(),
        }
    };
    // The waker is gone if this is the destructor of another thread-local.
    WAKER.try_with(&mut run).unwrap_or_else(|_| run(&unparker()))
}

/// A collective that only moves data.
///
/// # Cancel safety
///
/// Dropping it before it has finished, even unpolled, closes its lane on every rank. Its output is then
/// unspecified, and nothing writes to it afterwards. If it is leaked, the other ranks time out.
#[must_use = "dropping a collective closes its lane: await it, or call `wait`"]
pub struct Exchange<'a>(pub(crate) Call<'a>);

impl Exchange<'_> {
    #[inline(always)]
    fn drive(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        Pin::new(&mut self.0).poll(cx)
    }
}

call_future!([] Exchange<'_> => ());

/// A collective that combines the ranks' values, by default as a sum.
///
/// # Cancel safety
///
/// As for [`Exchange`].
#[must_use = "dropping a collective closes its lane: await it, or call `wait`"]
pub struct Reduction<'a, T>(Call<'a>, PhantomData<fn(T)>);

impl<'a, T: Element> Reduction<'a, T> {
    #[inline(always)]
    pub(crate) fn new(call: Call<'a>) -> Self {
        Self(call, PhantomData)
    }

    /// Combines with `op`, which must be the same on every rank. No effect once it has been polled.
    #[inline(always)]
    pub fn op(mut self, op: ReduceOp) -> Self {
        self.0.set_op(op);
        self
    }

    /// Multiplies this rank's values by `factor`, rounding to `T`, before they are combined. Each rank
    /// chooses its own factor, or none. No effect once it has been polled.
    pub fn scale(mut self, factor: T) -> Self {
        self.0.set_factor(factor);
        self
    }

    #[inline(always)]
    fn drive(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        Pin::new(&mut self.0).poll(cx)
    }
}

call_future!([T: Element] Reduction<'_, T> => ());

/// A call that takes several steps, and resolves to a `T`.
///
/// # Cancel safety
///
/// Dropping a collective is as for [`Exchange`]. Dropping a join leaves the job, and closing goes on
/// without its future.
#[must_use = "a call does nothing until it is awaited, or `wait` is called"]
pub struct Steps<'a, T>(Pin<Box<dyn Future<Output = Result<T>> + Send + 'a>>);

impl<'a, T> Steps<'a, T> {
    pub(crate) fn new(steps: impl Future<Output = Result<T>> + Send + 'a) -> Self {
        // The budget is charged once, outside. Inside, an exhausted one would stall `wait` for ever.
        let (mut steps, mut finished) = (Box::pin(tokio::task::unconstrained(steps)), false);
        Self(Box::pin(std::future::poll_fn(move |cx| {
            if finished {
                return Poll::Ready(Err(fanfold_core::Error::Finished));
            }
            let polled = steps.as_mut().poll(cx);
            finished = polled.is_ready();
            polled
        })))
    }

    fn drive(&mut self, cx: &mut Context<'_>) -> Poll<Result<T>> {
        self.0.as_mut().poll(cx)
    }
}

call_future!([T] Steps<'_, T> => T);
