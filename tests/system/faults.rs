//! Cut links, long pauses and replacements, between hosts. With `--nocapture` they print their times.

use std::thread;
use std::time::Duration;

use fanfold_tests::script::{Job, now};
use rustix::process::Signal;

use super::*;

pub const SCRIPTED: &str = env!("CARGO_BIN_EXE_scripted-rank");

/// A job with one rank on each of `hosts`, once all have taken the first step, which is `names`.
fn start<'a>(hosts: &[Host], script: impl Fn(usize) -> &'a str) -> Job {
    let mut job = Job::new("shm,tcp");
    job.start(hosts.len(), |rank| (hosts[rank].command(SCRIPTED), script(rank)));
    job.all_say(0..hosts.len(), "names", "[0, 1");
    job
}

/// Silences the link between two hosts, and returns when that was.
fn cut(hosts: &[Host], a: usize, b: usize) -> Duration {
    hosts[a].drop_incoming(&format!("ip saddr 10.1.0.{}", b + 1));
    let silenced = now();
    hosts[b].drop_incoming(&format!("ip saddr 10.1.0.{}", a + 1));
    silenced
}

#[test]
#[ignore = "run by tests/system/run"]
fn a_cut_link_is_named_whether_idle_or_busy() {
    let cases =
        [("idle", ["recv:1", "recv:0"]), ("small calls", ["sums:1"; 2]), ("bulk", ["sums:2000000"; 2])];
    for (case, steps) in cases {
        let switch = Switch::new();
        let (hosts, scripts) = (switch.hosts(2), steps.map(|step| format!("names {step} await:0")));
        let job = start(&hosts, |rank| &scripts[rank]);
        thread::sleep(Duration::from_millis(500));
        let silenced = cut(&hosts, 0, 1);
        let verb = steps[0].split(':').next().unwrap();
        let named =
            [0, 1].map(|rank| job.all_say([rank], verb, &format!("rank {} cannot be reached", 1 - rank)));
        let taken = named[0].max(named[1]) - silenced;
        println!("a cut, {case}: named after {taken:.1?}");
        assert!(taken < Duration::from_secs(30));
    }
}

#[test]
#[ignore = "run by tests/system/run"]
fn the_majority_goes_on_after_a_partition_and_the_rest_do_not() {
    let switch = Switch::new();
    let hosts = switch.hosts(3);
    let job = start(&hosts, |_| "names sums:1 shrink names await:0");
    hosts[0].drop_incoming("ip saddr 10.1.0.0/24");
    (1..3).for_each(|rank| drop(job.nth(rank, "names", 1).says("[1, 2]")));
    job.step(0, "shrink").says("no majority");
}

/// The others' kernels then reset its connections, which looks just like their deaths.
#[test]
#[ignore = "run by tests/system/run"]
fn a_rank_does_not_go_on_alone_when_a_partition_heals() {
    let switch = Switch::new();
    let hosts = switch.hosts(3);
    let job =
        start(&hosts, |rank| if rank == 2 { "names await:0 shrink" } else { "names sum:1 shrink await:1" });
    hosts[2].drop_incoming("ip saddr 10.1.0.0/24");
    job.all_say(0..2, "shrink", "without [2]");
    hosts[2].run("nft flush ruleset");
    job.tell(0);
    job.step(2, "shrink").says("rank 2 was left out");
}

#[test]
#[ignore = "run by tests/system/run"]
fn one_end_of_a_cut_between_two_followers_is_left_out() {
    let switch = Switch::new();
    let hosts = switch.hosts(4);
    let job = start(&hosts, |_| "names sums:1 recover await:0");
    cut(&hosts, 1, 2);
    // Which one depends on who notices first.
    let (kept, left_out) = if job.step(0, "recover").text == "[0, 1, 3]" { (1, 2) } else { (2, 1) };
    job.all_say([0, kept, 3], "recover", &format!("[0, {kept}, 3]"));
    job.step(left_out, "recover").says(&format!("rank {left_out} was left out"));
}

#[test]
#[ignore = "run by tests/system/run"]
fn a_rank_that_is_blocked_or_stopped_for_a_minute_is_not_declared_dead() {
    let switch = Switch::new();
    let hosts = switch.hosts(2);
    // The sender fills the socket of the stopped rank, and then waits on it.
    let cases = [
        ["names sum:1000000 recv:1", "names sleep:60000 sum:1000000 send:0:1"],
        ["names sleep:500 flood:1 send:1:50000000 recv:1", "names stop recv:0 send:0:1"],
    ];
    let start = |(scripts, places): ([&str; 2], [usize; 2])| {
        let mut job = Job::new("shm,tcp");
        job.start(2, |rank| (hosts[places[rank]].command(SCRIPTED), scripts[rank]));
        job
    };
    let jobs = cases.map(|scripts| [(scripts, [0, 0]), (scripts, [0, 1])].map(start));
    thread::sleep(Duration::from_secs(62));
    jobs[1].iter().for_each(|job| job.signal(1, Signal::CONT));
    for job in jobs.iter().flatten() {
        job.step(0, "recv").says("1 of 1");
        assert!(!job.processes[1].output().contains("error"));
    }
}

#[test]
#[ignore = "run by tests/system/run"]
fn a_job_on_one_host_takes_in_newcomers_from_another() {
    let switch = Switch::new();
    let hosts = switch.hosts(2);
    for transports in ["shm,tcp", "tcp"] {
        let mut job = Job::new(transports);
        job.start(2, |_| (hosts[0].command(SCRIPTED), "grow:2 sum:100000"));
        (0..2).for_each(|_| _ = job.add_newcomer(hosts[1].command(SCRIPTED), "sum:100000"));
        job.all_say(0..4, "sum", "ok");
    }
}

#[test]
#[ignore = "run by tests/system/run"]
fn a_tcp_rendezvous_on_a_dead_ranks_host_is_named_as_the_obstacle() {
    let switch = Switch::new();
    let (hosts, mut job) = (switch.hosts(2), Job::new("shm,tcp"));
    job.rendezvous = "tcp://10.1.0.1:7411".into();
    job.start(2, |rank| (hosts[rank].command(SCRIPTED), ["names die", "names shrink grow:1 sum:1"][rank]));
    job.step(1, "grow").says("cannot listen for newcomers at tcp://10.1.0.1:7411");
    job.step(1, "sum").says("ok");
}
