//! How a job ends: statuses, signals and orphans.

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use rustix::process::{Pid, Signal, kill_process, kill_process_group};

use crate::{FANFOLD, Running, eventually, finish, script};

/// Each rank prints its supervisor, itself, a child, and a grandchild in a session of its own.
const FAMILY: &str =
    "trap '' TERM; sleep 100 & far=$(setsid sh -c 'sleep 100 >&2 & echo $!'); echo $PPID $$ $! $far";

/// Starts a job, and returns the process numbers that its ranks print, one line each.
fn start(world: usize, text: &str) -> (Running, Vec<Pid>) {
    let mut job = Running::start(script(world, text).process_group(0));
    // One byte at a time, so that later lines stay in the pipe.
    let lines = BufReader::with_capacity(1, job.0.stdout.as_mut().unwrap()).lines().take(world);
    let text = lines.map(Result::unwrap).collect::<Vec<_>>().join(" ");
    let pids = text.split(' ').filter_map(|word| Pid::from_raw(word.parse().ok()?)).collect();
    (job, pids)
}

fn send(job: &Running, signal: Signal) {
    kill_process(Pid::from_child(&job.0), signal).unwrap();
}

/// The kernel's letter for the state of a process, if it is alive.
fn state(pid: Pid) -> Option<char> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    stat.rsplit_once(") ")?.1.chars().next().filter(|&state| state != 'Z')
}

fn all_gone(pids: &[Pid]) -> Option<()> {
    pids.iter().all(|&pid| state(pid).is_none()).then_some(())
}

#[test]
fn the_first_failure_decides_and_the_others_get_to_speak() {
    let (job, pids) =
        start(3, "trap 'echo peer gone >&2; exit 9' USR1; trap 'exit 7' USR2; echo $$; sleep 100 & wait");
    kill_process(pids[1], Signal::USR2).unwrap();
    eventually("the first has exited", || all_gone(&pids[1..2]));
    kill_process(pids[0], Signal::USR1).unwrap();
    kill_process(pids[2], Signal::USR1).unwrap();
    let job = job.finish();
    job.assert_fails(7, "failed first: it exited with status 7");
    assert_eq!(job.stderr.matches("peer gone").count(), 2);
}

#[test]
fn the_earliest_of_several_unreaped_exits_is_the_first() {
    let (job, pids) = start(2, "trap 'exit 1$R' USR1; echo $PPID $$; sleep 100 & wait");
    let rank_of =
        |pid| fs::read(format!("/proc/{pid}/environ")).unwrap().windows(6).any(|text| text == b"RANK=1");
    let mut ranks = [pids[1], pids[3]];
    ranks.sort_by_key(|&pid| !rank_of(pid));
    kill_process(pids[0], Signal::STOP).unwrap();
    eventually("the supervisor stops", || (state(pids[0]) == Some('T')).then_some(()));
    for rank in ranks {
        kill_process(rank, Signal::USR1).unwrap();
        eventually("the rank exits", || all_gone(&[rank]));
    }
    kill_process(pids[0], Signal::CONT).unwrap();
    job.finish().assert_fails(11, "rank 1 failed first");
}

#[test]
fn a_rank_killed_by_a_signal_gives_128_and_its_number() {
    let job = finish(&mut script(2, "[ $R = 0 ] || kill -KILL $$"));
    job.assert_fails(137, "rank 1 failed first: it was killed by signal 9");
}

#[test]
fn a_rank_that_succeeds_early_does_not_end_the_others() {
    let job = finish(&mut script(2, "[ $R = 0 ] || { sleep 2.5; echo late; }"));
    assert_eq!((job.status, job.lines()), (Some(0), vec!["[1] late"]));
}

#[test]
fn survivors_of_a_failure_get_sigterm_and_then_sigkill() {
    let text = "trap 'exit 3' USR1; trap 'echo term' TERM; echo $$; while :; do sleep 100 & wait; done";
    let (job, pids) = start(2, text);
    kill_process(pids[0], Signal::USR1).unwrap();
    let job = job.finish();
    assert_eq!(job.status, Some(3));
    assert!(matches!(job.lines()[..], ["[0] term" | "[1] term"]), "{job:?}");
    assert!(all_gone(&pids).is_some());
}

#[test]
fn signals_reach_every_rank() {
    for signal in [Signal::HUP, Signal::INT, Signal::QUIT, Signal::TERM, Signal::USR1, Signal::USR2] {
        // A shell cannot trap what it was started ignoring, as the tests may have been.
        let inner = format!("trap 'echo caught; exit 0' {}; echo $$; sleep 100 & wait", signal.as_raw());
        let (job, _) =
            start(2, &format!("exec env --default-signal sh -c \"{}\"", inner.replace('$', "\\$")));
        send(&job, signal);
        let job = job.finish();
        assert_eq!(
            (job.status, job.sorted_lines()),
            (Some(0), vec!["[0] caught", "[1] caught"]),
            "{signal:?}"
        );
    }
}

#[test]
fn an_uncaught_signal_becomes_the_status() {
    let (job, _) = start(2, "echo $$; exec sleep 100");
    send(&job, Signal::TERM);
    assert_eq!(job.finish().status, Some(128 + libc::SIGTERM));
}

#[test]
fn the_job_can_be_suspended_and_resumed() {
    let (job, mut pids) = start(2, "echo $$; exec env --default-signal sleep 100");
    pids.push(Pid::from_child(&job.0));
    let all_in = |wanted| pids.iter().all(|&pid| state(pid) == Some(wanted)).then_some(());
    eventually("all sleep", || all_in('S'));
    send(&job, Signal::TSTP);
    eventually("all stop", || all_in('T'));
    send(&job, Signal::CONT);
    eventually("all resume", || all_in('S'));
}

#[test]
fn a_stalled_reader_does_not_keep_signals_out() {
    let (mut job, pids) = start(1, "echo $$; exec yes");
    eventually("the pipes fill", || (state(pids[0]) == Some('S')).then_some(()));
    let status = eventually("the launcher exits", || {
        send(&job, Signal::TERM);
        job.0.try_wait().unwrap()
    });
    assert_eq!(status.code(), Some(128 + libc::SIGTERM));
}

#[test]
fn nothing_outlives_a_job_that_succeeds() {
    let (job, pids) = start(2, FAMILY);
    assert_eq!((job.finish().status, pids.len()), (Some(0), 8));
    assert!(all_gone(&pids).is_some());
}

#[test]
fn nothing_outlives_sigkill() {
    for victim in ["launcher", "launcher's group", "supervisor"] {
        let (job, pids) = start(2, &format!("{FAMILY}; wait"));
        assert_eq!(pids.iter().filter_map(|&pid| state(pid)).count(), 8);
        match victim {
            "launcher" => send(&job, Signal::KILL),
            "supervisor" => kill_process(pids[0], Signal::KILL).unwrap(),
            _ => kill_process_group(Pid::from_child(&job.0), Signal::KILL).unwrap(),
        }
        eventually(&format!("nothing outlives the {victim}"), || all_gone(&pids));
    }
}

#[test]
fn a_child_handed_down_by_the_shell_is_spared() {
    let text = "sleep 100 >&- 2>&- & echo $!; exec \"$0\" run -n 1 sh -c 'kill -KILL $PPID'";
    let job = finish(Command::new("sh").args(["-c", text, FANFOLD]).stdout(Stdio::piped()));
    let bystander = Pid::from_raw(job.lines()[0].parse().unwrap()).unwrap();
    assert_eq!(job.status, Some(137));
    assert!(state(bystander).is_some());
    kill_process(bystander, Signal::KILL).unwrap();
}
