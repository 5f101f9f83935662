//! Whether and for how long a call spins, which depends on its host and on who shares its thread.

use std::cell::Cell;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use super::core_sharing;
use crate::clock::Clock;

/// The longest that a poll keeps its thread and the NIC actors from other calls.
pub const SLICE: Duration = Duration::from_micros(30);
/// What a small call spends before it turns to the general pipeline: a few microseconds on shared
/// memory, and a round trip on a fast network.
const SPRINT_EFFORT: u32 = 512;
const EFFORT_OF_A_SYSTEM_CALL: u32 = 8;
/// How long a call waits awake. Waking costs tens of microseconds, so the upper bound keeps ranks that
/// are in step from sleeping; long waits bring it down to the lower one, so that they cost little.
const PATIENCE_MICROS: (u32, u32) = (50, 1000);
/// For how many waits a thread remembers that it is shared.
const COMPANY_WAITS: u8 = 32;

/// How the calls of a node wait.
#[derive(Debug)]
pub struct Manner {
    pub clock: Clock,
    /// Ranks outnumber cores, so spinning would only keep a peer from running.
    crowded: bool,
    effort_per_attempt: u32,
    patience_micros: AtomicU32,
}

impl Manner {
    pub fn new(clock: Clock, crowded: bool, uses_network: bool) -> Self {
        let effort_per_attempt = if uses_network { EFFORT_OF_A_SYSTEM_CALL } else { 1 };
        Self { clock, crowded, effort_per_attempt, patience_micros: PATIENCE_MICROS.1.into() }
    }

    /// The same manner, with a patience of its own to learn.
    pub fn fresh(&self) -> Self {
        Self { patience_micros: PATIENCE_MICROS.1.into(), ..*self }
    }

    pub fn patience(&self) -> Duration {
        match self.clock {
            Clock::Real => Duration::from_micros(self.patience_micros.load(Ordering::Relaxed).into()),
            Clock::Virtual => Duration::ZERO,
        }
    }

    /// How a call that has just started may spin before it turns to the general pipeline.
    #[inline(always)]
    pub fn spin(&self) -> Spin<'_> {
        Spin { manner: self, effort: 0 }
    }

    /// Waits a moment before another attempt, and returns the effort of that.
    #[inline(always)]
    pub fn relax(&self) -> u32 {
        if self.lacks_a_core() {
            self.yield_core();
            return EFFORT_OF_A_SYSTEM_CALL;
        }
        if self.effort_per_attempt < EFFORT_OF_A_SYSTEM_CALL {
            std::hint::spin_loop()
        }
        self.effort_per_attempt
    }

    /// Yields to the kernel between two polls of a stuck call, since the awaited rank may want this very
    /// core. The thread's other calls have their poll first, so thousands do not each give the core away.
    pub fn give_way(&self, stuck_for: Duration) {
        if stuck_for >= SLICE || self.lacks_a_core() && !stuck_for.is_zero() {
            self.yield_core();
        }
    }

    #[inline(always)]
    fn lacks_a_core(&self) -> bool {
        self.crowded || core_sharing::is_shared()
    }

    #[inline(always)]
    fn yield_core(&self) {
        if self.crowded { std::thread::yield_now() } else { core_sharing::yield_core() }
    }

    #[inline(always)]
    pub fn may_spin(&self) -> bool {
        COMPANY.get() == 0 && self.clock == Clock::Real
    }

    pub fn learn(&self, waited: Duration) {
        let (least, most) = PATIENCE_MICROS;
        let halved = (self.patience_micros.load(Ordering::Relaxed) / 2).max(least);
        let patience = if waited.as_micros() > most.into() { halved } else { most };
        self.patience_micros.store(patience, Ordering::Relaxed);
    }
}

/// See [`Manner::spin`].
pub struct Spin<'a> {
    manner: &'a Manner,
    effort: u32,
}

impl Spin<'_> {
    /// Waits a moment and returns true, unless the call has waited enough.
    #[inline(always)]
    pub fn again(&mut self) -> bool {
        if self.effort == 0 && (PENDING.get() != 0 || !self.manner.may_spin()) || self.effort >= SPRINT_EFFORT
        {
            return false;
        }
        self.effort += self.manner.relax();
        true
    }
}

thread_local! {
    /// The call whose poll on this thread last returned `Pending`, unless it has finished since.
    static PENDING: Cell<usize> = const { Cell::new(0) };
    /// Nonzero while other calls have been seen on this thread. One may be the very rank that is
    /// awaited, so spinning would be in vain.
    static COMPANY: Cell<u8> = const { Cell::new(0) };
}

/// Notes that this thread polls `call`, which is any number that tells it from the others.
#[inline]
pub fn note_poll(call: usize) {
    if ![0, call].contains(&PENDING.replace(0)) {
        COMPANY.set(COMPANY_WAITS);
    }
}

pub fn note_pending(call: usize) {
    PENDING.set(call);
    COMPANY.set(COMPANY.get().saturating_sub(1));
}

#[inline]
pub fn note_end(call: usize) {
    if PENDING.get() == call {
        PENDING.set(0);
    }
}
