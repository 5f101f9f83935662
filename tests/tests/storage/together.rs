//! Loads and saves that ranks make together.

use std::path::Path;

use fanfold::storage::{Checkpoint, Save, Shard};
use fanfold::{Communicator, HostBuffer};
use fanfold_tests::files::{counter, evict};
use fanfold_tests::polling::{Fate, Polled};
use fanfold_tests::ranks::{assert_works, each, together, world};

use crate::checkpoints::{shapes, small_tensors};
use crate::model::{Weights, assert_holds, save_of, save_step, whole_step};
use crate::{alone, assert_fails, folder, names_in};

/// Each tensor is cut along another dimension as `turn` grows, or not at all.
pub fn shards(model: &[Weights], comm: &Communicator, turn: usize) -> Vec<(Shard, Vec<u16>)> {
    let shard = |(number, it): (usize, &Weights)| match (number + turn) % (it.shape.len() + 1) {
        0 => (Shard::WHOLE, it.values.clone()),
        dim => it.even(dim - 1, comm.rank(), comm.world_size()),
    };
    model.iter().enumerate().map(shard).collect()
}

async fn load_and_check(comm: &Communicator, path: &Path, model: &[Weights], turn: usize) {
    let (checkpoint, expected) = (Checkpoint::open(path).await.unwrap(), shards(model, comm, turn));
    let mut loaded: Vec<_> =
        expected.iter().map(|(_, it)| HostBuffer::<u16>::zeroed(it.len()).unwrap()).collect();
    let mut load = checkpoint.batch();
    for ((it, (shard, _)), buffer) in model.iter().zip(&expected).zip(&mut loaded) {
        match comm.rank() % 2 {
            0 => load.shard(&it.name, shard.clone(), buffer),
            _ => load.shard(&it.name, shard.clone(), &mut buffer[..]),
        }
    }
    load.read_together(comm).await.unwrap();
    assert!(loaded.iter().map(|it| &it[..]).eq(expected.iter().map(|(_, it)| &it[..])));
}

#[test]
fn one_world_saves_its_shards_and_another_loads_others() {
    let mut model = shapes();
    model.extend(small_tensors().into_iter().take(100));
    // So that it takes several rounds.
    model.push(Weights::new("wide", &[4, 3000, 1100], 9));
    for (turn, (savers, loaders, placement)) in
        [(4, 3, "shm"), (3, 2, "tcp"), (1, 5, "mixed")].into_iter().enumerate()
    {
        let folder = folder();
        each(world(savers, placement), async |comm| {
            let (mut save, shards) = (Save::new(), shards(&model, &comm, turn + 3));
            for (it, (shard, values)) in model.iter().zip(&shards) {
                save.shard(&it.name, &it.shape, shard.clone(), values);
            }
            save.file_bytes(8_000_000);
            save.write_together(&comm, &folder).await.unwrap();
        });
        assert_holds(&Checkpoint::open(&folder).wait().unwrap(), &model);
        each(world(loaders, placement), async |comm| {
            load_and_check(&comm, folder.path(), &model, turn + 4).await
        });
    }
}

/// `rchar` counts what plain calls copy, and `read_bytes` what comes from the disk.
#[test]
fn each_byte_is_read_once() {
    alone(|folder| {
        let (path, comms) = (folder.join("m.safetensors"), world(3, "shm"));
        let mut model: Vec<_> =
            (0..3).map(|seed| Weights::new(format!("w{seed}"), &[1500, 1001], seed)).collect();
        model.extend(small_tensors().into_iter().take(300));
        save_of(&model).write(&path).wait().unwrap();
        let len = path.metadata().unwrap().len() as usize;
        // The first load also brings this program's own pages in.
        for key in ["rchar", "read_bytes"] {
            evict(&path);
            if key == "rchar" {
                std::fs::read(&path).unwrap();
            }
            let before = counter("io", key);
            together(&comms, async |comm| load_and_check(comm, &path, &model, 0).await);
            let read = counter("io", key) - before;
            assert!(read < len + len / 8 && (key != "rchar" || read >= len), "{key}: {read} of {len}");
        }
    });
}

#[test]
fn one_ranks_mistake_is_every_ranks_error() {
    let (folder, comms) = (folder(), world(3, "shm"));
    let [path, other] = ["m.safetensors", "other.safetensors"].map(|name| folder.path().join(name));
    save_step(&path, 1, 10).unwrap();
    save_step(&other, 2, 10).unwrap();
    together(&comms, async |comm| {
        let (rank, is_odd) = (comm.rank(), comm.rank() == 1);
        for (file, name, words) in [(&path, "w9", "(on rank 1)"), (&other, "w0", "rank 1 has opened another")]
        {
            let checkpoint = Checkpoint::open(if is_odd { file } else { &path }).await.unwrap();
            let (mut load, mut values) = (checkpoint.batch(), [0u16; 10]);
            load.tensor(if is_odd { name } else { "w0" }, &mut values);
            assert_fails(load.read_together(comm).await, &[words]);
        }
        for (shape, dim, file, words) in [
            ([9, 1], 0, &path, "[9, 1] on rank 1"),
            ([3, 3], 1, &path, "overlap, leave a gap or cut different dimensions"),
            ([3, 3], 0, &other, "all ranks must save to one place"),
        ] {
            let (shape, dim, file) = if is_odd { (shape, dim, file) } else { ([3, 3], 0, &path) };
            let mut save = Save::new();
            save.shard("w", &shape, Shard::even(dim, rank, 3), &[1u8; 3]);
            assert_fails(save.write_together(comm, file).await, &[words]);
            // Rank 0 makes the drafts, and clears them up before it fails.
            assert!(rank != 0 || names_in(folder.path()).len() == 2, "{words}");
        }
    });
    assert_eq!([whole_step(&path), whole_step(&other)], [1, 2]);
    assert_works(&comms);
}

#[test]
fn a_rank_that_drops_a_save_is_named_and_the_checkpoint_stays_whole() {
    let (folder, model) = (folder(), crate::model::at_step(2, 1000));
    let path = folder.path().join("m.safetensors");
    for (quitter, polls) in (0..12).map(|polls| (polls % 2, polls)) {
        save_step(&path, 1, 1000).unwrap();
        let comms = world(2, "shm");
        let [mut dropped, mut other] = [quitter, 1 - quitter].map(|rank| {
            let mut save = save_of(&model);
            save.metadata("step", "2");
            Polled::new(save.write_together(&comms[rank], &path))
        });
        for _ in 0..polls {
            dropped.poll();
            other.poll();
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
        dropped.abandon(Fate::Dropped);
        fanfold_tests::polling::until(|| other.poll());
        match (other.output.unwrap(), whole_step(&path)) {
            (Ok(()), step) => assert_eq!(step, 2),
            (failed, _) => assert_fails(failed, &[&format!("rank {quitter}")]),
        }
    }
}
