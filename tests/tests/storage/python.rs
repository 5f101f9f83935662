//! Python's `safetensors` writes a model, Fanfold copies it, and Python compares the copies.

use std::path::Path;
use std::process::Command;

use fanfold::storage::{Checkpoint, Save, Shard};
use fanfold_tests::processes::Process;
use fanfold_tests::ranks::{each, world};

use crate::folder;

fn python(verb: &str, folder: &Path) -> String {
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("storage/interop.py");
    Process::start(Command::new("python3").arg(script).arg(verb).arg(folder)).succeeds()
}

#[test]
#[ignore = "needs Python with safetensors, numpy and ml_dtypes"]
fn each_reads_what_the_other_writes() {
    let folder = folder();
    python("write", folder.path());
    for (from, to) in [("theirs.safetensors", "ours/"), ("theirs", "ours.safetensors")] {
        // Each rank loads and saves a third of the last dimension.
        each(world(3, "shm"), async |comm| {
            let checkpoint = Checkpoint::open(folder.path().join(from)).await.unwrap();
            let mut shards = Vec::new();
            for tensor in checkpoint.tensors() {
                let last = tensor.shape().len().checked_sub(1);
                let shard = last.map_or(Shard::WHOLE, |dim| Shard::even(dim, comm.rank(), 3));
                let count: usize =
                    shard.ranges(tensor.shape()).unwrap().iter().map(|range| range.len()).product();
                let mut bytes = vec![0u8; count * tensor.dtype().bitsize() / 8];
                checkpoint.load_shard(tensor.name(), shard.clone(), &mut bytes).await.unwrap();
                shards.push((tensor, shard, bytes));
            }
            let mut save = Save::new();
            for (tensor, shard, bytes) in &shards {
                save.bytes(tensor.name(), tensor.dtype(), tensor.shape(), shard.clone(), bytes);
            }
            checkpoint.metadata().iter().for_each(|(key, value)| save.metadata(key, value));
            if to.ends_with('/') {
                save.file_bytes(100_000);
            }
            save.write_together(&comm, folder.path().join(to)).await.unwrap();
        });
    }
    let columns = Checkpoint::open(folder.path().join("theirs")).wait().unwrap();
    let mut values = [0f32; 4];
    columns.load_shard("counting", Shard::range(1, 1..3), &mut values).wait().unwrap();
    assert_eq!(values, [1.0, 2.0, 4.0, 5.0]);
    assert!(python("check", folder.path()).contains("both copies match"));
}
