//! One rail of a link. Each frame is one write, whose immediate value says where it has landed.

use std::sync::Arc;

use parking_lot::Mutex;

use super::outbox::Sent;
use super::ring::{self, LINE_BYTES, MOST_FRAMES, PREFIX_BYTES, Ring};
use crate::rdma::pair::{Pair, Purpose};
use crate::rdma::pairing::Track;
use crate::rdma::queue::{Operation, RECEIVE_BATCH, Request};
use crate::rdma::verbs::Region;
use crate::rdma::verbs::sys::ibv_sge;

/// A receive for each unconsumed frame, one for the credit that each of this end's may earn, those that
/// wait to be replaced, and some for the credits that follow a failure. So none is ever missing.
pub const FRAMES: Purpose = Purpose::Frames { receives: 2 * MOST_FRAMES + 2 * RECEIVE_BATCH };

/// In an immediate value, the other bits count lines and wrap.
const CREDIT_BIT: u32 = 1 << 31;

/// What an immediate value says.
pub enum Notice {
    /// A frame has landed at this position, give or take whole rings.
    Frame(u64),
    /// The frames before this position have been consumed.
    Credit(u64),
}

fn lines(position: u64) -> u32 {
    (position / LINE_BYTES as u64) as u32 & !CREDIT_BIT
}

impl Notice {
    /// `credited` is the position of the last credit.
    #[inline]
    pub fn read(value: u32, credited: u64) -> Self {
        let bytes = |lines: u32| u64::from(lines & !CREDIT_BIT) * LINE_BYTES as u64;
        match value & CREDIT_BIT {
            0 => Self::Frame(bytes(value)),
            _ => Self::Credit(credited + bytes(value.wrapping_sub(lines(credited)))),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum State {
    Up,
    /// This end has closed it, and does not know yet which of its frames arrived.
    Closed,
    /// Those that did not have been sent again.
    Replaced,
}

/// Its fields are dropped in this order, so the card has let go of the rings before they are unmapped.
pub struct Rail {
    pub pair: Pair,
    /// The other end of the peer's [gate](crate::rdma::remote).
    pub accessed: Option<Pair>,
    pub outgoing: (Region, Arc<Ring>),
    pub incoming: (Region, Arc<Ring>),
    pub track: Track,
    pub remote_name: String,
    /// The address and key of the peer's incoming ring.
    pub target: (u64, u32),
    pub state: State,
    /// Counts of frames.
    pub sent: u64,
    pub received: u64,
    /// As of the last look at the card, plus what has been added since.
    pub unconfirmed_bytes: usize,
    /// Requests that will share a doorbell.
    pub batch: Vec<Request>,
}

impl Rail {
    #[inline]
    pub fn is_up(&self) -> bool {
        self.state == State::Up
    }

    /// Adds a frame to the batch, and returns its number on this rail. `lent` is its payload's registration.
    #[inline]
    pub fn add_frame(&mut self, frame: &Sent, lent: Option<(Arc<Region>, u64)>) -> u64 {
        let (offset, (region, ring)) = (ring::offset(frame.position) as u64, &self.outgoing);
        let (bytes, payload) = (PREFIX_BYTES + frame.len, frame.len as u32);
        let lent =
            lent.map(|(region, addr)| (ibv_sge { addr, length: payload, lkey: region.local_key }, region));
        let (second, lent) = lent.unzip();
        let second = second.unwrap_or_default();
        let first = ibv_sge {
            addr: ring.address() + offset,
            length: bytes as u32 - second.length,
            lkey: region.local_key,
        };
        self.batch.push(Request {
            operation: Operation::WriteAndTell(lines(frame.position)),
            pieces: [first, second],
            remote_address: self.target.0.wrapping_add(offset),
            remote_key: self.target.1,
            region: lent,
            is_awaited: false,
        });
        self.unconfirmed_bytes += bytes;
        self.sent += 1;
        self.sent - 1
    }

    pub fn add_credit(&mut self, position: u64) {
        self.batch.push(Request::empty(Operation::WriteAndTell(CREDIT_BIT | lines(position)), false));
    }

    #[inline]
    pub fn submit(&mut self) {
        if !self.batch.is_empty() {
            // SAFETY: the pair goes before the ring, and a frame stays as it is until the peer has consumed
            // it. If the card reads it after that, it is for a duplicate, which the peer's card discards.
            unsafe { self.pair.submit(self.batch.drain(..)) };
        }
    }
}

/// Two ports that carry a link's traffic.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RdmaRail {
    /// This rank's, such as `mlx5_0`.
    pub local: String,
    /// The peer's.
    pub remote: String,
    /// Why it is no longer used.
    pub failure: Option<String>,
}

/// The present state of a link's rails, best first.
pub type RailWatch = Arc<Mutex<Vec<RdmaRail>>>;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_credit_is_read_right_where_its_count_wraps_and_an_old_one_lies_far_ahead() {
        let wrap = (LINE_BYTES as u64) << 31;
        let read = |position, credited| match Notice::read(CREDIT_BIT | lines(position), credited) {
            Notice::Credit(position) => position,
            Notice::Frame(_) => panic!("it is a credit"),
        };
        assert_eq!(read(3 * wrap + 640, 3 * wrap - 64), 3 * wrap + 640);
        assert_eq!(read(640, 704), wrap + 640);
    }
}
