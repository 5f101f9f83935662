//! The simulator itself: its times are those of its figures, and a seed decides the whole run.

use std::time::Duration;

use fanfold::Communicator;
use fanfold_transports::sim::{Layout, Path};
use fastrand::Rng;

use crate::collectives::{Case, KINDS};
use crate::draw;
use crate::world::World;

/// How long it takes for a message of `bytes` to arrive on each of `routes` at once, on open links.
fn transfer(hosts: &[u32], routes: &[(usize, usize)], bytes: usize) -> Duration {
    World::run(Layout::new(hosts.to_vec()), async |world| {
        world.network.sleep(Duration::from_millis(1)).await;
        let (data, started) = (vec![1u8; bytes], world.network.now());
        let route = async |&(from, to): &(usize, usize)| {
            let (send, recv) = (world.comms[from].send(&data, to), world.comms[to].recv_vec::<u8>(from));
            futures::try_join!(send, recv).unwrap();
        };
        futures::future::join_all(routes.iter().map(route)).await;
        world.network.now() - started
    })
}

#[track_caller]
fn assert_takes(taken: Duration, path: Path, bytes: usize) {
    let ideal = (path.latency + path.per_message).as_secs_f64() + bytes as f64 / path.bytes_per_second as f64;
    let ratio = taken.as_secs_f64() / ideal;
    assert!((1.0..1.05).contains(&ratio), "it took {taken:?}, which is {ratio} of the figures' time");
}

#[test]
fn a_message_takes_its_latency_and_its_share_of_each_nic() {
    const BULK: usize = 4 << 20;
    assert_takes(transfer(&[0, 0], &[(0, 1)], 8), Path::SHARED_MEMORY, 8);
    assert_takes(transfer(&[0, 1], &[(0, 1)], 8), Path::NETWORK, 8);
    assert_takes(transfer(&[0, 0], &[(0, 1)], BULK), Path::SHARED_MEMORY, BULK);
    assert_takes(transfer(&[0, 1, 2, 3], &[(0, 1), (2, 3)], BULK), Path::NETWORK, BULK);
    assert_takes(transfer(&[0, 1], &[(0, 1), (1, 0)], BULK), Path::NETWORK, BULK);
    assert_takes(transfer(&[0, 0, 1, 2], &[(0, 2), (1, 3)], BULK), Path::NETWORK, 2 * BULK);
    assert_takes(transfer(&[0, 0, 1, 2], &[(2, 0), (3, 1)], BULK), Path::NETWORK, 2 * BULK);
}

#[test]
fn the_two_clocks_keep_in_step() {
    World::run(Layout::new(vec![0]), async |world| {
        let started = tokio::time::Instant::now();
        world.network.sleep(Duration::from_nanos(2_500_001)).await;
        assert_eq!((world.network.now().as_nanos(), started.elapsed().as_millis()), (2_500_001, 2));
        tokio::time::sleep(Duration::from_secs(5)).await;
        assert_eq!(world.network.now(), Duration::from_millis(5002));
    });
}

#[test]
#[should_panic(expected = "the simulation hangs")]
fn a_hang_is_reported() {
    World::run(Layout::new(vec![0, 1]), async |world| world.comms[0].recv_vec::<u8>(1).await.map(drop))
        .unwrap();
}

#[test]
fn a_seed_decides_the_whole_run() {
    let times = |seed| {
        let mut random = Rng::with_seed(0);
        let cases = KINDS.map(|kind| Case::<f32>::draw(&mut random, kind, 11, 20_000));
        let mut layout = Layout { seed, ..draw::layout(&mut random, 11) };
        (layout.inside.jitter, layout.inside.room_bytes) = (Duration::from_micros(50), 200);
        layout.between = layout.inside;
        World::run(layout, async |world| {
            let program = async |comm: &Communicator| {
                let mut times = Vec::new();
                for case in &cases {
                    case.run(comm).await.unwrap();
                    times.push(world.network.now());
                }
                times
            };
            let times = world.each(program).await;
            assert!(world.network.refusals() > 0, "links this small must fill");
            times
        })
    };
    assert_eq!(times(1), times(1));
    assert_ne!(times(1), times(2));
}
