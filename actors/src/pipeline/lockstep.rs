//! Keeps ranks that exchange small frames from getting in each other's way.
//!
//! A link owns the cache line of its next frame in advance, so writing it is free and the peer fetches
//! it with one transfer. A peer that looks a moment too early takes the line away, and then it crosses
//! twice. Between distant cores it therefore pays to hold back briefly after sending: an 8-byte
//! all-reduce takes a quarter less. Between near ones that would only add time, so a few calls are timed.

use std::hint::spin_loop;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// About how far apart ranks in step are.
const HOLD: Duration = Duration::from_nanos(45);
/// Cores that share a cache answer well within this, and others never do.
const NEAR: Duration = Duration::from_nanos(100);
/// One exchange in so many is timed. It is prime, so that it does not beat with the caller's loop.
const TIMED_EVERY: u32 = 61;
/// Slow answers in a row that mean a distant peer, rather than one that was late.
const SLOW_ANSWERS: u32 = 4;

static SPINS_PER_HOLD: LazyLock<u32> = LazyLock::new(|| {
    const SPINS: u32 = 64;
    let time = |_| {
        let start = Instant::now();
        (0..SPINS).for_each(|_| spin_loop());
        start.elapsed()
    };
    let least = (0..4).map(time).min().unwrap_or_default().max(HOLD);
    (HOLD * SPINS).div_duration_f32(least).round() as u32
});

/// Touched only during turns.
#[derive(Debug, Default)]
pub struct Lockstep {
    exchanges: AtomicU32,
    slow_answers: AtomicU32,
}

impl Lockstep {
    /// Called between sending and looking. Returns the time, if this exchange is to be timed.
    #[inline(always)]
    pub fn hold_back(&self) -> Option<Instant> {
        if self.slow_answers.load(Relaxed) >= SLOW_ANSWERS {
            (0..*SPINS_PER_HOLD).for_each(|_| spin_loop());
        }
        let left = self.exchanges.load(Relaxed).checked_sub(1);
        self.exchanges.store(left.unwrap_or(TIMED_EVERY - 1), Relaxed);
        left.is_none().then(Instant::now)
    }

    /// Called when the first answer to a timed exchange is there.
    #[cold]
    pub fn answered(&self, since: Instant) {
        let slow = if since.elapsed() < NEAR { 0 } else { self.slow_answers.load(Relaxed).saturating_add(1) };
        self.slow_answers.store(slow, Relaxed);
    }
}
