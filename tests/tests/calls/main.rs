//! What calls mean, through the public API and over real transports.

mod abandoned;
mod all_reduce;
mod collectives;
mod executors;
mod failures;
mod joining;
mod lanes;
mod loans;
mod messages;
mod processes;
mod resources;
mod wakes;

/// The error of a call that should have failed with these words.
#[track_caller]
fn assert_fails<T>(outcome: fanfold::Result<T>, words: &str) -> fanfold::Error {
    let error = outcome.err().expect("it should fail");
    assert!(error.to_string().contains(words), "\"{error}\" does not mention {words:?}");
    error
}
