//! Bulk sends over one Soft-RoCE wire, in turns with `ib_write_bw`: `tests/rdma/run bench [ROUNDS]`.

use std::env;
use std::ffi::OsStr;
use std::process::Command;
use std::time::Instant;

use fanfold::{Communicator, DataMut, HostBuffer};
use fanfold_tests::processes::{Process, all_succeed, place, start_all, wait_until};
use fanfold_transports::rdma::traffic;

const MIB: usize = 1 << 20;
const BYTES_IN_A_RUN: usize = 64 * MIB;
/// `ib_write_bw` refuses fewer.
const LEAST_WRITES: usize = 5;
/// Where `ib_write_bw` listens, as `/proc/net/tcp` shows it.
const LISTENING: &str = ":4853 00000000:0000 0A";

#[derive(Clone, Copy, Debug)]
enum Case {
    WriteBw,
    Buffer,
    UnpinnedBuffer,
    Slice,
    EncryptedBuffer,
}

/// The first is `ib_write_bw`'s default size.
const CASES: [(Case, usize); 8] = [
    (Case::WriteBw, 64 << 10),
    (Case::WriteBw, MIB),
    (Case::WriteBw, 16 * MIB),
    (Case::Buffer, MIB),
    (Case::Buffer, 16 * MIB),
    (Case::UnpinnedBuffer, 16 * MIB),
    (Case::Slice, 16 * MIB),
    (Case::EncryptedBuffer, 16 * MIB),
];

fn main() {
    if let Ok(index) = env::var("CASE") {
        return match CASES[index.parse::<usize>().unwrap()] {
            (Case::Slice, bytes) => rank(&mut vec![1; bytes], bytes),
            (_, bytes) => rank(&mut HostBuffer::from_slice(&vec![1; bytes]).unwrap(), bytes),
        };
    }
    let rounds = env::args().nth(1).map_or(5, |rounds| rounds.parse().expect("a number of rounds"));
    let mut runs = CASES.map(|_| Vec::new());
    for _ in 0..rounds {
        for (index, (case, bytes)) in CASES.into_iter().enumerate() {
            runs[index].push(if let Case::WriteBw = case { write_bw(bytes) } else { fanfold(index) });
        }
    }
    runs.iter_mut().for_each(|runs| runs.sort_by(|a, b| a.0.total_cmp(&b.0)));
    let peers = CASES.iter().zip(&runs).filter(|((case, _), _)| matches!(case, Case::WriteBw));
    let best = peers.map(|(_, runs)| runs[rounds / 2].0).fold(0.0, f64::max);
    for ((case, bytes), runs) in CASES.iter().zip(runs) {
        let ((rate, counts), least, most) = (&runs[rounds / 2], runs[0].0, runs[rounds - 1].0);
        let (kib, share) = (bytes >> 10, 100.0 * rate / best);
        println!("{case:?}, {kib} KiB: {rate:.0} MiB/s ({least:.0} to {most:.0}), {share:.0}%{counts}");
    }
}

fn on_cores(cores: &str, program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new("taskset");
    command.args(["-c", cores]).arg(program);
    command
}

/// The rate in MiB/s, and what each end posted.
fn fanfold(index: usize) -> (f64, String) {
    let folder = tempfile::tempdir().unwrap();
    let encryption = if let Case::EncryptedBuffer = CASES[index].0 { "always" } else { "off" };
    let rank = |rank| {
        let cores = if let Case::UnpinnedBuffer = CASES[index].0 { "0,1" } else { ["0", "1"][rank] };
        let mut command = on_cores(cores, env::current_exe().unwrap());
        command.env("CASE", index.to_string()).env("FANFOLD_RDMA_DEVICES", format!("rxe{rank}"));
        command.env("FANFOLD_TRANSPORTS", "rdma").env("FANFOLD_ENCRYPTION", encryption);
        place(command, rank, 2, &format!("file://{}", folder.path().display()))
    };
    let outputs = all_succeed(start_all((0..2).map(rank)));
    let [(rate, sender), (_, receiver)] = [0, 1].map(|rank| outputs[rank].trim().split_once(' ').unwrap());
    (rate.parse().unwrap(), format!("; for each MiB, the sender {sender}, the receiver {receiver}"))
}

fn rank(data: &mut impl DataMut<u8>, bytes: usize) {
    let comm = Communicator::from_env().wait().unwrap();
    let mut pass = |times| {
        for _ in 0..times {
            match comm.rank() {
                0 => comm.send(data, 1).wait().unwrap(),
                _ => assert_eq!(comm.recv(data, 0).wait().unwrap(), bytes),
            }
        }
        comm.barrier().wait().unwrap();
    };
    let posted =
        || traffic().iter().fold([0; 2], |[a, b], (_, card)| [a + card.work_requests, b + card.doorbells]);
    pass(1);
    let (before, start) = (posted(), Instant::now());
    pass(BYTES_IN_A_RUN / bytes);
    let (seconds, after, mib) = (start.elapsed().as_secs_f64(), posted(), (BYTES_IN_A_RUN / MIB) as f64);
    let [requests, doorbells] = [0, 1].map(|count| (after[count] - before[count]) as f64 / mib);
    println!("{} {requests:.1} requests and {doorbells:.1} doorbells", mib / seconds);
    comm.close().wait().unwrap();
}

fn write_bw(bytes: usize) -> (f64, String) {
    let start = |end: &str, server: &[&str]| {
        let device = &format!("rxe{end}");
        let (size, count) = (bytes.to_string(), (BYTES_IN_A_RUN / bytes).max(LEAST_WRITES).to_string());
        let options = ["-d", device, "-x", "1", "-s", &size, "-n", &count, "-F", "--output=bandwidth"];
        Process::start(on_cores(end, "ib_write_bw").args(options).args(server))
    };
    let server = start("1", &[]);
    wait_until("it listened", || std::fs::read_to_string("/proc/net/tcp").unwrap().contains(LISTENING));
    let outputs = all_succeed([start("0", &["127.0.0.1"]), server]);
    let rate = outputs[0].split_whitespace().last().and_then(|word| word.parse().ok());
    (rate.unwrap_or_else(|| panic!("ib_write_bw printed {}", outputs[0])), String::new())
}
