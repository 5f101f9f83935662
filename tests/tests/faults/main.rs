//! Ranks that are killed, stopped and replaced, as real processes on shared memory and TCP.
//!
//! With `--nocapture` the tests print the times that they measure. They assert only generous bounds.

mod abandoned;
mod deaths;
mod grow;
mod shrink;
mod soak;
mod stops;

use std::process::Command;
use std::time::Duration;

use fanfold_tests::ranks::transports;
use fanfold_tests::script::Job;

/// Far over any time that is promised, and far under the ranks' timeout.
const GENEROUS: Duration = Duration::from_secs(20);

fn program() -> Command {
    Command::new(env!("CARGO_BIN_EXE_scripted-rank"))
}

/// On each transport, starts a job whose ranks follow their `script`, and gives it to `check`.
fn jobs<'a>(world: usize, script: impl Fn(usize) -> &'a str, check: impl Fn(&mut Job)) {
    for transport in transports() {
        println!("{world} ranks on {transport}");
        let mut job = Job::new(transport);
        job.start(world, |rank| (program(), script(rank)));
        check(&mut job);
    }
}

fn all_but<const N: usize>(world: usize, absent: [usize; N]) -> impl Iterator<Item = usize> + Clone {
    (0..world).filter(move |rank| !absent.contains(rank))
}

#[track_caller]
fn assert_soon(what: &str, start: Duration, end: Duration) {
    let taken = end.saturating_sub(start);
    println!("  {what}: {taken:.1?}");
    assert!(taken < GENEROUS, "{what} took {taken:?}");
}
