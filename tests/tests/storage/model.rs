//! Models whose every byte is known, and a plain way to cut shards from them.

use std::ops::Range;
use std::path::Path;

use fanfold::storage::{Checkpoint, Save, Shard};
use fanfold_tests::files::noise;

/// A tensor of `u16`.
pub struct Weights {
    pub name: String,
    pub shape: Vec<usize>,
    pub values: Vec<u16>,
}

impl Weights {
    pub fn new(name: impl Into<String>, shape: &[usize], seed: u64) -> Self {
        let values = bytemuck::pod_collect_to_vec(&noise(2 * shape.iter().product::<usize>(), seed));
        Self { name: name.into(), shape: shape.into(), values }
    }

    pub fn cut(&self, dim: usize, range: Range<usize>) -> Vec<u16> {
        let step: usize = self.shape[dim + 1..].iter().product();
        let rows = self.values.chunks((self.shape[dim] * step).max(1));
        rows.map(|row| &row[range.start * step..range.end * step]).collect::<Vec<_>>().concat()
    }

    /// Part `rank` of `world`, as `torch.tensor_split` has it.
    pub fn even(&self, dim: usize, rank: usize, world: usize) -> (Shard, Vec<u16>) {
        let start = |rank| (0..self.shape[dim]).filter(|index| index % world < rank).count();
        (Shard::even(dim, rank, world), self.cut(dim, start(rank)..start(rank + 1)))
    }
}

/// A model of three tensors, whose values tell which `step` it is.
pub fn at_step(step: u64, len: usize) -> Vec<Weights> {
    (0..3).map(|number| Weights::new(format!("w{number}"), &[len], 3 * step + number)).collect()
}

pub fn save_of(model: &[Weights]) -> Save<'_> {
    let mut save = Save::new();
    model.iter().for_each(|it| save.tensor(&it.name, &it.shape, &it.values));
    save
}

/// Saves [`at_step`], with a file for each tensor if `path` is an index.
pub fn save_step(path: &Path, step: u64, len: usize) -> fanfold::Result<()> {
    let model = at_step(step, len);
    let mut save = save_of(&model);
    save.metadata("step", step.to_string());
    if path.extension().is_some_and(|extension| extension == "json") {
        save.file_bytes(1);
    }
    save.write(path).wait()
}

/// The step that is saved at `path`, which must be whole.
#[track_caller]
pub fn whole_step(path: &Path) -> u64 {
    let checkpoint = Checkpoint::open(path).wait().unwrap();
    let step = checkpoint.metadata()["step"].parse().unwrap();
    assert_holds(&checkpoint, &at_step(step, checkpoint.tensor("w0").unwrap().len()));
    step
}

#[track_caller]
pub fn assert_holds(checkpoint: &Checkpoint, model: &[Weights]) {
    assert_eq!(checkpoint.tensors().len(), model.len());
    let mut loaded: Vec<_> = model.iter().map(|it| vec![0u16; it.values.len()]).collect();
    let mut load = checkpoint.batch();
    model.iter().zip(&mut loaded).for_each(|(it, values)| load.tensor(&it.name, values));
    load.read().wait().unwrap();
    for (it, values) in model.iter().zip(loaded) {
        assert!(
            checkpoint.tensor(&it.name).unwrap().shape() == it.shape && values == it.values,
            "{}",
            it.name
        );
    }
}

/// The names that [`save_step`] takes, and how many files each leaves.
pub const FORMS: [(&str, usize); 2] = [("m.safetensors", 1), ("m.safetensors.index.json", 4)];
