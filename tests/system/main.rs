//! The tests that need root or system packages. `tests/system/run` provides both, and runs them.

mod containers;
mod faults;
mod kubernetes;
mod launchers;
mod networks;
mod redis;

use std::process::Command;

use fanfold_tests::hosts::{Host, Switch};
use fanfold_tests::processes::{Process, all_succeed, place, start_all, wait_until};
use tempfile::TempDir;

const RANK: &str = env!("CARGO_BIN_EXE_test-rank");

/// The commands of a job that has one rank on each of `hosts`.
fn ranks_on<'a>(hosts: impl IntoIterator<Item = &'a Host>, rendezvous: &str) -> Vec<Command> {
    let hosts: Vec<_> = hosts.into_iter().collect();
    let rank = |rank: usize| place(hosts[rank].command(RANK), rank, hosts.len(), rendezvous);
    (0..hosts.len()).map(rank).collect()
}

fn url_of(folder: &TempDir) -> String {
    format!("file://{}", folder.path().display())
}
