//! Serves the calls that come to one node: from a peer, or from all ranks.
//!
//! One task reads the letters, moves the calls' messages and writes the replies, so that those of a batch
//! leave together. Only slow handlers run elsewhere.

use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{self, Poll};
use std::time::{Duration, Instant};

use fanfold_actors::observe::{Activity, Span};
use fanfold_actors::pipeline::Desk;
use fanfold_core::{Error, Result, RpcError};
use futures::future::{self, AbortHandle, Abortable, BoxFuture};
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use rustc_hash::{FxHashMap, FxHashSet};
use tokio::runtime::Handle;
use tokio::sync::Semaphore;

use super::MAX_CALLS;
use super::account::{Account, Controls};
use super::handler::Context;
use super::job::{Job, panicked};
use super::letter::{self, Malformed, Opening, Reply, Request, WINDOW_BYTES, argument_lane};
use super::parcel::Incoming;
use super::party::Party;
use super::router::Route;
use super::yielding::Yielder;
use crate::{Communicator, Gpu, Peer};

/// How long a server with one busy caller keeps its thread, since a yield costs as much as a call.
const STINT: Duration = Duration::from_micros(100);

/// What the connections of one [`Serve`](super::Serve) share.
pub struct Shared {
    pub routes: FxHashMap<&'static str, Arc<Route>>,
    pub limit: u64,
    pub gpu: Option<Gpu>,
    /// Where slow handlers run.
    pub threads: Option<Handle>,
    pub stop: Option<future::Shared<BoxFuture<'static, ()>>>,
    /// How many are awake. One spins only if it is the only one.
    pub awake: AtomicUsize,
}

/// A job, which resolves to its account, its id and how it went. It has been dropped by then.
struct Running {
    account: usize,
    id: u64,
    job: Option<Abortable<BoxFuture<'static, Result<(), RpcError>>>>,
}

pub struct Connection {
    running: FuturesUnordered<Running>,
    accounts: Vec<Account>,
    desk: Desk,
    shared: Arc<Shared>,
    comm: Communicator,
    peer: Option<Peer>,
    /// How many other ranks have gone.
    gone: usize,
    stop: Option<future::Shared<BoxFuture<'static, ()>>>,
    is_stopping: bool,
    is_awake: bool,
}

impl Connection {
    pub fn new(shared: Arc<Shared>, comm: Communicator, peer: Option<Peer>) -> Result<Self> {
        let problem = "a router is serving these callers already: give that one all the methods";
        let desk =
            Desk::for_requests(comm.node()).ok_or_else(|| Error::Unsupported { problem: problem.into() })?;
        let (running, accounts, stop) = (FuturesUnordered::new(), Vec::new(), shared.stop.clone());
        Ok(Self {
            running,
            accounts,
            desk,
            shared,
            comm,
            peer,
            gone: 0,
            stop,
            is_stopping: false,
            is_awake: false,
        })
    }

    pub async fn run(mut self) -> Result<()> {
        let mut yielder = self.shared.threads.is_some().then(Yielder::default);
        poll_fn(|cx| match &mut yielder {
            Some(yielder) => yielder.poll(cx, |cx| self.poll(cx)),
            None => self.poll(cx),
        })
        .await
    }

    fn poll(&mut self, cx: &mut task::Context<'_>) -> Poll<Result<()>> {
        self.set_awake(true);
        self.is_stopping |= self.stop.take_if(|stop| stop.poll_unpin(cx).is_ready()).is_some();
        let started = Instant::now();
        if self.desk.alarm.is_some_and(|alarm| alarm <= started) {
            self.desk.alarm = self.accounts.iter().filter_map(|account| account.expire(started)).min();
        }
        loop {
            let is_alone = || self.shared.awake.load(Ordering::Relaxed) == 1;
            // A job's wake could not interrupt the spinning.
            let may_spin = self.running.is_empty() && !self.is_stopping && is_alone();
            let has_news = if may_spin { self.desk.watch(|| !is_alone()) } else { self.desk.glance() };
            if has_news {
                self.read();
            }
            self.advance(cx);
            if let Some(outcome) = self.outcome() {
                return Poll::Ready(outcome);
            }
            if !has_news && self.desk.rest(cx.waker()) {
                self.set_awake(false);
                return Poll::Pending;
            }
            if !(has_news && may_spin) || started.elapsed() > STINT {
                cx.waker().wake_by_ref();
                return Poll::Pending;
            }
        }
    }

    fn set_awake(&mut self, is_awake: bool) {
        match (std::mem::replace(&mut self.is_awake, is_awake), is_awake) {
            (false, true) => _ = self.shared.awake.fetch_add(1, Ordering::Relaxed),
            (true, false) => _ = self.shared.awake.fetch_sub(1, Ordering::Relaxed),
            _ => {}
        }
    }

    fn outcome(&self) -> Option<Result<()>> {
        let is_deserted = self.gone > 0 && self.gone + 1 == self.comm.world_size();
        match &self.desk.ended {
            None => (is_deserted || self.is_stopping && self.running.is_empty()).then_some(Ok(())),
            Some(Error::Closed) => Some(Ok(())),
            Some(cause) => Some(Err(cause.clone())),
        }
    }

    /// Polls the jobs that have been woken, and sends what they have written.
    fn advance(&mut self, cx: &mut task::Context<'_>) {
        while let Poll::Ready(Some((account, id, outcome))) = self.running.poll_next_unpin(cx) {
            self.accounts[account].finish(id, outcome);
        }
        for account in &self.accounts {
            if account.caller.outbox.lock().flush() {
                self.desk.expect();
            }
        }
    }

