//! What a handler is given besides its argument.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Instant;

use fanfold_core::RpcError;
use futures::future::AbortHandle;
use serde::Serialize;
use tokio::sync::{Semaphore, mpsc};

use super::account::Caller;
use super::parcel::Outgoing;
use crate::{Peer, Steps, TraceContext};

/// What a handler may know about its call.
#[derive(Clone)]
pub struct Context {
    pub(super) caller: Arc<Caller>,
    pub(super) deadline: Option<Instant>,
    pub(super) trace: Option<TraceContext>,
    pub(super) cancel: AbortHandle,
}

impl Context {
    /// The peer that made the call, unless a rank did.
    pub fn peer(&self) -> Option<&Peer> {
        self.caller.party.peer.as_ref()
    }

    /// The rank that made the call, unless a peer did.
    pub fn rank(&self) -> Option<usize> {
        self.peer().is_none().then_some(self.caller.party.rank)
    }

    /// About when the caller gives up. The two ends' clocks need not agree.
    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    /// The trace that the call is part of.
    pub fn trace(&self) -> Option<TraceContext> {
        self.trace
    }

    /// Whether the caller has given up or gone. The handler's future is then dropped, so this is for work
    /// that it has passed to a thread.
    pub fn is_cancelled(&self) -> bool {
        self.cancel.is_aborted()
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut debug = f.debug_struct("Context");
        debug
            .field("caller", &self.caller.party.name())
            .field("deadline", &self.deadline)
            .finish_non_exhaustive()
    }
}

/// Where the handler of a [`Streaming`](super::Streaming) method puts its replies.
///
/// The stream ends when the handler has returned and this has been dropped, or when the handler fails.
pub struct Replies<R> {
    pub(super) queue: mpsc::UnboundedSender<Result<Outgoing, RpcError>>,
    pub(super) window: Arc<Semaphore>,
    pub(super) caller: Arc<Caller>,
    pub(super) method: &'static str,
    pub(super) reply: PhantomData<fn(R)>,
}

impl<R: Serialize> Replies<R> {
    /// Sends `reply` as it is now, once the reader has room for it. It fails if the call is over.
    ///
    /// # Cancel safety
    ///
    /// If it is dropped, nothing is sent.
    pub fn send(&self, reply: &R) -> Steps<'_, ()> {
        let parcel = Outgoing::encode(reply).map_err(RpcError::Reply);
        Steps::new(async {
            let failure = |cause| self.caller.party.failure(self.method, cause);
            let parcel = parcel.map_err(failure)?;
            self.window.acquire_many(parcel.cost()).await.map_err(|_| failure(RpcError::Cancelled))?.forget();
            self.queue.send(Ok(parcel)).map_err(|_| failure(RpcError::Cancelled))
        })
    }
}

impl<R> fmt::Debug for Replies<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Replies").field(&self.method).finish()
    }
}
