//! Times Fanfold's remote calls beside tonic's, on loopback: `beside-grpc [calls|crowd] [TENSOR_BYTES]`.
//!
//! The server and the client of each measurement are processes of their own, on the same kind of runtime.

mod grpc;
mod ours;
mod socket;

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures::FutureExt;
use tokio::runtime::{Builder, Runtime};
use tokio::task::JoinSet;

const SIDES: [&str; 3] = ["tonic", "tcp", "shm"];
/// Otherwise glibc gives each of tonic's large buffers back to the kernel, which costs most of its time.
const KEEP_MEMORY: &str = "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=4000000000";
const WARM_UP: Duration = Duration::from_millis(50);
const ROUND: Duration = Duration::from_millis(100);
const ROUNDS: usize = 3;
const CROWD: usize = 200;
const IN_FLIGHT: usize = 64;
/// How many tensors the client that never reads asks for.
const UNREAD: usize = 1000;

#[derive(Clone, Copy, PartialEq)]
enum Work {
    Empty,
    Push,
    /// The sender writes all of the tensor before each call, so none of it is in the receiver's cache.
    PushFresh,
    Pull,
}

trait Caller: Clone + Send + 'static {
    async fn connect(address: &str, tensor_bytes: usize) -> Self;
    fn call(&mut self, work: Work) -> impl Future<Output = ()> + Send;
}

fn tensor(bytes: usize) -> Vec<u8> {
    (0..bytes).map(|index| (index % 251) as u8).collect()
}

/// The tensor that a caller rewrites, once it has made it.
type Own<T> = Arc<Mutex<Option<T>>>;

/// Writes every byte, and returns the new [`sample`].
fn rewrite(tensor: &mut [u8]) -> u64 {
    let byte = tensor[0].wrapping_add(1);
    tensor.fill(byte);
    u64::from(byte) * tensor.len().div_ceil(64) as u64
}

/// Reads every cache line, so that a tensor which is shared and not copied still has to reach this core.
fn sample(tensor: &[u8]) -> u64 {
    tensor.iter().step_by(64).map(|&byte| u64::from(byte)).sum()
}

fn main() {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["child", role, side, flavor, bytes, address] => {
            child(role, side, flavor, bytes.parse().unwrap(), address)
        }
        [] | ["calls"] => compare_calls(4 << 20),
        ["calls", bytes] => compare_calls(bytes.parse().expect("a number of bytes")),
        ["crowd"] => compare_crowds(),
        _ => panic!("usage: beside-grpc [calls [TENSOR_BYTES] | crowd]"),
    }
}

/// A child, which is killed when this is dropped.
struct Process(Child);

impl Process {
    /// Starts it, and returns the first line that it prints.
    fn start(role: &str, side: &str, flavor: &str, bytes: usize, address: &str) -> (Self, String) {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["child", role, side, flavor, &bytes.to_string(), address]).stdout(Stdio::piped());
        command
            .env("FANFOLD_TRANSPORTS", side)
            .env("FANFOLD_SECRET", format!("benchmark {}", std::process::id()));
        command.env("GLIBC_TUNABLES", std::env::var("GLIBC_TUNABLES").unwrap_or(KEEP_MEMORY.into()));
        let (mut child, mut line) = (Self(command.spawn().unwrap()), String::new());
        BufReader::new(child.0.stdout.take().unwrap()).read_line(&mut line).unwrap();
        (child, line.trim().into())
    }

    fn status_mib(&self, field: &str) -> f64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.0.id())).unwrap();
        let line = status.lines().find(|line| line.starts_with(field)).unwrap();
        line.split_whitespace().nth(1).unwrap().parse::<f64>().unwrap() / 1024.0
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

fn figures(role: &str, side: &str, flavor: &str, bytes: usize, address: &str) -> Vec<f64> {
    Process::start(role, side, flavor, bytes, address)
        .1
        .split(' ')
        .map(|figure| figure.parse().unwrap())
        .collect()
}

fn compare_calls(bytes: usize) {
    println!("microseconds for each call, with tensors of {bytes} bytes; in brackets, how many times faster");
    println!("| runtime | call | tonic | TCP | shared memory |\n| --- | --- | --- | --- | --- |");
    let mut tonic = Vec::new();
    for flavor in ["multi-thread", "current-thread", "wait"] {
        let measure = |side| {
            let (_server, address) = Process::start("serve", side, flavor, bytes, "");
            figures("call", side, flavor, bytes, &address)
        };
        // tonic needs a runtime, so `wait` is set beside its current-thread figures.
        if flavor != "wait" {
            tonic = measure("tonic");
        }
        let ours = ["tcp", "shm"].map(measure);
        for (row, call) in ["empty", "push", "rewrite and push", "pull", "64 in flight"]
            .iter()
            .enumerate()
            .take(ours[0].len())
        {
            let [tcp, shm] =
                ours.each_ref().map(|ours| format!("{:.2} ({:.1}x)", ours[row], tonic[row] / ours[row]));
            println!("| {flavor} | {call} | {:.2} | {tcp} | {shm} |", tonic[row]);
        }
    }
    let (_server, address) = Process::start("serve", "socket", "", bytes, "");
    println!("a push over a bare socket: {:.2}", figures("push", "socket", "", bytes, &address)[0]);
}

