//! The survivors agree on a new world.

use std::thread;

use fanfold::{Communicator, Error};
use fanfold_tests::ranks::{each, in_worlds, world};

use super::*;

#[test]
fn survivors_keep_their_order_and_learn_who_was_dropped() {
    for (world, dead) in [(4, 2), (4, 0), (20, 0)] {
        let script =
            |rank| if rank == dead { "names await:0 die" } else { "names sum:1 shrink names sum:100000" };
        jobs(world, script, |job| {
            job.all_say(0..world, "names", "[0, 1");
            job.tell(0);
            let names: Vec<_> = all_but(world, [dead]).collect();
            for (rank, &name) in names.iter().enumerate() {
                job.step(name, "shrink")
                    .says(&format!("rank {rank} of {}, local {name}, without [{dead}]", world - 1));
                job.nth(name, "names", 1).says(&format!("{names:?}"));
                job.nth(name, "sum", 1).says("ok");
            }
            let working = names.iter().map(|&name| job.nth(name, "names", 1).at).max().unwrap();
            assert_soon(
                &format!("from rank {dead}'s death to a call"),
                job.step(dead, "die:now").at,
                working,
            );
        });
    }
}

#[test]
fn a_minority_goes_on_when_the_others_are_dead() {
    jobs(
        12,
        |rank| if rank == 8 || rank == 3 { "names recover" } else { "names die" },
        |job| {
            job.all_say([3, 8], "recover", "[3, 8]");
        },
    );
}

#[test]
fn a_second_rank_or_the_leader_may_die_while_the_others_wait() {
    for second in [0, 2] {
        let script = |rank| match rank {
            1 => "names die",
            4 => "names await:0 shrink names",
            _ => "names sum:1 shrink names",
        };
        jobs(5, script, |job| {
            job.all_say([0, 2, 3], "sum", "rank 1 is gone");
            thread::sleep(Duration::from_millis(100));
            job.processes[second].kill();
            job.tell(0);
            for name in all_but(5, [1, second]) {
                job.nth(name, "names", 1).says(&format!("[{}, 3, 4]", 2 - second));
            }
        });
    }
}

#[test]
fn with_nobody_dead_and_the_lane_closed_all_go_on_afresh() {
    in_worlds([1, 2, 9], async |comm| {
        let (rank, world) = (comm.rank(), comm.world_size());
        comm.send(&[1u8], (rank + 1) % world).await.unwrap();
        drop(comm.barrier());
        let fresh = comm.shrink().await.unwrap();
        assert_eq!((fresh.rank(), fresh.world_size(), fresh.dropped_ranks()), (rank, world, &[][..]));
        assert_eq!(comm.lane(1).barrier().await, Err(Error::Closed));
        assert!(comm.shrink().await.unwrap_err().to_string().contains("shrunk or grown already"));
        comm.close().await.unwrap();

        fresh.send(&[2u8], (rank + 1) % world).await.unwrap();
        assert_eq!(fresh.recv_vec::<u8>((rank + world - 1) % world).await.unwrap().data, [2]);
        fresh.barrier().await.unwrap();
    });
}

#[test]
fn a_part_of_a_split_shrinks_and_leaves_the_whole_alone() {
    in_worlds([4], async |comm| {
        let pair = comm.split(comm.rank() / 2, 0).await.unwrap();
        match pair.rank() {
            0 => pair.close().await.unwrap(),
            _ => assert_eq!(pair.shrink().await.unwrap().dropped_ranks(), [0]),
        }
        comm.barrier().await.unwrap();
    });
}

#[test]
fn ranks_that_close_as_soon_as_they_have_shrunk_do_not_confuse_the_others() {
    for transport in transports() {
        each(world(10, transport), async |mut comm: Communicator| {
            for _ in 0..10 {
                let fresh = comm.shrink().await.unwrap();
                std::mem::replace(&mut comm, fresh).abort();
                assert_eq!(comm.world_size(), 10);
            }
        });
    }
}
