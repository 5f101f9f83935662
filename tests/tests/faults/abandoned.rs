//! The calls that make communicators, dropped and leaked while they are under way.
//!
//! They do most of their work on the control thread, so where they stop is a matter of time, not of polls.

use std::task::{Context, Poll, Waker};
use std::thread;
use std::time::Instant;

use fanfold::{Communicator, Error, Result, Steps};
use fanfold_tests::ranks::{Rendezvous, each, network, world};
use futures::FutureExt;

use super::grow::{at, start};
use super::*;

/// Polls `call` for as long as `life`, or not at all if that is zero. `None` if it has not resolved.
fn poll_for<T>(call: &mut Steps<'_, T>, life: Duration) -> Option<Result<T>> {
    let (mut call, started) = (tokio::task::unconstrained(call), Instant::now());
    while started.elapsed() < life {
        if let Poll::Ready(outcome) = call.poll_unpin(&mut Context::from_waker(Waker::noop())) {
            return Some(outcome);
        }
        thread::yield_now();
    }
    None
}

/// Runs `trial` with ever longer lives, until it says that its call has resolved within one.
fn with_each_life(trial: impl Fn(Duration) -> bool) {
    let mut life = Duration::ZERO;
    while !trial(life) {
        assert!(life < GENEROUS / 4, "it never resolves");
        life += life / 3 + Duration::from_micros(20);
    }
}

/// Shrinks until a call succeeds, and returns the world's size.
async fn recover(mut comm: Communicator) -> usize {
    loop {
        comm = comm.shrink().await.unwrap();
        if comm.barrier().await.is_ok() {
            return comm.world_size();
        }
    }
}

#[test]
fn the_others_go_on_without_a_rank_that_drops_its_shrink() {
    for (transport, quitter) in [("shm", 0), (network(), 0), ("shm", 2)] {
        with_each_life(|life| {
            let outcomes = each(world(3, transport), async |comm| {
                if comm.rank() == quitter {
                    return poll_for(&mut comm.shrink(), life).map(Result::unwrap).is_some();
                }
                assert_eq!(recover(comm).await, 2);
                false
            });
            outcomes[quitter]
        });
    }
}

#[test]
fn a_leaked_shrink_still_votes() {
    let comms = world(2, "shm");
    let mut leaked = comms[0].shrink();
    assert!(leaked.poll_unpin(&mut Context::from_waker(Waker::noop())).is_pending());
    std::mem::forget(leaked);
    let fresh = comms[1].shrink().wait().unwrap().with_timeout(Duration::from_millis(100));
    assert!(matches!(fresh.barrier().wait(), Err(Error::Timeout { rank: 0, entered: false, .. })));
}

#[test]
fn a_dropped_grow_holds_nobody_up() {
    for quitter in [0, 1] {
        with_each_life(|life| {
            let port = Rendezvous::reserve();
            let address = port.address();
            let comms = start(&address, 2);
            // It waits on the control thread, and makes no call once it is in.
            let mut newcomer = at(&address).newcomer().connect();
            poll_for(&mut newcomer, Duration::from_millis(1));
            let started = Instant::now();
            let outcomes = each(comms, async |comm| {
                if comm.rank() == quitter {
                    let outcome = poll_for(&mut comm.grow(1), life).map(Result::unwrap);
                    return outcome.is_some();
                }
                match comm.grow(1).await {
                    Ok(grown) => assert!(grown.world_size() + grown.dropped_ranks().len() >= 2),
                    Err(Error::Cancelled { rank } | Error::PeerGone { rank, .. }) => {
                        assert_eq!(rank, quitter)
                    }
                    Err(error) => panic!("{error}"),
                }
                false
            });
            assert!(started.elapsed() < GENEROUS);
            outcomes[quitter]
        });
    }
}

#[test]
fn a_job_outlives_a_newcomer_that_drops_its_connect() {
    with_each_life(|life| {
        let port = Rendezvous::reserve();
        let address = port.address();
        let comm = start(&address, 1).remove(0);
        thread::scope(|scope| {
            let job = scope.spawn(|| {
                let mut comm = comm;
                loop {
                    let Ok(grown) = comm.grow(1).wait() else { continue };
                    match grown.barrier().wait() {
                        Ok(()) => return grown.world_size(),
                        Err(_) => comm = grown.shrink().wait().unwrap(),
                    }
                }
            });
            let has_joined =
                poll_for(&mut at(&address).newcomer().connect(), life).map(Result::unwrap).is_some();
            at(&address).newcomer().connect().wait().unwrap().barrier().wait().unwrap();
            assert_eq!(job.join().unwrap(), 2);
            has_joined
        })
    });
}

#[test]
fn a_dropped_split_is_named_and_the_ranks_can_start_afresh() {
    for transport in transports() {
        with_each_life(|life| {
            let outcomes = each(world(3, transport), async |comm| {
                let has_split = if comm.rank() == 1 {
                    poll_for(&mut comm.split(0, 0), life).map(Result::unwrap).is_some()
                } else {
                    let error = async { comm.split(0, 0).await?.barrier().await }.await.unwrap_err();
                    assert!(
                        matches!(error, Error::Cancelled { rank: 1 } | Error::PeerGone { .. }),
                        "{error}"
                    );
                    false
                };
                let fresh = comm.shrink().await.unwrap();
                fresh.barrier().await.unwrap();
                assert_eq!(fresh.world_size(), 3);
                has_split
            });
            outcomes[1]
        });
    }
}
