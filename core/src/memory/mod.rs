//! Host memory that peers on the same host can map.
//!
//! Each process has one **heap**: a sparse memfd that it hands to a peer when their link opens. From
//! then on an offset is enough to name any buffer. A memfd has no name and does not count against
//! `/dev/shm`, and the kernel frees it with its last user, however that process ends.

mod allocation;
mod borrowed;
mod cache;
mod gate;
mod heap;
mod lease;
mod mapping;
mod owned;

use std::sync::atomic::{AtomicU32, AtomicU64, fence};

pub use allocation::Loan;
pub use borrowed::{Borrowed, BorrowedMut, Buffers, Side};
pub(crate) use cache::copy_around_cache;
pub use cache::{Piece, copy_pieces_around_cache, prefetch_to_write};
pub use gate::{Gate, Pass};
pub use heap::{Warmth, attached, heap_file};
pub use lease::{Deed, Lease, LenderHeap, Snapshot};
pub use mapping::{MappedFile, sealed_file};
pub use owned::HostBytes;
