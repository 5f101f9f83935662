//! Files and checkpoints, on real file systems. `tests/storage/run` runs the ignored tests.

mod checkpoints;
mod damage;
mod devices;
mod disks;
mod files;
mod model;
mod python;
mod saving;
mod together;

use std::fmt::Debug;
use std::path::{Path, PathBuf};
use std::process::Command;

use fanfold_tests::processes::Process;
use fanfold_tests::rerun::this_test;
use tempfile::TempDir;

const MIB: usize = 1 << 20;
const CHILD: &str = "FANFOLD_TEST_CHILD";

/// Beside the build, since the temporary folder is often in memory.
fn folder() -> TempDir {
    tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

fn names_in(folder: &Path) -> Vec<String> {
    let entries = folder.read_dir().unwrap();
    let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

#[track_caller]
fn assert_fails<T: Debug>(outcome: fanfold::Result<T>, words: &[&str]) {
    let message = outcome.unwrap_err().to_string();
    assert!(words.iter().all(|word| message.contains(word)), "expected {words:?} in: {message}");
}

/// The running test again, in a process where [`as_child`] gives `path`.
fn child(path: &Path) -> Command {
    let mut command = this_test();
    command.env(CHILD, path);
    command
}

fn as_child() -> Option<PathBuf> {
    std::env::var_os(CHILD).map(PathBuf::from)
}

/// Runs `test` with a folder, in a process of its own.
fn alone(test: impl FnOnce(&Path)) {
    match as_child() {
        Some(folder) => test(&folder),
        None => assert!(Process::start(&mut child(folder().path())).succeeds().contains("1 passed")),
    }
}
