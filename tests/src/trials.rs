//! Trials that any kind of memory must pass: drawn cases, and calls that are abandoned.

use fanfold::{Communicator, DataType, Error, ReduceOp, Result};
use futures::future::LocalBoxFuture;
use futures::{FutureExt, StreamExt, TryFutureExt};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;

use crate::held::Memory::{self, Buffer, Range, Slice};
use crate::held::{Held, junk};
use crate::model::{Case, FORMS, Form, Side};
use crate::polling::Fate::{self, Dropped, Leaked};
use crate::polling::{Polled, at_each_yield_point, poll_all, until};
use crate::ranks::{assert_works, lanes, worlds};
use crate::values::{assert_same, numbers, operators};

/// Any kind of host memory.
pub fn host_memory() -> BoxedStrategy<Memory> {
    prop_oneof![(0..9usize).prop_map(Slice), Just(Buffer), (0..70usize).prop_map(Range)].boxed()
}

/// Counts are spread evenly over the powers of two, up to about `most` for each rank.
fn cases(
    form: Form,
    world: usize,
    most: usize,
    memory: BoxedStrategy<Memory>,
) -> impl Strategy<Value = Case> {
    let count =
        prop_oneof![1 => Just(0), 5 => (0..most.ilog2()).prop_flat_map(|bits| 1usize << bits..2 << bits)];
    let arithmetic = select(DataType::ALL).prop_flat_map(move |dtype| {
        // The mean of some of the ranks is not defined.
        let ops: Vec<_> =
            operators(dtype).filter(|&op| (form, op) != (Form::CustomWindow, ReduceOp::Avg)).collect();
        (Just(dtype), select(ops))
    });
    let memory = prop::collection::vec([memory.clone(), memory], 1..4);
    (arithmetic, 0..world, prop::collection::vec(count, world), memory, any::<bool>()).prop_map(
        move |((dtype, op), root, counts, memory, scaled)| Case {
            form,
            dtype,
            op,
            root,
            counts,
            memory,
            scaled,
        },
    )
}

/// Checks drawn cases of every form in each of the [`worlds`]. All ranks together have up to `most` elements.
pub fn check_drawn_cases(
    sizes: impl IntoIterator<Item = usize>,
    cases_of_each_form: usize,
    most: usize,
    memory: BoxedStrategy<Memory>,
) {
    let mut runner = TestRunner::deterministic();
    for comms in worlds(sizes) {
        for &form in FORMS {
            let cases = cases(form, comms.len(), most / comms.len().pow(2), memory.clone());
            for _ in 0..cases_of_each_form {
                cases.new_tree(&mut runner).unwrap().current().check(&comms);
            }
        }
    }
}

/// How many rounds the other ranks go on for after a leak. They would wait until their deadline.
const ROUNDS_AFTER_A_LEAK: usize = 10;

/// Each rank's handle to a lane that has not been used.
pub fn fresh_lanes(comms: &[Communicator], last_id: &mut u64) -> Vec<Communicator> {
    *last_id += 1;
    lanes(comms, *last_id)
}

/// What a caller may do with its memory once the future is gone: write to it, or free it for other use.
pub fn reuse<T: fanfold::Element>(held: &mut Held<T>, polls: usize) {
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
    assert_works(&crate::ranks::lanes(&lanes, u64::MAX));
    own.input.assert_is_junk();
    own.output.assert_is_junk();
    outcome.is_some()
}

/// Abandons each form at each yield point: rank 0 with all in the first memory, and rank 1 with the second.
pub fn abandon_collectives(
    size: usize,
    forms: &[Form],
    count: usize,
    memories: [Memory; 2],
    fate: Fate,
    exact: usize,
) {
    for comms in worlds([size]) {
        let mut id = 0;
        for (turn, &form) in forms.iter().enumerate() {
            for (victim, memory) in memories.into_iter().enumerate() {
                // The victim is the root with one kind of memory, and not with the other.
                let case = Case { root: turn % 2, ..Case::new(form, size, count, memory) };
                at_each_yield_point(exact, |polls| {
                    abandon_collective(&fresh_lanes(&comms, &mut id), &case, victim, fate, polls)
                });
            }
        }
    }
}

/// Abandons a send from rank 0 to rank 1 after `polls` polls, and says whether more would change nothing.
pub fn abandon_send(
    lanes: &[Communicator],
    memory: Memory,
    count: usize,
    (fate, polls): (Fate, usize),
    is_awaited: bool,
) -> bool {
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
}

/// Abandons one of the four ways to receive after `polls` polls, and says whether it had finished by then.
pub fn abandon_receive(
    lanes: &[Communicator],
    [from, into]: [Memory; 2],
    count: usize,
    (fate, polls): (Fate, usize),
    way: usize,
) -> bool {
    let (sent, mut room) = (numbers(polls, count), Held::<u32>::new(into, &junk(count)));
    let mut outgoing = Held::new(from, &sent);
    let data = outgoing.data();
    let mut send = Polled::new(lanes[0].send(&data, 1));
    let outcome = {
        let (lane, mut room) = (&lanes[1], room.data());
        let recv: LocalBoxFuture<'_, Result<Option<Vec<u32>>>> = match way {
            0 => lane.recv(&mut room, 0).map_ok(|_| None).boxed_local(),
            1 => lane.recv_any(&mut room).map_ok(|_| None).boxed_local(),
            2 => lane.recv_vec(0).map_ok(|message| Some(message.data)).boxed_local(),
            _ => lane.messages().into_future().map(|(next, _)| Ok(Some(next.unwrap()?.data))).boxed_local(),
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
}
