//! Tests that pause, break or inspect the stand-in's GPUs.

mod memory;
mod ordering;
mod streams;
