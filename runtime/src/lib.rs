//! Collective communication for async Rust.
