//! A launch of the fused reduction in `kernels/reduce.h`.

use fanfold_core::{DataType, Error, ReduceOp, Result, Width};

use super::{BLOCK_THREADS, BLOCKS_PER_MULTIPROCESSOR, Kernel, Launch, VECTOR_BYTES};

/// The most sources, and the most targets, of one kernel. Their addresses travel in the launch itself.
pub const MAX_OPERANDS: usize = 64;

/// An input of a [`Reduction`].
#[derive(Clone, Copy, Debug)]
pub struct Source {
    /// Where its values start.
    pub address: u64,
    /// How they are stored.
    pub width: Width,
    /// An element, in the low bytes, to multiply them by and round. Ignored for widened partial results.
    pub factor: Option<u64>,
}

#[doc(hidden)]
#[repr(C)]
pub struct Job {
    count: u64,
    head: u64,
    vectors: u64,
    partial_sources: u64,
    scaled_sources: u64,
    sources: u16,
    targets: u16,
    partial_result: u32,
    world: u32,
    op: u32,
    operands: [u64; 2 * MAX_OPERANDS],
    factors: [u64; MAX_OPERANDS],
}

/// Combines its sources as a tree, and writes the result to every target.
pub struct Reduction {
    dtype: DataType,
    job: Job,
}

impl Reduction {
    /// Does to `count` values what the host's [`Kernel::reduce`](fanfold_core::reduce::Kernel::reduce) does.
    pub fn new(
        dtype: DataType,
        op: ReduceOp,
        world: usize,
        count: usize,
        sources: impl ExactSizeIterator<Item = Source>,
        targets: impl ExactSizeIterator<Item = u64>,
        width: Width,
    ) -> Result<Self> {
        op.check(dtype)?;
        let lens = [sources.len(), targets.len()];
        if lens.iter().any(|len| !(1..=MAX_OPERANDS).contains(len)) || world == 0 {
            let problem = format!(
                "a reduction on a GPU takes a world, and 1 to {MAX_OPERANDS} sources and targets, not {world}, {} and {}",
                lens[0], lens[1]
            );
            return Err(Error::Unsupported { problem });
        }

        let size = dtype.size() as u64;
        let widens = dtype.size_at(Width::Partial) != dtype.size();
        let mut job = Job {
            count: count as u64,
            head: count as u64,
            vectors: 0,
            partial_sources: 0,
            scaled_sources: 0,
            sources: lens[0] as u16,
            targets: lens[1] as u16,
            partial_result: (widens && width == Width::Partial).into(),
            world: world as u32,
            // A partial average is a sum.
            op: if (op, width) == (ReduceOp::Avg, Width::Partial) { ReduceOp::Sum } else { op } as u32,
            operands: [0; _],
            factors: [0; _],
        };
        for (index, source) in sources.enumerate() {
            (job.operands[index], job.factors[index]) = (source.address, source.factor.unwrap_or(0));
            job.partial_sources |= u64::from(widens && source.width == Width::Partial) << index;
            job.scaled_sources |= u64::from(source.factor.is_some()) << index;
        }
        job.operands[lens[0]..].iter_mut().zip(targets).for_each(|(operand, target)| *operand = target);

        // Vectors need every operand to reach a boundary after the same number of elements.
        let first = job.operands[0];
        let align_alike =
            job.operands[..lens[0] + lens[1]].iter().all(|at| (at ^ first).is_multiple_of(VECTOR_BYTES));
        if align_alike && job.partial_sources | job.scaled_sources == 0 && job.partial_result == 0 {
            job.head = job.count.min(first.wrapping_neg() % VECTOR_BYTES / size);
            job.vectors = (job.count - job.head) / (VECTOR_BYTES / size);
        }
        Ok(Self { dtype, job })
    }
}

impl Launch for Reduction {
    type Parameter = Job;

    fn kernel(&self) -> Kernel {
        Kernel::Reduce(self.dtype)
    }

    fn blocks(&self, multiprocessors: u32) -> u32 {
        let Job { count, vectors, .. } = self.job;
        let singles = count - vectors * (VECTOR_BYTES / self.dtype.size() as u64);
        let wanted = vectors.max(singles).div_ceil(BLOCK_THREADS.into());
        wanted.clamp(1, (multiprocessors * BLOCKS_PER_MULTIPROCESSOR).into()) as u32
    }

    fn parameter(&self) -> &Job {
        &self.job
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn split(count: usize, [a, b, target]: [u64; 3]) -> (u64, u64) {
        let sources =
            [a, b].map(|address| Source { address, width: Width::Element, factor: None }).into_iter();
        let targets = [target].into_iter();
        let Reduction { job, .. } =
            Reduction::new(DataType::F32, ReduceOp::Sum, 2, count, sources, targets, Width::Partial).unwrap();
        (job.head, job.vectors)
    }

    #[test]
    fn vectors_are_used_wherever_the_operands_align_alike() {
        assert_eq!(split(10, [256, 512, 1024]), (0, 2));
        assert_eq!(split(11, [260, 516, 1044]), (3, 2));
        assert_eq!(split(2, [260, 516, 1044]), (2, 0));
        assert_eq!(split(10, [256, 512, 1028]), (10, 0));
    }
}
