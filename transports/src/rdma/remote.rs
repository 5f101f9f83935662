//! Reading and writing what a peer has exposed, beside the link's frames and without its owner's turn.
//!
//! Each rail has a **gate**: a queue pair for this end's accesses alone. It is made when first needed,
//! and again after a refused access has ended it. The link tells the peer, which connects the other end.

use std::any::Any;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};
use std::{fmt, io};

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::MOST_RAILS;
use super::card::Card;
use super::memory::{Key, Memory};
use super::pair::{Pair, Purpose};
use super::pairing::Track;
use super::queue::{Failure, Operation, Request};
use super::verbs::sys::ibv_sge;
use super::verbs::{Address, Region};
use crate::Ringer;

/// A long span is cut into these, and the rails take turns after so many bytes.
const STRIPE_BYTES: usize = 512 << 10;
/// How long a transfer is polled before it sleeps: several round trips, and about what waking costs.
const PATIENCE: Duration = Duration::from_micros(50);

/// Which way a transfer goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// To the peer's memory.
    Write,
    /// From it.
    Read,
}

/// One run of bytes of a transfer.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    /// Its position in the local [`Memory`].
    pub local: u64,
    /// Its offset in the exposed range.
    pub remote: u64,
    /// Its length in bytes.
    pub len: usize,
}

/// The way to the memory that a link's peer has exposed.
#[derive(Clone)]
pub struct Remote(Arc<Gates>);

struct Gates {
    /// By rail.
    gates: Mutex<Vec<Gate>>,
    ringer: Ringer,
}

struct Gate {
    /// `None` once it is shut for good.
    track: Option<Track>,
    pair: Option<Arc<Pair>>,
    is_announced: bool,
}

/// A rail's part of a transfer.
struct Part {
    pair: Arc<Pair>,
    region: Arc<Region>,
    remote_key: u32,
    requests: Vec<Request>,
}

impl Remote {
    pub(super) fn new(tracks: impl Iterator<Item = Track>, ringer: Ringer) -> Self {
        let gates = tracks.map(|track| Gate { track: Some(track), pair: None, is_announced: true }).collect();
        Self(Arc::new(Gates { gates: Mutex::new(gates), ringer }))
    }

    /// Starts to move `spans` between `memory` and the range of `key`. They may land in any order.
    ///
    /// # Safety
    /// Until the transfer has ended, `keep` must hold the local bytes allocated and free for the cards to
    /// read, or with [`Direction::Read`] to write. It is dropped only then, whatever becomes of the future.
    pub unsafe fn transfer(
        &self,
        direction: Direction,
        memory: &Memory,
        key: &Key,
        spans: impl IntoIterator<Item = Span>,
        keep: impl Any + Send + Sync,
    ) -> Transfer {
        let keep = Some(Waker::from(Arc::new(Keep(keep))));
        let mut transfer = Transfer { awaited: Vec::new(), failure: None, keep, started: Instant::now() };
        let parts = self.parts(memory, key).and_then(|parts| share(parts, direction, memory, key, spans));
        for Part { pair, mut requests, .. } in parts.unwrap_or_else(|cause| {
            transfer.failure = Some(cause.into());
            Vec::new()
        }) {
            let read_back = requests.last().filter(|_| direction == Direction::Write);
            requests.extend(read_back.map(|write| reading_back(write, pair.card)));
            let Some(last) = requests.last_mut() else { continue };
            last.is_awaited = true;
            // SAFETY: the spans lie inside `memory`, which `keep` holds until these have ended.
            let count = unsafe { pair.submit(requests) };
            transfer.awaited.push((pair, count));
        }
        transfer
    }

    /// One for each of the best rails that reach the key's range.
    fn parts(&self, memory: &Memory, key: &Key) -> io::Result<Vec<Part>> {
        let mut gates = self.0.gates.lock();
        gates.iter_mut().for_each(Gate::drop_failed_pair);
        let rank =
            |track: &Track| key.on(track.remote_card).map(|_| (memory.distance(track.card), track.tier));
        let best = gates.iter().filter_map(|gate| rank(gate.track.as_ref()?)).min();
        let best = best.ok_or_else(|| io::Error::other("no rail reaches that memory"))?;
        let is_best = |(_, track): &(usize, Track)| rank(track) == Some(best);
        let tracks = gates.iter().enumerate().filter_map(|(rail, gate)| Some((rail, gate.track?)));
        let tracks: SmallVec<[_; MOST_RAILS]> = tracks.filter(is_best).collect();
        // Pinning a large buffer takes long, and the link's actor needs the gates whenever its bell rings.
        drop(gates);
        let part = |(rail, track): (usize, Track)| {
            let (region, remote_key) = (memory.region(track.card)?, key.on(track.remote_card).unwrap_or(0));
            Ok(Part { pair: self.pair(rail)?, region, remote_key, requests: Vec::new() })
        };
        tracks.into_iter().map(part).collect()
    }

    /// A rail's gate, which is made if it has none.
    fn pair(&self, rail: usize) -> io::Result<Arc<Pair>> {
        let gate = &mut self.0.gates.lock()[rail];
        if let Some(pair) = &gate.pair {
            return Ok(pair.clone());
        }
        let track = gate.track.ok_or_else(|| io::Error::other("its rail has ended"))?;
        let pair = Arc::new(Pair::new(track.card, Purpose::Accessing)?);
        gate.is_announced = false;
        self.0.ringer.ring();
        Ok(gate.pair.insert(pair).clone())
    }

