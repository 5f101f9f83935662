//! All that the ranks say to each other while they generate one text.

use std::time::{Duration, Instant};

use anyhow::Result;
use candle_core::{Device, Tensor};
use fanfold::{Communicator, ReduceOp};

pub struct Exchange {
    pub lane: Communicator,
    /// The time spent in calls, which includes waiting for a slower rank.
    pub spent: Duration,
    /// A kernel cannot be lent candle's memory across an await, so sums pass through this.
    #[cfg(feature = "cuda")]
    buffer: Option<fanfold::DeviceBuffer<f32>>,
}

impl Exchange {
    pub fn new(lane: Communicator) -> Self {
        Self {
            lane,
            spent: Duration::ZERO,
            #[cfg(feature = "cuda")]
            buffer: None,
        }
    }

    /// The sum of every rank's `part`.
    pub async fn sum(&mut self, part: Tensor) -> Result<Tensor> {
        match part.device() {
            _ if self.lane.world_size() == 1 => Ok(part),
            #[cfg(feature = "cuda")]
            Device::Cuda(device) => self.sum_on_gpu(&part, device).await,
            _ => {
                let mut values = part.flatten_all()?.to_vec1::<f32>()?;
                timed(&mut self.spent, self.lane.all_reduce(&mut values)).await?;
                Ok(Tensor::from_vec(values, part.shape(), &Device::Cpu)?)
            }
        }
    }

    /// Requests reach the ranks' GPUs in different orders, so they await lanes and do not use `on_stream`.
    #[cfg(feature = "cuda")]
    async fn sum_on_gpu(&mut self, part: &Tensor, device: &candle_core::CudaDevice) -> Result<Tensor> {
        use candle_core::op::BackpropOp;
        use candle_core::{CudaStorage, Storage};
        use fanfold::{DeviceBuffer, Gpu};

        let (stream, len) = (device.cuda_stream(), part.elem_count());
        let buffer = match &mut self.buffer {
            Some(buffer) if buffer.len() >= len => buffer,
            slot => slot.insert(DeviceBuffer::zeroed(&Gpu::open(stream.context().ordinal())?, len)?),
        };
        let mut values = buffer.range_mut(..len)?;
        {
            let part = part.contiguous()?;
            let (storage, layout) = part.storage_and_layout();
            let Storage::Cuda(storage) = &*storage else { anyhow::bail!("a tensor is not on its device") };
            let start = layout.start_offset();
            stream.memcpy_dtod(&storage.as_cuda_slice::<f32>()?.slice(start..start + len), &mut values)?;
        }
        // The call follows that copy, and the next copy follows the call, with no wait on the host.
        timed(&mut self.spent, self.lane.all_reduce(&mut values)).await?;
        let sum = Storage::Cuda(CudaStorage::wrap_cuda_slice(stream.clone_dtod(&values)?, device.clone()));
        Ok(Tensor::from_storage(sum, part.shape(), BackpropOp::none(), false))
    }

    /// The token with the highest logit on any rank. This rank's `logits` start at token `first`.
    pub async fn likeliest(&mut self, logits: &[f32], first: u32) -> Result<u32> {
        // Keys sort by logit and then by lowest token, so one maximum finds both.
        let key = |(logit, token): (&f32, u32)| {
            let bits = logit.to_bits();
            let ordered = if logit.is_sign_negative() { !bits } else { bits | 1 << 31 };
            u64::from(ordered) << 32 | u64::from(!token)
        };
        let mut best = [logits.iter().zip(first..).map(key).max().unwrap_or(0)];
        timed(&mut self.spent, self.lane.all_reduce(&mut best).op(ReduceOp::Max)).await?;
        Ok(!(best[0] as u32))
    }
}

async fn timed(spent: &mut Duration, call: impl IntoFuture<Output = fanfold::Result<()>>) -> Result<()> {
    let start = Instant::now();
    call.await?;
    *spent += start.elapsed();
    Ok(())
}
