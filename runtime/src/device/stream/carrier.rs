//! Carries the calls of ranks that are not a team through pinned host memory.
//!
//! The stream copies a chunk into a slot, a thread runs the call on it, and the stream copies the
//! result back. With two slots each way, the copies of one chunk overlap the call on the next.
//!
//! The thread never calls the driver. A thread of the application that frees memory may keep the driver
//! to itself until the stream has moved on, and the stream is waiting for this thread.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use bytemuck::{cast_slice, cast_slice_mut};
use fanfold_actors::gpu::{DeviceRegion, GpuActor};
use fanfold_core::{Collective, Description, Element, Error, Result};
use fanfold_gpu::Stream;
use fanfold_gpu::kernel::{Flow, Hold, Message};

use super::courier::{Courier, Expected};
use super::health::Health;
use super::messages::Sequence;
use crate::Communicator;

/// PCIe moves this in about 100 µs, beside which the launches for a chunk cost little.
const SLOT_BYTES: usize = 4 << 20;
/// The least of a part that a chunk holds, in a very large world.
const LEAST_PART_BYTES: usize = 256;
/// A call that is enqueued on an idle stream arrives within this.
const SPIN: Duration = Duration::from_micros(50);
const LONGEST_NAP: Duration = Duration::from_millis(1);

/// Runs a collective on a chunk's input and output.
pub(super) type Carry = fn(&Communicator, &Description, &[u8], &mut [u8]) -> Result<()>;

pub(super) struct Carrier {
    /// Why the ranks are not a team.
    pub reason: String,
    slots: Slots,
    /// The driver's own queue bounds it.
    calls: mpsc::Sender<Task>,
    chunks_enqueued: AtomicU64,
}

/// A collective, or one end of a message.
#[derive(Clone, Copy)]
struct Task {
    call: Description,
    work: Work,
}

#[derive(Clone, Copy)]
enum Work {
    Collective(Carry),
    Send { sequence: Sequence, to: usize, expected: Option<Expected> },
    Receive { sequence: Sequence, from: usize },
}

#[derive(Clone)]
struct Slots {
    health: Arc<Health>,
    /// Two for inputs, and then two for outputs.
    memory: DeviceRegion,
}

/// Some elements of every part of a call.
#[derive(Clone, Copy)]
struct Chunk {
    first: usize,
    count: usize,
    /// How many parts the input and the output have.
    parts: [usize; 2],
    is_full: bool,
}

impl Slots {
    fn bytes(&self) -> usize {
        self.memory.len_bytes() / 4
    }

    /// Where the chunk with this number has its input and its output.
    fn addresses(&self, number: u64) -> [u64; 2] {
        [0, 2].map(|side| self.memory.address() + (side + number % 2) * self.bytes() as u64)
    }

    /// Even a call with no data has one chunk.
    fn chunks(&self, Task { call, work }: &Task) -> impl ExactSizeIterator<Item = Chunk> + use<> {
        let (flow, comm) = (Flow::of(call), &self.health.comm);
        let most_parts = if flow.scatters || flow.gathers { comm.world_size() } else { 1 };
        let (most, total) = (self.bytes() / most_parts / call.dtype.size(), flow.count);
        let parts = match work {
            Work::Collective(_) => flow.parts(comm.rank(), comm.world_size()),
            Work::Send { .. } => [1, 0],
            Work::Receive { .. } => [0, 1],
        };
        (0..total.max(1)).step_by(most).map(move |first| {
            let count = most.min(total - first);
            Chunk { first, count, parts, is_full: count == most }
        })
    }
}

impl Carrier {
    /// Also returns the memory that the stream uses.
    pub fn start(gpu: &GpuActor, health: Arc<Health>, reason: String) -> Result<(Self, Vec<DeviceRegion>)> {
        let bytes = 4 * SLOT_BYTES.max(health.comm.world_size() * LEAST_PART_BYTES);
        let (slots, (calls, queued)) =
            (Slots { health, memory: gpu.pinned(bytes)?.region(0..bytes)? }, mpsc::channel());
        let (memory, theirs) = (vec![slots.memory.clone()], slots.clone());
        let thread = std::thread::Builder::new().name("fanfold-stream".into());
        thread
            .spawn(move || theirs.serve(queued))
            .map_err(|cause| Error::system("start a stream's thread", cause))?;
        Ok((Self { reason, slots, calls, chunks_enqueued: AtomicU64::new(0) }, memory))
    }

