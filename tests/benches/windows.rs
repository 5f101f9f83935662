//! Times puts and gets between two processes, counting as `ucx_perftest` does for `ucp_put_bw` and `ucp_get`.
//!
//!     cargo bench -p fanfold-tests --bench windows [-- shm|tcp|rdma put|get BYTES BLOCKS CALLS [OFFSET]]
//!
//! One rank makes `CALLS` calls in a row, each of `BLOCKS` shuffled blocks of `BYTES`, and reads the
//! processor's counter after each. The other only waits. The blocks start `OFFSET` bytes into the window.
//! It prints the mean microseconds for a call.

use std::env;
use std::hint::black_box;
use std::process::Command;
use std::time::Instant;

use fanfold::{Access, Communicator, HostBuffer, Result, Span, Window};
use fanfold_tests::processes::{all_succeed, place, start_all};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

const DEFAULT: [&str; 5] = ["shm", "put", "65536", "1", "100000"];

fn main() -> Result<()> {
    let given: Vec<_> = env::args().skip(1).filter(|argument| !argument.starts_with("--")).collect();
    let arguments = if given.is_empty() { DEFAULT.map(String::from).into() } else { given };
    let [transport, verb, numbers @ ..] = &arguments[..] else { usage() };
    let numbers: Vec<_> = numbers.iter().map(|number| number.parse().unwrap_or(0)).collect();
    let offset = numbers.get(3).copied().unwrap_or(0);
    let (&[bytes @ (1..), blocks @ (1..), calls @ (1..), ..], "put" | "get") = (&numbers[..], &verb[..])
    else {
        usage()
    };
    let Ok(rank) = env::var("FANFOLD_RANK") else {
        let folder = tempfile::tempdir().unwrap();
        let start = |rank| {
            let mut command = Command::new(env::current_exe().unwrap());
            command.args(&arguments).env("FANFOLD_TRANSPORTS", transport);
            place(command, rank, 2, &format!("file://{}", folder.path().display()))
        };
        print!("{}", all_succeed(start_all((0..2).map(start)))[1]);
        return Ok(());
    };
    pin(rank.parse().unwrap());
    tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(async {
        let (comm, job) =
            (Communicator::from_env().await?, Job { puts: verb == "put", bytes, blocks, calls, offset });
        if comm.rank() == 0 { job.own(&comm).await } else { job.hold(&comm).await }
    })
}

fn usage() -> ! {
    eprintln!("usage: windows shm|tcp|rdma put|get BYTES BLOCKS CALLS [OFFSET]");
    std::process::exit(2)
}

/// Pins the process, its control thread included, to the rank's own core.
fn pin(rank: usize) {
    let (allowed, mut only) = (sched_getaffinity(None).unwrap(), CpuSet::new());
    only.set((0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).nth(rank).expect("it needs two cores"));
    sched_setaffinity(None, &only).unwrap();
}

/// What `ucx_perftest` reads after each call, which is much of the time of a small one.
#[inline(always)]
fn read_counter() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every such processor has the instruction.
    black_box(unsafe { std::arch::x86_64::_rdtsc() });
    #[cfg(not(target_arch = "x86_64"))]
    black_box(Instant::now());
}

struct Job {
    puts: bool,
    bytes: usize,
    blocks: usize,
    calls: usize,
    offset: usize,
}

impl Job {
    /// Each block once, in one shuffled order here and another there.
    fn spans(&self) -> Vec<Span> {
        let order = |seed| {
            let mut starts: Vec<_> = (0..self.blocks).map(|block| block * self.bytes).collect();
            fastrand::Rng::with_seed(seed).shuffle(&mut starts);
            starts
        };
        order(1)
            .into_iter()
            .zip(order(2))
            .map(|(local, remote)| Span { local, remote, len: self.bytes })
            .collect()
    }

    /// The data at the source, and zeros at the target.
    fn buffer(&self, is_source: bool, offset: usize) -> Result<HostBuffer<u8>> {
        let mut buffer = HostBuffer::zeroed(offset + self.bytes * self.blocks)?;
        buffer[offset..]
            .iter_mut()
            .enumerate()
            .for_each(|(at, byte)| *byte = if is_source { value(at) } else { 0 });
        Ok(buffer)
    }

    fn check(&self, target: &[u8]) {
        for Span { local, remote, len } in self.spans() {
            let (from, to) = if self.puts { (local, remote) } else { (remote, local) };
            assert!(
                target[to..][..len].iter().copied().eq((from..from + len).map(value)),
                "the data is wrong"
            );
        }
    }

    async fn own(&self, comm: &Communicator) -> Result<()> {
        let window = Window::new(self.buffer(!self.puts, self.offset)?)?;
        let grant = window.grant(self.offset.., Access::Write)?;
        comm.send(&postcard::to_stdvec(&comm.ticket(&grant, 1)?).unwrap(), 1).await?;
        grant.returned().await?;
        if self.puts {
            self.check(&window.read(self.offset..)?);
        }
        Ok(())
    }

    async fn hold(&self, comm: &Communicator) -> Result<()> {
        let (mut data, spans) = (self.buffer(self.puts, 0)?, self.spans());
        let remote = comm.open::<u8>(&postcard::from_bytes(&comm.recv_vec(0).await?.data).unwrap()).await?;
        let mut micros = 0.0;
        for calls in [self.calls.div_ceil(10), self.calls] {
            let start = Instant::now();
            for _ in 0..calls {
                match (self.puts, self.blocks) {
                    (true, 1) => remote.put(&data, 0).await?,
                    (false, 1) => remote.get(&mut data, 0).await?,
                    (true, _) => remote.put_spans(&data, &spans).await?,
                    (false, _) => remote.get_spans(&mut data, &spans).await?,
                }
                read_counter();
            }
            micros = start.elapsed().as_secs_f64() * 1e6 / calls as f64;
        }
        if !self.puts {
            self.check(&data);
        }
        println!("{micros:.4}");
        remote.finish().await
    }
}

fn value(at: usize) -> u8 {
    (at % 251) as u8 + 1
}
