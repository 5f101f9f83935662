//! Which path ranks take, and what becomes of their calls when it fails.
//!
//! The ignored tests run one at a time, in the guest of `tests/rdma/run`.

mod choice;
mod collectives;
mod wires;
