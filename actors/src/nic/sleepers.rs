//! The calls that wait for a NIC actor to wake them.

use std::task::Waker;
use std::time::Instant;

use slab::Slab;
use smallvec::SmallVec;

/// Names a sleeper until its call ends. An id that outlives its call causes a needless wake at worst.
pub type SleeperId = u32;

/// Wakers to call once the turn has ended: one may run code that wants a turn of its own.
pub type Woken = SmallVec<[Waker; 4]>;

#[derive(Debug, Default)]
pub struct Sleepers {
    all: Slab<Option<(Waker, Option<Instant>)>>,
    asleep: usize,
    /// How many wait for frames that are for no call. Each counts as a sleeper that never rises.
    pub vigils: usize,
    /// No sleeper's alarm is before this.
    earliest: Option<Instant>,
    /// Those who wait only for a link to end. That rings the bell anyway, so they keep none armed.
    watchers: Slab<Option<Waker>>,
    pub woken: Woken,
}

impl Sleepers {
    pub fn add(&mut self) -> SleeperId {
        self.all.insert(None) as SleeperId
    }

    pub fn remove(&mut self, id: SleeperId) {
        self.rise(id);
        self.all.remove(id as usize);
    }

    /// Returns whether `alarm` is now the earliest, which the actor's task must then be told.
    pub fn sleep(&mut self, id: SleeperId, waker: &Waker, alarm: Option<Instant>) -> bool {
        self.rise(id);
        self.all[id as usize] = Some((waker.clone(), alarm));
        self.asleep += 1;
        let is_earliest = alarm.is_some_and(|alarm| self.earliest.is_none_or(|earliest| alarm < earliest));
        if is_earliest {
            self.earliest = alarm;
        }
        is_earliest
    }

    /// Notes that a call is running again, and returns its waker if it was asleep.
    pub fn rise(&mut self, id: SleeperId) -> Option<Waker> {
        let (waker, _) = self.all.get_mut(id as usize)?.take()?;
        self.asleep -= 1;
        Some(waker)
    }

    pub fn wake(&mut self, id: SleeperId) {
        let waker = self.rise(id);
        self.woken.extend(waker);
    }

    pub fn wake_all(&mut self) {
        self.woken.extend(self.all.iter_mut().filter_map(|(_, sleeper)| Some(sleeper.take()?.0)));
        self.woken.extend(self.watchers.iter_mut().filter_map(|(_, watcher)| watcher.take()));
        self.asleep = 0;
    }

    /// Has `waker` woken with all the sleepers. `key` names the watcher from its first use on.
    pub fn watch(&mut self, key: &mut Option<usize>, waker: &Waker) {
        let key = *key.get_or_insert_with(|| self.watchers.insert(None));
        self.watchers[key] = Some(waker.clone());
    }

    pub fn unwatch(&mut self, key: usize) {
        self.watchers.remove(key);
    }

    pub fn any_asleep(&self) -> bool {
        self.asleep + self.vigils > 0
    }

    /// Wakes those whose alarm has passed, and returns when to look again.
    pub fn ring_alarms(&mut self, now: Instant) -> Option<Instant> {
        if self.earliest.take_if(|earliest| *earliest <= now).is_some() {
            for (_, sleeper) in &mut self.all {
                if let Some((waker, _)) =
                    sleeper.take_if(|(_, alarm)| alarm.is_some_and(|alarm| alarm <= now))
                {
                    self.asleep -= 1;
                    self.woken.push(waker);
                }
            }
            self.earliest = self.all.iter().filter_map(|(_, sleeper)| sleeper.as_ref()?.1).min();
        }
        self.earliest
    }
}
