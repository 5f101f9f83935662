//! A Llama model, sharded across ranks, that generates text or serves it over HTTP.

mod config;
mod exchange;
mod generate;
mod hub;
mod model;
mod serve;
mod text;
mod weights;

use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use candle_core::Device;
use clap::Parser;
use fanfold::{Communicator, Gpu};
use fanfold_examples::{Process, Scheduler};

use self::model::Model;
use self::text::Text;

/// Shards a Llama model across ranks, and checks its tokens against one process's.
#[derive(Parser)]
#[command(name = "tensor_parallel")]
struct Options {
    /// A name on the Hugging Face hub, or a folder
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    model: String,
    /// What to ask the model
    #[arg(long, default_value = "Explain how a rainbow forms.")]
    prompt: String,
    /// The most tokens to make
    #[arg(long, default_value_t = 64)]
    tokens: usize,
    /// The number of ranks [default: the launcher's, or else 2]
    #[arg(short = 'n', long, value_parser = clap::value_parser!(u16).range(1..=64))]
    ranks: Option<u16>,
    /// Serve POST /generate
    #[arg(long, value_name = "ADDRESS", num_args = 0..=1, default_missing_value = "127.0.0.1:8080")]
    serve: Option<SocketAddr>,
    /// Leave out the check, for which rank 0 must hold the whole model
    #[arg(long)]
    no_check: bool,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let options = Options::parse();
    let world = options.ranks.unwrap_or(2).into();
    let comm = match fanfold_examples::role::<(usize, PathBuf)>()? {
        Some((rank, folder)) => {
            let builder = Communicator::builder().rendezvous(format!("file://{}", folder.display()));
            let comm = builder.rank(rank).world_size(world).connect().await?;
            // A server ends by a signal, which would leave the folder behind.
            comm.barrier().await?;
            let _ = std::fs::remove_dir(folder);
            comm
        }
        None if fanfold_examples::is_rank(options.ranks.is_some()) => Communicator::from_env().await?,
        None => return start_ranks(world),
    };

    let folder = hub::find(&comm, &options.model).await?;
    let device = match Gpu::count() {
        0 => Device::Cpu,
        gpus => Device::cuda_if_available(comm.local_rank() % gpus)?,
    };
    let (text, model) = (Text::load(&folder)?, Model::load(&folder, &comm, &device).await?);
    comm.barrier().await?;
    match options.serve {
        Some(address) if comm.rank() == 0 => serve::lead(comm, model, text, address, options.tokens).await,
        Some(_) => serve::follow(comm, model).await,
        None => generate_once(comm, model, &text, &folder, &options).await,
    }
}

/// A launcher would end the job with its first dead rank. A server should live to say what happened.
fn start_ranks(world: usize) -> Result<()> {
    let (scheduler, folder) = (Scheduler::new()?, tempfile::tempdir()?);
    let threads = (std::thread::available_parallelism().map_or(1, NonZeroUsize::get) / world).max(1);
    let start = |rank| {
        Process::start(
            scheduler.command(&(rank, folder.path()))?.env("RAYON_NUM_THREADS", threads.to_string()),
        )
    };
    let mut ranks = (0..world).map(start).collect::<Result<Vec<_>>>()?;
    ranks.remove(0).finish()
}

async fn generate_once(
    comm: Communicator,
    model: Model,
    text: &Text,
    folder: &std::path::Path,
    options: &Options,
) -> Result<()> {
    let prompt = text.encode(&options.prompt)?;
    model.check_fit(&prompt, options.tokens)?;
    let sharded = model.generate(comm.clone(), prompt.clone(), options.tokens).time().await?;
    // The rank that waits least waits for the communication alone. The others also wait for that rank.
    let mut shares = comm.all_gather_value(&sharded.communicating.div_duration_f64(sharded.elapsed)).await?;
    shares.sort_by(f64::total_cmp);
    comm.close().await?;
    if comm.rank() != 0 {
        return Ok(());
    }

    let answer: Result<String> = sharded.tokens.iter().copied().map(text.decoder()).collect();
    let (world, place) = (comm.world_size(), if model.device.is_cpu() { "the CPU" } else { "GPUs" });
    println!("{}\n\n{} tokens from {world} ranks on {place}", answer?, sharded.tokens.len());
    if sharded.tokens.len() > 1 {
        let (pace, least, most) = (sharded.tokens_per_second(), 100.0 * shares[0], 100.0 * shares[world - 1]);
        println!(
            "{pace:.1} tokens a second; ranks spent {least:.1}% to {most:.1}% of the time communicating"
        );
    }
    if !options.no_check {
        let (alone, device) = (Communicator::local(1).await?.remove(0), model.device.clone());
        drop(model);
        let model = Model::load(folder, &alone, &device).await?;
        let whole = model.generate(alone, prompt, options.tokens).time().await?;
        ensure!(
            whole.tokens == sharded.tokens,
            "one process made {:?}, not {:?}",
            whole.tokens,
            sharded.tokens
        );
        println!("one process makes the same tokens, at {:.1} a second", whole.tokens_per_second());
    }
    Ok(())
}
