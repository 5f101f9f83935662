//! Launches of the kernels that wait for other ranks, which `kernels/round.h` explains.
//!
//! A **team** is the ranks of one host whose GPUs can all reach each other's workspace.

use std::time::Duration;

use fanfold_core::{Collective, DataType, Description};

use super::{Kernel, Launch, VECTOR_BYTES, nanoseconds};

/// The most ranks in a team.
pub const MAX_TEAM: usize = 8;
/// The most thread blocks of one rank that wait. It is about as many as NCCL uses to fill NVLink.
pub(super) const MAX_BLOCKS: u32 = 24;
const PACKET_TILE_BYTES: u64 = 4 << 10;
pub(super) const STAGE_BYTES: u64 = 256 << 10;
const WORKSPACE_BYTES: u64 = 4 << 20;

/// Few blocks may wait, so each is large.
pub(super) const TEAM_THREADS: u32 = 512;
/// As many such blocks as the kernels' registers let a multiprocessor hold.
const RESIDENT_BLOCKS: u32 = 2;
/// Every rank's grid of a direct call must pass through the GPU, though only one works. Once they no
/// longer fit together, each thread takes at least this many vectors.
const DIRECT_VECTORS: u64 = 4;
/// Tiles start on cache lines of their piece.
const TILE_ALIGNMENT: u64 = 128;
/// Less than a packet for every other thread is not worth another block.
const SMALLEST_TILE_BYTES: u64 = 1 << 10;
/// Up to this much in all, sending everybody the whole input costs less than a second round does.
const ONE_PASS_BYTES: u64 = 512 << 10;

/// Who sends and receives in a collective.
#[derive(Clone, Copy, Debug)]
pub struct Flow {
    /// The elements in a part. If parts differ in length, the call moves none and only compares descriptions.
    pub count: usize,
    /// Whether an input has a part for each rank.
    pub scatters: bool,
    /// Whether an output has a part from each rank.
    pub gathers: bool,
    /// The only rank with an input, if not all have one.
    pub sender: Option<usize>,
    /// The only rank with an output, if not all have one.
    pub receiver: Option<usize>,
}

impl Flow {
    /// The flow of a call.
    pub fn of(&Description { kind, root, count, .. }: &Description) -> Self {
        use Collective::{AllGather, AllToAll, Broadcast, Gather, Reduce, ReduceScatter, Scatter};
        Self {
            count: if kind.is_variable() { 0 } else { count as usize },
            scatters: matches!(kind, ReduceScatter | AllToAll | Scatter),
            gathers: matches!(kind, AllGather | AllToAll | Gather),
            sender: matches!(kind, Broadcast | Scatter).then_some(root as usize),
            receiver: matches!(kind, Reduce | Gather).then_some(root as usize),
        }
    }

    /// How many parts the input and the output of `rank` have.
    pub fn parts(&self, rank: usize, world: usize) -> [usize; 2] {
        [(self.sender, self.scatters), (self.receiver, self.gathers)].map(|side| match side {
            (Some(only), _) if only != rank => 0,
            (_, true) => world,
            (_, false) => 1,
        })
    }
}

/// What all of a rank's calls in a team have in common.
#[derive(Clone, Debug)]
pub struct Team {
    /// This rank.
    pub rank: usize,
    /// Every rank's workspace, of at least [`Self::workspace_bytes`].
    pub workspaces: Vec<u64>,
    /// The address of this rank's [`Status`](super::Status).
    pub status: u64,
    /// The address of this rank's own [`Self::COUNTERS_BYTES`], which start as zeros.
    pub counters: u64,
    /// The [`WaitingBlocks`](super::WaitingBlocks) of each rank.
    pub blocks: u32,
    /// Whether all the ranks are in one process and on one GPU.
    pub is_direct: bool,
    /// How long a kernel waits.
    pub timeout: Duration,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(u32)]
