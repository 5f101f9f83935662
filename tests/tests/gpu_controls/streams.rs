//! Calls on a stream when GPUs fail, fill up or cannot reach each other.

use std::os::unix::process::ExitStatusExt;
use std::time::Duration;

use cudarc::driver::sys::CUgraphInstantiate_flags;
use cudarc::driver::sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
use fanfold::{Error, ReduceOp};
use fanfold_gpu::Device;
use fanfold_gpu::kernel::WaitingBlocks;
use fanfold_tests::assert_fails;
use fanfold_tests::driver::{self, StandIn};
use fanfold_tests::polling::until;
use fanfold_tests::ranks::{TRANSPORTS, run, together, world};
use fanfold_tests::rerun::{as_rank, assert_passed, run_ranks};
use fanfold_tests::values::{assert_same, numbers, sum_of_numbers};
use rustix::process::{Signal, getpid, kill_process};

use crate::gpu_checks::cuda::{download, pair, untracked};
use crate::gpu_checks::model::{Case, Form, check};
use crate::gpu_checks::streams::{Rank, Route, all_numbers, assert_spoiled, join, ranks, start_sums};

fn gpu_of(rank: &Rank) -> StandIn {
    StandIn(rank.gpu.ordinal())
}

#[test]
fn kernels_are_right_with_all_their_threads() {
    driver::load();
    for route in [Route::OneGpu, Route::TwoGpus] {
        let ranks = ranks(2, route);
        ranks.iter().for_each(|rank| gpu_of(rank).use_whole_blocks());
        let cases = [(Form::AllReduce, 1001), (Form::AllReduceInto, 9001), (Form::AllToAll, 4001)];
        check(&ranks, &cases.map(|(form, count)| Case::sum(form, count)), &all_numbers(2, 9001));
    }
}

#[test]
fn a_call_on_a_stream_is_one_launch_and_no_copy() {
    driver::load();
    let ranks = ranks(2, Route::TwoGpus);
    let (gpu, mut buffers) =
        (gpu_of(&ranks[0]), [0, 1].map(|rank| ranks[rank].buffer(&numbers(rank, 100_000))));
    let before = (gpu.launches(), gpu.copies());
    ranks.iter().zip(&mut buffers).for_each(|(rank, x)| rank.ordered.all_reduce(x, ReduceOp::Sum).unwrap());
    ranks[0].outcome().unwrap();
    assert_eq!((gpu.launches(), gpu.copies()), (before.0 + 1, before.1));
}

#[test]
fn gpus_that_cannot_reach_each_other_fall_back_and_say_why() {
    let gpus = [StandIn::pair()[0], StandIn::pair()[0]];
    let ranks = together(&world(2, "shm"), async |comm| join(comm, gpus[comm.rank()].0).await);
    for rank in &ranks {
        assert_fails(rank.ordered.capturable(), &format!("could not reach the memory of GPU {}", gpus[1].0));
    }
    check(&ranks, &[Case::sum(Form::AllReduce, 1000)], &all_numbers(2, 1000));
    let mut foreign = ranks[1].buffer(&[1u8]);
    assert_fails(
        ranks[0].ordered.broadcast(&mut foreign, 0),
        &format!("was given memory of GPU {}", gpus[1].0),
    );
}

#[test]
fn as_many_teams_as_fit_run_in_any_order_and_give_their_room_back() {
    let ([gpu, _], comms) = (StandIn::pair(), world(2, "shm"));
    let device = Device::open(gpu.0).unwrap();
    let (room, mut teams) = (WaitingBlocks::available(device), Vec::<Vec<Rank>>::new());
    while teams.last().is_none_or(|team| team[0].ordered.capturable().is_ok()) {
        teams.push(together(&comms, async |comm| join(comm, gpu.0).await));
    }
    assert!(teams.len() > 4);
    assert_fails(teams[teams.len() - 1][0].ordered.capturable(), "no room for more kernels that wait");

    let count = |team: usize| [1000, 50_000][team % 2];
    let mut buffers: Vec<_> =
        (0..teams.len()).flat_map(|team| start_sums(&teams[team], &[Some(count(team))])).collect();
    buffers
        .extend((0..teams.len()).rev().flat_map(|team| start_sums(&teams[team], &[None, Some(count(team))])));
    buffers.iter().for_each(|x| assert_same(&x.to_vec().unwrap(), &sum_of_numbers(0..2, x.len())));

    drop((teams, buffers));
    until(|| {
        device.release_idle_memory();
        WaitingBlocks::available(device) == room && gpu.allocations() == 0
    });
}

