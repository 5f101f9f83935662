//! What one rank does in each scenario. Each checks its results, and prints its figures.

use std::time::{Duration, Instant};

use fanfold::{Communicator, HostBuffer, ReduceOp};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use rustix::thread::{CpuSet, sched_setaffinity};
use rustix::time::{ClockId, clock_gettime};

const MIB: usize = 1 << 20;

pub fn run(scenario: &str) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    if scenario == "stream" {
        return crate::hosts::stream();
    }
    let comm = Communicator::from_env().wait().unwrap();
    if comm.world_size() == 2 {
        let mut core = CpuSet::new();
        core.set(comm.rank());
        sched_setaffinity(None, &core).unwrap();
    }
    runtime.block_on(async {
        match scenario {
            "overtaking" => overtaking(&comm).await,
            "lanes" => lanes(&comm).await,
            "memory" => memory(&comm).await,
            "waiting" => waiting(&comm).await,
            "joining" => checked_sum(&comm, &mut [0.0; 1000]).await,
            "bulk" => bulk(&comm).await,
            _ => {
                let (count, what) = scenario.split_once(' ').expect("there is no such scenario");
                crate::growth::run(&comm, what, count.parse().unwrap()).await
            }
        }
        comm.close().await.unwrap();
    });
}

pub async fn checked_sum(comm: &Communicator, values: &mut [f32]) {
    values.fill(1.0);
    comm.all_reduce(values).await.unwrap();
    assert!(values.iter().all(|&value| value == comm.world_size() as f32));
}

/// One task makes a small call every millisecond, while another on the same thread reduces 256 MiB.
///
/// A call is timed from when the last rank makes it to when the last has its result. The ranks' timers
/// fire at different moments, and no library could spare a rank that wait.
async fn overtaking(comm: &Communicator) {
    const ROUNDS: i32 = 100;
    let (bulk_lane, small_lane) = (comm.lane(1), comm.lane(2));
    let mut slice = vec![1.0f32; 256 * MIB / 4];
    let mut buffer = HostBuffer::from_slice(&slice).unwrap();
    comm.barrier().await.unwrap();
    let bulk = tokio::spawn(async move {
        for _ in 0..ROUNDS {
            bulk_lane.all_reduce(&mut slice).await.unwrap();
            bulk_lane.all_reduce(&mut buffer).await.unwrap();
        }
        (slice, buffer)
    });
    let small = tokio::spawn(async move {
        let now = || Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap().as_nanos() as u64;
        let mut instants = Vec::new();
        loop {
            tokio::time::sleep(Duration::from_millis(1)).await;
            let (mut finished, start) = ([u64::from(bulk.is_finished())], now());
            small_lane.all_reduce(&mut finished).op(ReduceOp::Max).await.unwrap();
            if finished == [1] {
                return (instants, bulk.await.unwrap());
            }
            instants.extend([start, now()]);
        }
    });
    let (mut instants, (slice, buffer)) = small.await.unwrap();
    assert!(slice.iter().chain(buffer.iter()).all(|&value| value == 2f32.powi(ROUNDS)));
    comm.all_reduce(&mut instants).op(ReduceOp::Max).await.unwrap();
    let mut times: Vec<_> = instants.chunks(2).map(|call| Duration::from_nanos(call[1] - call[0])).collect();
    times.sort();
    let (median, p99, calls) = (times[times.len() / 2], times[times.len() * 99 / 100], times.len());
    println!("8 B beside 256 MiB: median {median:.1?}, p99 {p99:.1?} over {calls} calls");
}

async fn sum_in_lane(comm: &Communicator, id: u64) {
    let mut value = [id];
    comm.lane(id).all_reduce(&mut value).await.unwrap();
    assert_eq!(value, [2 * id]);
}

/// Each of the two ranks starts the lanes in another order.
pub async fn shuffled_lanes(comm: &Communicator, count: u64) {
    let stride = [1, 7919][comm.rank()];
    let calls: FuturesUnordered<_> =
        (0..count).map(|index| sum_in_lane(comm, index * stride % count)).collect();
    calls.count().await;
}

async fn lanes(comm: &Communicator) {
    const AT_ONCE: u64 = 10_000;
    let start = Instant::now();
    shuffled_lanes(comm, AT_ONCE).await;
    let (shuffled, before) = (start.elapsed(), status_kib("RssAnon"));
    for id in AT_ONCE..AT_ONCE + 1_000_000 {
        sum_in_lane(comm, id).await;
    }
    let growth = status_kib("RssAnon") - before;
    println!("{AT_ONCE} lanes in different orders take {shuffled:.1?}; a million more add {growth} KiB");
}

/// Rank 1 is late, so that as much as can be is set aside there.
async fn memory(comm: &Communicator) {
    let mut values = vec![1.0f32; 1024 * MIB / 4];
    std::thread::sleep(Duration::from_millis(200 * comm.rank() as u64));
    checked_sum(comm, &mut values).await;
    let mut beyond = [status_kib("VmHWM") - 1024 * 1024];
    comm.all_reduce(&mut beyond).op(ReduceOp::Max).await.unwrap();
    println!("the whole process peaks {:.1} MiB above its 1 GiB of data", beyond[0] as f64 / 1024.0);
}

async fn waiting(comm: &Communicator) {
    for (pause, calls) in [(Duration::from_secs(5), 1), (Duration::from_millis(50), 100)] {
        let cpu = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap();
        let (start, before) = (Instant::now(), cpu());
        for _ in 0..calls {
            std::thread::sleep(pause * comm.rank() as u32);
            checked_sum(comm, &mut [0.0; 2]).await;
        }
        print!(
            "waits of {pause:?} use {:.2}% of a core; ",
            100.0 * (cpu() - before).div_duration_f64(start.elapsed())
        );
    }
    println!();
}

/// Prints the median seconds of an all-reduce of [`crate::hosts::BYTES`].
async fn bulk(comm: &Communicator) {
    let mut values = vec![0.0; crate::hosts::BYTES / 4];
    let mut seconds = [0.0; crate::hosts::CALLS];
    for took in &mut seconds {
        values.fill(1.0);
        comm.barrier().await.unwrap();
        let start = Instant::now();
        comm.all_reduce(&mut values).await.unwrap();
        *took = start.elapsed().as_secs_f64();
        assert!(values.iter().all(|&value| value == comm.world_size() as f32));
    }
    comm.all_reduce(&mut seconds).op(ReduceOp::Max).await.unwrap();
    seconds.sort_by(f64::total_cmp);
    println!("{}", seconds[seconds.len() / 2]);
}

pub fn status_kib(field: &str) -> i64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find(|line| line.starts_with(field)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse().unwrap()
}
