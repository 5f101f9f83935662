//! `fanfold bench`: finds or starts the ranks that time an operation.

mod buffers;
mod operation;
mod options;
mod pin;
mod plot;
mod rank;
mod report;
mod values;

use std::process::ExitCode;
use std::sync::OnceLock;
use std::thread;

use anyhow::{Context, Result, ensure};
use fanfold::{Builder, Communicator};
use fanfold_cli::Job;
use indicatif::BinaryBytes;
use tokio::runtime::{self, Runtime};

use self::buffers::Allocator;
pub use self::options::Options;
use self::options::{Memory, name_of};
use self::pin::pin;
use self::rank::Rank;

const DEFAULT_RANKS: usize = 2;

pub fn run(options: &Options) -> Result<ExitCode> {
    let sizes = options.sizes()?;
    let world = options.ranks.unwrap_or(DEFAULT_RANKS);
    let is_rank = fanfold_cli::is_rank(options.ranks.is_some());
    match options.memory {
        _ if is_rank => run_as_rank(options, &sizes)?,
        Memory::Device => run_on_threads(options, &sizes, world)?,
        Memory::Slice | Memory::Host => {
            ensure_memory(options, &sizes, world)?;
            return Job { prefixed: false, ..Job::of_this_program(world)? }.run();
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// Allocation succeeds well past what a host holds, and the kernel then kills whom it likes.
fn ensure_memory(options: &Options, sizes: &[usize], ranks_here: usize) -> Result<()> {
    let largest = sizes.iter().copied().max().unwrap_or(0);
    let (input, output) = options.operation.lengths(largest, ranks_here);
    let needed = input.saturating_add(output.unwrap_or(0)).saturating_mul(ranks_here) as u64;
    let system = rustix::system::sysinfo();
    let installed = system.totalram * u64::from(system.mem_unit);
    let [largest, shown] = [largest as u64, installed].map(BinaryBytes);
    ensure!(needed <= installed, "buffers of {largest} on every rank exceed this host's {shown} of memory");
    Ok(())
}

fn run_as_rank(options: &Options, sizes: &[usize]) -> Result<()> {
    ensure_memory(options, sizes, 1)?;
    // Other launchers place their own processes.
    if let Some((rank, world)) = fanfold_cli::place() {
        pin(rank, world)?;
    }
    let runtime = new_runtime()?;
    let comm = runtime.block_on(builder(options).connect())?;
    let (world, asked) = (comm.world_size(), options.ranks.unwrap_or(comm.world_size()));
    ensure!(asked == world, "-n is {asked}, but the launcher's world size is {world}: leave -n out");
    let allocator = Allocator::new(options.memory, comm.local_rank())?;
    Rank { comm, runtime, blocking: options.wait }.run(options, sizes, &allocator)
}

fn run_on_threads(options: &Options, sizes: &[usize], world: usize) -> Result<()> {
    let allocators = (0..world).map(|rank| Allocator::new(options.memory, rank));
    let allocators = allocators.collect::<Result<Vec<_>>>()?;
    let comms = new_runtime()?.block_on(builder(options).local(world))?;

    // A rank that fails keeps its communicator until it has recorded why, so the first error is
    // the cause and not a peer's report of it.
    let first_error = OnceLock::new();
    let run_rank = |comm: &Communicator, allocator: &Allocator| {
        pin(comm.rank(), world)?;
        Rank { comm: comm.clone(), runtime: new_runtime()?, blocking: options.wait }
            .run(options, sizes, allocator)
    };
    thread::scope(|scope| {
        for (comm, allocator) in comms.into_iter().zip(&allocators) {
            let (run_rank, first_error) = (&run_rank, &first_error);
            scope.spawn(move || {
                if let Err(error) = run_rank(&comm, allocator) {
                    first_error.get_or_init(|| error);
                }
            });
        }
    });
    first_error.into_inner().map_or(Ok(()), Err)
}

fn builder(options: &Options) -> Builder {
    match options.transport {
        Some(transport) => Communicator::builder().transports(name_of(transport)),
        None => Communicator::builder(),
    }
}

fn new_runtime() -> Result<Runtime> {
    runtime::Builder::new_current_thread().enable_all().build().context("could not start a tokio runtime")
}
