//! One call, as its server goes through it.

use std::any::Any;
use std::cell::Cell;
use std::future::poll_fn;
use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;

use fanfold_actors::observe::Span;
use fanfold_core::RpcError;
use futures::FutureExt;
use futures::future::try_join;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::{Semaphore, mpsc};

use super::BoxError;
use super::budget::Share;
use super::handler::{Context, Replies};
use super::letter::{Reply, argument_lane, reply_lane};
use super::parcel::{Incoming, MOST_INLINE_BYTES, Outgoing, shortened};
use super::router::Route;
use super::warmth;
use crate::TraceContext;

thread_local! {
    static TRACE: Cell<Option<TraceContext>> = const { Cell::new(None) };
}

/// The trace of the handler that this thread is polling. It passes through a process that records nothing.
pub fn current_trace() -> Option<TraceContext> {
    TRACE.get()
}

/// A call that has come. Whatever finishes it with `Ok` has written its last letter.
pub struct Job {
    pub id: u64,
    pub route: Arc<Route>,
    pub context: Context,
    /// Until it is received.
    pub argument: Option<Incoming>,
    /// A stream's.
    pub window: Option<Arc<Semaphore>>,
    pub span: Arc<Span>,
}

impl Job {
    /// Runs a handler that has one reply.
    pub async fn answer<A, R, F>(
        mut self,
        handler: impl FnOnce(A, Context) -> F + Send + 'static,
    ) -> Result<(), RpcError>
    where
        A: DeserializeOwned,
        R: Serialize,
        F: Future<Output = Result<R, BoxError>> + Send,
    {
        let (id, caller, route) = (self.id, self.context.caller.clone(), self.route.clone());
        let ((argument, argument_share), context) = (self.receive().await?, self.context.clone());
        let work = async move {
            let (size, budget) = (&route.reply_size, || caller.budgets(route.name).replies);
            // Only here has it seen the replies of the calls that came with it.
            let mut share = match size.expected() {
                Some(_) => Some(Box::pin(budget().take(id, || size.expected().unwrap_or(0))).await),
                None => None,
            };
            let encode =
                |reply: Result<R, _>| Outgoing::encode(&reply.map_err(failed)?).map_err(RpcError::Reply);
            let (handler, clock) =
                (start(argument, context, handler)?.map(encode), caller.party.comm.node().runtime());
            let reply = match &mut share {
                Some(share) => Box::pin(share.unless_parked(clock, size, handler)).await?,
                None => handler.await?,
            };
            if share.is_some() || reply.len_bytes() > MOST_INLINE_BYTES {
                size.learn(reply.len_bytes());
                share.get_or_insert_with(|| budget().share(id)).resize(reply.len_bytes());
            }
            Ok((reply, share))
        };
        let (reply, _share) = self.run(work).await?;
        drop(argument_share);
        self.deliver(reply, true).await
    }

    /// Runs a handler that streams its replies.
    pub async fn stream<A, R, F>(
        mut self,
        handler: impl FnOnce(A, Context, Replies<R>) -> F + Send + 'static,
    ) -> Result<(), RpcError>
    where
        A: DeserializeOwned,
        R: 'static,
        F: Future<Output = Result<(), BoxError>> + Send,
    {
        let ((argument, _share), context) = (self.receive().await?, self.context.clone());
        let (queue, mut queued) = mpsc::unbounded_channel();
        let (window, caller) = (self.window.clone().ok_or(RpcError::Stopped)?, context.caller.clone());
        let replies =
            Replies { queue: queue.clone(), window, caller, method: self.route.name, reply: PhantomData };
        let work = async move {
            start(argument, context, |argument, context| handler(argument, context, replies))?
                .await
                .map_err(failed)
        };
        let produce = async {
            let queue = queue;
            // The failure takes its place after the replies before it.
            _ = self.run(work).await.map_err(|cause| queue.send(Err(cause)));
            Ok(())
        };
        let forward = async {
            while let Some(reply) = queued.recv().await {
                self.deliver(reply?, false).await?;
            }
            Ok(())
        };
        try_join(produce, forward).await?;
        self.context.caller.outbox.lock().say(&Reply::End { id: self.id, failure: None });
        Ok(())
    }

    async fn receive(&mut self) -> Result<(Incoming, Option<Share>), RpcError> {
        let (mut argument, caller) = (self.argument.take().ok_or(RpcError::Stopped)?, &self.context.caller);
        warmth::note(argument.len_bytes(), &caller.party);
        if !argument.has_messages() {
            return Ok((argument, None));
        }
        let share = Box::pin(async {
            let budget = caller.budgets(self.route.name).arguments;
            let share = budget.take(self.id, || argument.len_bytes() as usize).await;
            argument.receive(&caller.party, argument_lane(self.id), caller.shared.gpu.as_ref()).await?;
            Ok(share)
        });
        let share = share.await.map_err(|cause| caller.not_moved(cause))?;
        Ok((argument, Some(share)))
    }

    /// Runs the user's code: within the call's span, where its pace says, and with its panics caught.
    async fn run<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T, RpcError>> + Send + 'static,
    ) -> Result<T, RpcError> {
        let (span, trace) = (self.span.clone(), self.context.trace);
        let guarded = async move {
            let mut work = pin!(work);
            poll_fn(|cx| {
                let outer = TRACE.replace(trace);
                let polled = catch_unwind(AssertUnwindSafe(|| span.within(|| work.as_mut().poll(cx))));
                TRACE.set(outer);
                polled.unwrap_or_else(|panic| Poll::Ready(Err(panicked(panic))))
            })
            .await
        };
        self.route.pace.run(self.context.caller.shared.threads.as_ref(), guarded).await
    }

    /// Sends a reply, and the call's last letter if it `is_only`.
    async fn deliver(&self, mut reply: Outgoing, is_only: bool) -> Result<(), RpcError> {
        let (id, caller) = (self.id, &*self.context.caller);
        warmth::note(reply.len_bytes() as u64, &caller.party);
        let label = reply.label(&caller.letterbox, &caller.lender);
        let (has_leases, has_messages) = (label.has_leases(), label.has_messages());
        let head =
            if is_only && !has_messages { Reply::Only { id, label } } else { Reply::Item { id, label } };
        caller.outbox.lock().write(&head, reply.inline(), has_leases);
        if has_messages {
            caller.outbox.lock().flush();
            Box::pin(reply.send(&caller.party, reply_lane(id)))
                .await
                .map_err(|cause| caller.not_moved(cause))?;
            if is_only {
                caller.outbox.lock().say(&Reply::End { id, failure: None });
            }
        }
        Ok(())
    }
}

/// Decodes the argument, and calls the handler.
fn start<A: DeserializeOwned, F>(
    argument: Incoming,
    context: Context,
    handler: impl FnOnce(A, Context) -> F,
) -> Result<F, RpcError> {
    Ok(handler(argument.decode(context.caller.shared.gpu.clone()).map_err(RpcError::Argument)?, context))
}

/// A handler's error, with its causes.
pub fn failed(error: BoxError) -> RpcError {
    let mut text = error.to_string();
    for cause in std::iter::successors(error.source(), |cause| cause.source()).map(ToString::to_string) {
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    RpcError::Handler(shortened(text))
}

pub fn panicked(panic: Box<dyn Any + Send>) -> RpcError {
    let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
    RpcError::Panicked(shortened(text.unwrap_or("with no message").into()))
}
