//! What is timed. Memory has been touched beforehand unless a case says otherwise, as fio's has.

use fanfold::HostBuffer;
use fanfold::storage::{Batch, Checkpoint, File, Save, Shard};
use fanfold_tests::files::{noise, peak_growth};
use fanfold_tests::ranks::world;

use crate::peer::{Fio, SCATTERED_BLOCKS};
use crate::{Bench, Result};

const BYTES: usize = 1 << 30;

pub fn all(bench: &Bench<'_>) -> Result {
    let values = noise(BYTES, 1);
    let (mut buffer, mut slice) = (HostBuffer::from_slice(&values)?, values.clone());
    let (outcome, grown) = peak_growth(|| {
        files(bench, &values, &mut buffer, &mut slice)?;
        for (name, largest) in [("tensors under 8 KiB", 8 << 10), ("tensors under 256 KiB", 256 << 10)] {
            many(bench, name, largest, &values, &mut slice)?;
        }
        shards(bench, &values, &mut slice)
    });
    outcome?;
    println!("most memory besides the buffers so far: {} MiB", grown >> 20);
    untouched(bench, &values)
}

fn untouched(bench: &Bench<'_>, values: &[u8]) -> Result {
    let (name, path) = ("read, untouched host buffer", &*bench.folder.join("bytes"));
    if !bench.wants(name) {
        return Ok(());
    }
    std::fs::write(path, values)?;
    let file = File::open(path).wait()?;
    bench.time(name, (path, BYTES, Fio::Read), async || {
        let mut fresh = HostBuffer::<u8>::zeroed(BYTES)?;
        file.read_at(&mut fresh, 0).await.map(|()| fresh)
    })
}

fn files(bench: &Bench<'_>, values: &[u8], buffer: &mut HostBuffer<u8>, slice: &mut [u8]) -> Result {
    let path = &*bench.folder.join("bytes");
    std::fs::write(path, values)?;
    let file = File::open(path).wait()?;
    for (kind, offset, len) in [("aligned", 0, BYTES), ("odd offset and size", 12_345, BYTES - 54_321)] {
        let (setting, expected) = ((path, len, Fio::Read), &values[offset..][..len]);
        if let name = format!("read, host buffer, {kind}")
            && bench.wants(&name)
        {
            bench.time(&name, setting, async || {
                file.read_at(&mut buffer.range_mut(..len)?, offset as u64).await
            })?;
            assert!(buffer[..len] == *expected);
        }
        if let name = format!("read, slice, {kind}")
            && bench.wants(&name)
        {
            bench.time(&name, setting, async || file.read_at(&mut slice[..len], offset as u64).await)?;
            assert!(slice[..len] == *expected);
        }
    }
    if let name = "read, batch of scattered 4 KiB blocks"
        && bench.wants(name)
    {
        let mut random = fastrand::Rng::with_seed(2);
        bench.time(name, (path, SCATTERED_BLOCKS << 12, Fio::Scattered), async || {
            let mut batch = Batch::new();
            for block in slice.chunks_mut(4096).take(SCATTERED_BLOCKS) {
                batch.read_at(&file, block, random.u64(..BYTES as u64 >> 12) << 12);
            }
            batch.run().await
        })?;
    }
    Ok(std::fs::remove_file(path)?)
}

/// Up to 20,000 tensors of odd sizes. The header is read beforehand.
fn many(bench: &Bench<'_>, kind: &str, largest: usize, values: &[u8], slice: &mut [u8]) -> Result {
    let (path, mut random) = (&*bench.folder.join("many.safetensors"), fastrand::Rng::with_seed(3));
    let count = (BYTES / largest).min(20_000);
    let tensors: Vec<_> =
        (0..count).map(|number| (format!("t{number:05}"), random.usize(1..largest))).collect();
    let total = tensors.iter().map(|(_, len)| len).sum();
    let save = async || {
        let (mut save, mut rest) = (Save::new(), values);
        for (name, len) in &tensors {
            save.tensor(name, &[*len], rest.split_off(..*len).expect("they fit"));
        }
        save.write(path).await
    };
    let [saving, loading] = ["save", "load"].map(|verb| format!("{verb}, {count} {kind}"));
    if bench.wants(&saving) || bench.wants(&loading) {
        fanfold_tests::ranks::run(save())?;
    }
    if bench.wants(&saving) {
        bench.time(&saving, (path, total, Fio::Write), save)?;
    }
    if bench.wants(&loading) {
        let checkpoint = Checkpoint::open(path).wait()?;
        bench.time(&loading, (path, total, Fio::Read), async || {
            let (mut load, mut rest) = (checkpoint.batch(), &mut *slice);
            for (name, len) in &tensors {
                load.tensor(name, rest.split_off_mut(..*len).expect("they fit"));
            }
            load.read().await
        })?;
        assert!(slice[..total] == values[..total]);
    }
    Ok(())
}

/// The rows are too short to skip the other shards, so the rates count the whole tensor.
fn shards(bench: &Bench<'_>, values: &[u8], slice: &mut [u8]) -> Result {
    let path = &*bench.folder.join("one.safetensors");
    for (row, kind) in [(16 << 10, "16 KiB rows"), (64, "64-byte rows")] {
        let save = async || {
            let mut save = Save::new();
            save.tensor("w", &[BYTES / row, row], values);
            save.write(path).await
        };
        let [saving, alone, together] =
            ["save, one tensor", "shard, half the columns", "shards, two ranks together"]
                .map(|it| format!("{it}, {kind}"));
        if [&saving, &alone, &together].iter().any(|name| bench.wants(name)) {
            fanfold_tests::ranks::run(save())?;
        }
        if row > 64 && bench.wants(&saving) {
            bench.time(&saving, (path, BYTES, Fio::Write), save)?;
        }
        if bench.wants(&alone) {
            let (checkpoint, half) = (Checkpoint::open(path).wait()?, &mut slice[..BYTES / 2]);
            let load = async || checkpoint.load_shard("w", Shard::even(1, 1, 2), half).await;
            bench.time(&alone, (path, BYTES, Fio::Read), load)?;
            assert!(half.chunks(row / 2).eq(values.chunks(row / 2).skip(1).step_by(2)));
        }
        if bench.wants(&together) {
            let (checkpoint, comms) = (Checkpoint::open(path).wait()?, world(2, "shm"));
            bench.time(&together, (path, BYTES, Fio::Read), async || {
                std::thread::scope(|scope| {
                    let ranks = comms.iter().zip(slice.chunks_mut(BYTES / 2)).map(|(comm, half)| {
                        let mut load = checkpoint.batch();
                        load.shard("w", Shard::even(1, comm.rank(), 2), half);
                        scope.spawn(|| load.read_together(comm).wait())
                    });
                    ranks
                        .collect::<Vec<_>>()
                        .into_iter()
                        .try_for_each(|rank| rank.join().expect("no rank panics"))
                })
            })?;
            assert!(slice[..BYTES / 2].chunks(row / 2).eq(values.chunks(row / 2).step_by(2)));
        }
    }
    Ok(())
}
