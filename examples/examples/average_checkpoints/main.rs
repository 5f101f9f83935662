//! Averages safetensors checkpoints, with one rank for each file.
//!
//!     cargo run --release --example average_checkpoints -- a.safetensors b.safetensors -o mean.safetensors

mod checkpoint;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use clap::Parser;
use fanfold::{Communicator, DataType, ReduceOp, with_element};
use safetensors::Dtype;

use self::checkpoint::{Checkpoint, check_output};

/// Averages safetensors checkpoints, with one rank for each file.
#[derive(Parser)]
#[command(name = "average_checkpoints")]
struct Arguments {
    /// The checkpoints, in the order of their ranks
    #[arg(required = true)]
    inputs: Vec<PathBuf>,

    /// Where rank 0 writes the average, with the first checkpoint's metadata
    #[arg(short, long)]
    output: PathBuf,

    /// Take the first checkpoint's integer and bool tensors even where the others differ
    #[arg(long)]
    keep_first: bool,
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    fanfold_examples::run(arguments.inputs.len(), rank_main(&arguments))
}

async fn rank_main(arguments: &Arguments) -> Result<()> {
    let comm = Communicator::from_env().await?;
    let outcome = average(&comm, arguments).await;
    let closed = comm.close().await;
    outcome.and(closed.map_err(Into::into))
}

async fn average(comm: &Communicator, arguments: &Arguments) -> Result<()> {
    let mut checkpoint = agree(comm, load(comm, arguments)).await?;
    let first_listing = comm.broadcast_value(Some(&checkpoint.listing()), 0).await?;
    agree(comm, checkpoint.check_listing(&first_listing)).await?;

    let (mut averaged, mut kept) = (0, 0);
    for (name, dtype, bytes) in checkpoint.tensors_mut() {
        if let Some(float) = float_type(dtype) {
            with_element!(float, T => {
                // A tensor may start at any byte of its file, so it is copied to be aligned.
                let mut values: Vec<T> = bytemuck::pod_collect_to_vec(bytes);
                comm.all_reduce(&mut values).op(ReduceOp::Avg).await?;
                bytes.copy_from_slice(bytemuck::cast_slice(&values));
            });
            averaged += 1;
        } else {
            if !arguments.keep_first {
                let mut first = bytes.to_vec();
                comm.broadcast(&mut first, 0).await?;
                agree(comm, check_same(name, dtype, bytes, &first)).await?;
            }
            kept += 1;
        }
    }

    let is_writer = comm.rank() == 0;
    agree(comm, if is_writer { checkpoint.save(&arguments.output) } else { Ok(()) }).await?;
    if is_writer {
        let (output, world) = (arguments.output.display(), comm.world_size());
        println!("wrote {output} from {world} checkpoints; tensors averaged: {averaged}, kept: {kept}");
    }
    Ok(())
}

/// Returns `outcome` if it is `Ok` on every rank, and otherwise the lowest failed rank's error.
async fn agree<T>(comm: &Communicator, outcome: Result<T>) -> Result<T> {
    let own = outcome.as_ref().err().map(|error| format!("{error:#}"));
    for (rank, error) in comm.all_gather_value(&own).await?.into_iter().enumerate() {
        if let Some(error) = error {
            bail!("rank {rank}: {error}");
        }
    }
    outcome
}

fn load(comm: &Communicator, Arguments { inputs, output, .. }: &Arguments) -> Result<Checkpoint> {
    let (files, world) = (inputs.len(), comm.world_size());
    ensure!(
        files == world,
        "the world size is {world}, and the number of checkpoints {files}: give one for each rank"
    );
    if comm.rank() == 0 {
        check_output(output, inputs).with_context(|| format!("cannot write {}", output.display()))?;
    }
    let path = &inputs[comm.rank()];
    Checkpoint::load(path).with_context(|| format!("cannot load {}", path.display()))
}

/// The type to average a tensor in, if it has one.
fn float_type(dtype: Dtype) -> Option<DataType> {
    match dtype {
        Dtype::F64 => Some(DataType::F64),
        Dtype::F32 | Dtype::C64 => Some(DataType::F32),
        Dtype::F16 => Some(DataType::F16),
        Dtype::BF16 => Some(DataType::Bf16),
        Dtype::F8_E4M3 => Some(DataType::F8E4M3),
        Dtype::F8_E5M2 => Some(DataType::F8E5M2),
        _ => None,
    }
}

/// The other tensors hold indices, masks, counters and packed weights, whose mean means nothing.
fn check_same(name: &str, dtype: Dtype, own: &[u8], first: &[u8]) -> Result<()> {
    ensure!(
        own == first,
        "tensor {name:?} differs from the first checkpoint's, and {dtype} tensors are not averaged: \
         pass --keep-first to take the first checkpoint's"
    );
    Ok(())
}
