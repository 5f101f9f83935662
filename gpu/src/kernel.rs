//! The host's side of the fused reduction in `kernels/reduce.cu`: its names, arguments and grid.

use std::ffi::CString;

use fanfold_core::{DataType, Error, ReduceOp, Result};

/// The most ranks that one kernel combines. Their addresses travel in the launch itself.
pub const MAX_RANKS: usize = 64;

/// The widest access that a thread can make.
const VECTOR_BYTES: u64 = 16;

/// Eight warps: several such blocks fit a multiprocessor at any of the kernels' register counts.
pub(crate) const BLOCK_THREADS: u32 = 256;

/// Several times what is resident at once, so that the last wave is a small part of the whole.
const BLOCKS_PER_MULTIPROCESSOR: u32 = 32;

/// Every kernel, for the driver to compile.
pub(crate) const PTX: &str = concat!(include_str!("../kernels/reduce.ptx"), "\0");

/// The name of the kernel that reduces `dtype`.
pub fn name(dtype: DataType) -> CString {
    CString::new(format!("reduce_{dtype}")).expect("type names hold no NUL")
}

/// The kernel's one parameter. The fields are explained in its source.
#[repr(C)]
pub struct Arguments {
    count: u64,
    head: u64,
    vectors: u64,
    world: u32,
    op: u32,
    inputs: [u64; MAX_RANKS],
    outputs: [u64; MAX_RANKS],
}

/// One launch of the kernel.
pub struct Reduction {
    pub(crate) dtype: DataType,
    arguments: Arguments,
}

impl Reduction {
    /// A reduction of `count` elements. `blocks` gives each rank's input and output address.
    pub fn new(
        dtype: DataType,
        op: ReduceOp,
        count: usize,
        blocks: impl ExactSizeIterator<Item = (u64, u64)>,
    ) -> Result<Self> {
        op.check(dtype)?;
        let world = blocks.len();
        if !(1..=MAX_RANKS).contains(&world) {
            let problem =
                format!("a reduction on GPUs takes 1 to {MAX_RANKS} ranks, and this one has {world}");
            return Err(Error::Unsupported { problem });
        }

        let (mut inputs, mut outputs) = ([0; MAX_RANKS], [0; MAX_RANKS]);
        let mut differing_bits = 0;
        for (rank, (input, output)) in blocks.enumerate() {
            (inputs[rank], outputs[rank]) = (input, output);
            differing_bits |= (input ^ inputs[0]) | (output ^ inputs[0]);
        }

        // Vectors need every block to reach a boundary after the same number of elements.
        let (count, size) = (count as u64, dtype.size() as u64);
        let head = match differing_bits % VECTOR_BYTES {
            0 => count.min(inputs[0].wrapping_neg() % VECTOR_BYTES / size),
            _ => count,
        };
        let vectors = (count - head) / (VECTOR_BYTES / size);
        let (world, op) = (world as u32, op as u32);
        Ok(Self { dtype, arguments: Arguments { count, head, vectors, world, op, inputs, outputs } })
    }

    /// What the kernel is passed.
    pub fn arguments(&self) -> &Arguments {
        &self.arguments
    }

    /// How many thread blocks to launch. The kernel is right with any number.
    pub(crate) fn grid(&self, multiprocessors: u32) -> u32 {
        let Arguments { count, vectors, .. } = self.arguments;
        let singles = count - vectors * (VECTOR_BYTES / self.dtype.size() as u64);
        let wanted = vectors.max(singles).div_ceil(BLOCK_THREADS.into());
        wanted.min((multiprocessors * BLOCKS_PER_MULTIPROCESSOR).into()).max(1) as u32
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn split(count: usize, blocks: &[(u64, u64)]) -> (u64, u64) {
        let reduction = Reduction::new(DataType::F32, ReduceOp::Sum, count, blocks.iter().copied()).unwrap();
        (reduction.arguments.head, reduction.arguments.vectors)
    }

    #[test]
    fn vectors_are_used_wherever_the_blocks_align_alike() {
        assert_eq!(split(10, &[(256, 256), (512, 1024)]), (0, 2));
        assert_eq!(split(11, &[(260, 260), (516, 1044)]), (3, 2));
        assert_eq!(split(2, &[(260, 260), (516, 1044)]), (2, 0));
        assert_eq!(split(10, &[(256, 256), (512, 1028)]), (10, 0));
    }

    #[test]
    fn every_kernel_keeps_its_vector_accesses_whole() {
        let kernels = PTX.split(".entry").skip(1);
        let accesses = kernels.map(|ptx| ["ld.global.v", "st.global.v"].map(|op| ptx.matches(op).count()));
        assert_eq!(accesses.collect::<Vec<_>>(), [[4, 1]; DataType::ALL.len()]);
    }

    #[test]
    fn the_ptx_neither_fuses_nor_flushes_nor_approximates() {
        for inexact in ["fma.", "mad.rn", ".ftz", ".approx", "div.full", "add.f", "mul.f"] {
            assert!(!PTX.contains(inexact), "found {inexact}");
        }
        assert!(PTX.contains("div.rn.f32"));
    }
}
