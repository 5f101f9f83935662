//! Helpers that the tests share.

pub mod driver;
pub mod ranks;
