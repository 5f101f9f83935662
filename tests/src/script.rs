//! Jobs of `scripted-rank` processes, whose file lists the steps that a script may have.

use std::process::Command;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rustix::process::Signal;
use tempfile::TempDir;

use crate::processes::{Process, place};

/// The time as every process of this machine sees it.
pub fn now() -> Duration {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap()
}

/// How a step ended, and when.
#[derive(Debug)]
pub struct Outcome {
    /// See [`now`].
    pub at: Duration,
    /// What the rank printed.
    pub text: String,
}

impl Outcome {
    /// Asserts that the text has these words.
    #[track_caller]
    pub fn says(self, words: &str) -> Self {
        assert!(self.text.contains(words), "expected {words:?}, got {:?}", self.text);
        self
    }
}

/// A job's processes, by their names. Dropping it kills them.
pub struct Job {
    /// Those that have been started.
    pub processes: Vec<Process>,
    /// Where they meet: a folder, unless a test changes it.
    pub rendezvous: String,
    transports: String,
    folder: TempDir,
}

impl Job {
    /// A job with no processes yet.
    pub fn new(transports: &str) -> Self {
        let folder = TempDir::new().unwrap();
        let rendezvous = format!("file://{}/rendezvous", folder.path().display());
        Self { processes: Vec::new(), rendezvous, transports: transports.into(), folder }
    }

    /// Starts all the ranks of a world, from each one's command and script.
    pub fn start<'a>(&mut self, world: usize, rank: impl Fn(usize) -> (Command, &'a str)) {
        for name in 0..world {
            let (command, script) = rank(name);
            self.add(place(command, name, world, &self.rendezvous), script);
        }
    }

    /// Starts a newcomer, with the variables of a rank 0 that was restarted, and returns its name.
    pub fn add_newcomer(&mut self, command: Command, script: &str) -> usize {
        let (name, mut command) = (self.processes.len(), place(command, 0, 2, &self.rendezvous));
        command.env("TEST_NEWCOMER", name.to_string());
        self.add(command, script);
        name
    }

    fn add(&mut self, mut command: Command, script: &str) {
        command.env("TEST_FOLDER", self.folder.path()).args(script.split_whitespace());
        if command.get_envs().all(|(name, _)| name != "FANFOLD_TRANSPORTS") {
            command.env("FANFOLD_TRANSPORTS", &self.transports);
        }
        self.processes.push(Process::start(&mut command));
    }

    /// Ends the step `await:number` on every rank.
    pub fn tell(&self, number: usize) {
        std::fs::write(self.folder.path().join(number.to_string()), "").unwrap();
    }

    /// Sends a process a signal.
    pub fn signal(&self, name: usize, signal: Signal) {
        self.processes[name].signal(signal);
    }

    /// The outcomes that a process has had so far of the steps with this verb.
    pub fn outcomes(&self, name: usize, verb: &str) -> Vec<Outcome> {
        let output = self.processes[name].output();
        assert!(!output.contains("panicked"), "{output}");
        let outcome = |line: &str| {
            let (micros, text) =
                line.strip_suffix('\n')?.strip_prefix(verb)?.strip_prefix(' ')?.split_once(' ')?;
            Some(Outcome { at: Duration::from_micros(micros.parse().ok()?), text: text.into() })
        };
        output.split_inclusive('\n').filter_map(outcome).collect()
    }

    /// Waits for a process's step with this verb: its first, if `index` is 0.
    #[track_caller]
    pub fn nth(&self, name: usize, verb: &str, index: usize) -> Outcome {
        let what = format!("process {name} had finished {verb} {index}");
        crate::processes::wait_until(&what, || self.outcomes(name, verb).len() > index);
        self.outcomes(name, verb).swap_remove(index)
    }

    /// Waits for a process's first step with this verb.
    #[track_caller]
    pub fn step(&self, name: usize, verb: &str) -> Outcome {
        self.nth(name, verb, 0)
    }

    /// Asserts that the step says `words` on all these processes, and returns when the last finished it.
    #[track_caller]
    pub fn all_say(&self, names: impl IntoIterator<Item = usize>, verb: &str, words: &str) -> Duration {
        let mut last = Duration::ZERO;
        for name in names {
            last = last.max(self.step(name, verb).says(words).at);
        }
        last
    }
}
