//! All-reduce on simulated hosts of 8 ranks: its virtual time against lower bounds, and what a rank holds.
//!
//! The book's page on the simulation derives the bounds. Arguments pick the worlds, as in `-- 8 64`.

#[path = "../tests/sim/world.rs"]
mod world;

use std::alloc::{self, GlobalAlloc, System};
use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use fanfold::Communicator;
use fanfold_core::memory::sealed_file;
use fanfold_transports::sim::{Layout, Path};
use rustix::mm::{MapFlags, ProtFlags};

use self::world::World;

const RANKS_PER_HOST: usize = 8;
const SMALL_BYTES: usize = 1 << 10;
const LARGE_BYTES: usize = 256 << 20;
/// The run aborts rather than take the machine's memory.
const MOST_HEAP_BYTES: usize = 10 << 30;

/// Counts the bytes allocated, now and at most.
struct Counting {
    now: AtomicUsize,
    peak: AtomicUsize,
}

#[global_allocator]
static HEAP: Counting = Counting { now: AtomicUsize::new(0), peak: AtomicUsize::new(0) };

// SAFETY: every allocation is the system's, or fails.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: alloc::Layout) -> *mut u8 {
        let now = self.now.fetch_add(layout.size(), Relaxed) + layout.size();
        self.peak.fetch_max(now, Relaxed);
        // SAFETY: the caller's promises are passed on.
        if now > MOST_HEAP_BYTES { std::ptr::null_mut() } else { unsafe { System.alloc(layout) } }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: alloc::Layout) {
        self.now.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.dealloc(start, layout) }
    }
}

/// Runs `work` on a new mapping of `zeroes`, a file of [`LARGE_BYTES`] to which only zeroes are written.
async fn on_shared_pages(zeroes: &OwnedFd, work: impl AsyncFnOnce(&mut [f32])) {
    let (access, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED | MapFlags::POPULATE);
    // SAFETY: the kernel picks the address, and the mapping outlives the slice. Other slices share its
    // pages, but on this thread, and no write changes a value.
    unsafe {
        let start = rustix::mm::mmap(std::ptr::null_mut(), LARGE_BYTES, access, flags, zeroes, 0).unwrap();
        work(std::slice::from_raw_parts_mut(start.cast(), LARGE_BYTES / size_of::<f32>())).await;
        rustix::mm::munmap(start, LARGE_BYTES).unwrap();
    }
}

/// The seconds that the busiest NIC needs for the bytes which must leave its host.
fn bandwidth_term(hosts: usize, bytes: usize) -> f64 {
    2.0 * bytes as f64 * (hosts - 1) as f64 / hosts as f64 / Path::NETWORK.bytes_per_second as f64
}

/// The seconds in which news doubles its way to every host.
fn latency_term(hosts: usize) -> f64 {
    f64::from(hosts.next_power_of_two().ilog2())
        * (Path::NETWORK.latency + Path::NETWORK.per_message).as_secs_f64()
}

/// The seconds in which news can reach every host, if each rank that knows it keeps telling new hosts.
fn fastest_news(hosts: usize) -> f64 {
    let Path { latency, per_message, .. } = Path::NETWORK;
    let (mut free, mut arrival) =
        (BinaryHeap::from([Reverse(Duration::ZERO); RANKS_PER_HOST]), Duration::ZERO);
    for _ in 1..hosts {
        let sent = free.pop().unwrap().0 + per_message;
        arrival = sent + latency;
        free.extend([Reverse(arrival); RANKS_PER_HOST].into_iter().chain([Reverse(sent)]));
    }
    arrival.as_secs_f64()
}

fn measure(ranks: usize, bytes: usize) {
    let hosts = (0..ranks).map(|rank| (rank / RANKS_PER_HOST) as u32).collect();
    let layout = Layout { carried_bytes: SMALL_BYTES, ..Layout::new(hosts) };
    let zeroes = sealed_file("zeroes", LARGE_BYTES as u64).unwrap();
    let all_reduce = async |comm: &Communicator| {
        if bytes == LARGE_BYTES {
            return on_shared_pages(&zeroes, async |data| comm.all_reduce(data).await.unwrap()).await;
        }
        let mut data = vec![comm.rank() as f32; bytes / size_of::<f32>()];
        comm.all_reduce(&mut data).await.unwrap();
        assert!(data.iter().all(|&sum| sum == (ranks * (ranks - 1) / 2) as f32));
    };
    let before = HEAP.now.load(Relaxed);
    HEAP.peak.store(before, Relaxed);
    let kib_per_rank = |count: &AtomicUsize| (count.load(Relaxed) - before) / ranks / 1024;
    World::run(layout, async |world| {
        // The links open meanwhile, as they do while real ranks join.
        world.network.sleep(Duration::from_millis(1)).await;
        let (started, idle) = (world.network.now(), kib_per_rank(&HEAP.now));
        world.each(all_reduce).await;
        let taken = (world.network.now() - started).as_secs_f64();
        let links = (0..ranks).map(|rank| world.network.links(rank)).max().unwrap();
        let (peak, sent) = (kib_per_rank(&HEAP.peak), world.network.most_bytes_from_a_host());
        print!("{ranks:>5} {bytes:>10} {links:>5} {idle:>8} {peak:>8} {sent:>10} {:>10.1}", taken * 1e6);
        let hosts = ranks.div_ceil(RANKS_PER_HOST);
        if hosts > 1 {
            let moving = bandwidth_term(hosts, bytes);
            for bound in [latency_term(hosts) + moving, fastest_news(hosts).max(moving)] {
                print!(" {:>10.1} {:>5.2}", bound * 1e6, taken / bound);
            }
        }
        println!();
    });
}

fn main() {
    let asked: Vec<usize> = std::env::args().filter_map(|word| word.parse().ok()).collect();
    let worlds = if asked.is_empty() { vec![8, 64, 256, 1024] } else { asked };
    println!(
        "Simulated all-reduce of f32, on hosts of {RANKS_PER_HOST} ranks. Links and memory are per rank."
    );
    println!(
        "ranks      bytes links idle KiB peak KiB host sends    time µs   bound µs ratio   floor µs ratio"
    );
    for bytes in [SMALL_BYTES, LARGE_BYTES] {
        worlds.iter().for_each(|&ranks| measure(ranks, bytes));
    }
}