    /// # Safety
    /// As for [`Rank::enqueue`](super::rank::Rank::enqueue), and calls must be enqueued one at a time.
    pub unsafe fn enqueue(
        &self,
        stream: &Stream,
        call: Description,
        ends: [u64; 2],
        carry: Carry,
    ) -> Result<()> {
        // SAFETY: the caller answers for it.
        unsafe { self.enqueue_task(stream, Task { call, work: Work::Collective(carry) }, ends) }
    }

    /// # Safety
    /// As for [`Rank::enqueue_messages`](super::rank::Rank::enqueue_messages), and one call at a time.
    pub unsafe fn enqueue_messages(
        &self,
        stream: &Stream,
        sequence: Sequence,
        send: Option<Message>,
        receive: Option<Message>,
    ) -> Result<()> {
        let task = |message: Message, work| Task { call: message.description(), work };
        let receiving = |message: Message| task(message, Work::Receive { sequence, from: message.from });
        let expected = receive.map(|message| Expected {
            from: message.from,
            chunks: self.slots.chunks(&receiving(message)).len(),
        });
        let tasks = [
            send.map(|message| {
                (task(message, Work::Send { sequence, to: message.to, expected }), [message.address, 0])
            }),
            receive.map(|message| (receiving(message), [0, message.address])),
        ];
        // SAFETY: the caller answers for the addresses.
        tasks
            .into_iter()
            .flatten()
            .try_for_each(|(task, ends)| unsafe { self.enqueue_task(stream, task, ends) })
    }

    /// # Safety
    /// As for [`Self::enqueue`].
    unsafe fn enqueue_task(
        &self,
        stream: &Stream,
        task @ Task { call, .. }: Task,
        ends: [u64; 2],
    ) -> Result<()> {
        let (slots, size, chunks) = (&self.slots, call.dtype.size(), self.slots.chunks(&task));
        let first = self.chunks_enqueued.fetch_add(chunks.len() as u64, Ordering::Relaxed);
        // It comes first, since the launches below may block until the stream has made room.
        self.calls.send(task).map_err(|_| Error::Closed)?;

        let copy = |number: u64, chunk: Chunk, side: usize| {
            let is_whole = chunk.count as u64 == call.count;
            let (runs, len) = if is_whole {
                (1, chunk.parts[side] * chunk.count)
            } else {
                (chunk.parts[side], chunk.count)
            };
            (0..runs).filter(|_| len != 0).try_for_each(|part| {
                let slot = slots.addresses(number)[side] + (part * len * size) as u64;
                let buffer = ends[side] + ((part * call.count as usize + chunk.first) * size) as u64;
                let (to, from) = if side == 0 { (slot, buffer) } else { (buffer, slot) };
                // SAFETY: the chunk lies in the caller's buffer and fits the slot, which the holds keep
                // the thread away from.
                unsafe { stream.copy(to, from, len * size) }
            })
        };
        // The thread's own calls time out first, with an error that names the culprit.
        let patience = slots.health.comm.timeout.saturating_mul(3).saturating_add(Duration::from_secs(1));
        let keeps_own = call.kind == Collective::Broadcast
            && call.root as usize == slots.health.comm.rank()
            && ends[0] == ends[1];
        let collect = |(number, chunk): (u64, Chunk), delivered: u64| {
            let hold = Hold::new(&slots.health.status, delivered, number + 1, patience);
            // SAFETY: the result fits the slot, whose size is a multiple of a vector's.
            unsafe {
                stream.launch(&hold.guarding(slots.addresses(number)[1], chunk.parts[1] * chunk.count * size))
            }?;
            if keeps_own { Ok(()) } else { copy(number, chunk, 1) }
        };

        let (is_single, mut previous) = (chunks.len() == 1, None);
        for (number, chunk) in (first..).zip(chunks) {
            copy(number, chunk, 0)?;
            match previous.replace((number, chunk)) {
                Some(previous) => collect(previous, number + 1)?,
                None if is_single => {}
                // SAFETY: it touches only the status.
                None => unsafe { stream.launch(&Hold::new(&slots.health.status, number + 1, 0, patience)) }?,
            }
        }
        previous.map_or(Ok(()), |last| collect(last, last.0 + 1))
    }
}

