//! Joins that go wrong, as a caller sees them.

use std::time::Duration;

use fanfold::{Builder, Communicator, Error, Result};
use fanfold_tests::assert_fails;
use fanfold_tests::ranks::{Rendezvous, assert_works, run, worlds};
use futures::future::{join_all, try_join_all};

fn join(builders: impl IntoIterator<Item = Builder>) -> Vec<Result<Communicator>> {
    run(join_all(builders.into_iter().map(Builder::connect)))
}

#[test]
fn ranks_know_their_place() {
    for comms in worlds([1, 3]) {
        for (rank, comm) in comms.iter().enumerate() {
            assert_eq!(
                (comm.rank(), comm.local_rank(), comm.lane(1).world_size()),
                (rank, rank, comms.len())
            );
        }
    }
}

#[test]
fn bad_settings_are_named() {
    let rendezvous = Rendezvous::reserve();
    let good = || rendezvous.rank(1, 2);
    for (builder, words) in [
        (good().rank(2), "rank 2 is outside a world of 2"),
        (good().world_size(0), "world_size: a world has from 1 to 65536 ranks, not 0"),
        (good().rendezvous("127.0.0.1"), "rendezvous: "),
        (good().rendezvous("tcp://127.0.0.1:port"), "rendezvous: "),
        (good().transports("shm,pigeon"), "\"pigeon\" is not a transport"),
        (good().timeout(Duration::ZERO), "timeout: "),
        (good().secret(" "), "secret"),
    ] {
        assert_fails(builder.connect().wait(), words);
    }
    for world in [0, usize::MAX] {
        assert_fails(Communicator::local(world).wait(), "a world has from 1 to 65536 ranks");
    }
}

#[test]
fn ranks_that_disagree_all_hear_why() {
    let [a, b, c] = [(); 3].map(|()| Rendezvous::reserve());
    for (builders, words) in [
        (vec![a.rank(0, 3), a.rank(1, 3), a.rank(1, 3)], "two processes joined as rank 1"),
        (vec![b.rank(0, 2), b.rank(1, 3)], "rank 1 has world size 3, but rank 0 has 2"),
        (
            vec![c.rank(0, 2).transports("shm"), c.rank(1, 2).transports("tcp")],
            "no transport connects rank 0 and rank 1",
        ),
    ] {
        join(builders).into_iter().for_each(|outcome| drop(assert_fails(outcome, words)));
    }
}

#[test]
fn a_wrong_secret_is_refused_and_the_job_goes_on() {
    let rendezvous = Rendezvous::reserve();
    let second = async {
        let refused = rendezvous.rank(1, 2).secret("another").connect().await;
        assert!(matches!(refused, Err(Error::WrongSecret { .. })), "{refused:?}");
        rendezvous.rank(1, 2).connect().await
    };
    let (first, second) = run(async { futures::try_join!(rendezvous.rank(0, 2).connect(), second) }).unwrap();
    assert_works(&[first, second]);
}

#[test]
fn a_join_that_times_out_names_the_missing_rank_and_can_be_tried_again() {
    let rendezvous = Rendezvous::reserve();
    assert_fails(rendezvous.rank(0, 2).timeout(Duration::from_millis(200)).connect().wait(), "rank 1");
    assert_works(&run(try_join_all([0, 1].map(|rank| rendezvous.rank(rank, 2).connect()))).unwrap());
}
