//! The launcher behind `fanfold run`, for programs that start their own ranks.

mod launch;

pub use launch::{Job, MAX_RANKS, is_rank, place};
