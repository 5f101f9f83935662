//! NVIDIA GPUs, through cudarc's thin `result` and `sys` layers.
//!
//! Its safe layer does not fit: it leaves its context current on the caller's thread, and allocates
//! from the stream-ordered pool, which peer access between contexts does not cover.

mod device;
mod driver;
mod memory;
mod stream;

pub use device::Device;
pub use memory::Memory;
pub use stream::{Event, Stream};
