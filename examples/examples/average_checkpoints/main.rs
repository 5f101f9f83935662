//! Averages safetensors checkpoints, with one rank for each file.
//!
//!     cargo run --release --example average_checkpoints -- a.safetensors b.safetensors -o mean.safetensors

mod checks;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::Parser;
use fanfold::storage::{Checkpoint, Dtype, Save, Shard, Tensor};
use fanfold::{Communicator, DataType, HostBuffer, ReduceOp, with_element};

use self::checks::{check_listing, check_output, listing};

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
    let checkpoint = agree(comm, open(comm, arguments).await).await?;
    let first_listing = comm.broadcast_value(Some(&listing(&checkpoint)), 0).await?;
    agree(comm, check_listing(&checkpoint, &first_listing)).await?;
    let mut contents = agree(comm, load(&checkpoint).await).await?;

    let (mut averaged, mut kept) = (0, 0);
    for (tensor, bytes) in checkpoint.tensors().zip(&mut contents) {
        if let Some(float) = float_type(tensor) {
            with_element!(float, T => {
                comm.all_reduce(bytemuck::cast_slice_mut::<u8, T>(bytes)).op(ReduceOp::Avg).await?;
            });
            averaged += 1;
        } else {
            if !arguments.keep_first {
                let mut first = bytes.to_vec();
                comm.broadcast(&mut first, 0).await?;
                agree(comm, check_same(tensor, bytes, &first)).await?;
            }
            kept += 1;
        }
    }

    let is_writer = comm.rank() == 0;
    agree(comm, if is_writer { save(&checkpoint, &contents, &arguments.output).await } else { Ok(()) })
        .await?;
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

async fn open(comm: &Communicator, Arguments { inputs, output, .. }: &Arguments) -> Result<Checkpoint> {
    let (files, world) = (inputs.len(), comm.world_size());
    ensure!(
        files == world,
        "the world size is {world}, and the number of checkpoints {files}: give one for each rank"
    );
    if comm.rank() == 0 {
        check_output(output, inputs).with_context(|| format!("cannot write {}", output.display()))?;
    }
    let path = &inputs[comm.rank()];
    let checkpoint = Checkpoint::open(path).await;
    // The output is checked against the inputs' own names, which a folder or an index would hide.
    let is_one_file = |opened: &Checkpoint| opened.files().iter().all(|file| file.path() == path);
    ensure!(!path.is_dir(), "cannot load {}: it is not a regular file", path.display());
    ensure!(checkpoint.iter().all(is_one_file), "cannot load {}: it is an index", path.display());
    checkpoint.map_err(|error| anyhow!("cannot load {error}"))
}

/// The bytes of each tensor, aligned for any type.
async fn load(checkpoint: &Checkpoint) -> Result<Vec<HostBuffer<u8>>> {
    let contents = checkpoint.tensors().map(|tensor| HostBuffer::zeroed(tensor.len_bytes()));
    let mut contents = contents.collect::<Result<Vec<_>, _>>()?;
    let mut load = checkpoint.batch();
    for (tensor, bytes) in checkpoint.tensors().zip(&mut contents) {
        load.tensor(tensor.name(), bytes);
    }
    load.read().await.map_err(|error| anyhow!("cannot load {error}"))?;
    Ok(contents)
}

async fn save(first: &Checkpoint, contents: &[HostBuffer<u8>], output: &Path) -> Result<()> {
    let mut save = Save::new();
    for (key, value) in first.metadata() {
        save.metadata(key, value);
    }
    for (tensor, bytes) in first.tensors().zip(contents) {
        save.bytes(tensor.name(), tensor.dtype(), tensor.shape(), Shard::WHOLE, bytes);
    }
    save.write(output).await.map_err(|error| anyhow!("cannot write {error}"))
}

/// The type to average a tensor in, if it has one.
fn float_type(tensor: &Tensor) -> Option<DataType> {
    match tensor.dtype() {
        Dtype::C64 => Some(DataType::F32),
        _ => tensor.element().filter(|element| element.is_float()),
    }
}

/// The other tensors hold indices, masks, counters and packed weights, whose mean means nothing.
fn check_same(tensor: &Tensor, own: &[u8], first: &[u8]) -> Result<()> {
    let (name, dtype) = (tensor.name(), tensor.dtype());
    ensure!(
        own == first,
        "tensor {name:?} differs from the first checkpoint's, and {dtype} tensors are not averaged: \
         pass --keep-first to take the first checkpoint's"
    );
    Ok(())
}
