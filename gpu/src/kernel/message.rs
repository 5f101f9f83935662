//! A launch of the kernel in `kernels/message.h`.

use fanfold_core::{Collective, DataType, Description};

use super::team::{Call, Method, Pass, STAGE_BYTES, tile_bytes};
use super::{Kernel, Launch, Team};

/// One rank's end of a message.
#[derive(Clone, Copy, Debug)]
pub struct Message {
    /// The rank that sends it.
    pub from: usize,
    /// The rank that receives it.
    pub to: usize,
    /// The type of its elements.
    pub dtype: DataType,
    /// How many it has.
    pub count: usize,
    /// Where this rank has them.
    pub address: u64,
}

impl Message {
    /// What its two ends must agree on.
    pub fn description(&self) -> Description {
        let mut description = Description::new(Collective::Broadcast, self.dtype, self.count);
        description.root = self.from as u32;
        description
    }
}

/// A send and a receive of one rank of a [`Team`], which do not wait for each other.
#[repr(C)]
pub struct Messages {
    calls: [Call; 2],
    blocks: [u32; 2],
}

impl Team {
    /// This rank's kernel for a send, a receive, or both.
    pub fn messages(&self, send: Option<Message>, receive: Option<Message>) -> Messages {
        let mut messages = Messages { calls: Default::default(), blocks: [0; 2] };
        // Neither end knows whether the other has a second message, so each leaves room for one.
        let most_blocks = u64::from(self.blocks / 2);
        for (side, message) in [send, receive].into_iter().enumerate() {
            let Some(message @ Message { from, to, dtype, count, address }) = message else { continue };
            let (piece_bytes, senders, receivers) = ((count * dtype.size()) as u64, 1 << from, 1 << to);
            let [input, output] = if side == 0 { [address, 0] } else { [0, address] };
            let pass =
                Pass { input, output, piece_bytes, limit: u64::MAX, senders, receivers, ..Pass::default() };
            let tile_bytes = tile_bytes(piece_bytes, most_blocks, STAGE_BYTES / 2);
            messages.calls[side] =
                self.parameter(&message.description(), Method::Staged, tile_bytes, &[pass]);
            messages.blocks[side] = piece_bytes.div_ceil(tile_bytes).clamp(1, most_blocks) as u32;
        }
        messages
    }
}

impl Launch for Messages {
    type Parameter = Self;

    fn kernel(&self) -> Kernel {
        Kernel::Message
    }

    fn blocks(&self, _: u32) -> u32 {
        self.blocks.iter().sum()
    }

    fn parameter(&self) -> &Self {
        self
    }
}
