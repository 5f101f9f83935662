//! Starts a job's ranks on this host, and leaves none of their processes behind.
//!
//! ```text
//! launcher ─► supervisor ─► ranks ─► whatever they start
//! ```
//!
//! A process that gets SIGKILL cannot clean up, so the launcher forks a supervisor to do the work
//! and only passes signals on. Both adopt orphaned descendants, and whichever outlives the other
//! kills them. The supervisor has a session of its own, so a signal to the launcher's process group,
//! such as a terminal's, reaches each rank exactly once.

mod children;
mod relay;
mod supervisor;
mod system;

use std::env;
use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, WaitOptions, getpid, kill_process, waitpid};

use self::children::Exit;
use self::system::Signals;

/// The most ranks that one launcher starts. No host has a use for more, and a slip of the finger
/// should not fill the process table.
pub const MAX_RANKS: usize = 1024;

const RANK: &str = "FANFOLD_RANK";
const WORLD_SIZE: &str = "FANFOLD_WORLD_SIZE";
const RENDEZVOUS: &str = "FANFOLD_RENDEZVOUS";
const SECRET: &str = "FANFOLD_SECRET";
const SECRET_FILE: &str = "FANFOLD_SECRET_FILE";

/// Whether this process should join a job, and not start one.
///
/// A user who has `asked_for_ranks` by number overrules another launcher's variables, which an
/// interactive shell on a cluster also has, but not Fanfold's own.
pub fn is_rank(asked_for_ranks: bool) -> bool {
    [RANK, WORLD_SIZE, RENDEZVOUS].iter().any(|name| env::var_os(name).is_some())
        || (!asked_for_ranks && fanfold::Communicator::is_under_a_launcher())
}

/// This process's rank and world size, if Fanfold's own variables give them.
pub fn place() -> Option<(usize, usize)> {
    let number = |name| env::var(name).ok()?.trim().parse().ok();
    number(RANK).zip(number(WORLD_SIZE))
}

/// A program to start once for each rank.
#[derive(Clone, Debug)]
pub struct Job {
    /// The number of ranks, from 1 to [`MAX_RANKS`].
    pub world: usize,
    /// A path, or a name to find in `PATH`.
    pub program: OsString,
    /// The arguments, which are the same for every rank.
    pub arguments: Vec<OsString>,
    /// Whether each line of output is prefixed by its rank. If not, the ranks write straight to
    /// this process's standard output and error.
    pub prefixed: bool,
}

impl Job {
    /// `world` copies of the running program, with its arguments and with prefixed output.
    pub fn of_this_program(world: usize) -> Result<Self> {
        let program = env::current_exe().context("could not find this program's file")?.into();
        Ok(Self { world, program, arguments: env::args_os().skip(1).collect(), prefixed: true })
    }

    /// Runs the job to its end and returns the status of the first rank that failed.
    ///
    /// This takes over the process's signals for good, so return the status from `main`. It fails
    /// if the process has started a thread.
    pub fn run(&self) -> Result<ExitCode> {
        ensure!(
            (1..=MAX_RANKS).contains(&self.world),
            "the launcher starts from 1 to {MAX_RANKS} ranks, not {}",
            self.world
        );
        system::ensure_one_thread()?;
        // A shell hands these down, as in `fanfold run ... > >(tee log)`. They are not the job's.
        let inherited = children::list()?;
        children::adopt_orphans()?;
        let signals = Signals::hold().context("could not block signals")?;
        let launcher = getpid();
        let supervisor = system::fork(|| supervisor::run(self, launcher, &signals))?;
        let exit = forward_signals(supervisor, &signals)?;
        if let Exit::Signal(_) = exit {
            children::kill_all_but(inherited)?;
        }
        Ok(exit.status().into())
    }
}

fn forward_signals(supervisor: Pid, signals: &Signals) -> Result<Exit> {
    loop {
        if let Some((_, status)) = waitpid(Some(supervisor), WaitOptions::NOHANG)? {
            return Ok(status.into());
        }
        if let Some((signal, _)) = signals.next(None).filter(|(signal, _)| *signal != Signal::CHILD) {
            kill_process(supervisor, signal)?;
            if signal == Signal::TSTP {
                kill_process(getpid(), Signal::STOP)?;
            }
        }
    }
}
