//! A seeded network in virtual time, for running whole worlds on one thread.
//!
//! Time passes only while every task is idle, so computing is free. Tokio's paused clock counts the
//! milliseconds, which is what deadlines see, and the network counts the nanoseconds within them. The
//! same seed and the same program give the same run.

mod fabric;
mod link;

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::runtime::Builder;
use tokio::sync::{Notify, oneshot};

use self::fabric::{Event, Fabric, Fault, Health};
pub use self::link::SimLink;
use crate::Ringer;

/// Several times the default timeout, so a run that gets this far would never end.
const LONGEST_RUN: Duration = Duration::from_secs(3600);

/// The figures of one kind of link.
#[derive(Clone, Copy, Debug)]
pub struct Path {
    /// How long a byte travels. News of room takes as long to come back.
    pub latency: Duration,
    /// The most that a packet is delayed beyond that, at random. Packets still arrive in order.
    pub jitter: Duration,
    /// What a frame costs its sender, which pays for one frame at a time.
    pub per_message: Duration,
    /// The rate of each direction, for a host's NIC between hosts and for each rank inside one.
    pub bytes_per_second: u64,
    /// Frames leave and arrive in packets of at most this size, and links take turns by the packet.
    pub packet_bytes: usize,
    /// How far a sender may be ahead of its reader. The rest of a frame waits for a flush.
    pub room_bytes: usize,
    /// See [`Link::max_payload`](crate::Link::max_payload).
    pub max_payload: usize,
}

impl Path {
    /// The prices that the planner assumes inside a host, with the sizes of the real link.
    pub const SHARED_MEMORY: Self = Self {
        latency: Duration::from_nanos(250),
        jitter: Duration::ZERO,
        per_message: Duration::from_nanos(50),
        bytes_per_second: 20_000_000_000,
        packet_bytes: 64 << 10,
        room_bytes: 1 << 20,
        max_payload: 64 << 10,
    };

    /// The prices that the planner assumes between hosts, with the sizes of TCP.
    pub const NETWORK: Self = Self {
        latency: Duration::from_micros(15),
        jitter: Duration::ZERO,
        per_message: Duration::from_nanos(2500),
        bytes_per_second: 3_000_000_000,
        packet_bytes: 64 << 10,
        room_bytes: 4 << 20,
        max_payload: 512 << 10,
    };
}

/// What a [`Network`] is made of.
#[derive(Clone, Debug)]
pub struct Layout {
    /// Decides every random delay.
    pub seed: u64,
    /// A number for each rank. Those with equal numbers share a host, and so its NIC.
    pub hosts: Vec<u32>,
    /// The links between ranks of one host.
    pub inside: Path,
    /// The links between hosts.
    pub between: Path,
    /// A longer payload takes its time and room, but arrives as zeroes and needs no memory on the way.
    pub carried_bytes: usize,
}

impl Layout {
    /// Ranks placed on these hosts, with the planner's prices and no random delay.
    pub fn new(hosts: Vec<u32>) -> Self {
        let (inside, between) = (Path::SHARED_MEMORY, Path::NETWORK);
        Self { seed: 0, hosts, inside, between, carried_bytes: usize::MAX }
    }
}

/// A handle to the simulated network. See the [module](self).
#[derive(Clone)]
pub struct Network(Arc<Mutex<Fabric>>);

impl Network {
    /// Runs `main` on a paused runtime of its own, and drops the tasks that are left when it ends.
    ///
    /// # Panics
    ///
    /// If `main` has not ended after an hour of virtual time, or the runtime cannot be made.
    pub fn run<T>(layout: Layout, main: impl AsyncFnOnce(Self) -> T) -> T {
        let idle = Arc::new(Notify::new());
        let parking = idle.clone();
        let runtime = Builder::new_current_thread()
            .enable_all()
            .start_paused(true)
            .on_thread_park(move || parking.notify_waiters())
            .build()
            .expect("the simulator needs a runtime");
        runtime.block_on(async {
            let network = Self(Arc::new(Mutex::new(Fabric::new(layout))));
            tokio::spawn(network.clone().pass_time(idle));
            tokio::time::timeout(LONGEST_RUN, main(network)).await.expect("the simulation hangs")
        })
    }

