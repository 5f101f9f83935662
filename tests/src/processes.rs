//! Ranks and launchers as child processes, which no test waits for without a deadline.

use std::fs;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};
use tempfile::NamedTempFile;

use crate::ranks::TIMEOUT;

/// The secret that [`place`] gives.
pub const SECRET: &str = "the secret of the tests";

/// Makes `command` one rank of a job.
pub fn place(mut command: Command, rank: usize, world: usize, rendezvous: &str) -> Command {
    command.env("FANFOLD_RANK", rank.to_string()).env("FANFOLD_WORLD_SIZE", world.to_string());
    command.env("FANFOLD_RENDEZVOUS", rendezvous).env("FANFOLD_SECRET", SECRET);
    command
}

/// Returns once `condition` holds, and panics if it never does.
#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + TIMEOUT;
    while !condition() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// A child process. Dropping it kills it.
pub struct Process {
    child: Child,
    output: NamedTempFile,
}

impl Process {
    /// Starts `command`, keeping its standard output and error.
    pub fn start(command: &mut Command) -> Self {
        let output = NamedTempFile::new().unwrap();
        let file = || fs::File::options().append(true).open(&output).unwrap();
        let child = command.stdin(Stdio::null()).stdout(file()).stderr(file()).spawn();
        Self { child: child.unwrap_or_else(|cause| panic!("cannot start {command:?}: {cause}")), output }
    }

    /// Its process id.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Sends it a signal.
    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Stops it, and waits until it has stopped.
    pub fn stop(&self) {
        self.signal(Signal::STOP);
        self.wait_for("a process stopped", WaitIdOptions::STOPPED);
    }

    /// Lets it go on, once it has stopped: a signal that came sooner would be lost.
    pub fn resume(&self) {
        self.wait_for("a process stopped", WaitIdOptions::STOPPED);
        self.signal(Signal::CONT);
    }

    /// Kills it, and waits until the kernel has closed its sockets.
    pub fn kill(&self) {
        self.signal(Signal::KILL);
        self.wait_for("a process ended", WaitIdOptions::EXITED);
    }

    fn wait_for(&self, what: &str, state: WaitIdOptions) {
        let (pid, options) = (Pid::from_child(&self.child), WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT);
        wait_until(what, || waitid(WaitId::Pid(pid), state | options).unwrap().is_some());
    }

    /// What it has printed so far.
    pub fn output(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.output).unwrap()).into_owned()
    }

    /// Waits for its end, and returns what it printed.
    #[track_caller]
    pub fn finish(mut self) -> (ExitStatus, String) {
        wait_until("a process ended", || self.child.try_wait().unwrap().is_some());
        (self.child.wait().unwrap(), self.output())
    }

    /// As [`Self::finish`], for a process that must succeed.
    #[track_caller]
    pub fn succeeds(self) -> String {
        let (status, output) = self.finish();
        assert!(status.success(), "{status}: {output}");
        output
    }

    /// As [`Self::finish`], for a process that must fail and say `words`.
    #[track_caller]
    pub fn fails_saying(self, words: &str) -> String {
        let (status, output) = self.finish();
        assert!(!status.success() && output.contains(words), "expected {words:?}, got {status}: {output}");
        output
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("process {} printed: {}", self.id(), self.output());
        }
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Starts all the commands at once.
pub fn start_all(commands: impl IntoIterator<Item = Command>) -> Vec<Process> {
    commands.into_iter().map(|mut command| Process::start(&mut command)).collect()
}

/// What each process printed. All must succeed.
#[track_caller]
pub fn all_succeed(processes: impl IntoIterator<Item = Process>) -> Vec<String> {
    processes.into_iter().map(Process::succeeds).collect()
}
