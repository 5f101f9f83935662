//! Bounds on memory and CPU time. Each rank is a process, so it measures only itself.

use std::pin::pin;
use std::time::Duration;

use fanfold::{Communicator, DataMut, HostBuffer, ReduceOp};
use fanfold_tests::files::counter;
use fanfold_tests::heap::Counting;
use fanfold_tests::rerun::in_processes;
use futures::future::join_all;
use rustix::time::{ClockId, clock_gettime};

#[global_allocator]
static HEAP: Counting = Counting;

/// Queues grow when a rank is first held up, which can be at any time. So the steady state is the first
/// run of calls in which no rank allocates, on any of its threads.
async fn assert_settles(comm: &Communicator, x: &mut impl DataMut<f32>, calls: usize) {
    let mut history = [0; 20];
    for most in &mut history {
        let before = HEAP.allocations();
        for _ in 0..calls {
            comm.all_reduce(x).await.unwrap();
        }
        *most = (HEAP.allocations() - before) as u64;
        comm.all_reduce(std::slice::from_mut(most)).op(ReduceOp::Max).await.unwrap();
        if *most == 0 {
            return;
        }
    }
    panic!("allocations in each {calls} calls on {} elements: {history:?}", x.locate().0);
}

#[test]
fn a_steady_all_reduce_allocates_nothing() {
    in_processes([2, 3], async |comm| {
        for (count, calls) in [(2, 200), (5000, 50), (1_500_000, 5)] {
            assert_settles(comm, &mut vec![0.0; count], calls).await;
            assert_settles(comm, &mut HostBuffer::zeroed(count).unwrap(), calls).await;
        }
    });
}

#[test]
fn a_large_call_takes_under_64_mib_beyond_the_data() {
    const BYTES: usize = 120 << 20;
    in_processes([3], async |comm| {
        let mut x = vec![1u8; BYTES];
        // The others run as far ahead as they can.
        if comm.rank() == 0 {
            std::thread::sleep(Duration::from_millis(200));
        }
        comm.broadcast(&mut x, 1).await.unwrap();
        comm.all_reduce(&mut x).await.unwrap();
        assert_eq!([x[0], x[BYTES - 1]], [3, 3]);
        let beyond = (counter("status", "VmHWM") << 10) - BYTES;
        assert!(beyond < 64 << 20, "{} MiB", beyond >> 20);
    });
}

/// Asserts that 10,000 more requests leave less than a few bytes behind for each.
async fn assert_flat(comm: &Communicator, request: impl AsyncFn(Communicator, u64)) {
    let mut live = [0; 2];
    for (ids, live) in [0..2000, 2000..12_000].into_iter().zip(&mut live) {
        for first in ids.step_by(100) {
            join_all((first..first + 100).map(|id| request(comm.lane(id), id))).await;
            comm.barrier().await.unwrap();
        }
        *live = HEAP.live_bytes();
    }
    assert!(live[1] < live[0] + (256 << 10), "from {} to {} bytes", live[0], live[1]);
}

#[test]
fn memory_stays_flat_over_many_lanes() {
    in_processes([2], async |comm| {
        assert_flat(comm, async |lane, id| {
            lane.send(&[id], 1 - lane.rank()).await.unwrap();
            lane.all_reduce(&mut [id]).await.unwrap();
            lane.recv(&mut [id], 1 - lane.rank()).await.unwrap();
        })
        .await;
    });
}

#[test]
fn memory_stays_flat_over_many_failed_lanes() {
    in_processes([2], async |comm| {
        assert_flat(comm, async |lane, id| match id % 2 {
            0 if lane.rank() == 0 => drop(lane.barrier()),
            _ => drop(lane.all_reduce(&mut [0u8; 2][lane.rank()..]).await.unwrap_err()),
        })
        .await;
    });
}

#[test]
fn a_waiting_rank_uses_next_to_no_cpu() {
    const WAIT: Duration = Duration::from_millis(500);
    in_processes([4], async |comm| {
        let cpu_time = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap();
        let (lane, mut bulk) = (comm.lane(1), vec![0u8; 5 << 20]);
        // Rank 0 is idle, and the others wait for it in a receive, a send and a collective.
        let mut waiting = pin!(async {
            match comm.rank() {
                0 => {
                    lane.send(&[1u8], 1).await.unwrap();
                    lane.recv(&mut bulk, 2).await.unwrap();
                }
                1 => drop(lane.recv_vec::<u8>(None).await.unwrap()),
                2 => lane.send(&bulk, 0).await.unwrap(),
                _ => {}
            }
            lane.barrier().await.unwrap();
        });
        // The first spell also has the start of the send, whose cost depends on the machine.
        let mut used = Duration::MAX;
        for _ in 0..2 {
            let before = cpu_time();
            tokio::select! {
                () = &mut waiting, if comm.rank() != 0 => unreachable!("rank 0 is idle"),
                () = async { tokio::time::sleep(WAIT).await; comm.barrier().await.unwrap() } => {}
            }
            used = cpu_time() - before;
        }
        assert!(used < WAIT / 10, "rank {} used {used:?}", comm.rank());
        comm.barrier().await.unwrap();
        waiting.await;
    });
}
