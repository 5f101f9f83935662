//! `fanfold doctor`: what a job's ranks find, how they reach each other, how fast, and what to change.

mod advice;
mod host;
mod links;
mod page;
mod pairs;
mod process;
mod text;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};
use fanfold::Communicator;
use fanfold_cli::Job;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use self::advice::Advice;
use self::host::Host;
use self::pairs::Pair;
use self::process::Process;

const DEFAULT_RANKS: usize = 2;
/// The first to open a host's GPUs waits for the driver to compile the kernels for each.
const SURVEY_PATIENCE: Duration = Duration::from_secs(300);

#[derive(clap::Args)]
pub struct Options {
    /// The number of ranks to start [default: the launcher's, or else 2]
    #[arg(short = 'n', long, value_name = "N", value_parser = crate::parse_ranks, allow_negative_numbers = true)]
    ranks: Option<usize>,
    /// Measure every pair of ranks, even in a world above 16
    #[arg(long)]
    all_pairs: bool,
    /// Where to find out how files are read, with a temporary file of 2 MiB
    #[arg(long, value_name = "FOLDER", default_value = ".")]
    folder: PathBuf,
    /// How long to wait for the other ranks
    #[arg(long, value_name = "SECONDS", default_value = "60", value_parser = parse_seconds, allow_negative_numbers = true)]
    timeout: Duration,
    /// Print one line of JSON
    #[arg(long)]
    json: bool,
    /// The doctor has started this rank itself, so rank 0 can speak for its host
    #[arg(long, hide = true)]
    own_rank: bool,
}

fn parse_seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.trim().parse().ok().filter(|seconds| (0.001..=86_400.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("give a number of seconds above 0, and up to a day")
}

/// All that is reported. Its fields are those of `--json`.
#[derive(Default, Serialize, Deserialize)]
struct Findings {
    /// Why the examination ended early. The rest is then one rank's part.
    error: Option<String>,
    ranks: Vec<Process>,
    hosts: Vec<Host>,
    pairs: Vec<Pair>,
    advice: Vec<Advice>,
}

pub fn run(options: &Options) -> Result<ExitCode> {
    let mut findings = Findings::default();
    let outcome = if options.own_rank || fanfold_cli::is_rank(options.ranks.is_some()) {
        examine(options, &mut findings)
    } else {
        match start_ranks(options) {
            Ok(status) => return Ok(status),
            Err(cause) => Err(cause),
        }
    };
    match outcome {
        Ok(0) => {}
        Ok(_) => return Ok(ExitCode::SUCCESS),
        Err(cause) if options.own_rank && fanfold_cli::place().is_some_and(|(rank, _)| rank > 0) => {
            return Err(cause);
        }
        Err(cause) => {
            findings.error = Some(format!("{cause:#}"));
            findings.ranks = vec![Process::this(None)];
            findings.hosts = vec![Host::survey(Vec::new(), &options.folder)];
        }
    }
    findings.advice = advice::give(&findings);
    let report =
        if options.json { serde_json::to_string(&findings)? + "\n" } else { text::report(&findings) };
    // One write, because ranks that could not join may share the stream.
    match io::stdout().write_all(report.as_bytes()) {
        Err(cause) if cause.kind() == io::ErrorKind::BrokenPipe => {}
        written => written.context("could not write the report")?,
    }
    let is_well = findings.error.is_none() && findings.pairs.iter().all(|pair| pair.error.is_none());
    Ok(if is_well { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn start_ranks(options: &Options) -> Result<ExitCode> {
    let mut job = Job { prefixed: false, ..Job::of_this_program(options.ranks.unwrap_or(DEFAULT_RANKS))? };
    job.arguments.insert(1, "--own-rank".into());
    job.run()
}

/// Returns this process's rank. Rank 0 is left with the findings of all.
fn examine(options: &Options, findings: &mut Findings) -> Result<usize> {
    let comm = Communicator::builder().timeout(options.timeout).connect().wait().context("could not join")?;
    let (rank, world) = (comm.rank(), comm.world_size());
    let asked = options.ranks.unwrap_or(world);
    anyhow::ensure!(asked == world, "-n is {asked}, but the launcher's world size is {world}: leave -n out");

    let ranks = comm.all_gather_value(&Process::this(Some(rank))).wait()?;
    pairs::measure(&comm, options, &mut findings.pairs)?;
    let beside: Vec<_> = (0..world).filter(|&other| ranks[other].sees_the_same_as(&ranks[rank])).collect();
    let host = (beside[0] == rank).then(|| Host::survey(beside, &options.folder));

    let parts =
        gather(&comm.with_timeout(SURVEY_PATIENCE.max(options.timeout)), &(host, findings.pairs.clone()))?;
    *findings = Findings { ranks, ..Findings::default() };
    for (host, pairs) in parts {
        findings.hosts.extend(host);
        findings.pairs.extend(pairs);
    }
    comm.close().wait()?;
    Ok(rank)
}

/// Gives rank 0 every rank's `value`, and the others none.
fn gather<V: Serialize + DeserializeOwned>(comm: &Communicator, value: &V) -> Result<Vec<V>> {
    let own = serde_json::to_vec(value)?;
    let counts = comm.all_gather_value(&own.len()).wait()?;
    let mut all = vec![0; if comm.rank() == 0 { counts.iter().sum() } else { 0 }];
    comm.gather_v(&own, &mut all, &counts, 0).wait()?;
    Ok(serde_json::Deserializer::from_slice(&all).into_iter().collect::<Result<_, _>>()?)
}

/// The text of a file under `/proc` or `/sys`, if there is any.
fn read(path: impl AsRef<std::path::Path>) -> Option<String> {
    Some(std::fs::read_to_string(path).ok()?.trim().to_owned()).filter(|text| !text.is_empty())
}
