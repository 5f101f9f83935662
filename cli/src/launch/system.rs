//! The launcher's `unsafe`: signal masks and `fork`.

use std::io;
use std::mem::MaybeUninit;
use std::os::unix::process::CommandExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::Command;
use std::time::Instant;
use std::{fs, ptr};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, getpid, getppid, set_parent_process_death_signal};

/// The signals that are passed on to the ranks.
const FORWARDED: [Signal; 8] = [
    Signal::HUP,
    Signal::INT,
    Signal::QUIT,
    Signal::TERM,
    Signal::USR1,
    Signal::USR2,
    Signal::TSTP,
    Signal::CONT,
];

/// Signals that are blocked, so that they wait to be taken one at a time.
pub struct Signals {
    held: libc::sigset_t,
    before: libc::sigset_t,
}

impl Signals {
    /// Blocks SIGCHLD and the forwarded signals in this thread and in those that it starts.
    pub fn hold() -> io::Result<Self> {
        let (mut held, mut before) = (MaybeUninit::zeroed(), MaybeUninit::zeroed());
        // SAFETY: both sets are writable and valid when zeroed, and no handler is installed.
        unsafe {
            // If a parent left SIGCHLD ignored, the kernel would discard the ranks' statuses.
            libc::signal(libc::SIGCHLD, libc::SIG_DFL);
            libc::sigemptyset(held.as_mut_ptr());
            for signal in FORWARDED.into_iter().chain([Signal::CHILD]) {
                libc::sigaddset(held.as_mut_ptr(), signal.as_raw());
            }
            match libc::pthread_sigmask(libc::SIG_BLOCK, held.as_ptr(), before.as_mut_ptr()) {
                0 => Ok(Self { held: held.assume_init(), before: before.assume_init() }),
                error => Err(io::Error::from_raw_os_error(error)),
            }
        }
    }

    /// The next signal and its sender, or `None` at the deadline or on a spurious wake-up.
    pub fn next(&self, deadline: Option<Instant>) -> Option<(Signal, Option<Pid>)> {
        let timeout = deadline
            .map(|deadline| deadline.saturating_duration_since(Instant::now()))
            .map(|left| libc::timespec { tv_sec: left.as_secs() as _, tv_nsec: left.subsec_nanos().into() });
        let timeout = timeout.as_ref().map_or(ptr::null(), ptr::from_ref);
        let mut info = MaybeUninit::<libc::siginfo_t>::zeroed();
        // SAFETY: every pointer is to a live value, but for `timeout`, where Linux takes null as
        // "for ever". `info` is plain integers, so it is valid whether or not the call fills it.
        let (number, sender) = unsafe {
            (libc::sigtimedwait(&self.held, info.as_mut_ptr(), timeout), info.assume_init().si_pid())
        };
        Some((Signal::from_named_raw(number)?, Pid::from_raw(sender.max(0))))
    }

    /// Lets the signals act on this thread as they did before.
    pub fn release(&self) {
        set_mask(&self.before);
    }

    /// Makes `command` start with the signals released, and die when this thread does.
    pub fn prepare(&self, command: &mut Command) {
        let (before, parent) = (self.before, getpid());
        let in_child = move || {
            set_mask(&before);
            signal_at_death_of(parent, Signal::KILL)
        };
        // SAFETY: the closure only makes system calls. It takes no lock and allocates nothing.
        unsafe { command.pre_exec(in_child) };
    }
}

fn set_mask(mask: &libc::sigset_t) {
    // SAFETY: `mask` is a valid set, and the old one is not asked for.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, mask, ptr::null_mut()) };
}

/// Asks for `signal` when `parent` dies, and fails if it already has.
pub fn signal_at_death_of(parent: Pid, signal: Signal) -> io::Result<()> {
    set_parent_process_death_signal(Some(signal))?;
    if getppid() == Some(parent) { Ok(()) } else { Err(rustix::io::Errno::SRCH.into()) }
}

pub fn ensure_one_thread() -> Result<()> {
    let threads = fs::read_dir("/proc/self/task").context("could not read /proc")?.count();
    ensure!(threads == 1, "ranks must be launched before any thread starts, but {threads} are running");
    Ok(())
}

/// Runs `child` in a copy of this process, which exits with the status that it returns.
pub fn fork(child: impl FnOnce() -> u8) -> Result<Pid> {
    ensure_one_thread()?;
    // SAFETY: this is the only thread, so the copy inherits no lock or value in mid-update.
    match unsafe { libc::fork() } {
        -1 => Err(io::Error::last_os_error()).context("could not fork"),
        0 => {
            let status = catch_unwind(AssertUnwindSafe(child)).unwrap_or_else(|_| std::process::abort());
            // SAFETY: always sound. Unlike `exit`, it leaves the buffers and exit handlers that
            // were copied from the parent to the parent.
            unsafe { libc::_exit(status.into()) }
        }
        pid => Pid::from_raw(pid).context("fork returned no process"),
    }
}
