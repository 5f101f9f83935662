//! Windows, on real transports. `FANFOLD_TEST_TRANSPORTS=rdma` runs them on that one instead.

mod abandoned;
mod accesses;
mod devices;
mod grants;
mod models;
mod peers;
mod processes;

use std::ops::Range;

use fanfold::{
    Builder, Communicator, Encryption, Error, Grant, HostBuffer, Remote, Result, Window, WindowError,
};
use fanfold_tests::ranks::TIMEOUT;

type Host<T> = Window<HostBuffer<T>>;

/// The transports to test. `tls` is TCP with encryption.
fn transports() -> Vec<String> {
    let chosen = std::env::var("FANFOLD_TEST_TRANSPORTS").unwrap_or("shm,tcp,tls".into());
    chosen.split(',').map(|transport| transport.trim().to_lowercase()).collect()
}

fn builder(transport: &str) -> Builder {
    println!("{transport}");
    let builder = Communicator::builder().timeout(TIMEOUT);
    match transport {
        "tls" => builder.transports("tcp").encryption(Encryption::Always),
        _ => builder.transports(transport),
    }
}

/// A world on each transport. Its rank 0 is the owner, and is never polled unless a test says so.
fn worlds(size: usize) -> impl Iterator<Item = Vec<Communicator>> {
    transports().into_iter().map(move |transport| builder(&transport).local(size).wait().unwrap())
}

/// Rank `holder`'s way to a grant of rank 0's.
fn hold<T: fanfold::Element>(comms: &[Communicator], holder: usize, grant: &Grant<T>) -> Remote<T> {
    comms[holder].open(&comms[0].ticket(grant, holder).unwrap()).wait().unwrap()
}

/// A window whose elements are their positions.
fn counting(len: usize) -> Host<u32> {
    Window::new(HostBuffer::from_slice(&count(0..len)).unwrap()).unwrap()
}

fn count(range: Range<usize>) -> Vec<u32> {
    range.map(|value| value as u32).collect()
}

#[track_caller]
fn refusal<T>(outcome: Result<T>) -> WindowError {
    match outcome.map(drop) {
        Err(Error::Window(refusal)) => refusal,
        other => panic!("expected a window to refuse, got {other:?}"),
    }
}
