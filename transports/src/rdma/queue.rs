//! What a card's actor keeps for one queue pair: its requests, and who waits for them.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::sync::Arc;
use std::task::Waker;

use smallvec::SmallVec;

use super::alarm::Alarm;
use super::stall::{MOST_STALLED_SECONDS, Stall};
use super::verbs::sys::*;
use super::verbs::{self, QueuePair, Region};

/// The requests that a card has at once. More wait their turn here.
pub const SEND_DEPTH: usize = 128;
/// An unsignalled request keeps its place until a later one completes, so this must be below the depth.
const MOST_UNSIGNALLED: usize = SEND_DEPTH / 4;
/// A batch ends with a signalled request if so many bytes would otherwise stay unconfirmed.
pub const UNSIGNALLED_BYTES: usize = 16 << 10;
/// Used receives are replaced so many at a time.
pub const RECEIVE_BATCH: usize = 16;

/// In a request's id, the upper half is its queue's, and the lower its number or this.
const RECEIVE: u32 = u32::MAX;
const NUMBER_MASK: u64 = (RECEIVE >> 1) as u64;

/// What a request does at the remote address.
#[derive(Clone, Copy)]
pub enum Operation {
    Write,
    /// A write that then hands this value to the other end, using up one of its receives.
    WriteAndTell(u32),
    Read,
}

pub struct Request {
    pub operation: Operation,
    /// The local memory. Empty pieces come last.
    pub pieces: [ibv_sge; 2],
    pub remote_address: u64,
    pub remote_key: u32,
    /// The registration of a piece that is not the link's own, which may also be a GPU's memory.
    pub region: Option<Arc<Region>>,
    /// Someone waits for this very request.
    pub is_awaited: bool,
}

impl Request {
    /// One that moves no bytes, and so needs no key.
    pub fn empty(operation: Operation, is_awaited: bool) -> Self {
        Self { operation, pieces: <_>::default(), remote_address: 0, remote_key: 0, region: None, is_awaited }
    }

    fn bytes(&self) -> usize {
        self.pieces.iter().map(|piece| piece.length as usize).sum()
    }
}

/// Why a queue pair has ended.
#[derive(Clone, Debug)]
pub struct Failure {
    pub cause: String,
    /// The other end did not answer, as opposed to refusing.
    pub is_silence: bool,
}

impl From<io::Error> for Failure {
    fn from(cause: io::Error) -> Self {
        Self { cause: cause.to_string(), is_silence: false }
    }
}

/// What has been posted on a card since this process opened it.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Traffic {
    /// The bytes written and read.
    pub bytes: u64,
    /// The requests on send queues.
    pub work_requests: u64,
    /// The calls that posted them.
    pub doorbells: u64,
}

pub struct Queue {
    id: u32,
    /// Dropped before the requests, and the memory that they hold.
    pub pair: Option<Arc<QueuePair>>,
    pub is_connected: bool,
    /// Those that are unfinished, of which the card has the first `posted`.
    requests: VecDeque<Request>,
    posted: usize,
    pub finished: u64,
    pub unfinished_bytes: usize,
    stall: Stall,
    unsignalled: usize,
    unsignalled_bytes: usize,
    /// The values that the other end has told, in order.
    pub told: Vec<u32>,
    used_receives: usize,
    pub failure: Option<Failure>,
    pub alarm: Option<Arc<Alarm>>,
    /// By the count of finished requests that each waits for.
    pub waiters: BTreeMap<u64, Waker>,
}

impl Queue {
    /// `receives` is a multiple of [`RECEIVE_BATCH`].
    pub fn new(id: u32, pair: QueuePair, receives: usize) -> io::Result<Self> {
        (0..receives / RECEIVE_BATCH).try_for_each(|_| pair.receive::<RECEIVE_BATCH>(receive_id(id)))?;
        Ok(Self {
            id,
            pair: Some(Arc::new(pair)),
            is_connected: false,
            requests: VecDeque::new(),
            posted: 0,
            finished: 0,
            unfinished_bytes: 0,
            stall: Stall::default(),
            unsignalled: 0,
            unsignalled_bytes: 0,
            told: Vec::new(),
            used_receives: 0,
            failure: None,
            alarm: None,
            waiters: BTreeMap::new(),
        })
    }

    /// The queue that a completion is for.
    pub fn id_in(completion: &ibv_wc) -> u32 {
        (completion.wr_id >> 32) as u32
    }

    /// Returns what [`Self::finished`] will be once these have finished.
    ///
    /// # Safety
    /// The card must be free to use their memory until then, or until the queue pair is gone.
    pub unsafe fn push(&mut self, requests: impl IntoIterator<Item = Request>) -> u64 {
        if self.pair.is_none() {
            return u64::MAX;
        }
        self.requests
            .extend(requests.into_iter().inspect(|request| self.unfinished_bytes += request.bytes()));
        self.finished + self.requests.len() as u64
    }

    /// Whether the peer's card is not known to have some frames. After a failure that holds until the link
    /// has sent them again, and taken its alarm away.
    pub fn has_unconfirmed_frames(&self) -> bool {
        self.alarm.is_some() && (self.failure.is_some() || !self.requests.is_empty())
    }

    /// Sees to it that a completion follows the last request.
    pub fn await_last(&mut self) {
        if self.requests.back().is_some_and(|last| !last.is_awaited) {
            self.requests.push_back(Request::empty(Operation::Write, true));
        }
    }

