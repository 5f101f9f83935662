//! A handle to one of a card's queue pairs.

use std::io;
use std::sync::Arc;
use std::task::{Poll, Waker};

use super::alarm::Alarm;
use super::card::{Card, Turn};
use super::queue::{Failure, Queue, Request, SEND_DEPTH};
use super::verbs::sys::{IBV_ACCESS_REMOTE_READ, IBV_ACCESS_REMOTE_WRITE};
use super::verbs::{Address, QueuePair, Route};

/// What a queue pair is for. A refused access ends both ends, so accesses never share one with frames.
#[derive(Clone, Copy)]
pub enum Purpose {
    /// A link's frames, with so many receives.
    Frames { receives: usize },
    /// This end's accesses to the peer's windows.
    Accessing,
    /// The peer's to this end's.
    Accessed,
}

/// Dropping it destroys the queue pair.
pub struct Pair {
    pub card: &'static Card,
    id: u32,
    completions: usize,
    pub address: Address,
}

impl Pair {
    pub fn new(card: &'static Card, purpose: Purpose) -> io::Result<Self> {
        let (sends, receives, access) = match purpose {
            Purpose::Frames { receives } => (SEND_DEPTH, receives, IBV_ACCESS_REMOTE_WRITE),
            Purpose::Accessing => (SEND_DEPTH, 0, 0),
            Purpose::Accessed => (0, 0, IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ),
        };
        let pair =
            QueuePair::new(&card.domain, &card.completions, card.port.number, [sends, receives], access)?;
        // When a pair fails, its unsignalled requests complete too.
        let (address, completions) = (pair.address, sends + receives);
        let id = card.turn().ok_or_else(forked)?.add(completions, |id| Queue::new(id, pair, receives))?;
        Ok(Self { card, id, completions, address })
    }

    #[inline]
    fn in_turn<T>(&self, work: impl FnOnce(&mut Turn<'_>, u32) -> T) -> Option<T> {
        self.card.turn().map(|mut turn| work(&mut turn, self.id))
    }

    /// Connects it, which may block for a second, and posts what has waited for that.
    pub fn connect(&self, route: &Route, remote: Address) -> io::Result<()> {
        let pair = self.in_turn(|turn, id| turn.queue(id).pair.clone()).flatten();
        pair.ok_or(io::ErrorKind::NotConnected)?.connect(route, remote)?;
        self.in_turn(|turn, id| {
            turn.queue(id).is_connected = true;
            turn.post(id);
        });
        Ok(())
    }

    pub fn set_alarm(&self, alarm: Option<Arc<Alarm>>) {
        self.in_turn(|turn, id| turn.queue(id).alarm = alarm);
    }

    /// Posts the requests, and returns the count to [wait for](Self::poll_finished).
    ///
    /// # Safety
    /// The card must be free to use their memory until then, or until the pair is closed or dropped.
    #[inline]
    pub unsafe fn submit(&self, requests: impl IntoIterator<Item = Request>) -> u64 {
        let count = self.in_turn(|turn, id| {
            // SAFETY: the caller's conditions.
            let count = unsafe { turn.queue(id).push(requests) };
            turn.post(id);
            count
        });
        count.unwrap_or(u64::MAX)
    }

    /// Polls the card, and adds to `told` what the other end has. Returns the bytes of unfinished requests.
    #[inline]
    pub fn look(&self, told: &mut Vec<u32>, attends: bool) -> Result<usize, Failure> {
        let look = |turn: &mut Turn<'_>, id| {
            turn.poll(attends);
            let queue = turn.queue(id);
            told.append(&mut queue.told);
            queue.failure.clone().map_or(Ok(queue.unfinished_bytes), Err)
        };
        self.in_turn(look).unwrap_or_else(|| Err(forked().into()))
    }

    /// Has the card ring the alarm even if nobody polls it.
    pub fn arm(&self) {
        self.in_turn(|turn, _| {
            turn.arm();
            turn.poll(false);
        });
    }

    /// Ready once `count` requests have finished, or the card has let go of them. Then `waker` is woken.
    pub fn poll_finished(&self, count: u64, waker: Option<&Waker>) -> Poll<Result<(), Failure>> {
        let mut replaced = None;
        let poll = |turn: &mut Turn<'_>, id| {
            if waker.is_some() {
                turn.arm();
            }
            turn.poll(waker.is_none());
            let queue = turn.queue(id);
            match &queue.failure {
                _ if queue.finished >= count => Poll::Ready(Ok(())),
                Some(failure) => Poll::Ready(Err(failure.clone())),
                None => {
                    replaced = waker.and_then(|waker| queue.waiters.insert(count, waker.clone()));
                    Poll::Pending
                }
            }
        };
        self.in_turn(poll).unwrap_or_else(|| Poll::Ready(Err(forked().into())))
    }

    /// See [`Queue::check_progress`].
    pub fn check_progress(&self) {
        self.in_turn(|turn, id| {
            turn.poll(false);
            turn.queue(id).check_progress();
            turn.post(id);
        });
    }

    pub fn failure(&self) -> Option<Failure> {
        self.in_turn(|turn, id| turn.queue(id).failure.clone()).flatten()
    }

    /// See [`Turn::close`].
    pub fn close(&self, cause: &str) {
        self.in_turn(|turn, id| turn.close(id, io::Error::other(cause).into()));
    }
}

impl Drop for Pair {
    fn drop(&mut self) {
        self.in_turn(|turn, id| turn.remove(id, self.completions));
    }
}

fn forked() -> io::Error {
    io::Error::other("a forked child cannot use its parent's RDMA devices")
}
