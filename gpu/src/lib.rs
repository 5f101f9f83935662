//! GPU devices and their kernels.
//!
//! NVIDIA's driver is loaded at run time and the kernels are embedded, so building needs no toolkit.
//! The feature `hip` adds AMD GPUs. Only `driver` and `kernels/platform.h` tell the two apart.

pub mod cufile;
pub mod cupti;
mod device;
mod driver;
mod interop;
pub mod kernel;
mod library;
mod memory;
mod stream;

pub use device::Device;
pub use memory::{Access, Exported, FreesPaused, Kind, Memory, Segment, process_id};
pub use stream::{Event, Priority, Stream};
