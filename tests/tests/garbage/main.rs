//! Whatever frames a peer sends, calls end by their deadline, nothing panics, and memory stays bounded.
//!
//! Real ranks run on the simulated network, and rank 0's frames are garbled as they leave it.

mod garbler;
mod watch;

use std::time::Duration;

use fanfold::{Communicator, Error, Result};
use fanfold_actors::pipeline::{Clock, Node, Setup};
use fanfold_transports::sim::{Layout, Network};
use fastrand::Rng;
use futures::future::join_all;

use self::garbler::{Garble, Garbler};

const TIMEOUT: Duration = Duration::from_secs(5);
/// What finding the rank to blame may add to a deadline.
const INQUIRY: Duration = Duration::from_secs(2);
/// For all the ranks of a world, with their data and the simulated network.
const MOST_BYTES: usize = 128 << 20;

fn seeds() -> std::ops::Range<u64> {
    fanfold_tests::seeds("FUZZ_SEEDS", 0..150)
}

/// Links every pair. `garble` is asked once for each of rank 0's links.
async fn start(network: &Network, hosts: &[u32], mut garble: impl FnMut() -> Garble) -> Vec<Communicator> {
    let mut comms = Vec::new();
    for rank in 0..hosts.len() {
        let (hosts, clock) = (hosts.to_vec(), Clock::Virtual);
        let peers = (0..hosts.len()).filter(|&peer| peer != rank);
        let setup = Setup { rank, hosts, crowded_here: false, crowded_anywhere: false, clock };
        let (node, wiring, _) = Node::start(setup).unwrap();
        for peer in peers {
            let link = network.link(rank, peer, wiring.ringer(peer));
            let link =
                if rank == 0 { Box::new(Garbler::new(link, garble())) as _ } else { Box::new(link) as _ };
            wiring.connect(peer, Ok(link)).await;
        }
        comms.push(Communicator::on(node, TIMEOUT).with_timeout(TIMEOUT));
    }
    comms
}

/// Makes one call that `shared` draws alike on every rank. Some are invalid, or differ between ranks.
async fn call(comm: &Communicator, mut shared: Rng) -> Result<()> {
    let (rank, world) = (comm.rank(), comm.world_size());
    let (root, bits) = (shared.usize(..world), shared.u32(..=19 - world.ilog2() * 2));
    let count = shared.usize(..=1 << bits) + usize::from(shared.u8(..16) == 0 && rank == root);
    let (mut part, mut all) = (vec![0i32; count], vec![0i32; count * world]);
    let (next, previous) = ((rank + 1) % world, (rank + world - 1) % world);
    match shared.u8(..12) {
        0 | 1 => comm.all_reduce(&mut all).await,
        2 => comm.broadcast(&mut all, root).await,
        3 => comm.all_gather(&part, &mut all).await,
        4 => comm.reduce_scatter(&all, &mut part).await,
        5 => comm.all_to_all(&all.clone(), &mut all).await,
        6 => comm.gather(&part, &mut all, root).await,
        7 => comm.barrier().await,
        8 => comm.reduce(&mut part, if rank == root { world } else { root }).await,
        9 => futures::try_join!(comm.send(&part, next), comm.recv_any(&mut all)).map(drop),
        _ => futures::try_join!(comm.send(&part, next), comm.recv(&mut all, previous)).map(drop),
    }
}

/// Two lanes of calls on each rank, of which a few are dropped halfway. Returns how many calls failed
/// because of a frame.
async fn program(network: &Network, comm: &Communicator, seed: u64) -> usize {
    let lane = async |id| {
        let (mut shared, mut own) =
            (Rng::with_seed(seed ^ id << 60), Rng::with_seed(seed + comm.rank() as u64));
        let mut refused = 0;
        for _ in 0..5 {
            let (lane, started) = (if id == 0 { comm.clone() } else { comm.lane(id) }, network.now());
            let patience =
                if own.u8(..32) == 0 { Duration::from_micros(own.u64(..100)) } else { 9 * TIMEOUT };
            tokio::select! {
                biased;
                outcome = call(&lane, shared.fork()) => if let Err(error) = outcome {
                    assert!(!matches!(error, Error::ActorFailed { .. }), "{error}");
                    refused += usize::from(error.to_string().contains("it sent"));
                },
                () = network.sleep(patience) => {}
            }
            assert!(network.now() - started < TIMEOUT + INQUIRY, "a call outlived its deadline");
        }
        refused
    };
    let refused = join_all([lane(0), lane(1)]).await.iter().sum();
    comm.close().await.unwrap();
    refused
}

#[test]
fn garbled_frames_end_in_errors() {
    let mut refused = 0;
    let fails = |&seed: &u64| {
        let mut random = Rng::with_seed(seed);
        // The largest has ranks that are not neighbours.
        let world = [2, 2, 2, 3, 3, 4, 5, 9][random.usize(..8)];
        let (span, rarity) = (random.u32(1..=3), 2 << random.u32(..4));
        let hosts: Vec<_> = (0..world).map(|rank| rank / span).collect();
        let peak = watch::peak_bytes(|| {
            Network::run(Layout { seed, ..Layout::new(hosts.clone()) }, async |network| {
                let comms = start(&network, &hosts, || garbler::at_random(random.fork(), rarity)).await;
                let ranks = join_all(comms.iter().map(|comm| program(&network, comm, seed)));
                refused += ranks.await.iter().sum::<usize>();
            });
        });
        peak.is_none_or(|bytes| bytes > MOST_BYTES)
            .then(|| eprintln!("seed {seed}: {peak:?} bytes"))
            .is_some()
    };
    let failed: Vec<_> = seeds().filter(fails).take(20).collect();
    assert!(failed.is_empty(), "the seeds {failed:?} failed");
    assert!(refused > 0, "no garbage got as far as a rank");
}

/// Rank 0 sends 10,000 variations of the first frame of a message, which rank 1 does not receive.
#[test]
fn a_flood_that_no_call_asked_for_ends_the_link() {
    type Vary = fn(&mut [u64; 5], u64);
    let floods: [(&str, Vary); 4] = [
        ("one message", |header, number| header[1] *= u64::from(number == 0)),
        ("many messages", |_, _| {}),
        ("many lanes", |header, number| header[2] = number),
        ("long steps", |header, number| (header[1], header[2]) = (200 << 32, number)),
    ];
    for (name, vary) in floods {
        let flood = || -> Garble {
            Box::new(move |frame| {
                Box::new((0..10_000).map(move |number| {
                    let (mut header, payload) = frame.clone();
                    vary(&mut header, number);
                    (header, payload)
                }))
            })
        };
        let peak = watch::peak_bytes(|| {
            Network::run(Layout::new(vec![0, 1]), async |network| {
                let comms = start(&network, &[0, 1], flood).await;
                let (lane, bytes) = (comms[0].lane(1), [0u8; 16 << 10]);
                let error = futures::join!(lane.send(&bytes, 1), comms[1].barrier()).1.unwrap_err();
                assert!(matches!(error, Error::Unreachable { rank: 0, .. }), "{name}: {error}");
            });
        });
        assert!(peak.is_some_and(|bytes| bytes < MOST_BYTES), "{name}: {peak:?} bytes");
    }
}
