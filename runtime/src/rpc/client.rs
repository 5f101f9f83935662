//! Making calls.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use fanfold_core::{Error, Result};
use futures::Stream;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::line::Line;
use super::ongoing::Ongoing;
use super::party::Party;
use super::yielding::Yielder;
use super::{DEFAULT_LIMIT_BYTES, Method, Streaming};
use crate::futures::{block_on, cooperate};
use crate::{Communicator, Gpu, Peer, Steps, TraceContext};

/// Makes calls to the [`Router`](super::Router) that a peer or a rank serves.
///
/// It is cheap to clone, and any number of tasks and threads may share it. It keeps its connection open.
/// Calls that arrive before the other end serves wait for that.
#[derive(Clone)]
pub struct Client(pub(super) Arc<Terms>);

#[derive(Clone)]
pub(super) struct Terms {
    pub server: Party,
    pub line: Result<Arc<Line>>,
    /// Set only by [`Client::with_timeout`].
    pub timeout: Option<Duration>,
    pub limit: u64,
    pub gpu: Option<Gpu>,
    pub trace: Option<TraceContext>,
}

impl Peer {
    /// A client of what the other end serves.
    pub fn client(&self) -> Client {
        Client::new(Party::of(self))
    }
}

impl Communicator {
    /// A client of what `rank` serves, which may be this one. Remote calls are independent of all lanes.
    pub fn client(&self, rank: usize) -> Client {
        Client::new(Party { comm: self.clone(), rank, peer: None })
    }
}

impl Client {
    fn new(server: Party) -> Self {
        let (node, timeout) = (server.comm.node(), server.comm.recv_timeout);
        let line = node.check_rank(server.rank).map(|()| Line::to(node, server.rank));
        Self(Arc::new(Terms { server, line, timeout, limit: DEFAULT_LIMIT_BYTES, gpu: None, trace: None }))
    }

    /// Calls `method`, and resolves to its reply.
    ///
    /// The argument is taken as it is now, so the call borrows nothing. Its buffers are not copied: one that
    /// is written to while the call or the server still reads it moves to fresh memory first.
    pub fn call<A: Serialize, R: DeserializeOwned + 'static>(
        &self,
        method: Method<A, R>,
        argument: &A,
    ) -> Call<R> {
        let begun = Ongoing::begin(self, method.name, false, argument);
        let steps = Steps::new(async {
            let mut call = begun?;
            let reply = call.next().await;
            reply.and_then(|reply| reply.ok_or_else(|| call.unanswered()))
        });
        Call(steps, Yielder::default())
    }

    /// Calls `method`, and yields its replies in order. It ends after the last, or after an error.
    ///
    /// It has no deadline unless [`Self::with_timeout`] sets one, for the whole stream. The handler runs at
    /// most 64 KiB of small replies ahead of the reader, or two large ones.
    pub fn stream<A: Serialize, R: DeserializeOwned + Send + 'static>(
        &self,
        method: Streaming<A, R>,
        argument: &A,
    ) -> ReplyStream<R> {
        let begun = Ongoing::begin(self, method.name, true, argument);
        let replies = futures::stream::try_unfold(begun, |begun| {
            // The budget is charged once, outside.
            tokio::task::unconstrained(async {
                let mut call = begun?;
                Ok(call.next().await?.map(|reply| (reply, Ok(call))))
            })
        });
        ReplyStream(Box::pin(replies), Yielder::default())
    }

    /// `method` as a [`tower_service::Service`], which is ready while fewer than
    /// [`MAX_CALLS`](super::MAX_CALLS) are in flight.
    pub fn service<A, R>(&self, method: Method<A, R>) -> MethodService<A, R> {
        MethodService { client: self.clone(), method, waiter: None }
    }

    /// A client whose calls fail `timeout` after they are made, which cancels their handlers. Otherwise a
    /// call has the timeout of the peer or communicator, which is ten minutes by default.
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        self.with(|terms| terms.timeout = Some(timeout))
    }

    /// A client that takes replies of up to `bytes`, in place of [`DEFAULT_LIMIT_BYTES`].
    pub fn with_limit(&self, bytes: u64) -> Self {
        self.with(|terms| terms.limit = bytes)
    }

    /// A client on whose `gpu` the [`DeviceBuffer`](crate::DeviceBuffer)s of replies land.
    pub fn with_gpu(&self, gpu: &Gpu) -> Self {
        self.with(|terms| terms.gpu = Some(gpu.clone()))
    }

    /// A client whose calls continue the trace of `parent`. Calls that a handler makes continue its own.
    pub fn with_trace(&self, parent: TraceContext) -> Self {
        self.with(|terms| terms.trace = Some(parent))
    }

    fn with(&self, change: impl FnOnce(&mut Terms)) -> Self {
        let mut terms = Terms::clone(&self.0);
        change(&mut terms);
        Self(terms.into())
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Client").field(&self.0.server.name()).finish()
    }
}

