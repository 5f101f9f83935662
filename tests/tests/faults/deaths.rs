//! A rank that is killed, closes or aborts is named on the others.

use std::thread;

use fanfold::Error;
use fanfold_tests::ranks::world;
use fanfold_tests::script::now;
use rustix::process::{Pid, Signal, kill_process};

use super::*;

#[test]
fn a_rank_killed_during_calls_is_named_on_every_survivor() {
    for (world, count) in [(4, 1), (4, 500_000), (20, 1)] {
        // A survivor that exited could be named in its turn.
        let script = &format!("names sums:{count} await:0");
        jobs(
            world,
            |_| script,
            |job| {
                job.all_say(0..world, "names", "[0, 1");
                thread::sleep(Duration::from_millis(100));
                let killed = now();
                job.signal(1, Signal::KILL);
                assert_soon(script, killed, job.all_say(all_but(world, [1]), "sums", "rank 1 is gone"));
            },
        );
    }
}

#[test]
fn a_dead_rank_is_named_though_the_ranks_in_between_make_no_call() {
    // Rank 19's neighbours are 3 and 16 to 18.
    let script = |rank| match rank {
        1 => "names await:0 die",
        19 => "names sum:1",
        _ => "names await:1",
    };
    jobs(20, script, |job| {
        job.all_say(0..20, "names", "[0, 1");
        job.tell(0);
        assert_soon("far away", job.step(1, "die:now").at, job.all_say([19], "sum", "rank 1 is gone"));
    });
}

#[test]
fn a_killed_rank_is_named_though_it_left_a_forked_child() {
    jobs(
        3,
        |rank| if rank == 0 { "names fork die" } else { "names sum:1 shrink" },
        |job| {
            let child = Pid::from_raw(job.step(0, "fork").text.parse().unwrap()).unwrap();
            let named = job.all_say(1..3, "sum", "rank 0 is gone");
            job.all_say(1..3, "shrink", "without [0]");
            kill_process(child, Signal::KILL).expect("the child is still running");
            assert_soon("with a child", job.step(0, "die:now").at, named);
        },
    );
}

#[test]
fn a_killed_rank_fails_the_messages_that_need_it() {
    // Rank 9 is no neighbour of rank 2's, and has no link to it when it dies.
    let script = |rank| match rank {
        0 => "names recv:2 await:1",
        1 => "names recv await:1",
        2 => "names sleep:200 die",
        3 => "names send:2:50000000 await:1",
        9 => "names await:0 recv:2",
        _ => "names await:1",
    };
    jobs(10, script, |job| {
        let named =
            job.all_say([0, 1], "recv", "rank 2 is gone").max(job.all_say([3], "send", "rank 2 is gone"));
        assert_soon("messages", job.step(2, "die:now").at, named);
        job.tell(0);
        job.all_say([9], "recv", "rank 2 is gone");
    });
}

#[test]
fn what_was_sent_before_close_arrives_after_its_sender_has_exited() {
    let scripts = ["await:0 recv:1 recv:1 recv:1", "send:0:1 send:0:1000000 close"];
    jobs(
        2,
        |rank| scripts[rank],
        |job| {
            job.processes.pop().unwrap().succeeds();
            job.tell(0);
            for (index, words) in
                ["1 of 1", "1000000 of 1", "it closed its communicator"].into_iter().enumerate()
            {
                job.nth(0, "recv", index).says(words);
            }
        },
    );
}

#[test]
fn abort_waits_for_nothing_and_fails_the_calls_of_other_threads() {
    for transport in transports() {
        let comms = world(3, transport);
        let (comm, bulk) = (&comms[0], vec![0u8; 50 << 20]);
        thread::scope(|scope| {
            let calls = [
                scope.spawn(|| comm.barrier().wait()),
                scope.spawn(|| comm.send(&bulk, 1).wait()),
                scope.spawn(|| comm.lane(1).recv_vec::<u8>(None).wait().map(drop)),
            ];
            let peer = scope.spawn(|| comms[2].recv_vec::<u8>(0).wait());
            thread::sleep(Duration::from_millis(100));
            let started = now();
            comm.abort();
            assert_soon("abort", started, now());
            calls.into_iter().for_each(|call| assert_eq!(call.join().unwrap(), Err(Error::Closed)));
            assert_soon("abort's calls", started, now());
            assert!(matches!(peer.join().unwrap(), Err(Error::PeerGone { rank: 0, .. })));
        });
        assert_eq!(comm.barrier().wait(), Err(Error::Closed));
        assert_eq!(comm.shrink().wait().unwrap_err(), Error::Closed);
    }
}
