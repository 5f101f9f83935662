//! Calls between two processes while their wires fail. A rank checks every element of every sum.

use std::process::Command;

use fanfold_tests::processes::Process;
use fanfold_tests::script::Job;

/// A job of two hosts, each of which has one end of both wires.
fn across_the_wires(transports: &str, encryption: &str, script: &str) -> Job {
    each_across_the_wires(transports, encryption, |_| script)
}

fn each_across_the_wires<'a>(transports: &str, encryption: &str, script: impl Fn(usize) -> &'a str) -> Job {
    let mut job = Job::new(transports);
    job.start(2, |rank| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_scripted-rank"));
        command.env("FANFOLD_RDMA_DEVICES", format!("rxe{rank}, RXE{}", rank + 2));
        command.env("FANFOLD_ENCRYPTION", encryption);
        (command, script(rank))
    });
    job
}

/// Mends both wires when it is dropped.
struct Wires;

impl Wires {
    fn set(&self, wire: usize, state: &str) {
        let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/rdma/wire"));
        Process::start(command.args([&wire.to_string(), state])).succeeds();
    }
}

impl Drop for Wires {
    fn drop(&mut self) {
        (0..2).for_each(|wire| self.set(wire, "sound"));
    }
}

/// Waits for two more sums, so that one began after now, and returns rank 0's path.
fn path_after_more_sums(job: &Job) -> String {
    let next = job.outcomes(0, "path").len() + 2;
    job.nth(0, "sum", next).says("ok");
    job.nth(0, "path", next).text
}

#[test]
#[ignore = "needs Soft-RoCE: tests/rdma/run"]
fn sums_stay_right_through_loss_and_as_each_link_goes_down() {
    for encryption in ["off", "always"] {
        let (wires, job) = (Wires, across_the_wires("rdma,tcp", encryption, &"sum:40000 path ".repeat(5000)));
        job.step(0, "path").says("rxe0 to rxe1").says("rxe2 to rxe3");
        wires.set(1, "lossy");
        let path = path_after_more_sums(&job);
        assert!(path.starts_with("rdma") && !path.contains("failed"), "{path}");
        wires.set(1, "sound");
        wires.set(0, "down");
        let path = path_after_more_sums(&job);
        assert!(path.starts_with("rdma") && path.contains("rxe0 to rxe1 (failed"), "{path}");
        wires.set(1, "down");
        let path = path_after_more_sums(&job);
        assert!(path.starts_with("tcp") && path.contains("not rdma: every rail has failed"), "{path}");
        assert!((0..2).all(|rank| job.outcomes(rank, "sum").iter().all(|sum| sum.text == "ok")));
    }
}

#[test]
#[ignore = "needs Soft-RoCE: tests/rdma/run"]
fn without_tcp_the_loss_of_every_rail_names_the_peer() {
    let (wires, job) = (Wires, across_the_wires("rdma", "off", "names sums:40000"));
    job.all_say(0..2, "names", "[0, 1]");
    (0..2).for_each(|wire| wires.set(wire, "silent"));
    for rank in 0..2 {
        job.step(rank, "sums").says(&format!("rank {}", 1 - rank)).says("its last RDMA rail failed");
    }
}

#[test]
#[ignore = "needs Soft-RoCE: tests/rdma/run"]
fn a_rank_that_exits_first_sends_again_what_a_dead_rail_took() {
    let script = |rank| ["names await:0 send:1:100", "names recv:0"][rank];
    let (wires, job) = (Wires, each_across_the_wires("rdma", "off", script));
    job.all_say(0..2, "names", "[0, 1]");
    wires.set(0, "silent");
    job.tell(0);
    job.step(0, "send").says("ok");
    job.step(1, "recv").says("100 of 0");
}
