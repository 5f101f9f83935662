//! Calls on device memory, dropped and leaked at each of their yield points.

use fanfold::Communicator;
use fanfold_tests::held::Memory::Slice;
use fanfold_tests::held::{Held, junk};
use fanfold_tests::model::Form;
use fanfold_tests::polling::Fate::{self, Dropped, Leaked};
use fanfold_tests::polling::{Polled, at_each_yield_point, until};
use fanfold_tests::ranks::{assert_works, transports, world, worlds};
use fanfold_tests::trials::{abandon_collectives, abandon_receive, abandon_send, fresh_lanes};
use fanfold_tests::values::{assert_same, numbers};
use futures::FutureExt;

use crate::device;

pub fn an_abandoned_collective_gives_nobody_a_wrong_result() {
    let forms = [Form::AllReduce, Form::Broadcast, Form::AllToAllV, Form::ReduceScatterV];
    for (size, fate) in [(3, Dropped), (2, Leaked)] {
        abandon_collectives(size, &forms, 2000, [device(0, 0), device(1, 1)], fate, 8);
        abandon_collectives(2, &forms[..1], 300_000, [device(0, 0); 2], fate, 3);
    }
}

/// Runs `trial` for messages of one chunk and of several, beyond the budget of a link in a world of 8.
fn with_messages(trial: impl Fn(&[Communicator], usize, (Fate, usize)) -> bool) {
    for transport in transports() {
        let (comms, mut id) = (world(8, transport), 0);
        for (fate, count) in [(Dropped, 3), (Dropped, 400_000), (Leaked, 3), (Leaked, 400_000)] {
            at_each_yield_point(8, |polls| {
                println!("{transport}, {count} elements, {fate:?} after {polls} polls");
                trial(&fresh_lanes(&comms[..2], &mut id), count, (fate, polls))
            });
        }
        assert_works(&comms);
    }
}

pub fn an_abandoned_send_delivers_all_or_nothing() {
    for is_awaited in [true, false] {
        with_messages(|lanes, count, fate| abandon_send(lanes, device(0, 0), count, fate, is_awaited));
    }
    // The receiver may be copying the message itself at the time.
    with_messages(|lanes, count, (_, polls)| {
        let sent = numbers(polls, count);
        let (mut held, mut room) =
            (Held::new(device(0, 0), &sent), Held::<u32>::new(device(1, 0), &junk(count)));
        let mut data = room.data();
        let mut recv = Polled::new(lanes[1].recv(&mut data, 0));
        let has_finished = {
            let data = held.data();
            let mut send = Polled::new(lanes[0].send(&data, 1));
            (0..polls).any(|_| send.poll() | recv.poll() && send.output.is_some())
        };
        held.scribble();
        let mut marker = Polled::new(lanes[0].send(&[u32::MAX], 1));
        until(|| marker.poll() & recv.poll());
        let received = recv.abandon(Dropped).unwrap().unwrap();
        drop(data);
        match received {
            1 if !has_finished => assert_eq!(room.values()[0], u32::MAX),
            _ => assert_same(room.values(), &sent),
        }
        has_finished
    });
}

pub fn an_abandoned_receive_loses_nothing() {
    for (way, from) in [device(1, 0), Slice(0)].into_iter().enumerate() {
        with_messages(|lanes, count, fate| abandon_receive(lanes, [from, device(0, 0)], count, fate, way));
    }
}

pub fn receives_that_are_all_dropped_after_one_poll_still_get_the_message() {
    for comms in worlds([2]) {
        for count in [5, 1_200_000] {
            let sent = numbers(1, count);
            let (mut held, mut room) =
                (Held::new(device(0, 0), &sent), Held::<u32>::new(device(0, 0), &junk(count)));
            let data = held.data();
            let mut send = Polled::new(comms[0].send(&data, 1));
            until(|| {
                send.poll();
                comms[1].recv(&mut room.data(), 0).now_or_never().is_some_and(|got| got == Ok(count))
            });
            assert_same(room.values(), &sent);
        }
    }
}
