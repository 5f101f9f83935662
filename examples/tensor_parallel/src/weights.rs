//! Reads a rank's shards of a checkpoint into candle's tensors.

use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result};
use candle_core::{DType, Device, Tensor};
use fanfold::storage::{Checkpoint, Shard};

pub struct Weights {
    checkpoint: Checkpoint,
    device: Device,
}

impl Weights {
    pub async fn open(folder: &Path, device: &Device) -> Result<Self> {
        Ok(Self { checkpoint: Checkpoint::open(folder).await?, device: device.clone() })
    }

    /// The part of a tensor that `range` covers along `dimension`, as f32.
    pub async fn load(&self, name: &str, dimension: usize, range: Range<usize>) -> Result<Tensor> {
        let tensor = self.checkpoint.tensor(name)?;
        let dtype = DType::try_from(tensor.dtype()).with_context(|| name.to_owned())?;
        let shard = Shard::range(dimension, range);
        let ranges = shard.ranges(tensor.shape());
        let ranges = ranges.with_context(|| format!("{name} is smaller than config.json says"))?;
        let shape: Vec<usize> = ranges.iter().map(Range::len).collect();
        let mut bytes = vec![0u8; shape.iter().product::<usize>() * dtype.size_in_bytes()];
        self.checkpoint.load_shard(name, shard, &mut bytes).await?;
        Ok(Tensor::from_raw_buffer(&bytes, dtype, &shape, &self.device)?.to_dtype(DType::F32)?)
    }
}
