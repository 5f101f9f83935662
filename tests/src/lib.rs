//! Helpers that the tests share.

#[cfg(doctest)]
mod book;
pub mod driver;
pub mod files;
pub mod held;
pub mod hosts;
pub mod model;
pub mod polling;
pub mod processes;
pub mod ranks;
pub mod rerun;
pub mod script;
pub mod trials;
pub mod values;
