//! Helpers that the tests share.

#[cfg(doctest)]
mod book;
pub mod driver;
pub mod files;
pub mod heap;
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

use std::ops::Range;

/// The error of a call that should have failed with these words.
#[track_caller]
pub fn assert_fails<T>(outcome: fanfold::Result<T>, words: &str) -> fanfold::Error {
    let error = outcome.err().expect("it should fail");
    assert!(error.to_string().contains(words), "\"{error}\" does not mention {words:?}");
    error
}

/// The seeds that the environment's `variable` names, or else the `usual` ones.
pub fn seeds(variable: &str, usual: Range<u64>) -> Range<u64> {
    let Ok(range) = std::env::var(variable) else { return usual };
    let ends = range.split_once("..").and_then(|(first, end)| Some(first.parse().ok()?..end.parse().ok()?));
    ends.unwrap_or_else(|| panic!("{variable} is a range, such as 0..100"))
}
