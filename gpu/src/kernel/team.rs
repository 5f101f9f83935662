//! Launches of the kernels that wait for other ranks, which `kernels/round.h` explains.
//!
//! A **team** is the ranks of one host whose GPUs can all reach each other's workspace.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use fanfold_core::{Collective, DataType, Description};

use super::{Kernel, Launch, VECTOR_BYTES};
use crate::Device;

/// The most ranks in a team.
pub const MAX_TEAM: usize = 8;
/// The most thread blocks of one rank that wait. It is about as many as NCCL uses to fill NVLink.
const MAX_BLOCKS: u32 = 24;
const PACKET_TILE_BYTES: u64 = 4 << 10;
const STAGE_BYTES: u64 = 256 << 10;
const WORKSPACE_BYTES: u64 = 4 << 20;

/// Few blocks may wait, so each is large.
pub(super) const TEAM_THREADS: u32 = 512;
/// Four waves, so that the places which waiting blocks hold delay little of the work.
const DIRECT_BLOCKS_PER_MULTIPROCESSOR: u32 = 8;
/// Tiles start on cache lines of their piece.
const TILE_ALIGNMENT: u64 = 128;
/// Less than a packet for every other thread is not worth another block.
const SMALLEST_TILE_BYTES: u64 = 1 << 10;
/// Up to this much in all, sending everybody the whole input costs less than a second round does.
const ONE_PASS_BYTES: u64 = 512 << 10;

/// How many blocks may wait on a GPU at once, over all its teams.
///
/// Each may have a multiprocessor to itself, and a late rank's earlier kernels may need whole ones.
pub(crate) fn waiting_room(multiprocessors: u32) -> u32 {
    multiprocessors - multiprocessors.div_ceil(8)
}

/// A rank's claim to keep some thread blocks waiting. All claims on a GPU can be resident at once, so
/// kernels of different teams cannot keep each other from starting.
pub struct WaitingBlocks {
    device: &'static Device,
    count: u32,
}

impl WaitingBlocks {
    /// How many are unclaimed on `device`.
    pub fn available(device: &Device) -> u32 {
        device.waiting_room.load(Ordering::Relaxed)
    }

    /// What each of `ranks` that share `available` blocks should claim. Most are left for later teams.
    pub fn fair_share(available: u32, ranks: usize) -> u32 {
        (available / (3 * ranks as u32)).clamp(1, MAX_BLOCKS)
    }

    /// Claims `count`, if that many are left.
    pub fn claim(device: &'static Device, count: u32) -> Option<Self> {
        let room = &device.waiting_room;
        room.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |left| left.checked_sub(count)).ok()?;
        Some(Self { device, count })
    }
}

impl Drop for WaitingBlocks {
    fn drop(&mut self) {
        self.device.waiting_room.fetch_add(self.count, Ordering::Relaxed);
    }
}

/// What a rank's host and kernels tell each other. It starts as zeros, in pinned memory.
#[repr(C)]
pub struct Status {
    absent: AtomicU64,
    released: AtomicU64,
    cause: AtomicU64,
    peer: AtomicU64,
    calls: [[AtomicU64; 2]; 2],
}

/// Why a kernel gave up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    /// It waited too long for this rank.
    Timeout(usize),
    /// This rank is absent, or gave up first.
    Abandoned(usize),
    /// This rank made the second call, where the kernel's own made the first.
    Mismatch(usize, [Description; 2]),
}

impl Status {
    /// Ends every wait, now and later, for something that `rank` has not yet posted.
    pub fn stop_waiting_for(&self, rank: usize) {
        self.absent.fetch_or(1 << rank, Ordering::Release);
    }

    /// Ends each [`Hold`] up to this number.
    pub fn release(&self, number: u64) {
        self.released.store(number, Ordering::Release);
    }

    /// Why the first kernel to give up did so.
    pub fn failure(&self) -> Option<Failure> {
        let cause = self.cause.load(Ordering::Acquire);
        let peer = || self.peer.load(Ordering::Relaxed) as usize;
        let call = |side: usize| {
            Description::from_words(self.calls[side].each_ref().map(|word| word.load(Ordering::Relaxed)))
        };
        match cause {
            0 => None,
            1 => Some(Failure::Timeout(peer())),
            2 => Some(Failure::Abandoned(peer())),
            _ => Some(match call(0).zip(call(1)) {
                Some(calls) => Failure::Mismatch(peer(), calls.into()),
                None => Failure::Abandoned(peer()),
            }),
        }
    }
}

/// What all of a rank's calls in a team have in common.
#[derive(Clone, Debug)]
pub struct Team {
    /// This rank.
    pub rank: usize,
    /// Every rank's workspace, of at least [`Self::workspace_bytes`].
    pub workspaces: Vec<u64>,
    /// The address of this rank's [`Status`].
    pub status: u64,
    /// The [`WaitingBlocks`] of each rank.
    pub blocks: u32,
    /// Whether all the ranks are in one process and on one GPU.
    pub is_direct: bool,
    /// How long a kernel waits.
    pub timeout: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
enum Method {
    Packets,
    Staged,
    Direct,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Pass {
    input: u64,
    output: u64,
    input_stride: u64,
    output_stride: u64,
    piece_bytes: u64,
    limit: u64,
    senders: u16,
    receivers: u16,
    reduces: u32,
}

#[doc(hidden)]
#[repr(C)]
pub struct Call {
    description: [u64; 2],
    timeout_ns: u64,
    status: u64,
    rank: u32,
    world: u32,
    op: u32,
    method: Method,
    tile_bytes: u32,
    pass_count: u32,
    workspaces: [u64; MAX_TEAM],
    passes: [Pass; 2],
}

/// One rank's part in a collective of a [`Team`].
pub struct TeamCall {
    dtype: DataType,
    /// For a direct call, the most that are worth having.
    blocks: u64,
    call: Call,
}

fn nanoseconds(timeout: Duration) -> u64 {
    timeout.as_nanos().try_into().unwrap_or(u64::MAX)
}

impl Team {
    /// The size of each rank's workspace.
    pub fn workspace_bytes(blocks: u32, is_direct: bool) -> usize {
        (WORKSPACE_BYTES + if is_direct { 0 } else { 2 * u64::from(blocks) * STAGE_BYTES }) as usize
    }

