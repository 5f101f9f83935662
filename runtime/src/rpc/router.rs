//! Which handler answers which method.

use std::fmt;
use std::future::poll_fn;
use std::sync::Arc;

use fanfold_core::RpcError;
use futures::future::BoxFuture;
use futures::{FutureExt, TryFutureExt};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tower_service::Service;

use super::budget::ReplySize;
use super::handler::{Context, Replies};
use super::job::{Job, failed};
use super::pace::Pace;
use super::serve::{Callers, Serve};
use super::{BoxError, DEFAULT_LIMIT_BYTES, Method, Streaming};
use crate::Gpu;

type Answer = BoxFuture<'static, Result<(), RpcError>>;

/// One method of a router.
pub(super) struct Route {
    pub name: &'static str,
    pub streams: bool,
    pub answer: Box<dyn Fn(Job) -> Answer + Send + Sync>,
    pub pace: Arc<Pace>,
    pub reply_size: ReplySize,
}

/// The methods of a service, each with its handler.
///
/// Calls run concurrently, also those of one client, and in no particular order. A call that is cancelled,
/// passes its deadline or loses its caller has its handler's future dropped. As in any async code, long
/// computations belong in `spawn_blocking`.
#[derive(Clone)]
#[must_use = "a router does nothing until it serves"]
pub struct Router {
    pub(super) routes: FxHashMap<&'static str, Arc<Route>>,
    pub(super) routed_twice: Option<&'static str>,
    pub(super) limit: u64,
    pub(super) gpu: Option<Gpu>,
}

impl Default for Router {
    fn default() -> Self {
        Self { routes: FxHashMap::default(), routed_twice: None, limit: DEFAULT_LIMIT_BYTES, gpu: None }
    }
}

impl Router {
    /// A router with no methods.
    pub fn new() -> Self {
        Self::default()
    }

    /// Answers `method` with `handler`, which is cloned for each call. So it can move what it has captured,
    /// such as an `Arc`, into its `async move` block.
    pub fn route<A, R, F>(
        self,
        method: Method<A, R>,
        handler: impl FnOnce(A, Context) -> F + Clone + Send + Sync + 'static,
    ) -> Self
    where
        A: DeserializeOwned + 'static,
        R: Serialize + 'static,
        F: Future<Output = Result<R, BoxError>> + Send + 'static,
    {
        self.add(method.name, false, move |job| job.answer(handler.clone()).boxed())
    }

    /// Answers `method` with `handler`, which [sends](Replies::send) any number of replies.
    pub fn stream<A, R, F>(
        self,
        method: Streaming<A, R>,
        handler: impl FnOnce(A, Context, Replies<R>) -> F + Clone + Send + Sync + 'static,
    ) -> Self
    where
        A: DeserializeOwned + 'static,
        R: Serialize + 'static,
        F: Future<Output = Result<(), BoxError>> + Send + 'static,
    {
        self.add(method.name, true, move |job| job.stream(handler.clone()).boxed())
    }

    /// Answers `method` with a [`Service`], which is cloned for each call. A call's buffers are not
    /// received until the service is ready for it.
    pub fn service<A, R, S>(self, method: Method<A, R>, service: S) -> Self
    where
        A: DeserializeOwned + 'static,
        R: Serialize + 'static,
        S: Service<A, Response = R, Error: Into<BoxError>, Future: Send> + Clone + Send + 'static,
    {
        let service = Mutex::new(service);
        self.add(method.name, false, move |job| {
            let mut service = service.lock().clone();
            Box::pin(async move {
                poll_fn(|cx| service.poll_ready(cx).map_err(|cause| failed(cause.into()))).await?;
                job.answer(move |argument, _| service.call(argument).map_err(Into::into)).await
            })
        })
    }

    /// Takes arguments of up to `bytes`, in place of [`DEFAULT_LIMIT_BYTES`].
    pub fn limit(self, bytes: u64) -> Self {
        Self { limit: bytes, ..self }
    }

    /// Has the [`DeviceBuffer`](crate::DeviceBuffer)s of arguments land on `gpu`.
    pub fn gpu(self, gpu: &Gpu) -> Self {
        Self { gpu: Some(gpu.clone()), ..self }
    }

    /// Serves every peer that connects to an `&Endpoint`, one `&Peer`, or all ranks of a `&Communicator`.
    ///
    /// It resolves once the peer or all the other ranks have gone, or this end is closed. An endpoint is
    /// served [until](Serve::until) told otherwise. A peer or communicator has one router at a time.
    pub fn serve(self, callers: impl Into<Callers>) -> Serve {
        Serve::new(self, callers.into())
    }

    fn add(
        mut self,
        name: &'static str,
        streams: bool,
        answer: impl Fn(Job) -> Answer + Send + Sync + 'static,
    ) -> Self {
        let route = Route {
            name,
            streams,
            answer: Box::new(answer),
            pace: Arc::default(),
            reply_size: ReplySize::default(),
        };
        if self.routes.insert(name, route.into()).is_some() {
            self.routed_twice = Some(name);
        }
        self
    }
}

impl fmt::Debug for Router {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.routes.keys()).finish()
    }
}
