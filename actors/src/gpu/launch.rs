//! Checks a reduction and launches its kernel.

use std::ops::Range;
use std::sync::Arc;

use fanfold_core::{DataType, Error, ReduceOp, Result};
use fanfold_gpu::Device;
use fanfold_gpu::kernel::Reduction;

use super::{Completion, DeviceRegion, Launch, Launcher};

/// Combines `elements` of every input in rank order, and writes the result there in every output.
///
/// It runs as one kernel on the actor of `outputs[rank]`. A rank's input and output may be the same
/// region. The kernel outlives a dropped [`Completion`], so every region, this rank's own included,
/// should be [lent](DeviceRegion::lend) until all ranks' kernels have ended.
pub fn reduce(
    dtype: DataType,
    op: ReduceOp,
    rank: usize,
    elements: Range<usize>,
    inputs: &[DeviceRegion],
    outputs: &[DeviceRegion],
) -> Result<Completion> {
    let gpu = &outputs.get(rank).ok_or(Error::RankOutsideWorld { rank, world: outputs.len() })?.gpu;
    if inputs.len() != outputs.len() || outputs.iter().any(|output| !output.writable) {
        let problem = "a reduction on GPUs needs an input and a writable output from every rank".into();
        return Err(Error::Unsupported { problem });
    }
    let regions = || inputs.iter().chain(outputs);
    for region in regions() {
        check(region, dtype, &elements)?;
        gpu.device().reach(region.gpu.device())?;
    }
    let block = |region: &DeviceRegion| region.address() + (elements.start * dtype.size()) as u64;
    let blocks = inputs.iter().map(block).zip(outputs.iter().map(block));
    let reduction = Reduction::new(dtype, op, elements.len(), blocks)?;
    if elements.is_empty() {
        return Ok(Completion::new(None));
    }

    let mut turn = gpu.0.actor.turn();
    let launch = turn.free_launch(gpu.device())?;
    let unshared = Arc::get_mut(launch).expect("a free launch has one owner");
    // SAFETY: each block was found aligned, inside its region and reachable, and `begin` holds the
    // allocations until the kernel has ended.
    unsafe { gpu.0.stream.launch(&reduction) }?;
    unshared.begin(&gpu.0.stream, regions().map(|region| Arc::clone(&region.allocation)));
    Ok(Completion::new(Some((gpu.clone(), Arc::clone(launch)))))
}

fn check(region: &DeviceRegion, dtype: DataType, elements: &Range<usize>) -> Result<()> {
    let (start, end, len) = (elements.start, elements.end, region.len_bytes() / dtype.size());
    if start > end || end > len {
        return Err(Error::Range { start, end, len });
    }
    if !region.address().is_multiple_of(dtype.size() as u64) {
        return Err(Error::Unsupported { problem: format!("a region of a GPU is not aligned for {dtype}") });
    }
    Ok(())
}

impl Launcher {
    fn free_launch(&mut self, device: &'static Device) -> Result<&mut Arc<Launch>> {
        if let Some(error) = &self.failure {
            return Err(error.clone());
        }
        let free = self.launches.iter().position(|launch| Arc::strong_count(launch) == 1);
        let index = free.unwrap_or(self.launches.len());
        if free.is_none() {
            self.launches.push(Arc::new(Launch::new(device)?));
        }
        Ok(&mut self.launches[index])
    }
}
