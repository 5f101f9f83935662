//! Every public future, dropped and leaked at each of its yield points.

use fanfold::{Communicator, Error, Result};
use fanfold_tests::held::Memory::{self, Buffer, Slice};
use fanfold_tests::held::{Held, junk};
use fanfold_tests::model::{Case, FORMS, Form, Side};
use fanfold_tests::polling::Fate::{self, Dropped, Leaked};
use fanfold_tests::polling::{Polled, at_each_yield_point, poll_all, until};
use fanfold_tests::ranks::{Rendezvous, assert_works, each, lanes, run, transports, world, worlds};
use fanfold_tests::values::{assert_same, numbers, sum_of_numbers};
use futures::future::LocalBoxFuture;
use futures::{FutureExt, StreamExt, TryFutureExt};

/// How many rounds the other ranks go on for after a leak. They would wait until their deadline.
const ROUNDS_AFTER_A_LEAK: usize = 10;

fn fresh_lanes(comms: &[Communicator], last_id: &mut u64) -> Vec<Communicator> {
    *last_id += 1;
    lanes(comms, *last_id)
}

/// What a caller may do with its memory once the future is gone: write to it, or free it for other use.
fn reuse<T: fanfold::Element>(held: &mut Held<T>, polls: usize) {
    if polls.is_multiple_of(2) { held.scribble() } else { held.reallocate() }
}

/// Abandons the call of rank `victim` after `polls` polls, and says whether it had finished by then.
fn abandon_collective(lanes: &[Communicator], case: &Case, victim: usize, fate: Fate, polls: usize) -> bool {
    let mut sides = case.sides::<f32>(lanes);
    let (mut own, mut lanes) = (sides.remove(victim), lanes.to_vec());
    let lane = lanes.remove(victim);
    let mut arguments: Vec<_> = sides.iter_mut().map(Side::arguments).collect();
    let mut others: Vec<_> =
        arguments.iter_mut().zip(&lanes).map(|(arguments, lane)| Polled::new(arguments.call(lane))).collect();
    let outcome = {
        let mut arguments = own.arguments();
        let mut call = Polled::new(arguments.call(&lane));
        for _ in 0..polls {
            poll_all(&mut others);
            call.poll();
        }
        call.abandon(fate)
    };
    let trial = format!("{case:?}, rank {victim} {fate:?} after {polls} polls");
    if let Some(outcome) = &outcome {
        assert_eq!(*outcome, Ok(()), "{trial}");
        own.assert_is_right();
    }
    reuse(&mut own.input, polls);
    reuse(&mut own.output, polls);

    if fate == Leaked && outcome.is_none() {
        (0..ROUNDS_AFTER_A_LEAK).any(|_| poll_all(&mut others));
    } else {
        until(|| poll_all(&mut others));
    }
    let outcomes: Vec<_> = others.into_iter().map(|call| call.abandon(Dropped)).collect();
    drop(arguments);
    for (side, theirs) in sides.iter().zip(outcomes) {
        match theirs {
            Some(Ok(())) if polls > 0 => side.assert_is_right(),
            None => {}
            Some(theirs) => {
                assert!(fate == Dropped && outcome.is_none(), "{trial}: {theirs:?}");
                assert_eq!(theirs, Err(Error::Cancelled { rank: victim }), "{trial}");
            }
        }
    }
    lanes.insert(victim, lane);
    assert_works(&fanfold_tests::ranks::lanes(&lanes, u64::MAX));
    own.input.assert_is_junk();
    own.output.assert_is_junk();
    outcome.is_some()
}

fn abandon_collectives(size: usize, forms: &[Form], count: usize, fate: Fate, exact: usize) {
    for comms in worlds([size]) {
        let mut id = 0;
        for (turn, &form) in forms.iter().enumerate() {
            for (victim, memory) in [Slice(0), Buffer].into_iter().enumerate() {
                // The victim is the root with one kind of memory, and not with the other.
                let case = Case { root: turn % 2, ..Case::new(form, size, count, memory) };
                at_each_yield_point(exact, |polls| {
                    abandon_collective(&fresh_lanes(&comms, &mut id), &case, victim, fate, polls)
                });
            }
        }
    }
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
        let (sent, mut recv) = (numbers(polls, count), Polled::new(lanes[1].recv_vec::<u32>(0)));
        let mut held = Held::new(memory, &sent);
        let outcome = {
            let data = held.data();
            let mut send = Polled::new(lanes[0].send(&data, 1));
            for _ in 0..polls {
                send.poll();
                let _ = is_awaited && recv.poll();
            }
            send.abandon(fate)
        };
        assert!(matches!(outcome, None | Some(Ok(()))), "{outcome:?}");
        reuse(&mut held, polls);
        if fate == Leaked && outcome.is_none() {
            if (0..ROUNDS_AFTER_A_LEAK).any(|_| recv.poll()) {
                assert_same(&recv.output.unwrap().unwrap().data, &sent);
            }
        } else {
            let mut marker = Polled::new(lanes[0].send(&[u32::MAX], 1));
            until(|| {
                marker.poll();
                recv.poll()
            });
            let first = recv.output.unwrap().unwrap().data;
            if outcome.is_some() || first != [u32::MAX] {
                assert_same(&first, &sent);
                let mut second = Polled::new(lanes[1].recv_vec::<u32>(0));
                until(|| marker.poll() & second.poll());
                assert_eq!(second.output.unwrap().unwrap().data, [u32::MAX]);
            }
        }
        // With nobody receiving, a large send never finishes.
        outcome.is_some() || !is_awaited && polls > 8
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
        let (sent, mut room) = (numbers(polls, count), Held::<u32>::new(memory, &junk(count)));
        let mut outgoing = Held::new(memory, &sent);
        let data = outgoing.data();
        let mut send = Polled::new(lanes[0].send(&data, 1));
        let outcome = {
            let (lane, mut room) = (&lanes[1], room.data());
            let recv: LocalBoxFuture<'_, Result<Option<Vec<u32>>>> = match way {
                0 => lane.recv(&mut room, 0).map_ok(|_| None).boxed_local(),
                1 => lane.recv_any(&mut room).map_ok(|_| None).boxed_local(),
                2 => lane.recv_vec(0).map_ok(|message| Some(message.data)).boxed_local(),
                _ => {
                    lane.messages().into_future().map(|(next, _)| Ok(Some(next.unwrap()?.data))).boxed_local()
                }
            };
            let mut recv = Polled::new(recv);
            for _ in 0..polls {
                recv.poll();
                send.poll();
            }
            recv.abandon(fate)
        };
        if let Some(outcome) = outcome {
            assert_same(outcome.unwrap().as_deref().unwrap_or(room.values()), &sent);
            return true;
        }
        reuse(&mut room, polls);
        if fate == Dropped || polls == 0 {
            let mut again = Polled::new(lanes[1].recv_vec::<u32>(0));
            until(|| send.poll() & again.poll());
            assert_same(&again.output.unwrap().unwrap().data, &sent);
        } else {
            (0..ROUNDS_AFTER_A_LEAK).any(|_| send.poll());
        }
        assert!(matches!(send.output, None | Some(Ok(()))), "{:?}", send.output);
        room.assert_is_junk();
        false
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
