//! Loom models of a window's gate, run on the very file that the library compiles.
//!
//! A model fails if a holder's write and the owner's are not ordered.

#[path = "../../../core/src/memory/gate.rs"]
mod gate;

use std::rc::Rc;
use std::sync::atomic::Ordering;

use loom::cell::UnsafeCell;
use loom::sync::atomic::{AtomicU64, fence};

use self::gate::Gate;

/// Loom lets a plain store fall between the read and the write of another thread's exchange, which the
/// language does not. As an exchange itself, the store takes its place in the one order.
#[derive(Debug, Default)]
struct AtomicU32(loom::sync::atomic::AtomicU32);

impl AtomicU32 {
    fn store(&self, value: u32, order: Ordering) {
        self.swap(value, order);
    }
}

impl std::ops::Deref for AtomicU32 {
    type Target = loom::sync::atomic::AtomicU32;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

/// Runs `owner` beside two threads that each try the gate with a key, and write a page of their own.
fn model(keys: [u64; 2], owner: fn(&Gate, &dyn Fn(usize))) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound.get_or_insert(3);
    model.check(move || {
        let shared = Rc::new((Gate::default(), [UnsafeCell::new(()), UnsafeCell::new(())]));
        shared.0.open(1);
        let holders = [0, 1].map(|page| {
            let shared = shared.clone();
            loom::thread::spawn(move || shared.0.enter(keys[page]).map(|_pass| shared.1[page].with_mut(drop)))
        });
        owner(&shared.0, &|page| shared.1[page].with_mut(drop));
        holders.into_iter().for_each(|holder| _ = holder.join().unwrap());
        assert!(shared.0.is_empty());
    });
}

#[test]
fn nobody_writes_once_a_shut_gate_has_looked_empty() {
    model([1, 1], |gate, write| {
        gate.shut();
        if gate.is_empty() || gate.is_empty() {
            (0..2).for_each(write);
        }
    });
}

#[test]
fn an_old_key_neither_opens_a_reused_gate_nor_hides_its_new_holder() {
    model([1, 2], |gate, write| {
        gate.shut();
        if gate.is_empty() {
            (0..2).for_each(write);
            gate.open(2);
            write(0);
            gate.shut();
            if gate.is_empty() {
                write(1);
            }
        }
    });
}

#[test]
fn a_read_between_two_looks_at_an_open_gate_saw_no_later_write() {
    loom::model(|| {
        let shared = Rc::new((Gate::default(), AtomicU64::new(0)));
        let ((gate, page), owners) = (&*shared, shared.clone());
        gate.open(1);
        let owner = loom::thread::spawn(move || {
            owners.0.shut();
            owners.1.store(1, Ordering::Relaxed);
        });
        let seen = gate.is_open(1).then(|| page.load(Ordering::Relaxed)).filter(|_| gate.is_open(1));
        assert_ne!(seen, Some(1));
        owner.join().unwrap();
    });
}
