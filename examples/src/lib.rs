//! What the programs in the `examples` folder share.

mod memory;
mod roles;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use fanfold_cli::Job;
pub use fanfold_cli::is_rank;

pub use self::memory::{Host, Memory, gpu_for};
pub use self::roles::{Process, Scheduler, crash, role};

/// Runs `rank_main` if a launcher started this process, and otherwise starts `world` copies of the
/// program that do. A program that is always started by a launcher needs only `#[tokio::main]`.
pub fn run(world: usize, rank_main: impl Future<Output = Result<()>>) -> ExitCode {
    let run = || {
        if !fanfold_cli::is_rank(false) {
            return Job::of_this_program(world)?.run();
        }
        tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(rank_main)?;
        Ok(ExitCode::SUCCESS)
    };
    run().unwrap_or_else(|error| {
        let _ = writeln!(io::stderr(), "error: {error:#}");
        ExitCode::FAILURE
    })
}
