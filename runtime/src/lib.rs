//! Collective communication for async Rust.

mod device;
#[allow(dead_code, unused_imports)]
mod join;

pub use device::{DeviceBuffer, DeviceRange, DeviceRangeMut, Gpu};
pub use join::Builder;
