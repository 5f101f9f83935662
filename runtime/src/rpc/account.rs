//! What a server keeps for one caller.

use std::sync::Arc;
use std::time::Instant;

use fanfold_actors::observe::Span;
use fanfold_actors::pipeline::Letterbox;
use fanfold_core::{Error, RpcError};
use futures::future::AbortHandle;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::sync::Semaphore;

use super::budget::Budgets;
use super::connection::Shared;
use super::lender::Lender;
use super::letter::{Outbox, Reply, argument_lane};
use super::parcel::shortened;
use super::party::Party;

/// What the calls of one client share.
pub struct Caller {
    pub party: Party,
    pub shared: Arc<Shared>,
    pub letterbox: Arc<Letterbox>,
    pub outbox: Mutex<Outbox>,
    pub lender: Lender,
    budgets: Mutex<FxHashMap<&'static str, Budgets>>,
}

impl Caller {
    pub fn budgets(&self, method: &'static str) -> Budgets {
        self.budgets.lock().entry(method).or_default().clone()
    }

    pub fn not_moved(&self, cause: Error) -> RpcError {
        RpcError::Transfer(shortened(self.party.blame(cause).to_string()))
    }
}

/// A caller, and its calls in progress. It has the place of its correspondent on the desk.
pub struct Account {
    pub caller: Arc<Caller>,
    pub calls: FxHashMap<u64, Controls>,
    pub has_gone: bool,
}

/// The hold that the connection has on a call.
pub struct Controls {
    pub cancel: AbortHandle,
    pub deadline: Option<Instant>,
    pub window: Option<Arc<Semaphore>>,
    pub span: Arc<Span>,
    pub method: &'static str,
}

impl Account {
    pub fn open(party: Party, shared: Arc<Shared>, letterbox: Arc<Letterbox>) -> Self {
        let (lender, budgets) = (Lender::new(party.comm.node().runtime()), Mutex::default());
        let outbox = Outbox::new(letterbox.clone()).into();
        let caller = Caller { party, shared, letterbox, outbox, lender, budgets };
        Self { caller: caller.into(), calls: FxHashMap::default(), has_gone: false }
    }

    /// Cancels the calls whose deadline has passed, as a caller that has stopped cannot. Returns the next.
    pub fn expire(&self, now: Instant) -> Option<Instant> {
        let is_overdue = |call: &&Controls| call.deadline.is_some_and(|deadline| deadline <= now);
        self.calls.values().filter(is_overdue).for_each(|call| call.cancel.abort());
        self.calls.values().filter_map(|call| call.deadline).filter(|&deadline| deadline > now).min()
    }

    /// Closes the books on a call whose job has been dropped.
    pub fn finish(&mut self, id: u64, outcome: Result<(), RpcError>) {
        let Some(Controls { cancel, window, span, method, .. }) = self.calls.remove(&id) else { return };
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
