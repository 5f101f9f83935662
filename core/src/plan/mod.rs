//! Plans: what one rank does in a collective, as data.
//!
//! A buffer is divided into **blocks**. A **plan** is a list of **stages** on runs of blocks, grouped
//! into **rounds**. It knows no count, element type, transport or device. The pipeline cuts the data
//! into **chunks** and runs the whole plan once for each, with later rounds trailing earlier ones.

mod algorithm;
mod all_gather;
mod all_reduce;
mod all_to_all;
mod barrier;
mod broadcast;
mod builder;
mod butterfly;
mod check;
mod cost;
mod gather;
mod planner;
mod reduce;
mod reduce_scatter;
mod reduction;
mod share;
mod stage;
mod topology;

pub use algorithm::Algorithm;
pub use builder::PlanBuilder;
pub use check::{Expected, Flaw, Goal, check};
pub use planner::Planner;
pub use share::{BLOCK_ALIGNMENT, Share};
pub use stage::{Action, Cut, MAX_OPERANDS, Operand, Place, Plan, Register, Span, Stage};
pub use topology::{Topology, neighbours};
