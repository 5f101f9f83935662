//! Lets one program keep its tensors on a GPU if there is one, and on the host otherwise.

use fanfold::{DataMut, DeviceBuffer, Exposable, Gpu, HostBuffer, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Where tensors are kept: on the [`Host`], or on a [`Gpu`].
pub trait Memory: Send + Sync + 'static {
    /// A tensor there.
    type Buffer: DataMut<f32> + Exposable<Element = f32> + Serialize + DeserializeOwned + Send + Sync;

    /// The GPU, if it is one.
    fn gpu(&self) -> Option<&Gpu>;

    /// A tensor with a copy of `values`.
    fn upload(&self, values: &[f32]) -> Result<Self::Buffer>;

    /// A copy of a tensor's values.
    fn download(buffer: &Self::Buffer) -> Result<Vec<f32>>;

    /// What to call it in a message.
    fn describe(&self) -> String {
        self.gpu().map_or("host memory".into(), |gpu| format!("GPU {}", gpu.ordinal()))
    }
}

/// The host's memory.
pub struct Host;

impl Memory for Host {
    type Buffer = HostBuffer<f32>;

    fn gpu(&self) -> Option<&Gpu> {
        None
    }

    fn upload(&self, values: &[f32]) -> Result<Self::Buffer> {
        HostBuffer::from_slice(values)
    }

    fn download(buffer: &Self::Buffer) -> Result<Vec<f32>> {
        Ok(buffer.to_vec())
    }
}

impl Memory for Gpu {
    type Buffer = DeviceBuffer<f32>;

    fn gpu(&self) -> Option<&Gpu> {
        Some(self)
    }

    fn upload(&self, values: &[f32]) -> Result<Self::Buffer> {
        DeviceBuffer::from_slice(self, values)
    }

    fn download(buffer: &Self::Buffer) -> Result<Vec<f32>> {
        buffer.to_vec()
    }
}

/// The GPU of the process numbered `index`, if the machine has any. Processes take them in turn.
pub fn gpu_for(index: usize) -> Result<Option<Gpu>> {
    index.checked_rem(Gpu::count()).map(Gpu::open).transpose()
}
