//! A launch of the fused copy in `kernels/copy.h`.

use super::{BLOCK_THREADS, Kernel, Launch, VECTOR_BYTES};

/// As many as fit the 4 KiB of a launch's parameters.
const MAX_COPIES: usize = 128;
const MAX_FAN_OUT: usize = 16;

/// A block moves this much with all its loads in flight at once.
const BLOCK_BYTES: u64 = 4 * VECTOR_BYTES * BLOCK_THREADS as u64;
/// Enough for one copy to fill any GPU several times over.
const MOST_BLOCKS_FOR_A_COPY: u64 = 4096;

/// Copies that run as one kernel, in no order.
#[repr(C)]
pub struct Copies {
    count: u64,
    from: [u64; MAX_COPIES],
    to: [u64; MAX_COPIES],
    len: [u64; MAX_COPIES],
    end: [u32; MAX_COPIES],
}

impl Default for Copies {
    fn default() -> Self {
        Self { count: 0, from: [0; _], to: [0; _], len: [0; _], end: [0; _] }
    }
}

impl Copies {
    /// Whether it must be launched before another is added.
    pub fn is_full(&self) -> bool {
        self.count == MAX_COPIES as u64
    }

    /// Adds a copy. If it has the same source as the one before, that is read once for both.
    pub fn push(&mut self, to: u64, from: u64, len: usize) {
        let (next, len, start) = (self.count as usize, len as u64, self.blocks(0));
        if len == 0 {
            return;
        }
        let fan_out = self.end[..next].iter().rev().take_while(|&&end| end == start).count();
        let joins =
            (1..MAX_FAN_OUT).contains(&fan_out) && (self.from[next - 1], self.len[next - 1]) == (from, len);
        let blocks = if joins { 0 } else { len.div_ceil(BLOCK_BYTES).min(MOST_BLOCKS_FOR_A_COPY) };
        (self.from[next], self.to[next], self.len[next], self.end[next]) =
            (from, to, len, start + blocks as u32);
        self.count += 1;
    }
}

impl Launch for Copies {
    type Parameter = Self;

    fn kernel(&self) -> Kernel {
        Kernel::Copy
    }

    fn blocks(&self, _: u32) -> u32 {
        self.end[..self.count as usize].last().copied().unwrap_or(0)
    }

    fn parameter(&self) -> &Self {
        self
    }
}