    /// The rails and addresses of the queue pairs that the peer has yet to hear of.
    pub(super) fn take_unannounced(&self) -> Vec<(usize, Address)> {
        let take = |(rail, gate): (usize, &mut Gate)| {
            let is_new = !std::mem::replace(&mut gate.is_announced, true);
            Some((rail, gate.pair.as_ref().filter(|_| is_new)?.address))
        };
        self.0.gates.lock().iter_mut().enumerate().filter_map(take).collect()
    }

    /// Takes the peer's answer about the queue pair `ours`.
    pub(super) fn connect(&self, rail: usize, ours: Address, theirs: Option<Address>) {
        let gates = self.0.gates.lock();
        let Some(Gate { track: Some(track), pair: Some(pair), .. }) = gates.get(rail) else { return };
        let (route, pair) = (track.route, pair.clone());
        drop(gates);
        if pair.address == ours && theirs.is_none_or(|theirs| pair.connect(&route, theirs).is_err()) {
            self.shut(rail);
        }
    }

    pub(super) fn check_progress(&self) {
        self.0.gates.lock().iter().filter_map(|gate| gate.pair.as_deref()).for_each(Pair::check_progress);
    }

    /// Fails the transfers on a rail, and keeps later ones off it.
    pub(super) fn shut(&self, rail: usize) {
        let pair = self.0.gates.lock().get_mut(rail).and_then(|gate| {
            gate.track = None;
            gate.pair.take()
        });
        pair.inspect(|pair| pair.close("its rail has ended"));
    }
}

impl Gate {
    fn drop_failed_pair(&mut self) {
        if let Some(failure) = self.pair.as_ref().and_then(|pair| pair.failure()) {
            self.pair = None;
            self.track.take_if(|_| failure.is_silence);
        }
    }
}

/// A card acknowledges a write while it may still be on the bus, where news that comes by another card, or
/// to other memory than a GPU's, can overtake it. A read is answered only after the writes before it.
fn reading_back(write: &Request, card: &Card) -> Request {
    let (sink, addr) = card.sink.clone();
    Request {
        operation: Operation::Read,
        pieces: [ibv_sge { addr, length: 1, lkey: sink.local_key }, ibv_sge::default()],
        region: Some(sink),
        ..*write
    }
}

/// Deals the spans out as requests.
fn share(
    mut parts: Vec<Part>,
    direction: Direction,
    memory: &Memory,
    key: &Key,
    spans: impl IntoIterator<Item = Span>,
) -> io::Result<Vec<Part>> {
    let operation = if direction == Direction::Write { Operation::Write } else { Operation::Read };
    let (count, mut dealt) = (parts.len(), 0);
    for Span { local, remote, len } in spans {
        let fits = remote.checked_add(len as u64).is_some_and(|end| end <= key.len);
        let address = memory.address(local, len).filter(|_| fits);
        let address = address.ok_or_else(|| io::Error::other("a span lies outside its memory"))?;
        for offset in (0..len).step_by(STRIPE_BYTES) {
            let (part, length) = (&mut parts[dealt / STRIPE_BYTES % count], STRIPE_BYTES.min(len - offset));
            let piece =
                ibv_sge { addr: address + offset as u64, length: length as u32, lkey: part.region.local_key };
            part.requests.push(Request {
                operation,
                pieces: [piece, ibv_sge::default()],
                remote_address: key.address.wrapping_add(remote + offset as u64),
                remote_key: part.remote_key,
                region: Some(part.region.clone()),
                is_awaited: false,
            });
            dealt += length;
        }
    }
    Ok(parts)
}

impl fmt::Debug for Remote {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Remote").finish_non_exhaustive()
    }
}

/// Holds a value for as long as a card has it as a waker.
struct Keep<T>(T);

impl<T> Wake for Keep<T> {
    fn wake(self: Arc<Self>) {}
}

/// Resolves once the cards are done with a transfer. After an error, any part of it may have been done.
///
/// # Cancel safety
/// If it is dropped the transfer goes on, and what it keeps is dropped at the end of that.
#[must_use = "only the future says when the data is in place"]
pub struct Transfer {
    /// Each pair's count of requests with the last of these.
    awaited: Vec<(Arc<Pair>, u64)>,
    failure: Option<Failure>,
    keep: Option<Waker>,
    started: Instant,
}

impl Future for Transfer {
    type Output = io::Result<()>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Self { awaited, failure, keep, started } = self.get_mut();
        let sleeper = (started.elapsed() >= PATIENCE).then(|| cx.waker());
        awaited.retain(|(pair, count)| {
            let polled = pair.poll_finished(*count, sleeper);
            polled.map(|outcome| *failure = failure.take().or(outcome.err())).is_pending()
        });
        if awaited.is_empty() {
            *keep = None;
            return Poll::Ready(
                failure.as_ref().map_or(Ok(()), |failure| Err(io::Error::other(&*failure.cause))),
            );
        }
        if sleeper.is_none() {
            cx.waker().wake_by_ref();
        }
        Poll::Pending
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        self.awaited.iter().for_each(|(pair, count)| _ = pair.poll_finished(*count, self.keep.as_ref()));
    }
}

impl fmt::Debug for Transfer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transfer").field("rails", &self.awaited.len()).finish_non_exhaustive()
    }
}
