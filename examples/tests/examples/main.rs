//! The examples, run as real processes.

mod average_checkpoints;
mod checkpoint;
mod elastic_training;
mod kv_transfer;
mod parameter_server;

use std::collections::HashSet;
use std::env;
use std::process::{Command, Stdio};

/// An example that is ended if it hangs, with no variable of whatever launched the tests.
fn example(name: &str) -> Command {
    // Cargo puts tests in `deps`, and examples in the folder beside it.
    let program = env::current_exe().unwrap().ancestors().nth(2).unwrap().join("examples").join(name);
    assert!(program.exists(), "{program:?} is not built: run `cargo test` without choosing a target");
    let mut command = Command::new("timeout");
    command.args(["-s", "KILL", "60"]).arg(program).stdin(Stdio::null());
    command.env_clear().envs(env::vars_os().filter(|(name, _)| name == "PATH"));
    command
}

/// The lines that `command` prints. It must succeed, and complain of nothing.
#[track_caller]
fn printed(command: &mut Command) -> Vec<String> {
    let run = command.output().unwrap();
    assert!(run.status.success() && run.stderr.is_empty(), "{run:?}");
    str::from_utf8(&run.stdout).unwrap().lines().map(Into::into).collect()
}

fn sorted<T: Ord>(lines: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut lines = Vec::from_iter(lines);
    lines.sort_unstable();
    lines
}

#[test]
fn hello_sums_across_four_processes() {
    let (lines, mut processes) = (sorted(printed(&mut example("hello"))), HashSet::new());
    for (rank, line) in lines.iter().enumerate() {
        let rest = line.strip_prefix(&format!("[{rank}] rank {rank} of 4, process ")).unwrap();
        assert!(rest.ends_with("got [10, 100, 1000]"), "{line}");
        processes.insert(rest.split(':').next());
    }
    assert_eq!(processes.len(), 4);
}

#[test]
fn hello_takes_a_launchers_world() {
    let lines = printed(example("hello").envs([("FANFOLD_RANK", "0"), ("FANFOLD_WORLD_SIZE", "1")]));
    assert!(matches!(&lines[..], [line] if line.starts_with("rank 0 of 1,")), "{lines:?}");
}

#[test]
fn prefix_sum_refuses_a_wrong_plan_and_runs_the_right_one() {
    let lines = sorted(printed(&mut example("prefix_sum")));
    assert!(lines[1].starts_with("[0] refused: the plan is wrong at rank "), "{lines:?}");
    assert_eq!(lines[4], "[3] rank 3 gave 4 and got 10");
}
