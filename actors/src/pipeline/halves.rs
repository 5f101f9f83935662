//! A large message from one host buffer to another is copied by both ranks, half each.
//!
//! One core cannot draw on another's cache as fast as two can work on both. The receiver reads the
//! first half from the sender's buffer as usual, and names its destination. The sender writes the second
//! half there, says so, and still sends that half's frames: a receive that was cancelled meanwhile
//! leaves them for the next one, and otherwise they are skipped.

use fanfold_core::View;

use super::stepper::QUOTA_BYTES;
use crate::nic::{Kind, Port, Seat};

/// Below this, the round trip that names the destination takes longer than the copy it saves.
pub const LEAST_BYTES: usize = 64 << 10;

/// Set in the first word of a message's label if its sender can write half.
pub const OFFERED: u64 = 1 << 8;

/// Where the second half starts: on a cache line, and so between elements.
#[inline]
pub fn middle(bytes: usize) -> usize {
    (bytes / 2).next_multiple_of(64)
}

/// The sender's progress with the second half, whose frames wait until this is over.
#[derive(Default)]
pub struct Placing {
    bytes: usize,
}

impl Placing {
    /// Returns how many bytes it wrote, or `None` once it is over.
    pub fn advance(&mut self, port: &mut Port, seat: Seat, message: View<'_>) -> Option<usize> {
        let middle = middle(message.len());
        if port.channels[seat].out.destination.is_none() {
            port.read_notices();
        }
        let out = &port.channels[seat].out;
        let (Some(destination), true) = (out.destination, port.is_open(seat)) else {
            // A receiver that has got through the first half without a word has no use for help.
            return (out.sent < middle as u64 || !port.is_delivered(seat)).then_some(0);
        };
        port.reach(destination, message.len()).ok()?;
        let start = middle + self.bytes;
        let len = QUOTA_BYTES.min(message.len() - start);
        // SAFETY: the receiver lent its destination until this message's last frame or its withdrawal,
        // neither of which has been sent, and it leaves the second half alone until it has heard.
        unsafe { port.peer_heap()?.view(destination + start as u64, len) }
            .write_part_of(message.len(), message.part(start, len));
        self.bytes += len;
        if start + len < message.len() {
            return Some(len);
        }
        port.say(seat, Kind::Placed, View::EMPTY);
        None
    }
}