pub(super) enum Method {
    #[default]
    Packets,
    Staged,
    Direct,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct Pass {
    pub input: u64,
    pub output: u64,
    pub input_stride: u64,
    pub output_stride: u64,
    pub piece_bytes: u64,
    pub limit: u64,
    pub senders: u16,
    pub receivers: u16,
    pub reduces: u32,
}

#[doc(hidden)]
#[derive(Default)]
#[repr(C)]
pub struct Call {
    description: [u64; 2],
    timeout_ns: i64,
    status: u64,
    counters: u64,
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

impl Team {
    /// The size of a rank's counters. If their first byte is not zero, its kernels only spoil their output.
    pub const COUNTERS_BYTES: usize = 1 << 10;

    /// The size of each rank's workspace.
    pub fn workspace_bytes(blocks: u32) -> usize {
        (WORKSPACE_BYTES + 2 * u64::from(blocks) * STAGE_BYTES) as usize
    }

    /// This rank's kernel for a collective. All ranks choose alike.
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
        let tile_bytes = tile_bytes(piece_bytes, most_blocks, STAGE_BYTES / world.next_power_of_two());
        let blocks = match method {
            Method::Direct => piece_bytes.div_ceil(VECTOR_BYTES * u64::from(TEAM_THREADS)),
            _ => piece_bytes.div_ceil(tile_bytes).min(most_blocks),
        };
        let call = self.parameter(description, method, tile_bytes, &passes[..1 + usize::from(in_two)]);
        TeamCall { dtype: description.dtype, blocks, call }
    }

    pub(super) fn parameter(
        &self,
        description: &Description,
        method: Method,
        tile_bytes: u64,
        passes: &[Pass],
    ) -> Call {
        Call {
            description: description.to_words(),
            timeout_ns: nanoseconds(self.timeout),
            status: self.status,
            counters: self.counters,
            rank: self.rank as u32,
            world: self.workspaces.len() as u32,
            op: description.op as u32,
            method,
            tile_bytes: tile_bytes as u32,
            pass_count: passes.len() as u32,
            workspaces: std::array::from_fn(|rank| self.workspaces.get(rank).copied().unwrap_or(0)),
            passes: [passes[0], passes[passes.len() - 1]],
        }
    }

    fn pass(&self, description: &Description, input: u64, output: u64) -> Pass {
        let flow = Flow::of(description);
        let piece_bytes = (flow.count * description.dtype.size()) as u64;
        let ranks = |only: Option<usize>| only.map_or((1 << self.workspaces.len()) - 1, |root| 1 << root);
        let stride = |has_parts| if has_parts { piece_bytes } else { 0 };
        Pass {
            input,
            output,
            input_stride: stride(flow.scatters),
            output_stride: stride(flow.gathers),
            piece_bytes,
            limit: u64::MAX,
            senders: ranks(flow.sender),
            receivers: ranks(flow.receiver),
            reduces: description.kind.reduces().into(),
        }
    }
}

/// How much of a piece each of `blocks` moves in a round, if its stage holds `most`.
pub(super) fn tile_bytes(piece_bytes: u64, blocks: u64, most: u64) -> u64 {
    piece_bytes.div_ceil(blocks).next_multiple_of(TILE_ALIGNMENT).clamp(SMALLEST_TILE_BYTES, most)
}

impl Launch for TeamCall {
    type Parameter = Call;

    fn kernel(&self) -> Kernel {
        Kernel::Team(self.dtype)
    }

    fn blocks(&self, multiprocessors: u32) -> u32 {
        if self.call.method != Method::Direct {
            return self.blocks.max(1) as u32;
        }
        // One wave, beside the blocks in which the other ranks wait.
        let wave = (multiprocessors * RESIDENT_BLOCKS).saturating_sub(self.call.world - 1).max(1);
        let worthwhile = u64::from(wave / self.call.world).max(self.blocks / DIRECT_VECTORS);
        self.blocks.min(worthwhile).clamp(1, wave.into()) as u32
    }

    fn parameter(&self) -> &Call {
        &self.call
    }
}
