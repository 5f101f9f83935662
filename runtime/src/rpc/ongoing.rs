//! One call, as its caller goes through it.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::Poll;
use std::time::{Duration, Instant};

use fanfold_actors::observe::{Activity, Span};
use fanfold_core::{Error, Result, RpcError};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::client::{Client, Terms};
use super::exchange::{Slot, Stage};
use super::letter::{MOST_NAME_BYTES, Opening, Request, WINDOW_BYTES, argument_lane, reply_lane};
use super::line::Line;
use super::parcel::{Incoming, Outgoing};
use super::warmth;

/// Dropping it cancels the call, unless that is over.
pub struct Ongoing {
    terms: Arc<Terms>,
    line: Arc<Line>,
    method: &'static str,
    streams: bool,
    /// The timeout, and when it passes.
    deadline: Option<(Duration, Instant)>,
    /// Until it has been sent.
    argument: Option<Outgoing>,
    /// Once it has entered the exchange.
    id: Option<u64>,
    /// What has been taken of a stream's window, and not yet given back.
    taken_bytes: u32,
    span: Span,
}

impl Ongoing {
    pub fn begin(
        client: &Client,
        method: &'static str,
        streams: bool,
        argument: &impl Serialize,
    ) -> Result<Self> {
        if method.len() > MOST_NAME_BYTES {
            let len = method.len();
            let problem = format!("a method's name of {len} bytes is over the limit of {MOST_NAME_BYTES}");
            return Err(Error::Unsupported { problem });
        }
        let terms = client.0.clone();
        let line = terms.line.clone()?;
        let argument = Outgoing::encode(argument)
            .map_err(|cause| terms.server.failure(method, RpcError::Argument(cause)))?;
        let timeout = terms.timeout.or((!streams).then_some(terms.server.comm.timeout));
        let deadline = timeout.and_then(|timeout| Some((timeout, Instant::now().checked_add(timeout)?)));
        let span = Span::begin(|| {
            terms
                .server
                .activity(Activity::call("rpc_call"))
                .detail(method)
                .bytes(argument.len_bytes())
                .in_trace(terms.trace)
        });
        warmth::note(argument.len_bytes() as u64, &terms.server);
        line.calls.fetch_add(1, Ordering::Relaxed);
        Ok(Self {
            terms,
            line,
            method,
            streams,
            deadline,
            argument: Some(argument),
            id: None,
            taken_bytes: 0,
            span,
        })
    }

    /// The next reply, or `None` after the last.
    pub async fn next<R: DeserializeOwned>(&mut self) -> Result<Option<R>> {
        let next = self.next_parcel().await.and_then(|parcel| {
            let decoded = parcel.map(|parcel| parcel.decode(self.terms.gpu.clone())).transpose();
            decoded.map_err(|cause| self.failure(RpcError::Reply(cause)))
        });
        if !(self.streams && matches!(next, Ok(Some(_)))) {
            self.span.end(next.as_ref().err());
        }
        next
    }

    pub fn unanswered(&self) -> Error {
        self.failure(RpcError::Reply("never came".into()))
    }

    async fn next_parcel(&mut self) -> Result<Option<Incoming>> {
        let id = match self.id {
            Some(id) => id,
            None => self.send().await?,
        };
        let streams = self.streams;
        let next = |slot: &mut Slot| match slot.replies.pop_front() {
            _ if slot.is_overdue => Some(Err(None)),
            Some(parcel) => {
                slot.is_satisfied = !streams && !parcel.has_messages();
                Some(Ok(Some(parcel)))
            }
            None => (slot.stage == Stage::Ended)
                .then(|| slot.failure.clone().map_or(Ok(None), |cause| Err(Some(cause)))),
        };
        let next = self.until(id, next).await?.map_err(|cause| self.failure_or_timeout(cause));
        self.line.lender.sweep();
        let Some(mut parcel) = next? else { return Ok(None) };
        parcel.check(self.terms.limit).map_err(|cause| self.failure(cause))?;
        warmth::note(parcel.len_bytes(), &self.terms.server);
        if parcel.has_messages() {
            Box::pin(self.receive(id, &mut parcel)).await?;
        }
        if streams {
            self.give_credit(id, parcel.cost());
        }
        Ok(Some(parcel))
    }

