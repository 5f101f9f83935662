//! The example `parameter_server`.

use std::process::Command;

use crate::{example, printed};

fn trains(command: &mut Command, place: &str) {
    let lines = printed(command);
    let starts = [
        "3 shards hold 747 weights: accuracy 0.3",
        "worker 0 was killed in the middle of a push",
        "a step that reached only one shard was refused",
        &format!("worker 0: 25 steps from {place}"),
        &format!("worker 1: 125 steps from {place}"),
        &format!("worker 2: 125 steps from {place}"),
        &format!("worker 3: 125 steps from {place}"),
        "every pull and the final weights equal a replay",
        "version 400: accuracy ",
    ];
    assert_eq!(lines.len(), starts.len(), "{lines:#?}");
    assert!(lines.iter().zip(starts).all(|(line, start)| line.starts_with(start)), "{lines:#?}");
    assert!(lines[8][starts[8].len()..].parse::<f32>().unwrap() >= 0.95, "{lines:#?}");
}

#[test]
fn a_killed_worker_loses_only_its_step() {
    trains(example("parameter_server").env("CUDA_VISIBLE_DEVICES", ""), "host memory");
}

#[test]
fn workers_push_from_gpus_over_tcp() {
    let mut command = example("parameter_server");
    command.env("LD_LIBRARY_PATH", fanfold_tests::driver::folder()).env("FANFOLD_TRANSPORTS", "tcp");
    trains(&mut command, "GPU");
}
