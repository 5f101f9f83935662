//! Whom a timeout names. Ranks have only a moment to answer for themselves, which a real clock may not give.

use std::time::Duration;

use fanfold::{Communicator, Error};
use fanfold_transports::sim::{Layout, Network};

use crate::world::World;

const SHORT: Duration = Duration::from_millis(100);

/// Runs `program` in a lane, on one host and on several. Then that lane alone must be closed, for `cause`.
fn assert_closes_lane(size: u32, cause: &Error, program: impl AsyncFn(&Network, &Communicator)) {
    for ranks_per_host in [1, 2, size] {
        World::run(Layout::new((0..size).map(|rank| rank / ranks_per_host).collect()), async |world| {
            let rank = async |comm: &Communicator| {
                let lane = comm.lane(1);
                comm.barrier().await.unwrap();
                program(&world.network, &lane).await;
                comm.barrier().await.unwrap();
                assert_eq!(lane.barrier().await.as_ref(), Err(cause));
            };
            world.each(rank).await;
        });
    }
}

#[test]
fn a_timeout_names_the_rank_that_never_entered_however_far_away() {
    let timeout = Error::Timeout { rank: 19, entered: false, after: SHORT };
    assert_closes_lane(20, &timeout, async |_, lane| {
        // One rank's deadline is enough, though it is no neighbour of the absent one.
        let lane = match lane.rank() {
            19 => return,
            9 => lane.with_timeout(SHORT),
            _ => lane.clone(),
        };
        assert_eq!(lane.all_reduce(&mut [1u8]).await.as_ref(), Err(&timeout));
    });
}

#[test]
fn a_timeout_names_the_rank_that_stopped_polling_and_not_those_it_holds_up() {
    let timeout = Error::Timeout { rank: 1, entered: true, after: SHORT };
    for is_leaked in [false, true] {
        assert_closes_lane(3, &timeout, async |network, lane| {
            let mut x = vec![0u8; 20 << 20];
            if lane.rank() != 1 {
                return assert_eq!(lane.with_timeout(SHORT).all_reduce(&mut x).await.as_ref(), Err(&timeout));
            }
            let mut call = lane.all_reduce(&mut x);
            assert!(futures::poll!(&mut call).is_pending());
            if is_leaked {
                return std::mem::forget(call);
            }
            network.sleep(10 * SHORT).await;
            assert_eq!(call.await.as_ref(), Err(&timeout));
        });
    }
}