/// The future of [`Client::call`]. Nothing is sent before its first poll.
///
/// # Cancel safety
///
/// Dropping it drops the handler's future, unless that has finished, and no other call is affected. If it
/// is leaked, the handler is cancelled at the deadline, and the connection stays open.
#[must_use = "a call does nothing until it is awaited, or `wait` is called"]
pub struct Call<R>(Steps<'static, R>, Yielder);

impl<R> Call<R> {
    /// Blocks this thread until the call has finished. It needs no runtime.
    pub fn wait(self) -> Result<R> {
        self.0.wait()
    }
}

impl<R> Future for Call<R> {
    type Output = Result<R>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<R>> {
        let Self(steps, yielder) = self.get_mut();
        yielder.poll(cx, |cx| Pin::new(steps).poll(cx))
    }
}

/// The stream of [`Client::stream`]. Nothing is sent before its first poll.
///
/// # Cancel safety
///
/// Dropping the future of `next` loses no reply. Dropping the stream is as for [`Call`].
#[must_use = "a stream does nothing until it is polled"]
pub struct ReplyStream<R>(Pin<Box<dyn Stream<Item = Result<R>> + Send>>, Yielder);

impl<R> ReplyStream<R> {
    /// Blocks this thread until the next reply, or the end. It needs no runtime.
    pub fn wait_next(&mut self) -> Option<Result<R>> {
        block_on(&mut |cx| self.0.as_mut().poll_next(cx))
    }
}

impl<R> Stream for ReplyStream<R> {
    type Item = Result<R>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<R>>> {
        let Self(replies, yielder) = self.get_mut();
        cooperate(cx, |cx| yielder.poll(cx, |cx| replies.as_mut().poll_next(cx)))
    }
}

/// See [`Client::service`].
pub struct MethodService<A, R> {
    client: Client,
    method: Method<A, R>,
    /// Its number at the exchange, if it has ever waited for room.
    waiter: Option<u64>,
}

impl<A, R> Drop for MethodService<A, R> {
    fn drop(&mut self) {
        if let (Some(waiter), Ok(line)) = (self.waiter, &self.client.0.line) {
            line.with(|exchange| exchange.stop_awaiting_room(waiter));
        }
    }
}

impl<A, R> Clone for MethodService<A, R> {
    fn clone(&self) -> Self {
        self.client.service(self.method)
    }
}

impl<A, R> fmt::Debug for MethodService<A, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("MethodService").field(&self.client).field(&self.method).finish()
    }
}

impl<A: Serialize, R: DeserializeOwned + 'static> tower_service::Service<A> for MethodService<A, R> {
    type Response = R;
    type Error = Error;
    type Future = Call<R>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let Terms { line, server, .. } = &*self.client.0;
        let line = line.as_ref().map_err(Error::clone)?;
        let room = ready!(line.with(|exchange| exchange.poll_room(&mut self.waiter, cx)));
        Poll::Ready(room.map_err(|cause| server.blame(cause)))
    }

    fn call(&mut self, argument: A) -> Call<R> {
        self.client.call(self.method, &argument)
    }
}