    async fn pass_time(self, idle: Arc<Notify>) {
        let scheduled = self.0.lock().scheduled.clone();
        loop {
            idle.notified().await;
            let Err(millisecond) = self.0.lock().step() else { continue };
            // Nothing waits for `idle` now, so the runtime moves its clock to the earliest timer.
            match millisecond {
                Some(start) => _ = tokio::time::timeout_at(start, scheduled.notified()).await,
                None => scheduled.notified().await,
            }
        }
    }

    /// The virtual time since the start.
    pub fn now(&self) -> Duration {
        Duration::from_nanos(self.0.lock().now())
    }

    /// Waits to the nanosecond, where tokio's timers round up to a millisecond. Dropping it has no effect.
    pub async fn sleep(&self, duration: Duration) {
        let (wake, woken) = oneshot::channel();
        self.0.lock().after(duration.as_nanos() as u64, Event::Wake(wake));
        let _ = woken.await;
    }

    /// How long it takes to open a link between two ranks: a round trip, with its random delays.
    pub fn handshake(&self, rank: usize, peer: usize) -> Duration {
        let mut fabric = self.0.lock();
        let path = fabric.path(rank, peer);
        Duration::from_nanos(fabric.delay(path) + fabric.delay(path))
    }

    /// The end that `rank` holds of its link to `peer`. Frames wait for an end that is not yet taken.
    ///
    /// # Panics
    ///
    /// If this end has been taken before, or the two ranks are the same.
    pub fn link(&self, rank: usize, peer: usize, ringer: Ringer) -> SimLink {
        SimLink::new(self.0.clone(), rank, peer, ringer)
    }

    /// Runs `work` as part of a rank: not while that is stalled, and to `None` if it is killed.
    /// Dropping it drops `work`, and the rank lives on.
    pub async fn as_rank<T>(&self, rank: usize, work: impl Future<Output = T>) -> Option<T> {
        let (mut work, changed) = (pin!(work), self.0.lock().ranks[rank].changed.clone());
        loop {
            let (change, health) = (changed.notified(), self.0.lock().ranks[rank].health);
            tokio::select! {
                biased;
                () = change, if health != Health::Dead => {}
                output = &mut work, if health == Health::Running => return Some(output),
                else => return None,
            }
        }
    }

    /// Ends a rank's process. Its links hang up after the bytes that it had flushed.
    pub fn kill(&self, rank: usize) {
        self.0.lock().set_health(rank, Health::Dead);
    }

    /// Stops a rank's process. Bytes still travel, but it sends and reads none.
    pub fn stall(&self, rank: usize) {
        self.0.lock().set_health(rank, Health::Stalled);
    }

    /// Lets a stalled rank go on.
    pub fn resume(&self, rank: usize) {
        self.0.lock().set_health(rank, Health::Running);
    }

    /// Loses the link between two ranks, open or not, and all that is on it. Both ends get an error.
    pub fn reset(&self, rank: usize, peer: usize) {
        self.0.lock().set_fault(rank, peer, Fault::Reset);
    }

    /// Cuts the link between two ranks, open or not. Nothing more arrives, and an end finds out
    /// only by checking, after as long a silence as on TCP.
    pub fn cut(&self, rank: usize, peer: usize) {
        let mut fabric = self.0.lock();
        let at = fabric.now();
        fabric.set_fault(rank, peer, Fault::Cut { at });
    }

    /// Whether two ranks are on one host.
    pub fn share_host(&self, rank: usize, peer: usize) -> bool {
        self.0.lock().share_host(rank, peer)
    }

    /// How many links a rank has taken.
    pub fn links(&self, rank: usize) -> usize {
        self.0.lock().ranks[rank].outgoing.len()
    }

    /// The bytes that the busiest host has sent to other hosts, headers included.
    pub fn most_bytes_from_a_host(&self) -> u64 {
        self.0.lock().most_bytes_from_a_host()
    }

    /// How often a link has refused a frame for want of room.
    pub fn refusals(&self) -> u64 {
        self.0.lock().refusals
    }
}
