//! Peers and remote calls, through the public API and between real processes.

mod abandoned;
mod buffers;
mod calls;
mod devices;
mod peers;
mod pressure;
mod ranks;
mod service;
mod stage;

/// The error of a call that should have failed with these words.
#[track_caller]
fn assert_fails<T>(outcome: fanfold::Result<T>, words: &str) -> fanfold::Error {
    let error = outcome.err().expect("it should fail");
    assert!(error.to_string().contains(words), "\"{error}\" does not mention {words:?}");
    error
}
