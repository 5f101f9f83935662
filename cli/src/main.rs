//! The `fanfold` program.

mod bench;
mod doctor;

use std::ffi::OsString;
use std::io::{self, Write};
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use fanfold_cli::{Job, MAX_RANKS};

/// Starts ranks, times collectives and examines clusters.
#[derive(Parser)]
#[command(name = "fanfold", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Start a program once for each rank, on this host
    #[command(after_help = "Example: fanfold run -n 4 -- ./app --epochs 3")]
    Run {
        /// The number of ranks
        #[arg(short = 'n', long, value_name = "N", value_parser = parse_ranks, allow_negative_numbers = true)]
        ranks: usize,
        /// The program and its arguments
        #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
        command: Vec<OsString>,
    },
    /// Check and time an operation, on ranks of its own or a launcher's
    #[command(after_help = "Example: fanfold bench all_reduce 8 16K 4M -n 4 --memory host")]
    Bench(bench::Options),
    /// Report the hosts, the paths between ranks and their speeds, and what to change
    #[command(after_help = "Example: srun -N 4 fanfold doctor")]
    Doctor(doctor::Options),
}

fn parse_ranks(text: &str) -> Result<usize, String> {
    let ranks = text.trim().parse().ok().filter(|ranks| (1..=MAX_RANKS).contains(ranks));
    ranks.ok_or_else(|| format!("give a whole number from 1 to {MAX_RANKS}"))
}

fn main() -> ExitCode {
    let outcome = match Arguments::parse().command {
        Command::Run { ranks, mut command } => {
            Job { world: ranks, program: command.remove(0), arguments: command, prefixed: true }.run()
        }
        Command::Bench(options) => bench::run(&options),
        Command::Doctor(options) => doctor::run(&options),
    };
    outcome.unwrap_or_else(|error| {
        // One write, because ranks may share the stream.
        let _ = io::stderr().write_all(format!("fanfold: {error:#}\n").as_bytes());
        ExitCode::FAILURE
    })
}
