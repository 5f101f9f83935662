//! Every public future, dropped and leaked at each of its yield points.

use fanfold::{Communicator, Error};
use fanfold_tests::held::Held;
use fanfold_tests::held::Memory::{self, Buffer, Slice};
use fanfold_tests::model::{FORMS, Form};
use fanfold_tests::polling::Fate::{self, Dropped, Leaked};
use fanfold_tests::polling::{Polled, at_each_yield_point, until};
use fanfold_tests::ranks::{Rendezvous, assert_works, each, run, transports, world, worlds};
use fanfold_tests::trials::{self, fresh_lanes, reuse};
use fanfold_tests::values::{assert_same, numbers, sum_of_numbers};
use futures::FutureExt;

fn abandon_collectives(size: usize, forms: &[Form], count: usize, fate: Fate, exact: usize) {
    trials::abandon_collectives(size, forms, count, [Slice(0), Buffer], fate, exact);
}

/// Enough to fill more than a slot, and for a buffer to be read in place.
const MEDIUM: usize = 17_000;

#[test]
fn a_dropped_collective_fails_the_others_or_gives_them_the_right_result() {
    abandon_collectives(3, FORMS, MEDIUM, Dropped, 16);
}

#[test]
fn a_leaked_collective_gives_nobody_a_wrong_result() {
    abandon_collectives(2, FORMS, MEDIUM, Leaked, 16);
}

#[test]
fn collectives_of_many_chunks_may_be_abandoned() {
    for fate in [Dropped, Leaked] {
        abandon_collectives(2, &[Form::AllReduce, Form::Broadcast], 300_000, fate, 4);
    }
}

#[test]
fn collectives_that_leave_the_fixed_graph_may_be_abandoned() {
    for fate in [Dropped, Leaked] {
        abandon_collectives(10, &[Form::AllToAllV, Form::CustomShift], 100, fate, 8);
    }
}

#[test]
fn ranks_that_drop_calls_while_their_peers_run_never_cause_a_wrong_result() {
    const COUNT: usize = 60_000;
    for comms in worlds([2, 3]) {
        each(comms, async |comm| {
            let (rank, world) = (comm.rank(), comm.world_size());
            let (own, sum) = (numbers(rank, COUNT), sum_of_numbers(0..world, COUNT));
            for id in 0..200 {
                let (lane, mut x) =
                    (comm.lane(id as u64), Held::new([Buffer, Buffer, Slice(0)][id % 3], &own));
                let outcome = {
                    let mut data = x.data();
                    let mut call = Polled::new(lane.all_reduce(&mut data));
                    if id % world == rank {
                        (0..id % 7).any(|_| call.poll());
                    } else {
                        until(|| call.poll());
                    }
                    call.abandon(Dropped)
                };
                match outcome {
                    Some(Ok(())) => assert_same(x.values(), &sum),
                    Some(Err(error)) => assert_eq!(error, Error::Cancelled { rank: id % world }),
                    None => {}
                }
                reuse(&mut x, id / 2);
                comm.barrier().await.unwrap();
                x.assert_is_junk();
            }
        });
    }
}

/// Runs `trial` for messages that are small, medium and beyond the budget, which is least in a world of 8.
fn with_messages(trial: impl Fn(&[Communicator], Memory, usize, usize) -> bool) {
    for transport in transports() {
        let (comms, mut id) = (world(8, transport), 0);
        for memory in [Slice(0), Buffer] {
            for (count, exact) in [(3, 16), (MEDIUM * 5, 16), (600_000, 3)] {
                at_each_yield_point(exact, |polls| {
                    println!("{transport}, {memory:?}, {count} elements, {polls} polls");
                    trial(&fresh_lanes(&comms[..2], &mut id), memory, count, polls)
                });
            }
        }
        assert_works(&comms);
    }
}

fn abandon_sends(fate: Fate, is_awaited: bool) {
    with_messages(|lanes, memory, count, polls| {
        trials::abandon_send(lanes, memory, count, (fate, polls), is_awaited)
    });
}

#[test]
fn a_dropped_send_delivers_all_or_nothing() {
    abandon_sends(Dropped, true);
    abandon_sends(Dropped, false);
}

#[test]
fn a_leaked_send_delivers_all_or_nothing() {
    abandon_sends(Leaked, true);
}

fn abandon_receives(fate: Fate, way: usize) {
    with_messages(|lanes, memory, count, polls| {
        trials::abandon_receive(lanes, [memory; 2], count, (fate, polls), way)
    });
}

#[test]
fn a_dropped_receive_loses_nothing() {
    (0..4).for_each(|way| abandon_receives(Dropped, way));
}

#[test]
fn a_leaked_receive_leaves_its_buffer_alone() {
    (0..4).for_each(|way| abandon_receives(Leaked, way));
}

#[test]
fn receives_that_are_all_dropped_after_one_poll_still_get_the_message() {
    for comms in worlds([2]) {
        let (sent, mut room) = (numbers(1, 1_500_000), vec![0; 1_500_000]);
        let mut send = Polled::new(comms[0].send(&sent, 1));
        until(|| {
            send.poll();
            comms[1].recv(&mut room, 0).now_or_never().is_some_and(|count| count == Ok(sent.len()))
        });
        assert_same(&room, &sent);
    }
}

/// These futures only wait for the control thread, so they have one yield point.
#[test]
fn joining_and_closing_may_be_abandoned() {
    for (fate, polls) in [(Dropped, 0), (Dropped, 1), (Leaked, 0), (Leaked, 1)] {
        let mut local = Polled::new(Communicator::local(3));
        (0..polls).any(|_| local.poll());
        local.abandon(fate);

        for comms in worlds([2]) {
            comms[0].send(&[7u8], 1).wait().unwrap();
            let mut close = Polled::new(comms[0].close());
            (0..polls).any(|_| close.poll());
            close.abandon(fate);
            assert_eq!(run(comms[1].recv_vec::<u8>(0)).unwrap().data, [7]);
            assert!(matches!(run(comms[1].barrier()), Err(Error::PeerGone { rank: 0, .. })));
        }
    }
}

#[test]
fn a_dropped_join_frees_its_port() {
    let rendezvous = Rendezvous::reserve();
    let is_listening = || std::net::TcpStream::connect(&rendezvous.address()["tcp://".len()..]).is_ok();
    let mut join = Polled::new(rendezvous.rank(0, 2).connect());
    until(|| !join.poll() && is_listening());
    drop(join);
    until(|| !is_listening());
    let joins = [0, 1].map(|rank| rendezvous.rank(rank, 2).connect());
    assert_works(&run(futures::future::try_join_all(joins)).unwrap());
}
