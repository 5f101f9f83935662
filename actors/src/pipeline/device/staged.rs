//! Blocks that pass between a GPU and a link through pinned chunks. The peer sees plain bytes.

use std::collections::VecDeque;

use fanfold_core::Result;

use super::launches::{Launches, Mark};
use crate::gpu::{DeviceRegion, GpuActor, PinnedChunk};
use crate::nic::{Payload, Port, Seat};
use crate::pipeline::stepper::QUOTA_BYTES;

#[derive(Default)]
pub struct Staged {
    /// Each block with the work that fills it. One without a chunk is a signal.
    outgoing: VecDeque<(Option<PinnedChunk>, Mark)>,
    /// The bytes of the first that have been sent.
    sent: usize,
    /// The next incoming block, and how many of its bytes have arrived.
    incoming: Option<(PinnedChunk, usize)>,
}

impl Staged {
    pub fn queued(&self) -> usize {
        self.outgoing.len()
    }

    /// Queues a block that the work up to `filled` writes, and no later work.
    pub fn push(&mut self, block: Option<PinnedChunk>, filled: Mark) {
        self.outgoing.push_back((block, filled));
    }

    /// Sends what is ready, and returns how many bytes.
    pub fn pump(&mut self, port: &mut Port, seat: Seat, launches: &Launches) -> usize {
        let mut moved = 0;
        while let Some((block, filled)) = self.outgoing.front_mut()
            && launches.has_passed(*filled)
            && moved < QUOTA_BYTES
        {
            let bytes = block.as_mut().map_or(Payload::signal().bytes, |block| (&*idle_bytes(block)).into());
            let more = port.send(seat, Payload { bytes: bytes.skip(self.sent), heap_offset: None });
            if more == 0 {
                break;
            }
            (self.sent, moved) = (self.sent + more, moved + more);
            if self.sent == bytes.len() {
                self.outgoing.pop_front();
                self.sent = 0;
            }
        }
        moved
    }

    /// Reads on in the next block, of `len` bytes, and returns it once it is whole.
    pub fn fill(
        &mut self,
        (port, seat): (&mut Port, Seat),
        gpu: &GpuActor,
        len: usize,
        moved: &mut usize,
    ) -> Result<Option<DeviceRegion>> {
        let (block, arrived) = match &mut self.incoming {
            Some(incoming) => incoming,
            none => none.insert((gpu.pinned(len)?, 0)),
        };
        while *arrived < len {
            match port.read_into(seat, (&mut idle_bytes(block)[*arrived..]).into(), 0) {
                0 => return Ok(None),
                more => (*arrived, *moved) = (*arrived + more, *moved + more),
            }
        }
        Ok(Some(block.whole()))
    }

    /// Gives up the block that [`Self::fill`] has been reading, with how many bytes of it have arrived.
    pub fn take(&mut self) -> Option<(PinnedChunk, usize)> {
        self.incoming.take()
    }
}

/// Takes the byte that stands for a stage without data.
pub fn take_signal(port: &mut Port, seat: Seat) -> bool {
    port.read_into(seat, (&mut [0u8][..]).into(), 0) == 1
}

/// The bytes of a chunk that the GPU has not been given yet, or has finished with.
pub fn idle_bytes(chunk: &mut PinnedChunk) -> &mut [u8] {
    chunk.bytes_mut().expect("no work on the chunk is left")
}
