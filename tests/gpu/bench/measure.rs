//! One rank's part in each series. All time an all-reduce from one buffer into another.

use std::sync::Arc;

use bytemuck::cast_slice;
use cudarc::driver::sys::CUgraphInstantiate_flags;
use cudarc::driver::sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
use cudarc::driver::{CudaContext, CudaSlice, CudaStream, DevicePtr, DevicePtrMut};
use fanfold::{Communicator, DeviceBuffer, Gpu, ReduceOp, StreamCommunicator, bf16};
use tokio::runtime::Runtime;

use crate::nccl::{self, Nccl};
use crate::timing::{Float, calls_per_batch, check_sum, input, median};
use crate::{Result, SMALL_BYTES, report};

pub struct Bench<'a> {
    series: &'a str,
    comm: Communicator,
    gpu: Gpu,
    stream: Arc<CudaStream>,
    library: Library<'a>,
    /// Whether times mean anything. If not, a few small sizes are run for their results.
    is_real: bool,
}

enum Library<'a> {
    Copy,
    Awaited(Runtime),
    Stream(Box<StreamCommunicator>),
    Nccl(nccl::Rank<'a>),
}

impl<'a> Bench<'a> {
    pub fn new(series: &'a str, comm: Communicator, nccl: Option<&'a Nccl>) -> Result<Self> {
        let (gpu, context) = (Gpu::open(0)?, CudaContext::new(0)?);
        // SAFETY: each slice is used on one stream only. Tracking would add two events to every call.
        unsafe { context.disable_event_tracking() };
        let stream = context.new_stream()?;
        let library = match (series, nccl) {
            (_, Some(nccl)) => Library::Nccl(nccl.join(&comm)?),
            ("copy", _) => Library::Copy,
            ("await" | "tcp", _) => Library::Awaited(tokio::runtime::Builder::new_current_thread().build()?),
            ("stream" | "graph", _) => Library::Stream(Box::new(comm.on_stream(&stream).wait()?)),
            _ => return Err(format!("there is no series {series}").into()),
        };
        let is_real = !cfg!(debug_assertions) && !gpu.name().to_lowercase().contains("stand-in");
        Ok(Self { series, comm, gpu, stream, library, is_real })
    }

    pub fn run(mut self) -> Result<()> {
        let powers = if self.is_real { 5..=14 } else { 5..=8 };
        let mut sizes: Vec<_> = powers.map(|power| 4usize.pow(power)).collect();
        match self.series {
            "copy" => drop(sizes.drain(..sizes.len() - 1)),
            "graph" => sizes = vec![SMALL_BYTES],
            _ => {}
        }
        for bytes in sizes {
            self.measure::<f32>(bytes)?;
            self.measure::<bf16>(bytes)?;
        }
        Ok(self.comm.close().wait()?)
    }

    fn measure<T: Float>(&mut self, bytes: usize) -> Result<()> {
        let values = input::<T>(&self.comm, bytes);
        let seconds = match &self.library {
            Library::Awaited(runtime) => self.awaited(runtime, &values)?,
            _ => self.enqueued(&values)?,
        };
        // A time counts only once every rank has found its result right.
        self.comm.barrier().wait()?;
        if self.comm.rank() == 0 {
            let (ranks, seconds) = (self.comm.world_size(), self.is_real.then_some(seconds));
            report::print_time(self.series, ranks, T::TYPE, bytes, seconds);
        }
        Ok(())
    }

    fn awaited<T: Float>(&self, runtime: &Runtime, values: &[T]) -> Result<f64> {
        let x = DeviceBuffer::from_slice(&self.gpu, values)?;
        let mut y = DeviceBuffer::zeroed(&self.gpu, values.len())?;
        let mut batch = |calls| {
            runtime.block_on(async {
                for _ in 0..calls {
                    self.comm.all_reduce_into(&x, &mut y).await?;
                }
                Ok(())
            })
        };
        let seconds = median(&self.comm, calls_per_batch(&self.comm, &mut batch)?, batch)?;
        check_sum(&self.comm, &y.to_vec()?).map(|()| seconds)
    }

    /// Allocating, freeing and making a graph may wait for the whole GPU, and so for a kernel that waits
    /// for this rank. The barrier before each batch keeps them apart.
    fn enqueued<T: Float>(&mut self, values: &[T]) -> Result<f64> {
        let Self { comm, stream, library, .. } = self;
        let x: CudaSlice<u8> = stream.clone_htod(cast_slice::<T, u8>(values))?;
        let mut y = stream.alloc_zeros::<u8>(x.len())?;
        stream.synchronize()?;
        let mut enqueue = |calls| (0..calls).try_for_each(|_| library.enqueue::<T>(stream, &x, &mut y));
        let mut batch = |calls| enqueue(calls).and_then(|()| Ok(stream.synchronize()?));
        let calls = calls_per_batch(comm, &mut batch)?;
        let seconds = if self.series == "graph" {
            stream.begin_capture(CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
            enqueue(calls)?;
            let graph = stream
                .end_capture(CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH)?;
            let graph = graph.ok_or("nothing was captured")?;
            // The warm-up's result must not pass for the graph's.
            stream.memset_zeros(&mut y).and_then(|()| stream.synchronize())?;
            median(comm, calls, |_| Ok(graph.launch().and_then(|()| stream.synchronize())?))?
        } else {
            median(comm, calls, batch)?
        };
        let output = stream.clone_dtoh(&y).and_then(|output| stream.synchronize().map(|()| output))?;
        check_sum::<T>(comm, &bytemuck::pod_collect_to_vec(&output)).map(|()| seconds)
    }
}

impl Library<'_> {
    fn enqueue<T: Float>(
        &mut self,
        stream: &Arc<CudaStream>,
        x: &CudaSlice<u8>,
        y: &mut CudaSlice<u8>,
    ) -> Result<()> {
        let count = x.len() / size_of::<T>();
        match self {
            Self::Copy | Self::Awaited(_) => Ok(stream.memcpy_dtod(x, y)?),
            Self::Stream(on_stream) => {
                // SAFETY: the driver aligns an allocation for any type, and all bits are a `T`.
                let (x, mut y) =
                    unsafe { x.transmute::<T>(count).zip(y.transmute_mut::<T>(count)) }.ok_or("too short")?;
                Ok(on_stream.all_reduce_into(&x, &mut y, ReduceOp::Sum)?)
            }
            Self::Nccl(rank) => {
                let addresses = [x.device_ptr(stream).0, y.device_ptr_mut(stream).0];
                // SAFETY: both hold `count` elements, and are freed in the order of this stream.
                unsafe { rank.all_reduce(addresses, count, T::TYPE, stream) }
            }
        }
    }
}