#[test]
fn a_communicator_dropped_during_a_cuda_capture_finishes_its_calls_and_frees_its_memory() {
    driver::load();
    for (route, has_graph) in [(Route::TwoGpus, false), (Route::TwoGpus, true), (Route::Network, false)] {
        let [(first, stream), (second, other)] = pair(route, untracked).try_into().unwrap();
        let mut x = stream.clone_htod(&numbers(0, 100)).unwrap();
        let mut y = other.clone_htod(&numbers(1, 100)).unwrap();
        first.all_reduce(&mut x, ReduceOp::Sum).unwrap();

        stream.begin_capture(CU_STREAM_CAPTURE_MODE_THREAD_LOCAL).unwrap();
        if has_graph {
            first.all_reduce(&mut x, ReduceOp::Sum).unwrap();
        }
        drop(first);
        // Long enough for the watcher to act, if it did not wait for the capture.
        std::thread::sleep(Duration::from_millis(50));
        let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
        let graph = stream.end_capture(flags).unwrap().unwrap();

        second.all_reduce(&mut y, ReduceOp::Sum).unwrap();
        [&x, &y].into_iter().for_each(|sum| assert_same(&download(sum), &sum_of_numbers(0..2, 100)));
        drop(second);
        // Each GPU keeps its slice, and the first the counters that a graph reads.
        for (stream, kept) in [(&stream, 1 + u64::from(has_graph)), (&other, 1)] {
            let device = Device::of_stream(stream).unwrap();
            until(|| {
                device.release_idle_memory();
                StandIn(device.ordinal()).allocations() == kept
            });
        }
        graph.launch().unwrap();
        assert_same(&download(&x), &if has_graph { vec![u32::MAX; 100] } else { sum_of_numbers(0..2, 100) });
    }
}

#[test]
fn a_fault_on_one_gpu_frees_the_other_and_is_awaited() {
    driver::load();
    for route in [Route::TwoGpus, Route::Network] {
        let ranks = ranks(2, route);
        let (buffers, mut doomed) = (start_sums(&ranks, &[Some(100)]), ranks[1].buffer(&numbers(1, 100)));
        gpu_of(&ranks[1]).fault_next();
        // The fault may show while the call is still being enqueued.
        drop(ranks[1].ordered.all_reduce(&mut doomed, ReduceOp::Sum));
        let failure = run(ranks[0].ordered.failure());
        assert!(matches!(failure, Error::Failed { rank: 1, .. }), "{failure:?}");
        assert_spoiled(&buffers[0]);
        assert_eq!(gpu_of(&ranks[0]).resident_blocks(), 0);
        assert!(matches!(ranks[1].outcome(), Err(Error::Gpu { .. })));
    }
}

#[test]
fn a_killed_process_is_named_and_frees_the_others_stream() {
    driver::load();
    as_rank(async |comm| {
        let rank = [join(comm, comm.rank()).await];
        let buffers = start_sums(&rank, &[(comm.rank() == 0).then_some(50_000)]);
        drop(comm.barrier().await);
        if comm.rank() == 1 {
            kill_process(getpid(), Signal::KILL).unwrap();
        }
        let outcome = rank[0].ordered.synchronize().await;
        assert!(matches!(outcome, Err(Error::PeerGone { rank: 1, .. })), "{outcome:?}");
        assert_spoiled(&buffers[0]);
    });
    for transport in TRANSPORTS {
        let mut ranks = run_ranks(2, transport, tempfile::tempdir().unwrap().path());
        assert_eq!(ranks.remove(1).0.signal(), Some(Signal::KILL.as_raw()));
        assert_passed(&ranks);
    }
}
