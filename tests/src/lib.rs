//! Helpers that the tests share.

pub mod driver;
pub mod hosts;
pub mod processes;
pub mod ranks;
pub mod script;
