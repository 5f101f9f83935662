//! The actors that own a rank's NICs and GPUs, and the pipeline that runs plans on them.

pub mod actor;
mod clock;
pub mod control;
pub mod gpu;
mod nic;
pub mod observe;
pub mod pipeline;
pub mod storage;
