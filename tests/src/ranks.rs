//! Worlds whose ranks are threads of the test, linked by real transports.

use std::time::Duration;

use fanfold::Communicator;

/// Long enough for a loaded machine, and short enough that a hang is reported as one.
pub const TIMEOUT: Duration = Duration::from_secs(60);

/// The transports that a test should pass on.
pub const TRANSPORTS: [&str; 2] = ["shm", "tcp"];

/// All the ranks of a new world.
pub fn world(size: usize, transport: &str) -> Vec<Communicator> {
    Communicator::builder().transports(transport).timeout(TIMEOUT).local(size).wait().unwrap()
}

/// Runs `rank` for each communicator, on a thread and a runtime of its own, and returns the results.
pub fn each<R: Send>(comms: Vec<Communicator>, rank: impl AsyncFn(Communicator) -> R + Sync) -> Vec<R> {
    let run = |comm| {
        tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(rank(comm))
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> = comms.into_iter().map(|comm| scope.spawn(|| run(comm))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// Runs `rank` in a world of each size on each transport.
pub fn in_worlds(sizes: impl IntoIterator<Item = usize>, rank: impl AsyncFn(Communicator) + Sync) {
    for size in sizes {
        for transport in TRANSPORTS {
            each(world(size, transport), &rank);
        }
    }
}
