//! Reduction of several ranks' values into one.
//!
//! [`reference`](mod@reference) defines the result, and a [`Kernel`] computes the same bits with
//! vector instructions. A kernel is a few **steps**, each one pass over two sources, which works on
//! a **tile** of values at a time. Steps are written once, as plain Rust on arrays, and compiled for
//! each [`InstructionSet`]. Two ranks need one step; anything else is a tree of them.

mod format;
mod isa;
mod kernel;
mod operator;
pub mod reference;
mod step;
mod table;
mod tile;
mod tree;

pub use isa::InstructionSet;
pub use kernel::{Kernel, Source};