    /// Waits for room, sends the call, and returns its id.
    async fn send(&mut self) -> Result<u64> {
        let deadline = self.deadline.map(|(_, deadline)| deadline);
        let (id, is_admitted) = self.line.with(|exchange| exchange.enter(deadline));
        self.id = Some(id);
        if !is_admitted {
            self.until(id, |slot| slot.leave_queue().then_some(())).await?;
        }
        let time_left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let Some(mut argument) = self.argument.take().filter(|_| time_left != Some(Duration::ZERO)) else {
            return Err(self.failure_or_timeout(None));
        };
        let label = argument.label(&self.line.letterbox, &self.line.lender);
        let (has_leases, has_messages) = (label.has_leases(), label.has_messages());
        let trace = self.span.context().or(self.terms.trace).or_else(super::job::current_trace);
        let head = Request::Call(Opening {
            id,
            method: self.method,
            streams: self.streams,
            time_left,
            trace,
            label,
        });
        self.line.with(|exchange| {
            let slot = exchange.slot(id);
            (slot.stage, slot.has_messages, slot.is_sending) = (Stage::Sent, has_messages, has_messages);
            exchange.outbox.write(&head, argument.inline(), has_leases);
            if has_messages {
                exchange.flush();
            }
        });
        if has_messages {
            // A server that has answered wants no more of them.
            let is_needless = |slot: &mut Slot| slot.is_overdue || slot.stage == Stage::Ended;
            self.moving(id, Box::pin(argument.send(&self.terms.server, argument_lane(id))), is_needless)
                .await?;
            self.line.with(|exchange| exchange.slot(id).is_sending = false);
        }
        Ok(id)
    }

    async fn receive(&self, id: u64, parcel: &mut Incoming) -> Result<()> {
        // A handler's own failure comes after the whole of every reply before it.
        let is_cut_off = |slot: &mut Slot| {
            slot.is_overdue
                || matches!(
                    slot.failure,
                    Some(RpcError::Stopped | RpcError::Cancelled | RpcError::Transfer(_))
                )
        };
        let receiving = parcel.receive(&self.terms.server, reply_lane(id), self.terms.gpu.as_ref());
        let is_received = self.moving(id, receiving, is_cut_off).await?;
        let failure = self.line.with(|exchange| {
            let slot = exchange.slot(id);
            slot.is_satisfied = is_received && !self.streams;
            slot.failure.clone().filter(|_| !slot.is_overdue)
        });
        if is_received { Ok(()) } else { Err(self.failure_or_timeout(failure)) }
    }

    /// Runs `messages` and returns true, unless `stop` holds first.
    async fn moving(
        &self,
        id: u64,
        messages: impl Future<Output = Result<()>>,
        stop: impl Fn(&mut Slot) -> bool,
    ) -> Result<bool> {
        let mut messages = pin!(messages);
        let moved = poll_fn(|cx| match messages.as_mut().poll(cx) {
            Poll::Ready(moved) => Poll::Ready(moved.map(|()| true)),
            // If the link has ended, the messages say so themselves, or have arrived before that.
            Poll::Pending => match self.line.poll(id, true, cx, |slot| stop(slot).then_some(())) {
                Poll::Ready(Ok(())) => Poll::Ready(Ok(false)),
                _ => Poll::Pending,
            },
        });
        moved.await.map_err(|cause| match self.terms.server.blame(cause) {
            gone @ (Error::PeerGone { .. }
            | Error::Unreachable { .. }
            | Error::Disconnected { .. }
            | Error::Closed) => gone,
            cause => self.failure(RpcError::Transfer(cause.to_string())),
        })
    }

    async fn until<T>(&self, id: u64, mut check: impl FnMut(&mut Slot) -> Option<T>) -> Result<T> {
        poll_fn(|cx| self.line.poll(id, false, cx, &mut check))
            .await
            .map_err(|cause| self.terms.server.blame(cause))
    }

    fn give_credit(&mut self, id: u64, cost: u32) {
        self.taken_bytes += cost;
        // The largest reply costs half the window, so the server can always go on.
        if self.taken_bytes >= WINDOW_BYTES / 2 {
            let bytes = std::mem::take(&mut self.taken_bytes);
            self.line.with(|exchange| {
                exchange.outbox.say(&Request::Credit { id, bytes });
                exchange.flush();
            });
        }
    }

    fn failure(&self, cause: RpcError) -> Error {
        self.terms.server.failure(self.method, cause)
    }

    fn failure_or_timeout(&self, cause: Option<RpcError>) -> Error {
        let after = self.deadline.map_or(Duration::ZERO, |(timeout, _)| timeout);
        // A server cancels only what has passed its deadline, and may see that first.
        self.failure(
            cause.filter(|cause| *cause != RpcError::Cancelled).unwrap_or(RpcError::Timeout { after }),
        )
    }
}

impl Drop for Ongoing {
    fn drop(&mut self) {
        self.line.calls.fetch_sub(1, Ordering::Relaxed);
        // Its unread replies are dropped outside the turn.
        drop(self.id.and_then(|id| self.line.with(|exchange| exchange.leave(id))));
    }
}
