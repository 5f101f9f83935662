//! Proves that a world's plans are well formed, reach their goal and cannot deadlock.

mod flow;
mod form;
mod goal;
mod progress;

pub use goal::{Expected, Goal};

use super::Plan;

/// What is wrong with a set of plans.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("rank {rank}{}: {problem}", .stage.map(|stage| format!(", stage {stage}")).unwrap_or_default())]
#[non_exhaustive]
pub struct Flaw {
    /// The rank whose plan is at fault.
    pub rank: usize,
    /// The index of the stage at fault, if a single one is.
    pub stage: Option<usize>,
    /// What is wrong.
    pub problem: String,
}

impl Flaw {
    fn in_plan(rank: usize, problem: String) -> Self {
        Self { rank, stage: None, problem }
    }

    fn in_stage(rank: usize, stage: usize, problem: String) -> Self {
        Self { rank, stage: Some(stage), problem }
    }
}

/// Returns the formatted problem unless the condition holds.
macro_rules! require {
    ($condition:expr, $($problem:tt)+) => {
        if !$condition {
            return Err(format!($($problem)+));
        }
    };
}
use require;

/// Checks the plans of all ranks, given in rank order, by running them on symbols.
///
/// Plans that pass keep every rule on [`Plan`], stay inside their buffers, read nothing unwritten,
/// combine each contribution once and in the promised order, round once, leave what `goal` expects
/// in the outputs, and cannot deadlock.
///
/// # Errors
///
/// The first flaw found. No plan, however malformed, causes a panic.
pub fn check(plans: &[Plan], goal: &Goal<'_>) -> Result<(), Flaw> {
    form::check(plans, goal)?;
    flow::check(plans, goal)?;
    progress::check(plans, goal)
}
