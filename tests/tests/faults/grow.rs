//! Newcomers join a job that is running.

use std::net::TcpListener;
use std::thread;

use fanfold::{Builder, Communicator, Error};
use fanfold_tests::processes::wait_until;
use fanfold_tests::ranks::{Rendezvous, TIMEOUT, each, world};
use fanfold_tests::script::now;
use futures::executor::block_on;
use futures::future::{join, try_join_all};
use rustix::process::Signal;
use tempfile::TempDir;

use super::*;

pub fn at(rendezvous: &str) -> Builder {
    Communicator::builder().rendezvous(rendezvous).secret("a secret").timeout(TIMEOUT)
}

pub fn start(rendezvous: &str, world: usize) -> Vec<Communicator> {
    block_on(try_join_all((0..world).map(|rank| at(rendezvous).rank(rank).world_size(world).connect())))
        .unwrap()
}

#[test]
fn rank_0_is_replaced_again_and_again() {
    for (transport, by_tcp) in transports().into_iter().flat_map(|name| [(name, false), (name, true)]) {
        let (mut job, port) = (Job::new(transport), Rendezvous::reserve());
        if by_tcp {
            job.rendezvous = port.address();
        }
        let again = "names sums:1 shrink grow:1 ".repeat(4);
        job.start(3, |_| (program(), &again));
        for dead in 0..3 {
            job.nth(dead, "names", dead).says(&format!("[{dead}, {}, {}]", dead + 1, dead + 2));
            job.step(dead + 2, "names");
            job.signal(dead, Signal::KILL);
            let started = now();
            let name = job.add_newcomer(program(), &again);
            job.step(name, "join").says(&format!("rank 2 of 3, local {dead},"));
            assert_soon(&format!("{transport}, {}", job.rendezvous), started, job.step(name, "names").at);
        }
        job.step(5, "names").says("[3, 4, 5]");
    }
}

#[test]
fn a_world_of_one_takes_newcomers_in_turn_whatever_their_transports() {
    let mut job = Job::new("shm,tcp");
    job.start(1, |_| (program(), "await:0 grow:8 names grow:1 names sum:100000"));
    (0..8).for_each(|_| _ = job.add_newcomer(program(), "names grow:1 names sum:100000"));
    job.tell(0);
    job.all_say(1..9, "join", "of 9");
    let mut without_shm = program();
    without_shm.env("FANFOLD_TRANSPORTS", "tcp");
    job.add_newcomer(without_shm, "names sum:100000");
    job.step(9, "join").says("rank 9 of 10");
    job.all_say(0..10, "sum", "ok");
}

#[test]
fn a_newcomer_too_many_waits_and_one_that_has_left_is_not_counted() {
    jobs(
        2,
        |_| "names grow:2 await:0",
        |job| {
            job.all_say(0..2, "names", "[0, 1]");
            let quitter = job.add_newcomer(program(), "");
            thread::sleep(Duration::from_millis(500));
            job.processes[quitter].kill();
            let names = [(); 3].map(|()| job.add_newcomer(program(), "await:0"));
            job.all_say(0..2, "grow", "of 4");
            let joined = || names.iter().flat_map(|&name| job.outcomes(name, "join")).count();
            wait_until("two had joined", || joined() >= 2);
            thread::sleep(Duration::from_millis(500));
            assert_eq!(joined(), 2);
        },
    );
}

#[test]
fn a_death_ends_the_wait_for_newcomers() {
    jobs(
        3,
        |rank| if rank == 2 { "names grow:1" } else { "names grow:1 shrink" },
        |job| {
            job.all_say(0..3, "names", "[0, 1, 2]");
            thread::sleep(Duration::from_millis(100));
            job.signal(2, Signal::KILL);
            job.all_say(0..2, "grow", "rank 2 is gone");
            job.all_say(0..2, "shrink", "without [2]");
        },
    );
}

#[test]
fn a_grow_that_cannot_succeed_says_why_and_the_job_goes_on() {
    let (folder, port) = (TempDir::new().unwrap(), Rendezvous::reserve());
    let fails = |comms, count: fn(usize) -> usize, words: &str| {
        each(comms, async |comm: Communicator| {
            let error = comm.with_timeout(Duration::from_secs(2)).grow(count(comm.rank())).await.unwrap_err();
            assert!(error.to_string().contains(words), "{error}");
            comm.barrier().await.unwrap();
        });
    };
    let comms = start(&format!("file://{}", folder.path().display()), 2);
    fails(comms.clone(), |_| 1, "with 0 of 1 newcomers");
    fails(comms.clone(), |rank| rank + 1, "passed different counts");
    fails(comms, |_| usize::MAX, "at most 65536 ranks");
    fails(world(2, "shm"), |_| 1, "no rendezvous");
    let ports = [Rendezvous::reserve(), Rendezvous::reserve()];
    let on_one_port = [0, 1].map(|rank| {
        let own = ports[rank].address().rsplit_once(':').unwrap().1.parse().unwrap();
        ports[0].rank(rank, 2).transports("tcp").port(own).connect()
    });
    fails(block_on(try_join_all(on_one_port)).unwrap(), |_| 1, "needs one outside FANFOLD_LISTEN_PORT");
    let comms = start(&port.address(), 2);
    let _taken = TcpListener::bind(port.address().trim_start_matches("tcp://")).unwrap();
    fails(comms, |_| 1, "cannot listen for newcomers");
}

#[test]
fn a_process_that_cannot_be_taken_in_is_told_why() {
    let port = Rendezvous::reserve();
    let address = port.address();
    let comm = start(&address, 1).remove(0);
    let says = |outcome: fanfold::Result<Communicator>, words: &str| {
        assert!(outcome.as_ref().is_err_and(|error| error.to_string().contains(words)), "{outcome:?}");
    };
    says(Communicator::builder().newcomer().connect().wait(), "this is a newcomer");
    says(at(&address).newcomer().timeout(Duration::from_millis(50)).connect().wait(), "calls `grow`");
    let callers = async {
        says(at(&address).rank(1).world_size(2).connect().await, "takes only newcomers");
        says(at(&address).secret("another").newcomer().connect().await, "different secret");
        at(&address).newcomer().connect().await.unwrap()
    };
    let (grown, newcomer) = block_on(join(comm.grow(1), callers));
    assert_eq!((grown.unwrap().world_size(), newcomer.rank()), (2, 1));

    let comm = at(&address).transports("shm").rank(0).world_size(1).connect().wait().unwrap();
    let outcomes = block_on(join(comm.grow(1), at(&address).transports("tcp").newcomer().connect()));
    assert!(
        matches!(outcomes, (Err(Error::NoTransport { .. }), Err(Error::NoTransport { .. }))),
        "{outcomes:?}"
    );
}