    /// Called once a second. Fails the queue if its card has stalled.
    pub fn check_progress(&mut self) {
        let seconds = self.stall.check(self.finished, self.posted > 0);
        if seconds > MOST_STALLED_SECONDS {
            let cause = format!("its card has finished no request in {MOST_STALLED_SECONDS} s");
            self.failure.get_or_insert(Failure { cause, is_silence: true });
        } else if seconds > 0 {
            self.await_last();
        }
    }

    /// Gives the card all that it has room for, in one batch.
    #[inline]
    pub fn post(&mut self, traffic: &mut Traffic) {
        if self.posted < self.requests.len().min(SEND_DEPTH) && self.is_connected && self.failure.is_none() {
            self.post_batch(traffic);
        }
    }

    fn post_batch(&mut self, traffic: &mut Traffic) {
        let Some(pair) = &self.pair else { return };
        let (mut batch, end) = (SmallVec::<[ibv_send_wr; 2]>::new(), self.requests.len().min(SEND_DEPTH));
        batch.reserve(end - self.posted);
        for (index, request) in (self.posted..).zip(self.requests.range(self.posted..end)) {
            let bytes = request.bytes();
            traffic.bytes += bytes as u64;
            (self.unsignalled, self.unsignalled_bytes) =
                (self.unsignalled + 1, self.unsignalled_bytes + bytes);
            let mut send_flags = 0;
            if request.is_awaited
                || self.unsignalled == MOST_UNSIGNALLED
                || index + 1 == end && self.unsignalled_bytes >= UNSIGNALLED_BYTES
            {
                (send_flags, self.unsignalled, self.unsignalled_bytes) = (IBV_SEND_SIGNALED, 0, 0);
            }
            // The processor copies an inline piece, which it cannot do from a GPU.
            if request.region.is_none() && (1..=pair.inline_bytes).contains(&bytes) {
                send_flags |= IBV_SEND_INLINE;
            }
            let (opcode, value) = match request.operation {
                Operation::Write => (IBV_WR_RDMA_WRITE, 0),
                Operation::WriteAndTell(value) => (IBV_WR_RDMA_WRITE_WITH_IMM, value),
                Operation::Read => (IBV_WR_RDMA_READ, 0),
            };
            batch.push(ibv_send_wr {
                wr_id: u64::from(self.id) << 32 | (self.finished + index as u64) & NUMBER_MASK,
                sg_list: request.pieces.as_ptr(),
                // Some cards take a length of 0 to mean 2 GiB.
                num_sge: request.pieces.iter().filter(|piece| piece.length > 0).count() as _,
                opcode,
                send_flags,
                imm_data: value.to_be(),
                remote_addr: request.remote_address,
                rkey: request.remote_key,
                ..<_>::default()
            });
        }
        self.posted = end;
        traffic.work_requests += batch.len() as u64;
        traffic.doorbells += 1;
        // SAFETY: the lists are in `requests`, and whoever pushed those vouched for their memory.
        self.failure = unsafe { pair.send(&mut batch) }.err().map(Failure::from);
    }

    /// Takes one of the queue's completions, and adds those to `woken` whose wait it ends.
    pub fn complete(&mut self, completion: &ibv_wc, woken: &mut Vec<Waker>) {
        if completion.status != IBV_WC_SUCCESS {
            self.failure.get_or_insert_with(|| Failure {
                cause: verbs::describe(completion.status).unwrap_or_default(),
                is_silence: completion.status == IBV_WC_RETRY_EXC_ERR,
            });
        } else if completion.wr_id as u32 == RECEIVE {
            self.told.push(u32::from_be(completion.imm_data));
            self.replace_receive();
            self.alarm.iter().for_each(|alarm| alarm.ring());
        } else {
            // Requests finish in order, so this also stands for the unsignalled ones before it.
            let count = (completion.wr_id.wrapping_sub(self.finished) & NUMBER_MASK) as usize + 1;
            let count = count.min(self.posted);
            self.unfinished_bytes -=
                self.requests.drain(..count).map(|request| request.bytes()).sum::<usize>();
            (self.posted, self.finished) = (self.posted - count, self.finished + count as u64);
            while let Some(waiter) = self.waiters.first_entry().filter(|first| *first.key() <= self.finished)
            {
                woken.push(waiter.remove());
            }
            self.alarm.iter().for_each(|alarm| alarm.ring_for_room());
        }
    }

    fn replace_receive(&mut self) {
        self.used_receives = (self.used_receives + 1) % RECEIVE_BATCH;
        if let Some(pair) = self.pair.as_ref().filter(|_| self.used_receives == 0 && self.failure.is_none()) {
            self.failure = pair.receive::<RECEIVE_BATCH>(receive_id(self.id)).err().map(Failure::from);
        }
    }

    /// Destroys the queue pair, and only then lets go of its requests.
    pub fn destroy(&mut self, woken: &mut Vec<Waker>) {
        self.pair = None;
        self.requests.clear();
        (self.posted, self.unfinished_bytes) = (0, 0);
        woken.extend(std::mem::take(&mut self.waiters).into_values());
        self.alarm.iter().for_each(|alarm| alarm.ring());
    }
}

fn receive_id(queue: u32) -> u64 {
    u64::from(queue) << 32 | u64::from(RECEIVE)
}
