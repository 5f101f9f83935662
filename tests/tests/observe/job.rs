//! Jobs whose ranks are this program again, running the test that started them.

use std::path::{Path, PathBuf};
use std::process::Command;

use fanfold::Communicator;
use fanfold_tests::processes::{Process, place, wait_until};
use fanfold_tests::ranks::{Rendezvous, TIMEOUT, run};
use fanfold_tests::rerun::this_test_under;
use tempfile::TempDir;

use crate::timeline::Timeline;

const FOLDER: &str = "FANFOLD_TEST_FOLDER";

/// Whether this process is a rank, and not the test that starts them.
pub fn is_rank() -> bool {
    std::env::var_os(FOLDER).is_some()
}

/// In a rank's process, joins, runs `rank` and returns true.
pub fn as_rank(rank: impl AsyncFnOnce(Communicator)) -> bool {
    is_rank()
        .then(|| run(async { rank(Communicator::builder().timeout(TIMEOUT).connect().await.unwrap()).await }))
        .is_some()
}

/// Blocks a rank until the test has [given](Job::give) this sign.
pub fn await_sign(sign: &str) {
    wait_until(sign, || Path::new(&std::env::var_os(FOLDER).unwrap()).join(sign).exists());
}

pub struct Job {
    folder: TempDir,
    rendezvous: Rendezvous,
    world: usize,
    /// Otherwise each rank has a folder of its own, and so stands for a host.
    shares_files: bool,
}

impl Job {
    pub fn on_one_host(world: usize) -> Self {
        Self {
            folder: tempfile::tempdir().unwrap(),
            rendezvous: Rendezvous::reserve(),
            world,
            shares_files: true,
        }
    }

    pub fn on_many_hosts(world: usize) -> Self {
        Self { shares_files: false, ..Self::on_one_host(world) }
    }

    pub fn path(&self, rank: usize) -> PathBuf {
        self.folder.path().join(if self.shares_files { 0 } else { rank }.to_string()).join("trace.json")
    }

    /// `wrapper` is a program and its arguments, which runs the rank.
    pub fn command_under(&self, wrapper: &[&str], rank: usize) -> Command {
        let mut command = this_test_under(wrapper);
        let folder = self.path(rank).with_file_name("");
        std::fs::create_dir_all(&folder).unwrap();
        command.current_dir(folder).env(FOLDER, self.folder.path()).env("FANFOLD_TRACE", " trace.json\r\n");
        command.env("FANFOLD_TRANSPORTS", if self.shares_files { "shm,tcp" } else { "tcp" });
        place(command, rank, self.world, &self.rendezvous.address())
    }

    pub fn command(&self, rank: usize) -> Command {
        self.command_under(&[], rank)
    }

    pub fn start<const WORLD: usize>(&self) -> [Process; WORLD] {
        std::array::from_fn(|rank| Process::start(&mut self.command(rank)))
    }

    pub fn give(&self, sign: &str) {
        std::fs::write(self.folder.path().join(sign), "").unwrap();
    }

    /// Returns once the file on the host of `rank` has `text` so many times.
    pub fn await_text(&self, rank: usize, text: &str, times: usize) {
        let read = || std::fs::read_to_string(self.path(rank)).unwrap_or_default();
        wait_until(text, || read().matches(text).count() >= times);
    }

    /// Reads the file on the host of `rank`. With `KEEP_TRACES`, that folder gets a copy for other readers.
    pub fn timeline(&self, rank: usize) -> Timeline {
        if let Some(folder) = std::env::var_os("KEEP_TRACES") {
            let name = format!("{}-{rank}.json", std::thread::current().name().unwrap().replace("::", "-"));
            std::fs::copy(self.path(rank), Path::new(&folder).join(name)).unwrap();
        }
        Timeline::read(&self.path(rank))
    }
}
