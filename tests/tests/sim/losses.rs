//! A lost link or rank gives errors that name a rank at fault, and never a hang or wrong data.

use std::cell::Cell;
use std::time::Duration;

use fanfold::{Communicator, Error};
use fanfold_core::plan::neighbours;
use fanfold_transports::sim::Network;
use fastrand::Rng;

use crate::collectives::Case;
use crate::draw::{self, for_seeds};
use crate::world::{TIMEOUT, World};

/// How a rank's calls ended, and how long after the fault.
struct Ending {
    rank: usize,
    error: Error,
    after: Duration,
}

/// Every rank repeats some random calls, checking each, until one fails. At a random moment, `strike`
/// is given a rank and a neighbour of it. Returns those two, and the endings of the ranks that lived.
fn run(random: &mut Rng, strike: impl AsyncFn(&Network, usize, usize)) -> ([usize; 2], Vec<Ending>) {
    let size = 2 + draw::up_to(random, 30);
    let cases: Vec<_> = (0..3).map(|_| Case::<i32>::draw_any(random, size, 20_000)).collect();
    let (layout, victim) = (draw::layout(random, size), random.usize(..size));
    let peer = random.choice(neighbours(victim, size).collect::<Vec<_>>()).unwrap();
    let (calls_before, delay) = (random.usize(..3), draw::delay(random, 10 * layout.between.latency));
    let (start, started) = tokio::sync::watch::channel(0);
    let endings = World::run(layout, async |world| {
        let fault = async {
            started.clone().wait_for(|&calls| calls > calls_before).await.unwrap();
            world.network.sleep(delay).await;
            let struck = world.network.now();
            strike(&world.network, victim, peer).await;
            struck
        };
        let program = async |comm: &Communicator| {
            for case in cases.iter().cycle() {
                if comm.rank() == victim {
                    start.send_modify(|calls| *calls += 1);
                }
                if let Err(error) = case.run(comm).await {
                    return Ending { rank: comm.rank(), error, after: world.network.now() };
                }
                // Calls on the fastest layouts take next to no time.
                world.network.sleep(delay / 4).await;
            }
            unreachable!("the calls repeat for ever")
        };
        let (struck, endings) = futures::join!(fault, world.each(program));
        let since = |ending: Ending| Ending { after: ending.after - struck, ..ending };
        endings.into_iter().flatten().map(since).collect()
    });
    ([victim, peer], endings)
}

#[test]
fn a_lost_link_is_reported_at_once_with_one_of_its_ranks() {
    for_seeds(0..30, |random| {
        let (ends, endings) = run(random, async |network, rank, peer| network.reset(rank, peer));
        for Ending { rank, error, after } in endings {
            assert!(
                matches!(error, Error::PeerGone { rank, .. } if ends.contains(&rank)),
                "{ends:?} {rank}: {error}"
            );
            assert!(after < Duration::from_secs(1), "rank {rank} took {after:?}");
        }
    });
}

#[test]
fn a_killed_rank_is_named_at_once_by_all_the_others() {
    for_seeds(0..30, |random| {
        let ([victim, _], endings) = run(random, async |network, rank, _| network.kill(rank));
        assert!(!endings.is_empty());
        for Ending { rank, error, after } in endings {
            assert!(
                matches!(error, Error::PeerGone { rank, .. } if rank == victim),
                "{victim} {rank}: {error}"
            );
            assert!(after < Duration::from_secs(1), "rank {rank} took {after:?}");
        }
    });
}

fn blames(error: &Error, ranks: &[usize]) -> bool {
    matches!(error, Error::Timeout { rank, .. } | Error::Unreachable { rank, .. } if ranks.contains(rank))
}

#[test]
fn a_cut_link_is_reported_within_ten_seconds_with_one_of_its_ranks() {
    for_seeds(0..30, |random| {
        let is_inside = Cell::new(false);
        let (ends, endings) = run(random, async |network, rank, peer| {
            network.cut(rank, peer);
            is_inside.set(network.share_host(rank, peer));
        });
        // Only the network is probed, since shared memory cannot be cut.
        let limit = if is_inside.get() { TIMEOUT + Duration::from_secs(2) } else { Duration::from_secs(10) };
        for Ending { rank, error, after } in endings {
            assert!(blames(&error, &ends), "{ends:?} {rank}: {error}");
            assert!(after < limit, "rank {rank} took {after:?}");
        }
    });
}

#[test]
fn a_stalled_rank_is_named_at_the_deadline_and_fails_when_it_resumes() {
    for_seeds(0..30, |random| {
        let ([victim, _], endings) = run(random, async |network, rank, _| {
            network.stall(rank);
            network.sleep(2 * TIMEOUT).await;
            network.resume(rank);
        });
        for Ending { rank, error, after } in endings.into_iter().filter(|ending| ending.rank != victim) {
            assert!(blames(&error, &[victim]), "{victim} {rank}: {error}");
            assert!(after < TIMEOUT + Duration::from_secs(2), "rank {rank} took {after:?}");
        }
    });
}
