//! Four processes save their shards of a model, and three load it and check every value.
//!
//!     cargo run --example checkpoint
//!
//! Under a launcher, all its ranks save and all but the last load. They must share a working folder.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use fanfold::storage::{Checkpoint, Save, Shard};
use fanfold::{Communicator, HostBuffer};

/// Each tensor's name, shape and the dimension that it is cut along. Every rank has all of the last.
const MODEL: [(&str, [usize; 2], Option<usize>); 4] = [
    ("embedding", [1001, 256], Some(0)),
    ("mlp.up", [1024, 256], Some(0)),
    ("mlp.down", [256, 1024], Some(1)),
    ("norm", [1, 256], None),
];

fn main() -> ExitCode {
    fanfold_examples::run(4, rank_main())
}

async fn rank_main() -> Result<()> {
    let comm = Communicator::from_env().await?;
    let scratch =
        (comm.rank() == 0).then(|| tempfile::TempDir::with_prefix_in("checkpoint-", ".")).transpose()?;
    let folder: PathBuf =
        comm.broadcast_value(scratch.as_ref().map(|it| it.path().into()).as_ref(), 0).await?;
    save(&comm, &folder).await?;

    let is_loader = comm.rank() == 0 || comm.rank() + 1 < comm.world_size();
    let fewer = comm.split(is_loader.into(), comm.rank()).await?;
    if is_loader {
        load(&fewer, &folder).await?;
    }
    fewer.close().await?;
    Ok(comm.close().await?)
}

async fn save(comm: &Communicator, folder: &Path) -> Result<()> {
    let shards = shards_of(comm)?;
    let mut save = Save::new();
    for ((name, shape, _), (shard, values)) in MODEL.iter().zip(&shards) {
        save.shard(name, shape, shard.clone(), values);
    }
    save.metadata("step", "1000");
    // Small, so that this model needs several files and an index.
    save.file_bytes(2 << 20);
    save.write_together(comm, folder).await?;
    println!("rank {} of {} saved its shards", comm.rank(), comm.world_size());
    Ok(())
}

async fn load(comm: &Communicator, folder: &Path) -> Result<()> {
    let (checkpoint, expected) = (Checkpoint::open(folder).await?, shards_of(comm)?);
    let buffers = expected.iter().map(|(_, values)| HostBuffer::<f32>::zeroed(values.len()));
    let mut buffers = buffers.collect::<Result<Vec<_>, _>>()?;
    let mut load = checkpoint.batch();
    for (((name, ..), (shard, _)), buffer) in MODEL.iter().zip(&expected).zip(&mut buffers) {
        load.shard(name, shard.clone(), buffer);
    }
    load.read_together(comm).await?;

    for (((name, ..), (_, values)), buffer) in MODEL.iter().zip(&expected).zip(&buffers) {
        ensure!(buffer[..] == values[..], "{name} is not as it was saved");
    }
    let (count, files) = (buffers.iter().map(|buffer| buffer.len()).sum::<usize>(), checkpoint.files());
    println!(
        "rank {} of {} checked {count} values of step {}, from {} files, by {}",
        comm.rank(),
        comm.world_size(),
        checkpoint.metadata().get("step").context("the step is missing")?,
        files.len(),
        files[0].choice().route,
    );
    Ok(())
}

/// This rank's shard of each tensor, with values that no other element of the model has.
fn shards_of(comm: &Communicator) -> Result<Vec<(Shard, Vec<f32>)>> {
    let mut shards = Vec::new();
    for (number, (_, shape, dim)) in MODEL.iter().enumerate() {
        let shard = dim.map_or(Shard::WHOLE, |dim| Shard::even(dim, comm.rank(), comm.world_size()));
        let ranges: Vec<Range<usize>> = shard.ranges(shape).context("the shard does not fit")?;
        let positions =
            ranges[0].clone().flat_map(|row| ranges[1].clone().map(move |column| row * shape[1] + column));
        shards.push((shard, positions.map(|position| ((number + 1) << 20 | position) as f32).collect()));
    }
    Ok(shards)
}
