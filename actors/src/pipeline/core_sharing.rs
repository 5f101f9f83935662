//! Notices that the kernel has put the awaited rank on this thread's core.
//!
//! It does that to unpinned ranks whenever other work fills the other cores. Spinning then only keeps the
//! peer from answering, so every small call would cost two slices instead of two switches.

use std::cell::Cell;
use std::mem::MaybeUninit;
use std::time::{Duration, Instant};

/// A waiting peer hands the core back sooner. A stranger keeps it for a tick, and must not be offered it
/// at every call.
const LONGEST_TURN: Duration = Duration::from_micros(250);
/// Counting switches is a system call, and not every yield to a runnable thread switches.
const YIELDS_PER_COUNT: u8 = 16;

thread_local! {
    /// Nonzero while the core counts as shared.
    static YIELDS_LEFT: Cell<u8> = const { Cell::new(0) };
    static SWITCHES: Cell<libc::c_long> = const { Cell::new(0) };
}

/// Whether recent yields went to a thread that soon yielded back.
#[inline(always)]
pub fn is_shared() -> bool {
    YIELDS_LEFT.get() != 0
}

/// Yields to the kernel, and learns from what happens.
#[inline(never)]
pub fn yield_core() {
    if !is_shared() {
        SWITCHES.set(switches());
    }
    let start = Instant::now();
    std::thread::yield_now();
    YIELDS_LEFT.set(match YIELDS_LEFT.get() {
        _ if start.elapsed() > LONGEST_TURN => 0,
        left @ 2.. => left - 1,
        _ => {
            let now = switches();
            if SWITCHES.replace(now) == now { 0 } else { YIELDS_PER_COUNT }
        }
    });
}

/// How often this thread has lost its core while it could still run.
fn switches() -> libc::c_long {
    let mut usage = MaybeUninit::<libc::rusage>::zeroed();
    // SAFETY: the pointer is to a whole `rusage`, which holds only integers and was zeroed.
    unsafe {
        libc::getrusage(libc::RUSAGE_THREAD, usage.as_mut_ptr());
        usage.assume_init().ru_nivcsw
    }
}
