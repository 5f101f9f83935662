//! `split`, on real links.

use std::time::Duration;

use fanfold::{Communicator, Error, Steps};
use fanfold_core::plan::{MAX_OPERANDS, neighbours};
use fanfold_tests::polling::{Fate, Polled, at_each_yield_point};
use fanfold_tests::ranks::{in_worlds, world};
use futures::future::try_join_all;

/// The parent's ranks, in the order that `child` has them.
async fn members(parent: &Communicator, child: &Communicator) -> Vec<usize> {
    child.all_gather_value(&parent.rank()).await.unwrap()
}

#[test]
fn ranks_are_ordered_by_key_and_then_by_rank() {
    in_worlds([1, 2, 7], async |comm| {
        let (color, key) = (|rank| usize::MAX - rank % 2, |rank| usize::MAX - rank / 4);
        let child = comm.split(color(comm.rank()), key(comm.rank())).await.unwrap();
        let order = [4, 5, 6, 0, 1, 2, 3].into_iter().filter(|&rank| rank < comm.world_size());
        let expected: Vec<_> = order.filter(|&rank| color(rank) == color(comm.rank())).collect();
        assert_eq!(members(&comm, &child).await, expected);
        assert_eq!(expected[child.rank()], comm.rank());
        assert_eq!(child.local_rank(), comm.local_rank());
    });
}

#[test]
fn a_split_takes_its_place_in_the_lane_when_called() {
    in_worlds([2], async |comm| {
        let mut sum = [1];
        let (split, reduction) = (comm.split(0, 0), comm.all_reduce(&mut sum));
        let child = match comm.rank() {
            0 => tokio::try_join!(split, reduction).unwrap().0,
            _ => tokio::try_join!(reduction, split).unwrap().1,
        };
        assert_eq!((sum, child.world_size()), ([2], 2));
    });
}

#[test]
fn splits_on_different_lanes_start_in_any_order() {
    in_worlds([4], async |comm| {
        let ids: Vec<_> = (0..4).map(|id| (id + comm.rank()) % 4).collect();
        let lanes: Vec<_> = ids.iter().map(|&id| comm.lane(id as u64)).collect();
        let splits = lanes.iter().zip(&ids).map(|(lane, id)| lane.split(0, (comm.rank() + id) % 4));
        let mut children: Vec<_> = ids.iter().zip(try_join_all(splits).await.unwrap()).collect();
        children.sort_by_key(|(id, _)| **id);
        for (id, child) in children {
            assert_eq!(members(&comm, &child).await, [4, 5, 6, 7].map(|rank| (rank - id) % 4));
        }
    });
}

#[test]
fn parents_and_children_close_in_either_order() {
    in_worlds([4], async |comm| {
        comm.split(0, 0).await.unwrap().close().await.unwrap();
        let child = comm.split(0, 0).await.unwrap();
        comm.close().await.unwrap();
        assert_eq!(comm.split(0, 0).await.unwrap_err(), Error::Closed);
        let grandchild = child.split(child.rank() / 2, 0).await.unwrap();
        drop(child);
        assert_eq!(members(&comm, &grandchild).await, [comm.rank() & !1, comm.rank() | 1]);
    });
}

#[test]
fn a_first_call_to_a_closed_child_finds_its_rank_gone() {
    let world = MAX_OPERANDS * 2;
    let stranger = (1..world).find(|&rank| neighbours(0, world).all(|n| n != rank)).unwrap();
    in_worlds([world], async |comm| {
        let child = comm.split(0, 0).await.unwrap();
        if comm.rank() == stranger {
            child.close().await.unwrap();
        }
        comm.barrier().await.unwrap();
        if comm.rank() == 0 {
            let error = child.recv(&mut [0u8], stranger).await.unwrap_err();
            assert!(matches!(error, Error::PeerGone { rank, .. } if rank == stranger), "{error}");
        }
        comm.barrier().await.unwrap();
    });
}

#[test]
fn a_split_against_another_collective_is_a_mismatch() {
    in_worlds([2], async |comm| {
        let error = match comm.rank() {
            0 => comm.split(0, 0).await.unwrap_err(),
            _ => comm.all_gather_value(&(0, 0, 0)).await.unwrap_err(),
        };
        assert!(matches!(error, Error::Mismatch { .. }) && error.to_string().contains("split"), "{error}");
    });
}

/// Polls `future` so many times, a moment apart, and leaks it. Returns whether it finished first.
fn leak_after(polls: usize, future: impl Future + Unpin) -> bool {
    let mut future = Polled::new(future);
    for _ in 0..polls {
        if future.poll() {
            return true;
        }
        std::thread::sleep(Duration::from_millis(20));
    }
    future.abandon(Fate::Leaked);
    false
}

#[test]
fn a_leaked_split_or_shrink_hangs_nobody() {
    type Call = fn(&Communicator) -> Steps<'_, Communicator>;
    let calls: [Call; 2] = [|comm| comm.split(0, 0), |comm| comm.shrink()];
    for call in calls {
        at_each_yield_point(usize::MAX, |polls| {
            let comms = world(3, "shm");
            let hurried = |rank: usize| comms[rank].with_timeout(Duration::from_millis(300));
            std::thread::scope(|scope| {
                let others = [0, 1].map(|rank| scope.spawn(move || call(&hurried(rank)).wait().map(drop)));
                let has_finished = leak_after(polls, call(&comms[2]));
                for error in others.into_iter().filter_map(|other| other.join().unwrap().err()) {
                    assert!(error.to_string().contains("rank "), "{polls} polls: {error}");
                }
                has_finished
            })
        });
    }
}