fn compare_crowds() {
    let (flavor, bytes) = ("current-thread", 4 << 20);
    println!(
        "{} clients make empty calls; one more asks for {UNREAD} tensors of 4 MiB and is stopped",
        CROWD - 1
    );
    println!(
        "| server | calls a second | with the stopped client | peak MiB | with it |\n| --- | --- | --- | --- | --- |"
    );
    for side in SIDES {
        let (server, address) = Process::start("serve", side, flavor, bytes, "");
        let rate = || 1e6 / figures("crowd", side, flavor, 0, &address)[0];
        let before = (rate(), server.status_mib("VmHWM"));
        let (hoarder, _) = Process::start("hoard", side, flavor, bytes, &address);
        assert!(
            Command::new("kill").args(["-STOP", &hoarder.0.id().to_string()]).status().unwrap().success()
        );
        let after = (rate(), server.status_mib("VmHWM"));
        println!("| {side} | {:.0} | {:.0} | {:.0} | {:.0} |", before.0, after.0, before.1, after.1);
    }
}

fn runtime(flavor: &str) -> Runtime {
    let mut builder =
        if flavor == "multi-thread" { Builder::new_multi_thread() } else { Builder::new_current_thread() };
    builder.enable_all().build().unwrap()
}

fn child(role: &str, side: &str, flavor: &str, bytes: usize, address: &str) {
    let (runtime, role, address) = (runtime(flavor), role.to_owned(), address.to_owned());
    match (&*role, side, flavor) {
        ("serve", "tonic", _) => runtime.block_on(grpc::serve(bytes)),
        ("serve", "socket", _) => socket::serve(bytes),
        ("serve", ..) => {
            let (router, endpoint) = ours::router(bytes);
            let serving = router.serve(endpoint);
            if flavor == "wait" { serving.wait() } else { runtime.block_on(serving) }.unwrap()
        }
        (_, "tonic", _) => runtime.block_on(client::<grpc::Client>(&role, bytes, &address)),
        (_, "socket", _) => runtime.block_on(client::<socket::Client>(&role, bytes, &address)),
        (.., "wait") => {
            let client = runtime.block_on(ours::Client::connect(&address, bytes));
            let round = |work, length| {
                let (started, mut calls) = (Instant::now(), 0);
                while started.elapsed() < length {
                    client.wait(work);
                    calls += 1;
                }
                started.elapsed().as_secs_f64() * 1e6 / f64::from(calls)
            };
            let time = |work| median(async |length| round(work, length)).now_or_never().unwrap();
            println!("{}", [Work::Empty, Work::Push, Work::PushFresh, Work::Pull].map(time).join(" "));
        }
        _ => runtime.block_on(client::<ours::Client>(&role, bytes, &address)),
    }
}

async fn client<C: Caller>(role: &str, bytes: usize, address: &str) {
    let first = C::connect(address, bytes).await;
    let time = async |callers: &[C], work| median(async |length| round(callers, work, length).await).await;
    match role {
        "call" => {
            let mut figures = Vec::new();
            for (callers, work) in [
                (1, Work::Empty),
                (1, Work::Push),
                (1, Work::PushFresh),
                (1, Work::Pull),
                (IN_FLIGHT, Work::Empty),
            ] {
                figures.push(time(&vec![first.clone(); callers], work).await);
            }
            println!("{}", figures.join(" "));
        }
        "push" => println!("{}", time(&[first], Work::Push).await),
        "crowd" => {
            let mut callers = vec![first];
            while callers.len() < CROWD - 1 {
                callers.push(C::connect(address, bytes).await);
            }
            println!("{}", time(&callers, Work::Empty).await);
        }
        _ => {
            let pull = |mut caller: C| {
                Box::pin(tokio::task::unconstrained(async move { caller.call(Work::Pull).await }))
            };
            let mut calls: Vec<_> = vec![first; UNREAD].into_iter().map(pull).collect();
            calls.retain_mut(|call| call.now_or_never().is_none());
            // The requests leave meanwhile.
            tokio::time::sleep(WARM_UP).await;
            println!("asked");
            std::thread::sleep(Duration::MAX);
        }
    }
}

/// The median of the rounds that follow a warm-up.
async fn median(round: impl AsyncFn(Duration) -> f64) -> String {
    round(WARM_UP).await;
    let mut figures = Vec::new();
    for _ in 0..ROUNDS {
        figures.push(round(ROUND).await);
    }
    figures.sort_by(f64::total_cmp);
    figures[ROUNDS / 2].to_string()
}

/// Has each caller make one call after another in a task of its own, and returns the microseconds for each.
async fn round<C: Caller>(callers: &[C], work: Work, length: Duration) -> f64 {
    let started = Instant::now();
    let keep_calling = |mut caller: C| async move {
        let mut calls = 0;
        while started.elapsed() < length {
            caller.call(work).await;
            calls += 1;
        }
        calls
    };
    let calls: u32 =
        callers.iter().cloned().map(keep_calling).collect::<JoinSet<_>>().join_all().await.iter().sum();
    started.elapsed().as_secs_f64() * 1e6 / f64::from(calls)
}
