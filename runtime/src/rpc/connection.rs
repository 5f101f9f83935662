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
use fanfold_actors::pipeline::{Desk, Letterbox};
use fanfold_core::{Error, Result, RpcError};
use futures::future::{self, AbortHandle, Abortable, BoxFuture};
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::runtime::Handle;
use tokio::sync::Semaphore;

use super::MAX_CALLS;
use super::job::{Context, Job, REPLY_BUDGET_BYTES, panicked};
use super::lender::Lender;
use super::letter::{self, Malformed, Opening, Outbox, Reply, Request, WINDOW_BYTES, argument_lane};
use super::parcel::{Incoming, shortened};
use super::party::Party;
use super::router::Route;
use crate::{Communicator, Gpu, Peer};

/// How long a server with one busy caller keeps its thread. On a runtime of several threads each yield
/// wakes another, which costs more than a call.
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

/// What the calls of one client share.
pub struct Caller {
    pub party: Party,
    pub shared: Arc<Shared>,
    pub letterbox: Arc<Letterbox>,
    pub outbox: Mutex<Outbox>,
    pub lender: Lender,
    pub reply_budget: Semaphore,
}

impl Caller {
    pub fn not_moved(&self, cause: Error) -> RpcError {
        RpcError::Transfer(shortened(self.party.blame(cause).to_string()))
    }
}

/// A caller, and its calls in progress. It has the place of its correspondent on the desk.
struct Account {
    caller: Arc<Caller>,
    calls: FxHashMap<u64, Controls>,
    has_gone: bool,
}

/// The hold that the connection has on a call.
struct Controls {
    cancel: AbortHandle,
    window: Option<Arc<Semaphore>>,
    span: Arc<Span>,
    method: &'static str,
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
        poll_fn(|cx| self.poll(cx)).await
    }

    fn poll(&mut self, cx: &mut task::Context<'_>) -> Poll<Result<()>> {
        self.set_awake(true);
        self.is_stopping |= self.stop.take_if(|stop| stop.poll_unpin(cx).is_ready()).is_some();
        let mut started = None;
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
            if !(has_news && may_spin) || started.get_or_insert_with(Instant::now).elapsed() > STINT {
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
                self.accounts.push(self.open_account(index));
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
            }
        }
    }

    fn open_account(&self, index: usize) -> Account {
        let (rank, letterbox) = (self.desk.correspondents[index].peer, Arc::new(self.desk.letterbox(index)));
        let caller = Caller {
            party: Party { comm: self.comm.clone(), rank, peer: self.peer.clone() },
            shared: self.shared.clone(),
            outbox: Outbox::new(letterbox.clone()).into(),
            letterbox,
            lender: Lender::new(self.comm.node().runtime()),
            reply_budget: Semaphore::new(REPLY_BUDGET_BYTES),
        };
        Account { caller: caller.into(), calls: FxHashMap::default(), has_gone: false }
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
        calls.insert(id, Controls { cancel, window, span, method: route.name });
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

impl Account {
    /// Closes the books on a call whose job has been dropped.
    fn finish(&mut self, id: u64, outcome: Result<(), RpcError>) {
        let Some(Controls { cancel, window, span, method }) = self.calls.remove(&id) else { return };
        window.inspect(|window| window.close());
        if let Some(mut span) = Arc::into_inner(span).filter(|span| span.is_live() && !cancel.is_aborted()) {
            span.end(outcome.clone().err().map(|cause| self.caller.party.failure(method, cause)).as_ref());
        }
        if let Err(cause) = outcome {
            if cause == RpcError::Stopped {
                cancel.abort();
            }
            self.caller.letterbox.discard(argument_lane(id));
            self.caller.outbox.lock().say(&Reply::End { id, failure: Some(cause) });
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
