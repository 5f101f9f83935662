//! Collective communication for async Rust.

#[allow(dead_code, unused_imports)]
mod join;

pub use join::Builder;
