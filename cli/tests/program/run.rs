//! What `fanfold run` gives its ranks, and what it does with their output.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener};
use std::process::Stdio;

use socket2::{Domain, Socket, Type};

use crate::{Running, fanfold, finish, script};

const MIB: usize = 1 << 20;

#[test]
fn ranks_share_a_world_and_a_fresh_secret() {
    let secret_of_a_job = || {
        let mut command = script(3, "echo $R $FANFOLD_WORLD_SIZE $FANFOLD_RENDEZVOUS $FANFOLD_SECRET");
        let job = finish(
            command.env_remove("FANFOLD_SECRET").env_remove("FANFOLD_SECRET_FILE").env("FANFOLD_RANK", "9"),
        );
        assert_eq!((job.status, job.stderr.as_str()), (Some(0), ""));
        let lines = job.sorted_lines();
        let shared = lines[0].strip_prefix("[0] 0 3 tcp://127.0.0.1:").unwrap();
        assert_eq!(lines, [0, 1, 2].map(|rank| format!("[{rank}] {rank} 3 tcp://127.0.0.1:{shared}")));
        shared.split_once(' ').unwrap().1.to_owned()
    };
    let secrets = [secret_of_a_job(), secret_of_a_job()];
    assert_eq!(secrets[0].len(), 64);
    assert_ne!(secrets[0], secrets[1]);
}

#[test]
fn ranks_keep_a_secret_that_the_user_has_set() {
    for (name, line) in [("FANFOLD_SECRET", "[0] mine,"), ("FANFOLD_SECRET_FILE", "[0] ,mine")] {
        let mut command = script(1, "echo $FANFOLD_SECRET,$FANFOLD_SECRET_FILE");
        command.env_remove("FANFOLD_SECRET").env_remove("FANFOLD_SECRET_FILE");
        assert_eq!(finish(command.env(name, "mine")).sorted_lines(), [line]);
    }
}

#[test]
fn the_secret_is_on_no_command_line() {
    let look =
        "case $(cat /proc/$$/cmdline /proc/$PPID/cmdline) in *$FANFOLD_SECRET*) ;; *cmdline*) echo no; esac";
    assert_eq!(finish(&mut script(1, look)).sorted_lines(), ["[0] no"]);
}

#[test]
fn the_port_is_reserved_for_rank_zero() {
    let mut job = Running::start(script(1, "echo $FANFOLD_RENDEZVOUS; cat").stdin(Stdio::piped()));
    let line = BufReader::new(job.0.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap();
    let address: SocketAddr = line.strip_prefix("[0] tcp://").unwrap().parse().unwrap();
    let plain = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    assert_eq!(plain.bind(&address.into()).unwrap_err().kind(), io::ErrorKind::AddrInUse);
    TcpListener::bind(address).expect("a listener with SO_REUSEADDR");
}

#[test]
fn arguments_arrive_untouched_with_or_without_the_dashes() {
    for start in [&["run", "-n", "1", "--"][..], &["run", "-n1"]] {
        let job = finish(fanfold(start).args(["printf", "<%s>", "-n", "two words", "", "--help", "--"]));
        assert_eq!(job.lines(), ["[0] <-n><two words><><--help><-->"]);
    }
}

#[test]
fn only_rank_zero_reads_standard_input() {
    let mut job = Running::start(script(3, "[ $R = 0 ] && sleep 0.1; cat").stdin(Stdio::piped()));
    job.0.stdin.take().unwrap().write_all(b"typed\n").unwrap();
    assert_eq!(job.finish().lines(), ["[0] typed"]);
}

#[test]
fn streams_stay_apart_and_keep_any_bytes() {
    let job = finish(&mut script(1, r"printf 'a\377\000\r\n\nlast'; printf oops >&2"));
    assert_eq!(job.stdout, b"[0] a\xff\0\r\n[0] \n[0] last\n");
    assert_eq!(job.stderr, "[0] oops\n");
}

#[test]
fn lines_stay_whole_when_both_streams_share_a_pipe() {
    let (mut reader, writer) = io::pipe().unwrap();
    let text = r#"half=$(head -c 40000 /dev/zero | tr '\0' $R)
        for i in $(seq 10); do printf $half; echo $half; printf $half >&2; echo $half >&2; done"#;
    let job = Running::start(script(4, text).stdout(writer.try_clone().unwrap()).stderr(writer));
    let mut output = String::new();
    reader.read_to_string(&mut output).unwrap();
    assert_eq!(job.finish().status, Some(0));
    assert_eq!(output.lines().count(), 80);
    for rank in 0..4 {
        let whole = format!("[{rank}] {}", rank.to_string().repeat(80_000));
        assert_eq!(output.lines().filter(|line| *line == whole).count(), 20);
    }
}

#[test]
fn a_line_is_broken_only_past_the_limit() {
    let job =
        finish(&mut script(1, &format!("for n in {MIB} {}; do head -c $n /dev/zero; echo; done", MIB + 3)));
    let lengths: Vec<_> = job.lines().iter().map(|line| line.len() - "[0] ".len()).collect();
    assert_eq!(lengths, [MIB, MIB, 3]);
}

#[test]
fn an_endless_line_takes_bounded_memory() {
    let text = format!("head -c {} /dev/zero; grep VmHWM /proc/$PPID/status >&2", 128 * MIB);
    let job = finish(script(1, &text).stdout(Stdio::null()));
    let peak_kib: usize = job.stderr.split_whitespace().nth(2).unwrap().parse().unwrap();
    assert!(peak_kib < 32 << 10, "the supervisor grew to {peak_kib} KiB");
}

#[test]
fn a_closed_reader_ends_the_job_quietly() {
    let mut job = Running::start(&mut fanfold(&["run", "-n", "3", "yes"]));
    job.0.stdout.take().unwrap().read_exact(&mut [0; 100]).unwrap();
    let job = job.finish();
    assert_eq!((job.status, job.stderr.as_str()), (Some(128 + libc::SIGPIPE), ""));
}

#[test]
fn lost_output_is_a_failure() {
    let full = File::options().write(true).open("/dev/full").unwrap();
    finish(script(2, "echo result").stdout(full))
        .assert_fails(1, "could not write the ranks' output: No space");
}

#[test]
fn a_program_that_cannot_start_is_named() {
    finish(&mut fanfold(&["run", "-n", "2", "./absent"])).assert_fails(127, "could not start \"./absent\"");
    finish(&mut fanfold(&["run", "-n", "2", "/"])).assert_fails(126, "Permission denied");
}

#[test]
fn bad_arguments_are_refused() {
    for ranks in ["0", "-1", "two", "1025", ""] {
        finish(&mut fanfold(&["run", "-n", ranks, "true"])).assert_fails(2, "from 1 to 1024");
    }
    finish(&mut fanfold(&["run", "-n", "2"])).assert_fails(2, "<PROGRAM>");
    finish(&mut fanfold(&["run", "true"])).assert_fails(2, "--ranks");
}

#[test]
fn the_library_refuses_to_fork_among_threads() {
    let job = fanfold_cli::Job { world: 1, program: "true".into(), arguments: Vec::new(), prefixed: true };
    let error = std::thread::spawn(move || job.run()).join().unwrap().unwrap_err();
    assert!(error.to_string().contains("before any thread starts"), "{error}");
}
