//! What watching costs an all-reduce of host memory between two ranks on two cores.
//!
//!     cargo bench -p fanfold-tests --bench overhead [-- BASELINE]
//!
//! Each case alternates between two kinds of job, and gives the median ratio of neighbouring jobs' times.
//! `BASELINE` is this program built from a Fanfold without the hooks, to time those while nobody watches.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

use fanfold::{Communicator, DataMut, HostBuffer};
use fanfold_tests::processes::{all_succeed, place, start_all};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

fn main() {
    let arguments: Vec<_> = env::args().skip(1).filter(|argument| !argument.starts_with("--")).collect();
    if let [memory, bytes, calls] = &arguments[..] {
        return rank(memory, bytes.parse().unwrap(), calls.parse().unwrap());
    }
    let own = env::current_exe().unwrap();
    if let Some(baseline) = arguments.first().map(PathBuf::from) {
        return compare("hooks off", ["slice", "8", "100000"], 201, (&baseline, false), (&own, false));
    }
    // A job lasts several ticks of the trace, and its events fit the tape, so none is dropped.
    for (memory, calls) in [("slice", "30000"), ("host", "60000")] {
        compare("trace on", [memory, "262144", calls], 13, (&own, false), (&own, true));
    }
}

fn compare(name: &str, case: [&str; 3], pairs: usize, before: (&Path, bool), after: (&Path, bool)) {
    let pair = |index: usize| match index % 2 {
        0 => (job(before, case), job(after, case)),
        _ => {
            let after = job(after, case);
            (job(before, case), after)
        }
    };
    let pairs: Vec<_> = (0..pairs).map(pair).collect();
    let quartiles = |value: fn(&(f64, f64)) -> f64| {
        let mut values: Vec<_> = pairs.iter().map(value).collect();
        values.sort_by(f64::total_cmp);
        [1, 2, 3].map(|quarter| values[quarter * values.len() / 4])
    };
    let ([_, before, _], [_, after, _]) = (quartiles(|pair| pair.0), quartiles(|pair| pair.1));
    let [low, median, high] = quartiles(|(before, after)| 100.0 * (after / before - 1.0));
    let [memory, bytes, _] = case;
    println!(
        "{name}, {bytes} bytes, {memory}: {before:.1} ns to {after:.1} ns, {median:+.1}% (quartiles {low:+.1}, {high:+.1})"
    );
}

/// The mean time of a call, in nanoseconds.
fn job((program, is_traced): (&Path, bool), case: [&str; 3]) -> f64 {
    let folder = tempfile::tempdir().unwrap();
    let trace = folder.path().join("trace.json");
    let command = |rank| {
        let mut command = Command::new(program);
        command.args(case).env("FANFOLD_TRACE", if is_traced { &trace } else { Path::new("") });
        place(command, rank, 2, &format!("file://{}/meeting", folder.path().display()))
    };
    let nanos = all_succeed(start_all((0..2).map(command)))[0].trim().parse().unwrap();
    assert!(!is_traced || !std::fs::read_to_string(&trace).unwrap().contains("dropped events"));
    nanos
}

fn rank(memory: &str, bytes: usize, calls: u32) {
    let comm = Communicator::from_env().wait().unwrap();
    let (allowed, mut own) = (sched_getaffinity(None).unwrap(), CpuSet::new());
    own.set((0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).nth(comm.rank()).expect("two cores"));
    sched_setaffinity(None, &own).unwrap();
    match memory {
        "host" => time(&comm, &mut HostBuffer::zeroed(bytes / 4).unwrap(), calls),
        _ => time(&comm, &mut vec![0.0; bytes / 4], calls),
    }
}

fn time(comm: &Communicator, data: &mut impl DataMut<f32>, calls: u32) {
    let mut run = |calls| (0..calls).for_each(|_| comm.all_reduce(data).wait().unwrap());
    run(calls / 10);
    let start = Instant::now();
    run(calls);
    println!("{}", start.elapsed().as_nanos() as f64 / f64::from(calls));
}
