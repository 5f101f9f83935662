//! Links over InfiniBand and RoCE v2, and one-sided access beside them.
//!
//! A **card** is a port of an RDMA device, and a **rail** joins one of each rank's. Two ranks
//! [`negotiate`] their rails over the TCP connection that they have authenticated. That connection stays
//! part of the [`RdmaLink`]: it shows that the peer lives, and takes over when no rail is left.

mod alarm;
mod card;
mod link;
mod memory;
mod nearness;
mod pair;
mod pairing;
mod queue;
mod remote;
mod stall;
mod survey;
mod verbs;

use std::io;

pub(crate) use self::card::is_sending;
pub use self::link::{RailWatch, Rails, RdmaLink, RdmaRail, Terms, negotiate};
pub use self::memory::{DeviceMemory, Exposure, Key, Memory};
pub use self::queue::Traffic;
pub use self::remote::{Direction, Remote, Span, Transfer};
pub use self::survey::{RdmaDevice, rdma_devices};

/// Four cards already carry more than one core can feed, and each pins the link's rings again.
const MOST_RAILS: usize = 4;

/// The name of each card that this process has opened, and what it has posted there.
pub fn traffic() -> Vec<(&'static str, Traffic)> {
    card::Card::opened().iter().filter_map(|card| Some((card.name(), card.turn()?.traffic()))).collect()
}

fn random<const BYTES: usize>() -> io::Result<[u8; BYTES]> {
    let mut bytes = [0; BYTES];
    // A request of up to 256 bytes is never cut short.
    rustix::io::retry_on_intr(|| {
        rustix::rand::getrandom(&mut bytes[..], rustix::rand::GetRandomFlags::empty())
    })?;
    Ok(bytes)
}
