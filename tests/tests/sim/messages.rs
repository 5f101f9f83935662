//! Messages between random ranks.

use std::time::Duration;

use fanfold::Communicator;
use fastrand::Rng;
use futures::future::{join, join_all};

use crate::draw::{self, assert_same, for_seeds};
use crate::world::World;

const LANES: u64 = 3;

struct Letter {
    from: usize,
    to: usize,
    lane: u64,
    data: Vec<u32>,
}

fn letters(random: &mut Rng, world: usize) -> Vec<Letter> {
    // Few ranks take part, so that letters queue behind each other.
    let ranks: Vec<_> = (0..5).map(|_| random.usize(..world)).collect();
    let letter = |number| {
        // The first few may be too long to be sent unasked.
        let count = draw::up_to(random, if number < 6 { 100_000 } else { 2000 });
        let [from, to] = [(); 2].map(|()| ranks[random.usize(..ranks.len())]);
        Letter { from, to, lane: random.u64(..LANES), data: draw::values(random, count) }
    };
    (0..60).map(letter).collect()
}

/// Lane 0 receives into buffers, lane 1 from any rank, and lane 2 drops its receives at random times.
async fn receive(world: &World, comm: &Communicator, lane: u64, mut due: Vec<&Letter>, mut random: Rng) {
    while let Some(&&Letter { from, ref data, .. }) = due.first() {
        let (from, found) = if lane == 1 {
            let message = comm.recv_vec::<u32>(None).await.unwrap();
            (message.from, message.data)
        } else {
            let (mut buffer, mut patience) = (vec![0; data.len() + 3], Duration::from_micros(1));
            let count = loop {
                patience += draw::delay(&mut random, 4 * patience);
                tokio::select! {
                    biased;
                    count = comm.recv(&mut buffer, from) => break count.unwrap(),
                    () = world.network.sleep(patience), if lane == 2 => {}
                }
                buffer.fill(0);
            };
            (from, buffer[..count].to_vec())
        };
        let oldest = due.iter().position(|letter| letter.from == from).expect("nothing is due from there");
        assert_same(&found, &due.remove(oldest).data, (from, comm.rank(), lane));
    }
}

#[test]
fn messages_arrive_whole_and_in_order() {
    for_seeds(0..30, |random| {
        let size = 1 + draw::up_to(random, 69);
        let (letters, seed) = (letters(random, size), random.u64(..));
        World::run(draw::layout(random, size), async |world| {
            let in_lane = async |comm: Communicator, lane| {
                let letters = || letters.iter().filter(|letter| letter.lane == lane);
                let sent = letters().filter(|letter| letter.from == comm.rank());
                let sends = join_all(sent.map(|letter| comm.send(&letter.data, letter.to)));
                let due = letters().filter(|letter| letter.to == comm.rank()).collect();
                let (sent, ()) = join(sends, receive(world, &comm, lane, due, Rng::with_seed(seed))).await;
                sent.into_iter().for_each(Result::unwrap);
            };
            world
                .each(async |comm| join_all((0..LANES).map(|lane| in_lane(comm.lane(lane), lane))).await)
                .await;
        });
    });
}
