//! Ranks as processes on this host: how they meet, what they listen on, and the limits they run under.

mod folder;
mod limits;
mod ports;
mod redis;

use std::process::Command;

use fanfold_tests::processes::{Process, all_succeed, place, start_all};
use tempfile::TempDir;

const RANK: &str = env!("CARGO_BIN_EXE_test-rank");

/// A folder to meet in.
struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn place(&self, command: Command, rank: usize, world: usize) -> Command {
        place(command, rank, world, &format!("file://{}", self.0.path().display()))
    }

    fn rank(&self, rank: usize, world: usize) -> Command {
        self.place(Command::new(RANK), rank, world)
    }

    /// Starts a whole world, after `adjust` has seen each rank's command.
    fn start(&self, world: usize, adjust: impl Fn(usize, &mut Command) -> &mut Command) -> Vec<Process> {
        (0..world).map(|rank| Process::start(adjust(rank, &mut self.rank(rank, world)))).collect()
    }
}
