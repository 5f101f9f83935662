//! Tensors and shards, loaded by one process.

use std::fs;

use fanfold::storage::{Checkpoint, Dtype, Save, Shard};
use fanfold::{HostBuffer, bf16};
use fanfold_tests::files::evict;
use safetensors::SafeTensors;

use crate::model::{Weights, assert_holds, at_step, save_of, save_step, whole_step};
use crate::{assert_fails, folder};

/// Rows that are short, that are longer than a chunk, and whose gaps are or are not worth reading.
pub fn shapes() -> Vec<Weights> {
    let shapes: [&[usize]; 7] =
        [&[7], &[3, 5, 11], &[4, 0, 3], &[40_001, 33], &[301, 7, 1001], &[17, 90_001], &[2, 1_300_001]];
    (0..).zip(shapes).map(|(seed, shape)| Weights::new(format!("{shape:?}"), shape, seed)).collect()
}

#[test]
fn any_range_of_any_dimension_is_loaded() {
    let (folder, model, mut random) = (folder(), shapes(), fastrand::Rng::with_seed(1));
    save_of(&model).write(&folder).wait().unwrap();
    let checkpoint = Checkpoint::open(&folder).wait().unwrap();
    for it in &model {
        for (dim, is_cold) in (0..it.shape.len()).flat_map(|dim| [(dim, true), (dim, false)]) {
            let start = random.usize(..=it.shape[dim] / 4);
            let range = start..random.usize(start..=it.shape[dim]);
            let (shard, expected) = (Shard::range(dim, range.clone()), it.cut(dim, range));
            let (mut slice, mut buffer) =
                (vec![0u16; expected.len()], HostBuffer::zeroed(expected.len()).unwrap());
            match is_cold {
                true => evict(checkpoint.path()),
                false => drop(fs::read(checkpoint.path()).unwrap()),
            }
            let mut load = checkpoint.batch();
            load.shard(&it.name, shard.clone(), &mut slice);
            load.shard::<u16>(&it.name, shard.clone(), &mut buffer);
            load.read().wait().unwrap();
            assert!(slice == expected && buffer[..] == expected, "{shard:?} of {}", it.name);
        }
    }
}

/// Enough tensors of a few KiB to fill several chunks.
pub fn small_tensors() -> Vec<Weights> {
    let mut random = fastrand::Rng::with_seed(2);
    (0..1000)
        .map(|seed| Weights::new(format!("t{seed}"), &[random.usize(..60), random.usize(1..200)], seed))
        .collect()
}

#[test]
fn many_small_tensors_and_their_shards_are_loaded_from_an_index() {
    let (folder, model) = (folder(), small_tensors());
    let mut save = save_of(&model);
    save.file_bytes(5_000_000);
    save.write(&folder).wait().unwrap();
    let checkpoint = Checkpoint::open(&folder).wait().unwrap();
    assert_eq!(checkpoint.files().len(), 2);
    checkpoint.files().iter().for_each(|file| evict(file.path()));
    assert_holds(&checkpoint, &model);

    checkpoint.files().iter().for_each(|file| evict(file.path()));
    let expected: Vec<_> = model.iter().enumerate().map(|(number, it)| it.even(number % 2, 1, 3)).collect();
    let mut loaded: Vec<_> = expected.iter().map(|(_, values)| vec![0u16; values.len()]).collect();
    let mut load = checkpoint.batch();
    for ((it, (shard, _)), values) in model.iter().zip(&expected).zip(&mut loaded) {
        load.shard(&it.name, shard.clone(), values);
    }
    load.read().wait().unwrap();
    assert!(loaded.iter().eq(expected.iter().map(|(_, values)| values)));
}

#[test]
fn the_formats_own_crate_reads_any_name_type_and_shape() {
    let (folder, name, halves) = (folder(), "\"é\\\n{}", [bf16::ONE, bf16::NEG_ONE]);
    let mut save = Save::new();
    save.bytes("mask", Dtype::BOOL, &[3], Shard::WHOLE, &[1, 0, 1]);
    save.tensor(name, &[1, 2], &halves);
    save.tensor("scalar", &[], &[0.5f64]);
    save.tensor::<f32>("empty", &[0, 4], &[]);
    save.metadata(name, name);
    save.write(&folder).wait().unwrap();

    let bytes = fs::read(folder.path().join("model.safetensors")).unwrap();
    let theirs = SafeTensors::deserialize(&bytes).unwrap();
    let told = |name| theirs.tensor(name).map(|it| (it.dtype(), it.shape().to_vec(), it.data())).unwrap();
    assert_eq!(told("mask"), (Dtype::BOOL, vec![3], &[1u8, 0, 1][..]));
    assert_eq!(told(name), (Dtype::BF16, vec![1, 2], bytemuck::cast_slice(&halves)));
    assert_eq!(told("scalar"), (Dtype::F64, vec![], &0.5f64.to_le_bytes()[..]));
    assert_eq!(told("empty"), (Dtype::F32, vec![0, 4], &[][..]));
    assert_eq!(Checkpoint::open(&folder).wait().unwrap().metadata()[name], name);
}

#[test]
fn a_wrong_request_names_the_tensor_and_reads_nothing() {
    let (folder, model) = (folder(), [Weights::new("w", &[2, 3], 1)]);
    save_of(&model).write(&folder).wait().unwrap();
    let checkpoint = Checkpoint::open(&folder).wait().unwrap();
    assert_fails(checkpoint.tensor("W"), &["model.safetensors", "\"W\" is not one of the"]);
    assert_fails(checkpoint.load("w", &mut [0f32; 6]).wait(), &["\"w\" is U16", "f32"]);
    for (shard, words) in [
        (Shard::WHOLE, "takes 6 elements of u16, but the buffer holds 2"),
        (Shard::even(2, 0, 1), "no dimension 2"),
        (Shard::even(0, 0, 0), "no shard 0 of 0"),
        (Shard::range(1, 2..4), "no 2..4 in dimension 1"),
    ] {
        let (mut load, mut right, mut wrong) = (checkpoint.batch(), [0u16; 6], [0u16; 2]);
        load.tensor("w", &mut right);
        load.shard("w", shard, &mut wrong);
        assert_fails(load.read().wait(), &["model.safetensors", "\"w\"", words]);
        assert_eq!(right, [0; 6]);
    }
}

#[test]
fn an_open_checkpoint_outlives_its_replacement() {
    let folder = folder();
    let path = folder.path().join("m.safetensors.index.json");
    save_step(&path, 1, 100).unwrap();
    let old = Checkpoint::open(&folder).wait().unwrap();
    save_step(&path, 2, 100).unwrap();
    assert_holds(&old, &at_step(1, 100));
    assert_eq!(whole_step(folder.path()), 2);
}
