//! The safe face of the kernels.

use std::fmt;

use super::table::Entry;
use super::{InstructionSet, tree};
use crate::plan::MAX_OPERANDS;
use crate::{DataType, Error, MAX_WORLD, ReduceOp, Result, View, ViewMut, Width};

/// An input of [`Kernel::reduce`].
#[derive(Clone, Copy, Debug)]
pub struct Source<'a> {
    /// The values, at any alignment.
    pub bytes: View<'a>,
    /// How they are stored.
    pub width: Width,
}

/// The code that applies one operator to one element type.
#[derive(Clone, Copy)]
pub struct Kernel {
    /// Always from an [`InstructionSet`] that this CPU has.
    pub(super) entry: &'static Entry,
    pub(super) world: u32,
}

impl Kernel {
    /// The fastest kernel for a reduction over `world` ranks. This is only a table look-up.
    ///
    /// Fails if `op` is not defined on `dtype`, or `world` is not from 1 to [`MAX_WORLD`].
    #[inline]
    pub fn new(dtype: DataType, op: ReduceOp, world: usize) -> Result<Self> {
        Self::with_instruction_set(InstructionSet::best(), dtype, op, world)
    }

    /// Like [`new`](Self::new), without the reason for a failure.
    #[inline(always)]
    pub fn find(dtype: DataType, op: ReduceOp, world: usize) -> Option<Self> {
        let entry = InstructionSet::best().entry(dtype, op)?;
        (1..=MAX_WORLD).contains(&world).then_some(Self { entry, world: world as u32 })
    }

    /// Like [`new`](Self::new), for comparing one instruction set with another.
    #[inline]
    pub fn with_instruction_set(
        set: InstructionSet,
        dtype: DataType,
        op: ReduceOp,
        world: usize,
    ) -> Result<Self> {
        let Some(entry) = set.entry(dtype, op) else {
            return Err(Error::BitwiseOnFloats { op, dtype });
        };
        if !(1..=MAX_WORLD).contains(&world) {
            return Err(Error::Unsupported { problem: impossible_world(world) });
        }
        Ok(Self { entry, world: world as u32 })
    }

    /// Combines `count` values of each source as a tree, and stores the result in every target.
    ///
    /// A result of [`Width::Element`] is finished: divided by the world if an average, then rounded.
    /// One of [`Width::Partial`] is neither. No byte past `count` values is read or written.
    ///
    /// A target may start where a source does, if its values are no larger. Any other overlap with a
    /// target gives unspecified values.
    ///
    /// # Panics
    /// Unless there are 1 to [`MAX_OPERANDS`] sources and targets, each holding `count` values.
    #[inline(always)]
    pub fn reduce(&self, count: usize, sources: &[Source<'_>], targets: &[ViewMut<'_>], width: Width) {
        if let ([a, b], [first] | [first, _]) = (sources, targets)
            && self.size_at(a.width) == self.size_at(b.width)
        {
            let second = targets.get(1);
            assert!(
                self.holds(a.bytes.len().min(b.bytes.len()), count, a.width)
                    && self.holds(first.len().min(second.unwrap_or(first).len()), count, width),
                "{TOO_SHORT}"
            );
            let step = self.entry.steps.pair(a.width, width);
            let second = second.map_or(std::ptr::null_mut(), |second| second.as_mut_ptr());
            // SAFETY: the CPU has the step's instructions, and every view holds `count` values.
            unsafe { step(a.bytes.as_ptr(), b.bytes.as_ptr(), first.as_mut_ptr(), second, count, self.world) }
        } else {
            self.reduce_as_tree(count, sources, targets, width);
        }
    }

    fn reduce_as_tree(self, count: usize, sources: &[Source<'_>], targets: &[ViewMut<'_>], width: Width) {
        assert!(
            (1..=MAX_OPERANDS).contains(&sources.len()) && (1..=MAX_OPERANDS).contains(&targets.len()),
            "a kernel takes 1 to {MAX_OPERANDS} sources and targets"
        );
        assert!(
            sources.iter().all(|source| self.holds(source.bytes.len(), count, source.width)),
            "{TOO_SHORT}"
        );
        assert!(targets.iter().all(|target| self.holds(target.len(), count, width)), "{TOO_SHORT}");
        // SAFETY: the assertions above are the function's conditions.
        unsafe { tree::reduce(self, count, sources, targets, width) }
    }

    #[inline]
    pub(super) fn size_at(&self, width: Width) -> usize {
        usize::from(if width == Width::Element { self.entry.element_bytes } else { self.entry.partial_bytes })
    }

    #[inline]
    fn holds(&self, len: usize, count: usize, width: Width) -> bool {
        count <= len >> self.size_at(width).trailing_zeros()
    }
}

const TOO_SHORT: &str = "every source and target must hold `count` values";

impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Kernel({:?} of {} over {} ranks)", self.entry.op, self.entry.dtype, self.world)
    }
}

#[cold]
fn impossible_world(world: usize) -> String {
    format!("a world has 1 to {MAX_WORLD} ranks, not {world}")
}
