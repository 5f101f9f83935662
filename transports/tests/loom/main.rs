//! Loom models of the shared-memory link, run on the very file that the library compiles.
//!
//! A model fails on a wrong value, on two unordered accesses to an entry, a slot or a lent payload,
//! and on a lost wake-up, which loom reports as a deadlock.

#[path = "../../src/shm/queue.rs"]
mod queue;
mod region;

use std::rc::Rc;

use fanfold_transports::{Header, Interest};
use loom::sync::mpsc::{Receiver, Sender, channel};

use self::queue::{Frame, Queue};
use self::region::{ENTRIES, Region, SLOTS, Shared};

/// Each one more costs about five times the time. `LOOM_MAX_PREEMPTIONS` overrides it.
const PREEMPTIONS: usize = 3;

/// A queue, and a channel in place of the socket that carries wake-ups.
struct End {
    queue: Queue,
    wake: Sender<()>,
    woken: Rc<Receiver<()>>,
}

impl End {
    /// Sleeps as the NIC actor does: look, arm, look again.
    fn until<T>(&mut self, interest: Interest, look: impl Fn(&mut Queue) -> Option<T>) -> T {
        loop {
            if let Some(found) = look(&mut self.queue) {
                return found;
            }
            self.queue.arm(interest);
            if let Some(found) = look(&mut self.queue) {
                return found;
            }
            self.woken.recv().unwrap();
        }
    }

    fn flush(&mut self) {
        if self.queue.must_wake() {
            self.wake.send(()).unwrap();
        }
    }

    fn send(&mut self, value: u64, slot: Option<u8>) {
        self.until(Interest::FramesAndRoom, |queue| queue.has_entry().then_some(()));
        let frame = Frame { header: [value; 5], inline: [value; 2], extent: slot.unwrap_or(SLOTS).into() };
        // SAFETY: `has_entry` has just returned true.
        unsafe { self.queue.publish(&frame) };
        self.flush();
    }

    fn send_in_slot(&mut self, value: u64) {
        let slot = self.until(Interest::FramesAndRoom, Queue::take_slot);
        self.queue.region().slot(slot).set(value);
        self.send(value, Some(slot));
    }

    fn receive_lent(&mut self, value: u64, lent: Option<&Shared<u64>>) {
        let frame = self.until(Interest::Frames, |queue| queue.front());
        assert_eq!((frame.header, frame.inline), ([value; 5], [value; 2]));
        let slot = Some(frame.extent as u8).filter(|slot| *slot < SLOTS);
        if let Some(slot) = slot {
            assert_eq!(self.queue.region().slot(slot).get(), value);
        }
        assert!(lent.is_none_or(|lent| lent.get() == value));
        self.queue.consume(slot, lent.is_some());
        self.flush();
    }

    fn receive(&mut self, value: u64) {
        self.receive_lent(value, None);
    }
}

/// Runs the two ends, which share a payload that can be lent, in every order that loom tells apart.
fn model(first: fn(&mut End, &Shared<u64>), second: fn(&mut End, &Shared<u64>)) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(PREEMPTIONS);
    builder.check(move || {
        let [ours, theirs] = Region::pair();
        let [(wake_us, we_wake), (wake_them, they_wake)] =
            [(); 2].map(|()| channel()).map(|(wake, woken)| (wake, Rc::new(woken)));
        // A wake-up may come after its end is done, so the receivers outlive both ends.
        let mut us = End { queue: Queue::new(ours, true), wake: wake_them, woken: we_wake.clone() };
        let mut them = End { queue: Queue::new(theirs, false), wake: wake_us, woken: they_wake.clone() };
        let lent = Rc::<Shared<u64>>::default();
        let borrowed = lent.clone();
        let peer = loom::thread::spawn(move || second(&mut them, &borrowed));
        first(&mut us, &lent);
        peer.join().unwrap();
    });
}

#[test]
fn an_entry_is_reused_only_once_it_is_consumed() {
    model(
        |end, _| (1..=ENTRIES + 1).for_each(|value| end.send(value, None)),
        |end, _| (1..=ENTRIES + 1).for_each(|value| end.receive(value)),
    );
}

#[test]
fn a_slot_is_refilled_only_once_it_is_handed_back() {
    model(
        |end, _| (1..=2).for_each(|value| end.send_in_slot(value)),
        |end, _| (1..=2).for_each(|value| end.receive(value)),
    );
}

#[test]
fn slots_that_cross_are_kept_and_used_again() {
    let exchange = |end: &mut End, _: &Shared<u64>| {
        for value in 1..=2 {
            end.send_in_slot(value);
            end.receive(value);
        }
    };
    model(exchange, exchange);
}

#[test]
fn a_lent_payload_is_free_once_its_frame_is_taken() {
    model(
        |end, lent| {
            lent.set(7);
            end.send(7, None);
            end.until(Interest::FramesAndRoom, |queue| (queue.taken() == 1).then_some(()));
            lent.set(8);
        },
        |end, lent| end.receive_lent(7, Some(lent)),
    );
}
