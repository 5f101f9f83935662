//! The actors that own a rank's NICs and GPUs, and the pipeline that runs plans on them.

pub mod actor;
pub mod control;
pub mod gpu;
mod nic;
pub mod pipeline;
