//! Ranks as real processes, which exit and are killed.

use std::os::unix::process::ExitStatusExt;

use fanfold::{Communicator, Error, HostBuffer};
use fanfold_tests::assert_fails;
use fanfold_tests::polling::Polled;
use fanfold_tests::ranks::transports;
use fanfold_tests::rerun::{as_rank, assert_passed, exit, in_processes, run_ranks};
use fanfold_tests::values::{assert_same, numbers, sum_of_numbers};
use rustix::process::{Signal, getpid, kill_process};

async fn reduce(comm: &Communicator, count: usize) {
    let mut x = numbers(comm.rank(), count);
    let mut buffer = HostBuffer::from_slice(&x).unwrap();
    comm.all_reduce(&mut x).await.unwrap();
    comm.all_reduce(&mut buffer).await.unwrap();
    assert_same(&x, &sum_of_numbers(0..comm.world_size(), count));
    assert_same(&buffer, &x);
}

#[test]
fn sixty_four_processes_reduce() {
    in_processes([64], async |comm| {
        reduce(comm, 1).await;
        reduce(comm, 20_000).await;
        comm.close().await.unwrap();
    });
}

#[test]
fn buffers_that_peers_have_yet_to_map_are_reached() {
    in_processes([3], async |comm| {
        let mut kept = Vec::new();
        for count in [1000, 100_000, 2_000_000, 1000] {
            // Each rank's heap grows differently.
            kept.push(HostBuffer::<u8>::zeroed(comm.rank() * count * 9).unwrap());
            reduce(comm, count).await;
            let mut x = HostBuffer::from_slice(&numbers(comm.rank(), count)).unwrap();
            comm.broadcast(&mut x, 2).await.unwrap();
            assert_same(&x, &numbers(2, count));
        }
    });
}

/// Each rank exits the moment its call resolves. For a root, that is before the data has been read.
fn last_call(worlds: &[usize], count: usize, is_broadcast: bool) {
    in_processes(worlds.iter().copied(), async |comm| {
        let mut x = HostBuffer::from_slice(&numbers(comm.rank(), count)).unwrap();
        match is_broadcast {
            true => comm.broadcast(&mut x, 0).await.unwrap(),
            false => comm.all_reduce(&mut x).await.unwrap(),
        }
        if comm.rank() != 0 {
            assert_same(&x, &sum_of_numbers(0..if is_broadcast { 1 } else { comm.world_size() }, count));
        }
    });
}

#[test]
fn a_small_last_call_succeeds_though_peers_exit_without_closing() {
    last_call(&[2, 3, 3, 9], 1, false);
}

#[test]
fn a_large_last_call_succeeds_though_peers_exit_without_closing() {
    last_call(&[2, 3, 3, 9], 700_000, false);
}

#[test]
fn a_last_broadcast_succeeds_though_its_root_exits_without_closing() {
    last_call(&[2, 3, 3], 1_500_000, true);
}

#[test]
fn a_long_chain_finishes_its_last_broadcast_though_each_rank_exits_at_once() {
    last_call(&[9], 1_500_000, true);
}

#[test]
fn messages_outlive_a_sender_that_closes_and_exits() {
    in_processes([2], async |comm| {
        for count in [1, 250_000] {
            if comm.rank() == 0 {
                comm.send(&HostBuffer::from_slice(&numbers(0, count)).unwrap(), 1).await.unwrap();
            } else {
                assert_fails(comm.lane(1).recv_vec::<u8>(0).await, "rank 0 is gone");
                assert_same(&comm.recv_vec(0).await.unwrap().data, &numbers(0, count));
            }
        }
        comm.close().await.unwrap();
    });
}

#[test]
fn a_rank_that_exits_is_named_on_every_other() {
    in_processes([2, 4, 12], async |comm| {
        comm.barrier().await.unwrap();
        if comm.rank() == 1 {
            exit();
        }
        assert_fails(comm.all_reduce(&mut [1u8]).await, "rank 1 is gone (its process ended)");
    });
}

#[test]
fn a_rank_killed_in_a_call_is_named_and_nothing_is_left_behind() {
    as_rank(async |comm| {
        let (lanes, mut x) = ([comm.lane(1), comm.lane(2)], HostBuffer::<u32>::zeroed(4 << 20).unwrap());
        reduce(comm, 100_000).await;
        assert!(!std::fs::read_to_string("/proc/self/maps").unwrap().contains("/dev/shm"));
        // A kill may discard what the rank has sent, so the others must be done with that.
        comm.barrier().await.unwrap();
        if comm.rank() == 1 {
            let mut call = Polled::new(comm.all_reduce(&mut x));
            (0..3).for_each(|_| assert!(!call.poll()));
            kill_process(getpid(), Signal::KILL).unwrap();
        }
        let bulk = vec![0u8; 20 << 20];
        let outcomes = futures::join!(
            comm.all_reduce(&mut x),
            lanes[0].send(&bulk, 1),
            lanes[0].recv_vec::<u8>(1),
            lanes[1].recv_vec::<u8>(None),
        );
        for outcome in [outcomes.0, outcomes.1, outcomes.2.map(drop), outcomes.3.map(drop)] {
            assert!(matches!(outcome, Err(Error::PeerGone { rank: 1, .. })), "{outcome:?}");
        }
        // The survivors can still talk.
        let peer = 2 - comm.rank();
        comm.send(&[7u8], peer).await.unwrap();
        assert_eq!(comm.recv_vec::<u8>(peer).await.unwrap().data, [7]);
        comm.close().await.unwrap();
    });
    for transport in transports() {
        let folder = tempfile::tempdir().unwrap();
        let mut ranks = run_ranks(3, transport, folder.path());
        assert_eq!(ranks.remove(1).0.signal(), Some(Signal::KILL.as_raw()));
        assert_passed(&ranks);
        assert_eq!(std::fs::read_dir(&folder).unwrap().count(), 0);
        // Other programs use that folder too.
        let mut shared = std::fs::read_dir("/dev/shm").into_iter().flatten().flatten();
        assert!(!shared.any(|entry| entry.file_name().to_string_lossy().contains("fanfold")));
    }
}
