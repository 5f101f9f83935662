//! The future that serves a router.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use fanfold_core::{Error, Result};
use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use tokio::runtime::Handle;
use tokio::task::JoinSet;

use super::connection::{Connection, Shared};
use super::router::Router;
use super::yielding;
use crate::futures::block_on;
use crate::{Communicator, Endpoint, Peer};

/// Whose calls a router [serves](Router::serve): made from an `&Endpoint`, a `&Peer` or a `&Communicator`.
#[derive(Debug)]
pub struct Callers(Source);

#[derive(Debug)]
enum Source {
    Endpoint(Endpoint),
    Peer(Peer),
    Communicator(Communicator),
}

macro_rules! callers {
    ($($type:ident),*) => {$(
        impl From<&$type> for Callers {
            fn from(source: &$type) -> Self {
                source.clone().into()
            }
        }

        impl From<$type> for Callers {
            fn from(source: $type) -> Self {
                Self(Source::$type(source))
            }
        }
    )*};
}

callers!(Endpoint, Peer, Communicator);

/// The future of [`Router::serve`]. On a tokio runtime, each peer of an endpoint gets a task of its own.
///
/// # Cancel safety
///
/// Dropping it drops the handlers that are running, and their calls fail with
/// [`RpcError::Stopped`](crate::RpcError::Stopped). Calls that come later wait for the next router, except
/// that the peers which it accepted are disconnected. If it is leaked, calls time out.
#[must_use = "a router serves only while this is awaited, or `wait` is called"]
pub struct Serve {
    plan: Option<(Router, Source, Option<BoxFuture<'static, ()>>)>,
    running: Option<BoxFuture<'static, Result<()>>>,
}

impl Serve {
    pub(super) fn new(router: Router, Callers(source): Callers) -> Self {
        Self { plan: Some((router, source, None)), running: None }
    }

    /// Stops gently once `signal` resolves: it accepts no more peers, refuses new calls with
    /// [`RpcError::Stopped`](crate::RpcError::Stopped), and resolves when those in flight have been
    /// answered. No effect once it has been polled.
    pub fn until(mut self, signal: impl Future + Send + 'static) -> Self {
        if let Some((.., stop)) = &mut self.plan {
            *stop = Some(signal.map(drop).boxed());
        }
        self
    }

    /// Blocks this thread while it serves, and runs every handler on it. It needs no runtime.
    pub fn wait(mut self) -> Result<()> {
        let mut serving = tokio::task::unconstrained(std::future::poll_fn(|cx| self.drive(cx, || None)));
        block_on(&mut |cx| serving.poll_unpin(cx))
    }

    fn drive(&mut self, cx: &mut Context<'_>, runtime: fn() -> Option<Handle>) -> Poll<Result<()>> {
        if let Some((router, source, stop)) = self.plan.take() {
            self.running = Some(serve(router, source, stop, runtime()).boxed());
        }
        let polled =
            self.running.as_mut().map_or(Poll::Ready(Err(Error::Finished)), |running| running.poll_unpin(cx));
        self.running.take_if(|_| polled.is_ready());
        polled
    }
}

impl Future for Serve {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.drive(cx, || Handle::try_current().ok())
    }
}

async fn serve(
    router: Router,
    source: Source,
    stop: Option<BoxFuture<'static, ()>>,
    runtime: Option<Handle>,
) -> Result<()> {
    let Router { routes, routed_twice, limit, gpu } = router;
    if let Some(name) = routed_twice {
        return Err(Error::Setting {
            name: format!("the method `{name}`"),
            problem: "it has two handlers: route it once".into(),
        });
    }
    let threads = runtime.as_ref().and_then(|_| yielding::threads());
    let shared =
        Arc::new(Shared { routes, limit, gpu, threads, stop: stop.map(FutureExt::shared), awake: 0.into() });
    match source {
        Source::Endpoint(endpoint) => accept_all(endpoint, shared, runtime).await,
        Source::Peer(peer) => Connection::new(shared, peer.comm.clone(), Some(peer))?.run().await,
        Source::Communicator(comm) => Connection::new(shared, comm, None)?.run().await,
    }
}

async fn accept_all(endpoint: Endpoint, shared: Arc<Shared>, runtime: Option<Handle>) -> Result<()> {
    let (mut tasks, mut here) = (JoinSet::new(), FuturesUnordered::new());
    let mut stop = shared.stop.clone().map_or_else(|| std::future::pending().boxed(), FutureExt::boxed);
    loop {
        tokio::select! {
            biased;
            () = &mut stop => break,
            peer = endpoint.accept() => {
                let serving = serve_accepted(shared.clone(), peer?);
                match &runtime {
                    Some(runtime) => drop(tasks.spawn_on(serving, runtime)),
                    None => here.push(serving),
                }
            }
            Some(_) = tasks.join_next() => {}
            Some(_) = here.next() => {}
        }
    }
    drop(endpoint);
    here.for_each(async |_| ()).await;
    while tasks.join_next().await.is_some() {}
    Ok(())
}

async fn serve_accepted(shared: Arc<Shared>, peer: Peer) -> Result<()> {
    /// A handler may have kept a handle to the peer, whose calls would then wait for nobody.
    struct HangUp(Peer);

    impl Drop for HangUp {
        fn drop(&mut self) {
            drop(self.0.close());
        }
    }

    let peer = HangUp(peer);
    Connection::new(shared, peer.0.comm.clone(), Some(peer.0.clone()))?.run().await?;
    peer.0.close().await
}