    /// This rank's kernel for a collective with parts of one length. All ranks choose alike.
    pub fn call(&self, description: &Description, input: u64, output: u64) -> TeamCall {
        let (world, most_blocks) = (self.workspaces.len() as u64, u64::from(self.blocks));
        let whole = self.pass(description, input, output);
        let mut passes = [whole; 2];
        let is_small = whole.piece_bytes.saturating_mul(world - 1) <= ONE_PASS_BYTES;
        let method = match whole.piece_bytes <= most_blocks * PACKET_TILE_BYTES && is_small {
            true => Method::Packets,
            false if self.is_direct => Method::Direct,
            false => Method::Staged,
        };
        // With two ranks, one pass moves no more than two do.
        let in_two =
            method == Method::Staged && description.kind == Collective::AllReduce && world > 2 && !is_small;
        if in_two {
            let piece_bytes = whole.piece_bytes.div_ceil(world).next_multiple_of(TILE_ALIGNMENT);
            let own = output + whole.piece_bytes.min(self.rank as u64 * piece_bytes);
            let part = Pass { piece_bytes, limit: whole.piece_bytes, ..whole };
            passes = [
                Pass { input_stride: piece_bytes, output: own, ..part },
                Pass { input: own, output_stride: piece_bytes, reduces: 0, ..part },
            ];
        }

        let piece_bytes = passes[0].piece_bytes;
        let even = piece_bytes.div_ceil(most_blocks).next_multiple_of(TILE_ALIGNMENT);
        let tile_bytes = even.clamp(SMALLEST_TILE_BYTES, STAGE_BYTES / world.next_power_of_two());
        let blocks = match method {
            Method::Direct => piece_bytes.div_ceil(VECTOR_BYTES * u64::from(TEAM_THREADS)),
            _ => piece_bytes.div_ceil(tile_bytes).min(most_blocks),
        };
        let call = Call {
            description: description.to_words(),
            timeout_ns: nanoseconds(self.timeout),
            status: self.status,
            rank: self.rank as u32,
            world: world as u32,
            op: description.op as u32,
            method,
            tile_bytes: tile_bytes as u32,
            pass_count: 1 + u32::from(in_two),
            workspaces: std::array::from_fn(|rank| self.workspaces.get(rank).copied().unwrap_or(0)),
            passes,
        };
        TeamCall { dtype: description.dtype, blocks, call }
    }

    fn pass(&self, description: &Description, input: u64, output: u64) -> Pass {
        use Collective::{AllGather, AllToAll, Broadcast, Gather, Reduce, ReduceScatter, Scatter};
        let (kind, piece_bytes) = (description.kind, description.count * description.dtype.size() as u64);
        let ranks =
            |only_root| if only_root { 1 << description.root } else { (1 << self.workspaces.len()) - 1 };
        let stride = |has_parts| if has_parts { piece_bytes } else { 0 };
        Pass {
            input,
            output,
            input_stride: stride(matches!(kind, ReduceScatter | AllToAll | Scatter)),
            output_stride: stride(matches!(kind, AllGather | AllToAll | Gather)),
            piece_bytes,
            limit: u64::MAX,
            senders: ranks(matches!(kind, Broadcast | Scatter)),
            receivers: ranks(matches!(kind, Reduce | Gather)),
            reduces: kind.reduces().into(),
        }
    }
}

impl Launch for TeamCall {
    type Parameter = Call;

    fn kernel(&self) -> Kernel {
        Kernel::Team(self.dtype)
    }

    fn blocks(&self, multiprocessors: u32) -> u32 {
        let is_direct = self.call.method == Method::Direct;
        let most = if is_direct { multiprocessors * DIRECT_BLOCKS_PER_MULTIPROCESSOR } else { MAX_BLOCKS };
        self.blocks.clamp(1, most.into()) as u32
    }

    fn parameter(&self) -> &Call {
        &self.call
    }
}

/// Holds a stream back until the host [releases](Status::release) it.
#[repr(C)]
pub struct Hold {
    status: u64,
    number: u64,
    timeout_ns: u64,
}

impl Hold {
    /// After `timeout` it lets go, and the [`Status`] at `status` says so.
    pub fn new(status: u64, number: u64, timeout: Duration) -> Self {
        Self { status, number, timeout_ns: nanoseconds(timeout) }
    }
}

impl Launch for Hold {
    type Parameter = Self;

    fn kernel(&self) -> Kernel {
        Kernel::Hold
    }

    fn blocks(&self, _: u32) -> u32 {
        1
    }

    fn parameter(&self) -> &Self {
        self
    }
}