impl Slots {
    fn serve(self, tasks: mpsc::Receiver<Task>) {
        let (health, mut number) = (&*self.health, 0);
        let mut couriers =
            [Sequence::Messages, Sequence::Parts].map(|sequence| Courier::new(health, sequence));
        let served = tasks.iter().try_for_each(|task @ Task { call, work }| {
            self.chunks(&task).try_for_each(|chunk| {
                self.await_delivery(number)?;
                let [input, output] = self.addresses(number);
                let lens = chunk.parts.map(|parts| parts * chunk.count * call.dtype.size());
                // SAFETY: the stream has filled the one slot and emptied the other, and touches neither
                // again until this chunk is counted as carried.
                let (input, output) = unsafe {
                    (
                        std::slice::from_raw_parts(input as *const u8, lens[0]),
                        std::slice::from_raw_parts_mut(output as *mut u8, lens[1]),
                    )
                };
                let first = (chunk.first == 0).then_some(call);
                match work {
                    Work::Collective(_) if call.kind.is_variable() => compare(&health.comm, call)?,
                    Work::Collective(carry) => {
                        let mut part = call;
                        part.count = chunk.count as u64;
                        carry(&health.comm, &part, input, output)
                            .map_err(|error| as_whole(error, &health.comm, call))?;
                        // Calls of different lengths may start with equal chunks.
                        first.filter(|_| chunk.is_full).map_or(Ok(()), |call| compare(&health.comm, call))?;
                    }
                    Work::Send { sequence, to, expected } => {
                        couriers[sequence as usize].send(to, first, input, expected)?
                    }
                    Work::Receive { sequence, from } => {
                        couriers[sequence as usize].receive(from, first, output)?
                    }
                }
                number += 1;
                health.check().map(|()| health.status.set_carried(number))
            })
        });
        if let Err(error) = served {
            health.fail(error);
            health.status.stop_waiting();
        }
    }

    fn await_delivery(&self, number: u64) -> Result<()> {
        let start = Instant::now();
        while self.health.check().map(|()| self.health.status.delivered() <= number)? {
            match start.elapsed() {
                waited if waited < SPIN => std::thread::yield_now(),
                waited => std::thread::sleep(LONGEST_NAP.min(waited / 16)),
            }
        }
        Ok(())
    }
}

/// Shows this rank's whole call in a mismatch, in place of its first step.
fn as_whole(mut error: Error, comm: &Communicator, call: Description) -> Error {
    if let Error::Mismatch { ranks, calls } = &mut error
        && let Some(own) = ranks.iter().position(|&rank| rank == comm.rank())
    {
        calls[own] = call;
    }
    error
}

fn compare(comm: &Communicator, call: Description) -> Result<()> {
    let calls = comm.all_gather_value(&call).wait().map_err(|error| as_whole(error, comm, call))?;
    let Some(other) = calls.iter().position(|&call| call != calls[0]) else { return Ok(()) };
    Err(Error::Mismatch { ranks: [0, other], calls: [calls[0], calls[other]] })
}

pub(super) fn carry<T: Element>(
    comm: &Communicator,
    call: &Description,
    input: &[u8],
    output: &mut [u8],
) -> Result<()> {
    let (input, output): (&[T], &mut [T]) = (cast_slice(input), cast_slice_mut(output));
    let (root, op) = (call.root as usize, call.op);
    match call.kind {
        Collective::AllReduce => comm.all_reduce_into(input, output).op(op).wait(),
        Collective::Reduce => comm.reduce_into(input, output, root).op(op).wait(),
        Collective::ReduceScatter => comm.reduce_scatter(input, output).op(op).wait(),
        Collective::Broadcast => comm.broadcast_into(input, output, root).wait(),
        Collective::AllGather => comm.all_gather(input, output).wait(),
        Collective::Gather => comm.gather(input, output, root).wait(),
        Collective::Scatter => comm.scatter(input, output, root).wait(),
        Collective::AllToAll => comm.all_to_all(input, output).wait(),
        _ => comm.barrier().wait(),
    }
}
