//! The storage actor, which moves bytes between files and host or device memory.
//!
//! A call cuts its work into **pieces** of at most one chunk, and keeps a window of them with the
//! actor. A piece owns all the memory that it touches: a staging chunk, or a loan of a buffer. A
//! borrowed slice is copied to or from chunks by the call itself, inside its `poll`, and what is in
//! the page cache is read there directly.

mod cache;
mod cut;
mod device;
mod disk;
mod file;
mod held;
mod piece;
mod place;
mod route;
mod runs;
mod staging;
mod thread;
mod transfer;

pub use self::file::{Access, OpenFile, file_error};
pub use self::place::Place;
pub use self::route::{Choice, Route};
pub use self::runs::Runs;
pub use self::thread::{blocking, uring_refusal};
pub use self::transfer::{Span, read, write};

/// What direct I/O aligns offsets, lengths and addresses to. No common disk has larger sectors.
const BLOCK_BYTES: usize = 4096;
/// A huge page, so a chunk is one segment for the disk. It is also the most that the page cache keeps
/// as one unit, so a write of whole chunks shares no cached unit with its neighbours.
const CHUNK_BYTES: usize = 2 << 20;
/// Up to here, a copy from the page cache is quicker than waking another thread.
const SMALL_BYTES: usize = 64 << 10;
