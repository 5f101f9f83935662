//! The GPU benchmarks that `tests/gpu/run` starts, one series in each process, all on GPU 0.
//!
//! `gpu_bench SERIES RANKS NCCL` prints rows of `SERIES,RANKS,TYPE,BYTES,MICROSECONDS`, and
//! `gpu_bench report` turns such rows into figures.

mod measure;
mod nccl;
mod report;
mod timing;

use std::ffi::OsStr;
use std::process::Command;
use std::time::Duration;

use cudarc::driver::CudaContext;
use cudarc::driver::sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT;
use fanfold::{Communicator, Gpu};
use fanfold_tests::processes::place;
use fanfold_tests::ranks::Rendezvous;

use self::measure::Bench;
use self::nccl::Nccl;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const RANKS: [usize; 3] = [2, 4, 8];
const SMALL_BYTES: usize = 16 << 10;
/// A rank waits no longer than this for one that has failed.
const TIMEOUT: Duration = Duration::from_secs(30);

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["gpus"] => {
            for ordinal in 0..Gpu::count().clamp(1, 2) {
                println!("{}", Gpu::open(ordinal).map_err(|cause| cause.to_string())?.name());
            }
        }
        ["multiprocessors"] => {
            println!("{}", CudaContext::new(0)?.attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?);
        }
        ["report"] => report::Rows::parse(&std::io::read_to_string(std::io::stdin())?).print_figures(),
        ["peer", nccl] => {
            println!("{}", Nccl::load(nccl.as_ref()).map_or("no NCCL".into(), |nccl| nccl.name()))
        }
        [series, ranks, nccl] => {
            let ranks = ranks.parse()?;
            or_exit(series, ranks, run(series, ranks, nccl.as_ref()));
            exit();
        }
        _ => eprintln!("the GPU benchmarks are started by tests/gpu/run"),
    }
    Ok(())
}

/// The other ranks may be stuck in a library, so the first failure ends the process.
fn or_exit(series: &str, ranks: usize, outcome: Result<()>) {
    if let Err(problem) = outcome {
        report::print_problem(series, ranks, &problem.to_string());
        exit();
    }
}

/// Ends the process without running the driver's destructors under NCCL's threads or the other ranks.
fn exit() -> ! {
    // SAFETY: it has no conditions.
    unsafe { libc::_exit(0) }
}

fn run(series: &str, ranks: usize, nccl: &OsStr) -> Result<()> {
    let (over_tcp, is_rank) = (series.ends_with("tcp"), std::env::var_os("FANFOLD_RANK").is_some());
    let nccl = series.starts_with("nccl").then(|| Nccl::load(nccl)).transpose()?;
    let (builder, nccl) = (Communicator::builder().timeout(TIMEOUT), nccl.as_ref());
    if over_tcp && is_rank {
        return Bench::new(series, builder.transports("tcp").connect().wait()?, nccl)?.run();
    } else if over_tcp {
        return start_processes(ranks);
    }
    nccl.map_or(Ok(()), Nccl::check_shares_a_gpu)?;
    let comms = builder.transports("shm").local(ranks).wait()?;
    std::thread::scope(|scope| {
        for comm in comms {
            scope.spawn(move || or_exit(series, ranks, Bench::new(series, comm, nccl).and_then(Bench::run)));
        }
    });
    Ok(())
}

/// Starts this program again for each rank. NCCL takes ranks with different host ids for different hosts.
fn start_processes(ranks: usize) -> Result<()> {
    let (rendezvous, program) = (Rendezvous::reserve(), std::env::current_exe()?);
    let start = |rank: usize| {
        let mut command = place(Command::new(&program), rank, ranks, &rendezvous.address());
        command.args(std::env::args_os().skip(1)).env("NCCL_HOSTID", format!("host-{rank}"));
        command.env("NCCL_NET", "Socket").spawn()
    };
    for mut child in (0..ranks).map(start).collect::<std::io::Result<Vec<_>>>()? {
        let status = child.wait()?;
        if !status.success() {
            return Err(format!("a rank ended with {status}").into());
        }
    }
    Ok(())
}
