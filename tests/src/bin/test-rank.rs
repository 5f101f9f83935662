//! A rank for the tests that start processes. It joins from its environment, uses a link to every other
//! rank, and prints one line: its place and the TCP addresses that it listens on.
//!
//! Every rank of a job must have the same `TEST_JOB`. `TEST_TIMEOUT` is in seconds. The arguments name
//! what a seccomp filter is to refuse: `memfd`, `io_uring`, or `inet`, which kills the process.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::process::ExitCode;
use std::time::Duration;
use std::{env, fs};

use fanfold::{Communicator, Result};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
};

fn main() -> ExitCode {
    env::args().skip(1).for_each(|what| refuse(&what));
    match run() {
        Ok(line) => println!("{line}"),
        Err(error) => {
            println!("error: {error}");
            return ExitCode::FAILURE;
        }
    }
    ExitCode::SUCCESS
}

fn run() -> Result<String> {
    let seconds = env::var("TEST_TIMEOUT").map_or(30.0, |seconds| seconds.parse().unwrap());
    let comm = Communicator::builder().timeout(Duration::from_secs_f64(seconds)).connect().wait()?;
    let (rank, world) = (comm.rank(), comm.world_size());

    let job = env::var("TEST_JOB").unwrap_or_default();
    assert_eq!(comm.all_gather_value(&job).wait()?, vec![job; world], "two jobs met");
    // Over 1 MiB, for the tests that leave no more than that in /dev/shm.
    let mut sums = vec![1u32; 300_000];
    comm.all_reduce(&mut sums).wait()?;
    assert!(sums.iter().all(|&sum| sum as usize == world));
    for step in 1..world {
        let (mut received, from) = ([u64::MAX], (rank + world - step) % world);
        comm.send(&[rank as u64], (rank + step) % world).wait()?;
        comm.recv(&mut received, from).wait()?;
        assert_eq!(received, [from as u64]);
    }
    comm.barrier().wait()?;

    let listening = listening();
    comm.close().wait()?;
    Ok(format!("rank {rank} of {world}, local {}, listening on {listening:?}", comm.local_rank()))
}

fn refuse(what: &str) {
    let family = |family| {
        let is_family = SeccompCondition::new(0, SeccompCmpArgLen::Dword, SeccompCmpOp::Eq, family as u64);
        SeccompRule::new(vec![is_family.unwrap()]).unwrap()
    };
    let denied = SeccompAction::Errno(libc::EPERM as u32);
    let (call, rules, action) = match what {
        "memfd" => (libc::SYS_memfd_create, vec![], denied),
        "io_uring" => (libc::SYS_io_uring_setup, vec![], denied),
        "inet" => (
            libc::SYS_socket,
            vec![family(libc::AF_INET), family(libc::AF_INET6)],
            SeccompAction::KillProcess,
        ),
        _ => panic!("cannot refuse {what}"),
    };
    let (rules, architecture) = (BTreeMap::from([(call, rules)]), env::consts::ARCH.try_into().unwrap());
    let filter = SeccompFilter::new(rules, SeccompAction::Allow, action, architecture).unwrap();
    seccompiler::apply_filter(&BpfProgram::try_from(filter).unwrap()).unwrap();
}

/// This process's sockets among those that the kernel lists in state 0A, which is LISTEN.
fn listening() -> Vec<SocketAddr> {
    let descriptors = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let own: Vec<_> = descriptors.filter_map(|entry| fs::read_link(entry.path()).ok()).collect();
    let tables = ["tcp", "tcp6"]
        .map(|table| fs::read_to_string(format!("/proc/self/net/{table}")).unwrap_or_default());
    let rows =
        tables.iter().flat_map(|table| table.lines()).map(|row| row.split_whitespace().collect::<Vec<_>>());
    let rows = rows.filter(|row| row[3] == "0A" && own.contains(&format!("socket:[{}]", row[9]).into()));
    rows.map(|row| address(row[1])).collect()
}

/// The kernel prints an address as 32-bit words in the machine's byte order.
fn address(text: &str) -> SocketAddr {
    let (ip, port) = text.split_once(':').unwrap();
    let word = |start: usize| u32::from_str_radix(&ip[start..start + 8], 16).unwrap().to_ne_bytes();
    let port = u16::from_str_radix(port, 16).unwrap();
    match ip.len() {
        8 => (Ipv4Addr::from(word(0)), port).into(),
        _ => (Ipv6Addr::from(bytemuck::cast::<_, [u8; 16]>([0, 8, 16, 24].map(word))), port).into(),
    }
}