    fn read(&mut self) {
        for index in 0..self.desk.correspondents.len() {
            if index == self.accounts.len() {
                let rank = self.desk.correspondents[index].peer;
                let party = Party { comm: self.comm.clone(), rank, peer: self.peer.clone() };
                self.accounts.push(Account::open(
                    party,
                    self.shared.clone(),
                    self.desk.letterbox(index).into(),
                ));
            }
            let mut bytes = std::mem::take(&mut self.desk.correspondents[index].unread);
            if self.accounts[index].has_gone {
                continue;
            } else if !bytes.is_empty() {
                self.accounts[index].caller.lender.sweep();
            }
            let mut unread = &bytes[..];
            let has_gone = loop {
                match letter::next(&mut unread) {
                    Ok(Some((request, body))) => self.handle(index, request, body),
                    Ok(None) => break self.desk.correspondents[index].gone.is_some(),
                    Err(Malformed) => break true,
                }
            };
            bytes.drain(..bytes.len() - unread.len());
            self.desk.correspondents[index].unread = bytes;
            if has_gone {
                let account = &mut self.accounts[index];
                account.has_gone = true;
                account.calls.values().for_each(|call| call.cancel.abort());
                self.gone += usize::from(account.caller.party.rank != self.comm.rank());
                self.keep_a_caller_in_sight();
            }
        }
    }

    /// In a large world links open on first use, and only a link shows that its rank has gone.
    fn keep_a_caller_in_sight(&self) {
        let linked = || self.desk.correspondents.iter().map(|from| from.peer);
        if linked().filter(|&rank| rank != self.comm.rank()).count() == self.gone {
            let known: FxHashSet<_> = linked().chain([self.comm.rank()]).collect();
            let unknown = (0..self.comm.world_size()).find(|rank| !known.contains(rank));
            unknown.inspect(|&rank| self.comm.node().open_link(rank));
        }
    }

    fn handle(&mut self, index: usize, request: Request<'_>, body: &[u8]) {
        let account = &self.accounts[index];
        match request {
            Request::Call(opening) => {
                let id = opening.id;
                if let Err(cause) = self.start(index, opening, body) {
                    self.accounts[index].caller.outbox.lock().say(&Reply::End { id, failure: Some(cause) });
                }
            }
            Request::Cancel { id } => match account.calls.get(&id) {
                Some(call) => call.cancel.abort(),
                None => account.caller.letterbox.discard(argument_lane(id)),
            },
            Request::Credit { id, bytes } => {
                if let Some(window) = account.calls.get(&id).and_then(|call| call.window.as_ref()) {
                    window.add_permits(
                        (bytes as usize).min(WINDOW_BYTES as usize - window.available_permits()),
                    );
                }
            }
        }
    }

    fn start(&mut self, index: usize, opening: Opening<'_>, body: &[u8]) -> Result<(), RpcError> {
        let Opening { id, method, streams, time_left, trace, label } = opening;
        let Account { caller, calls, .. } = &mut self.accounts[index];
        let argument = Incoming::new(label, body, self.desk.correspondents[index].heap.as_ref());
        let route = match self.shared.routes.get(method) {
            _ if self.is_stopping => return Err(RpcError::Stopped),
            _ if calls.len() >= MAX_CALLS || calls.contains_key(&id) => {
                return Err(RpcError::Argument("came with too many others in flight".into()));
            }
            None => return Err(RpcError::UnknownMethod),
            Some(route) if route.streams != streams => {
                return Err(RpcError::WrongKind { streams: route.streams });
            }
            Some(route) => route,
        };
        argument.check(self.shared.limit)?;
        let mut span = Span::begin(|| {
            let activity = caller.party.activity(Activity::call("rpc_serve"));
            activity.detail(method).bytes(argument.len_bytes() as usize).in_trace(trace)
        });
        let (cancel, cancelled) = AbortHandle::new_pair();
        let deadline = time_left.and_then(|left| Instant::now().checked_add(left));
        let context = Context {
            caller: caller.clone(),
            deadline,
            trace: span.context().or(trace),
            cancel: cancel.clone(),
        };
        let (span, window) = (Arc::new(span), streams.then(|| Semaphore::new(WINDOW_BYTES as usize).into()));
        let job = Job {
            id,
            route: route.clone(),
            context,
            argument: Some(argument),
            window: window.clone(),
            span: span.clone(),
        };
        let job = catch_unwind(AssertUnwindSafe(|| (route.answer)(job))).map_err(panicked)?;
        calls.insert(id, Controls { cancel, deadline, window, span, method: route.name });
        self.desk.alarm = self.desk.alarm.into_iter().chain(deadline).min();
        self.running.push(Running { account: index, id, job: Some(Abortable::new(job, cancelled)) });
        Ok(())
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.set_awake(false);
        // A call's last letter follows the end of its messages.
        self.running.clear();
        for account in &mut self.accounts {
            for id in account.calls.keys().copied().collect::<Vec<_>>() {
                account.finish(id, Err(RpcError::Stopped));
            }
            account.caller.outbox.lock().flush();
        }
    }
}

impl Future for Running {
    type Output = (usize, u64, Result<(), RpcError>);

    fn poll(mut self: std::pin::Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<Self::Output> {
        // The user's code also runs in a service's `poll_ready`, and in the destructors of a handler.
        let polled = catch_unwind(AssertUnwindSafe(|| {
            let outcome = task::ready!(self.job.as_mut().map_or(Poll::Pending, |job| job.poll_unpin(cx)));
            self.job = None;
            Poll::Ready(outcome.unwrap_or(Err(RpcError::Cancelled)))
        }));
        polled
            .unwrap_or_else(|panic| Poll::Ready(Err(panicked(panic))))
            .map(|outcome| (self.account, self.id, outcome))
    }
}
