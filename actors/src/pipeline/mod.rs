//! The pipeline: runs a call's plan, chunk by chunk, in the caller's own `poll`.
//!
//! A [`Node`] is one rank's end of a communicator. A call takes a ticket in its [`Lane`] when it is
//! made. Each poll then takes the NIC actors' turns and advances the call as far as it can. The call
//! owns its progress and its memory; the actors own the links and whatever has been set aside.

mod call;
mod core_sharing;
mod cursor;
mod desk;
mod device;
mod halves;
mod lane;
mod layout;
mod lockstep;
mod manner;
mod mapped;
mod node;
mod program;
pub mod reach;
mod receive;
mod reservation;
mod run;
mod send;
mod sprint;
mod stepper;
mod ticket;
mod turns;
mod upkeep;
mod wait;

pub use self::call::{Call, Job, Memory, Recipe};
pub use self::desk::*;
pub use self::device::{DeviceBuffers, Inbox};
pub use self::lane::Lane;
pub use self::layout::{Blocks, Shape};
pub use self::node::{Node, Setup, Wiring};
pub use self::program::Program;
pub use self::receive::{Destination, Receive};
pub use self::reservation::Reservation;
pub use self::send::Transmit;
pub(crate) use self::turns::{PortId, Turns};
pub use crate::clock::Clock;
pub use crate::nic::{LaneId, Realm};
