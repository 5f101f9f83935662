//! Links that move frames between two ranks.
//!
//! A **frame** is a fixed [`Header`], which links do not interpret, and a payload. A [`Link`] delivers
//! frames in order and never blocks. Chunking, flow control and matching are the pipeline's business.

mod bell;
mod link;
mod loopback;
mod parting;
pub mod rdma;
mod reachability;
mod shm;
#[cfg(feature = "sim")]
pub mod sim;
mod splice;
mod tcp;
mod tls;
mod unforked;

pub use bell::{Bell, Ringer};
pub use link::{Header, Interest, Link, MOST_LENT_BYTES, SharedHeap};
pub use loopback::LoopLink;
pub use shm::ShmLink;
pub use tcp::TcpLink;
pub use tls::{Side, TlsKey, TlsStream};
pub use unforked::Unforked;
