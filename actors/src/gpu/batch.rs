//! Checks copies and reductions, and queues them.

use std::sync::Arc;

use fanfold_core::{DataType, ReduceOp, Result, Width};
use fanfold_gpu::Access;
use fanfold_gpu::kernel::{Copies, Reduction, Source};

use super::completion::Launch;
use super::queue::{Queue, Traffic};
use super::region::inside;
use super::{Completion, DeviceRegion, GpuActor, unsupported};

/// Across PCIe a copy engine is faster than a kernel and leaves the GPU free, but each of its copies is
/// a call to the driver, which takes as long as moving this much.
const ENGINE_BYTES: usize = 128 << 10;

/// An input of a [`Reduce`].
#[derive(Clone)]
pub struct Operand {
    /// Its values, from the start.
    pub region: DeviceRegion,
    /// How they are stored.
    pub width: Width,
    /// An element, in the low bytes, that each value is multiplied by and rounded first.
    pub factor: Option<u64>,
}

impl From<DeviceRegion> for Operand {
    fn from(region: DeviceRegion) -> Self {
        Self { region, width: Width::Element, factor: None }
    }
}

/// One kernel that does what the host's [`Kernel::reduce`](fanfold_core::reduce::Kernel::reduce) does.
///
/// A target may be a source of the same width. Any other overlap gives unspecified values.
#[derive(Clone, Copy)]
pub struct Reduce<'a> {
    /// The element type.
    pub dtype: DataType,
    /// The operator.
    pub op: ReduceOp,
    /// What an average divides by.
    pub world: usize,
    /// How many values of each source and target.
    pub count: usize,
    /// Up to 64, which combine as a tree in this order.
    pub sources: &'a [Operand],
    /// Up to 64, which all get the result.
    pub targets: &'a [DeviceRegion],
    /// How the result is stored.
    pub width: Width,
}

/// Steps that run in order on one stream. Each starts as it is added, and waits for the application's
/// own work on its memory. Different batches run in no order.
///
/// After an error, or if it is dropped, the steps already added run on and keep their memory.
pub(crate) struct Batch<'a> {
    gpu: &'a GpuActor,
    queue: &'a Arc<Queue>,
    /// Absent once submitted.
    launch: Option<Arc<Launch>>,
}

impl GpuActor {
    /// A batch that moves about this many bytes. Small ones do not wait for large ones.
    pub(crate) fn batch(&self, bytes: usize) -> Result<Batch<'_>> {
        self.batch_of(Traffic::of(bytes))
    }

    fn batch_of(&self, traffic: Traffic) -> Result<Batch<'_>> {
        let queue = self.queue(traffic)?;
        Ok(Batch { gpu: self, queue, launch: Some(queue.free_launch()?) })
    }

    /// Copies the first region of each pair to the second, in no order. Neighbouring pairs with the same
    /// source read it once. No target may overlap another region, unless it is its own source.
    pub fn copy(&self, pairs: &[(DeviceRegion, DeviceRegion)]) -> Result<Completion> {
        let traffic = match (Traffic::of(pairs.iter().map(|(from, _)| from.len_bytes()).sum()), pairs) {
            (Traffic::Bulk, [(from, _), ..]) if from.is_on_host() => Traffic::Upload,
            (Traffic::Bulk, [(_, to), ..]) if to.is_on_host() => Traffic::Download,
            (traffic, _) => traffic,
        };
        let mut batch = self.batch_of(traffic)?;
        batch.copy(pairs).map(|()| batch.submit())
    }

    /// Starts a reduction, on memory that this GPU's kernels can reach.
    pub fn reduce(&self, reduce: &Reduce<'_>) -> Result<Completion> {
        let operands = reduce.sources.len() + reduce.targets.len();
        let mut batch = self.batch(reduce.count.saturating_mul(reduce.dtype.size() * operands / 2))?;
        batch.reduce(reduce).map(|()| batch.submit())
    }
}

impl Batch<'_> {
    fn copy(&mut self, pairs: &[(DeviceRegion, DeviceRegion)]) -> Result<()> {
        if pairs.iter().any(|(from, to)| from.len_bytes() != to.len_bytes() || !to.is_writable()) {
            return Err(unsupported("a copy on a GPU needs a writable target as long as its source"));
        }
        let (stream, mut fused) = (&self.queue.stream, None::<Copies>);
        for (from, to) in
            pairs.iter().filter(|(from, to)| from.len_bytes() != 0 && from.address() != to.address())
        {
            self.hold(from, Access::Read)?;
            self.hold(to, Access::Write)?;
            let (len, crosses) = (from.len_bytes(), from.is_on_host() || to.is_on_host());
            let for_kernel = |region: &DeviceRegion| region.address_for_kernels(self.gpu).ok();
            let is_fused = pairs.len() > 1 && !(crosses && len >= ENGINE_BYTES);
            match is_fused.then(|| for_kernel(to).zip(for_kernel(from))).flatten() {
                Some((to, from)) => fused.get_or_insert_default().push(to, from, len),
                // SAFETY: both regions are this long, and held.
                None => unsafe { stream.copy(to.address(), from.address(), len) }?,
            }
            if let Some(copies) = fused.take_if(|copies| copies.is_full()) {
                // SAFETY: as above, and they are within the GPU's reach.
                unsafe { stream.launch(&copies) }?;
            }
        }
        // SAFETY: as above.
        fused.map_or(Ok(()), |copies| unsafe { stream.launch(&copies) })
    }

    pub fn reduce(&mut self, reduce: &Reduce<'_>) -> Result<()> {
        let &Reduce { dtype, op, world, count, sources, targets, width } = reduce;
        if !targets.iter().all(DeviceRegion::is_writable) {
            return Err(unsupported("a reduction on a GPU needs writable targets"));
        }
        let read = sources.iter().map(|source| (&source.region, source.width, Access::Read));
        let mut operands = read.chain(targets.iter().map(|target| (target, width, Access::Write)));
        for (region, width, _) in operands.clone() {
            inside(0..count, region.len_bytes() / dtype.size_at(width))?;
            if !region.address_for_kernels(self.gpu)?.is_multiple_of(dtype.size_at(width) as u64) {
                return Err(unsupported(&format!("a region of a GPU is not aligned for {dtype}")));
            }
        }

        let address =
            |region: &DeviceRegion| region.address_for_kernels(self.gpu).expect("it was just reached");
        let source =
            |&Operand { ref region, width, factor }| Source { address: address(region), width, factor };
        let (sources, targets) = (sources.iter().map(source), targets.iter().map(address));
        let reduction = Reduction::new(dtype, op, world, count, sources, targets, width)?;
        if count == 0 {
            return Ok(());
        }
        operands.try_for_each(|(region, _, access)| self.hold(region, access))?;
        // SAFETY: each operand was found aligned, inside its region and reachable, and is held.
        unsafe { self.queue.stream.launch(&reduction) }
    }

    /// The end of all its steps.
    pub fn submit(mut self) -> Completion {
        self.seal().expect("only submitting takes the launch")
    }

    fn seal(&mut self) -> Option<Completion> {
        let launch = self.launch.take()?;
        launch.seal(&self.queue.stream);
        Some(Completion::queued(self.queue.clone(), launch))
    }

    fn hold(&self, region: &DeviceRegion, access: Access) -> Result<()> {
        self.launch.iter().for_each(|launch| launch.hold(region.claim_for(access)));
        region.unfinished(access).iter().try_for_each(|event| self.queue.stream.follow(event))
    }
}

impl Drop for Batch<'_> {
    fn drop(&mut self) {
        drop(self.seal());
    }
}
