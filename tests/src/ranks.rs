//! Worlds whose ranks are threads or tasks of the test, linked by real transports.

use std::net::Ipv4Addr;
use std::sync::LazyLock;
use std::time::Duration;

use fanfold::{Builder, Communicator};
use futures::future::{join_all, try_join_all};
use tokio::net::TcpSocket;

/// Long enough for a loaded machine, and short enough that a hang is reported as one.
pub const TIMEOUT: Duration = Duration::from_secs(60);

/// The transports that every machine has.
pub const TRANSPORTS: [&str; 2] = ["shm", "tcp"];

/// The transports that a test should pass on: those, or the list in `FANFOLD_TEST_TRANSPORTS`.
pub fn transports() -> Vec<&'static str> {
    static CHOSEN: LazyLock<Option<String>> = LazyLock::new(|| std::env::var("FANFOLD_TEST_TRANSPORTS").ok());
    CHOSEN.as_ref().map_or(TRANSPORTS.into(), |list| list.split(',').collect())
}

/// The last of the [`transports`], which is the one between hosts.
pub fn network() -> &'static str {
    transports().pop().unwrap()
}

/// A loopback port to meet at, reserved as a launcher does it.
pub struct Rendezvous(TcpSocket);

impl Rendezvous {
    /// Reserves a free port.
    pub fn reserve() -> Self {
        let socket = TcpSocket::new_v4().unwrap();
        socket.set_reuseaddr(true).unwrap();
        socket.bind((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
        Self(socket)
    }

    /// The setting that names it.
    pub fn address(&self) -> String {
        format!("tcp://{}", self.0.local_addr().unwrap())
    }

    /// The settings of one rank that meets here.
    pub fn rank(&self, rank: usize, world: usize) -> Builder {
        let builder = Communicator::builder().rank(rank).world_size(world).rendezvous(self.address());
        builder.secret("the tests' secret").transports("shm,tcp").timeout(TIMEOUT)
    }
}

/// All the ranks of a new world, on one transport or else `mixed`: its lower half then shares memory,
/// while each other rank is a host of its own.
pub fn world(size: usize, placement: &str) -> Vec<Communicator> {
    if placement != "mixed" {
        return Communicator::builder().transports(placement).timeout(TIMEOUT).local(size).wait().unwrap();
    }
    let rendezvous = Rendezvous::reserve();
    let allowed = |rank| format!("{}{}", if 2 * rank < size { "shm," } else { "" }, network());
    let join = |rank| rendezvous.rank(rank, size).transports(allowed(rank));
    run(try_join_all((0..size).map(|rank| join(rank).connect()))).unwrap()
}

/// A world of each size in each placement that differs at that size. A failed test's output shows which.
pub fn worlds(sizes: impl IntoIterator<Item = usize>) -> impl Iterator<Item = Vec<Communicator>> {
    sizes.into_iter().flat_map(|size| {
        transports().into_iter().take(size).chain((size > 2).then_some("mixed")).map(move |placement| {
            println!("{size} ranks, {placement}");
            world(size, placement)
        })
    })
}

/// Runs `work` on a runtime of its own. It gives up before any call would time out and look again, so
/// a lost wake-up fails the test.
pub fn run<R>(work: impl Future<Output = R>) -> R {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
        tokio::select! {
            biased;
            () = tokio::time::sleep(TIMEOUT - Duration::from_secs(5)) => panic!("it hangs"),
            result = work => result,
        }
    })
}

/// Runs `rank` for each communicator, on a thread and a runtime of its own, and returns the results.
pub fn each<R: Send>(comms: Vec<Communicator>, rank: impl AsyncFn(Communicator) -> R + Sync) -> Vec<R> {
    std::thread::scope(|scope| {
        let threads: Vec<_> = comms.into_iter().map(|comm| scope.spawn(|| run(rank(comm)))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// Like [`each`], with all ranks joined on this thread.
pub fn together<R>(comms: &[Communicator], rank: impl AsyncFn(&Communicator) -> R) -> Vec<R> {
    run(join_all(comms.iter().map(|comm| rank(comm))))
}

/// Runs `rank` in each of the [`worlds`].
pub fn in_worlds(sizes: impl IntoIterator<Item = usize>, rank: impl AsyncFn(Communicator) + Sync) {
    for comms in worlds(sizes) {
        each(comms, &rank);
    }
}

/// Each rank's handle to the lane `id`.
pub fn lanes(comms: &[Communicator], id: u64) -> Vec<Communicator> {
    comms.iter().map(|comm| comm.lane(id)).collect()
}

/// Asserts that a small all-reduce among `comms` gives the right sum.
#[track_caller]
pub fn assert_works(comms: &[Communicator]) {
    let sums = together(comms, async |comm| {
        let mut one = [1];
        comm.all_reduce(&mut one).await.map(|()| one[0])
    });
    assert_eq!(sums, vec![Ok(comms.len() as u32); comms.len()]);
}
