//! GPU devices and their kernels.
//!
//! The driver is loaded at run time and the kernels are embedded, so building needs no toolkit.

mod cuda;
pub mod cufile;
pub mod cupti;
pub mod kernel;

pub use cuda::{Device, Event, Memory, Stream};
