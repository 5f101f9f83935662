//! Ranks as processes: each is this test program again, running only the test that started it.

use std::path::Path;
use std::process::{Command, ExitStatus};

use fanfold::Communicator;

use crate::processes::{Process, place, start_all};
use crate::ranks::{Rendezvous, TIMEOUT, run, transports};

const IS_RANK: &str = "FANFOLD_TEST_IS_RANK";
/// A rank's status when it has passed. Zero would also be that of a program that found no such test.
const PASSED: i32 = 42;

/// This program, told to run only the calling test.
pub fn this_test() -> Command {
    this_test_under(&[])
}

/// As [`this_test`], run by `wrapper`: a program and its arguments.
pub fn this_test_under(wrapper: &[&str]) -> Command {
    let program = std::env::current_exe().unwrap();
    let mut words = wrapper.iter().map(Path::new).chain([&*program]);
    let mut command = Command::new(words.next().unwrap());
    command.args(words);
    command.args(["--exact", std::thread::current().name().unwrap(), "--nocapture", "--include-ignored"]);
    command
}

/// In a rank's process, joins, runs `rank` and exits. In the test's own process, does nothing.
pub fn as_rank(rank: impl AsyncFnOnce(&Communicator)) {
    if std::env::var_os(IS_RANK).is_some() {
        run(async {
            let comm = Communicator::builder().timeout(TIMEOUT).connect().await.unwrap();
            rank(&comm).await;
            exit();
        });
    }
}

/// Ends a rank that has passed, at once: nothing is closed or dropped.
pub fn exit() -> ! {
    std::process::exit(PASSED)
}

/// Runs `rank` in processes, in a world of each size on each transport.
pub fn in_processes(sizes: impl IntoIterator<Item = usize>, rank: impl AsyncFnOnce(&Communicator)) {
    as_rank(rank);
    for size in sizes {
        for transport in transports() {
            assert_passed(&run_ranks(size, transport, tempfile::tempdir().unwrap().path()));
        }
    }
}

/// Runs the ranks of a test that began with [`as_rank`], and returns how each ended and what it printed.
/// `folder` is their working, home and temporary folder.
pub fn run_ranks(world: usize, transport: &str, folder: &Path) -> Vec<(ExitStatus, String)> {
    println!("{world} processes, {transport}");
    let rendezvous = Rendezvous::reserve();
    let command = |rank| {
        let mut command = this_test();
        command.envs(["HOME", "TMPDIR", "XDG_CONFIG_HOME", "XDG_RUNTIME_DIR"].map(|name| (name, folder)));
        command.current_dir(folder).env(IS_RANK, "1").env("FANFOLD_TRANSPORTS", transport);
        place(command, rank, world, &rendezvous.address())
    };
    start_all((0..world).map(command)).into_iter().map(Process::finish).collect()
}

/// Asserts that these ranks all passed.
#[track_caller]
pub fn assert_passed(ranks: &[(ExitStatus, String)]) {
    let failed = ranks.iter().filter(|(status, _)| status.code() != Some(PASSED));
    let report: String = failed.map(|(status, output)| format!("{status}: {output}")).collect();
    assert!(report.is_empty(), "{report}");
}
