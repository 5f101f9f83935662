//! Any number of sources and targets, as a tree of two-source steps.
//!
//! The tree runs on one **batch** of values at a time, so that its inner results stay in the L1
//! cache. Only its last step writes to a target, which allows working in place.

use std::mem::MaybeUninit;
use std::ptr;

use super::step::Step;
use super::{Kernel, Source};
use crate::plan::MAX_OPERANDS;
use crate::{ViewMut, Width};

/// Long enough to hide the cost of calling a step, and short enough for all the scratch to fill only
/// half of a 32 KiB L1 cache.
const BATCH_BYTES: usize = 2048;

#[repr(C, align(64))]
struct Scratch([u8; BATCH_BYTES]);

/// Does the work of [`Kernel::reduce`].
///
/// # Safety
/// There must be 1 to [`MAX_OPERANDS`] sources and at least one target, each holding `count` values.
pub(super) unsafe fn reduce(
    kernel: Kernel,
    count: usize,
    sources: &[Source<'_>],
    targets: &[ViewMut<'_>],
    width: Width,
) {
    let mut scratch = MaybeUninit::<[Scratch; MAX_OPERANDS]>::uninit();
    let most = BATCH_BYTES >> kernel.size_at(Width::Partial).trailing_zeros();
    let mut batch = Batch { kernel, scratch: scratch.as_mut_ptr().cast(), start: 0, count: 0 };
    while batch.start < count {
        batch.count = most.min(count - batch.start);
        batch.reduce(sources, targets, width);
        batch.start += batch.count;
    }
}

/// Values that lie inside every view given to [`reduce`], and fit a [`Scratch`] at either width.
struct Batch {
    kernel: Kernel,
    /// One for each source. A subtree's result goes to that of its first source.
    scratch: *mut Scratch,
    start: usize,
    count: usize,
}

/// A batch of one source, or of a subtree's result.
#[derive(Clone, Copy)]
struct Node {
    values: *const u8,
    /// [`Width::Element`] only if that is smaller than [`Width::Partial`].
    width: Width,
}

impl Batch {
    #[inline]
    fn reduce(&self, sources: &[Source<'_>], targets: &[ViewMut<'_>], width: Width) {
        let steps = &self.kernel.entry.steps;
        let mut nodes = [Node { values: ptr::null(), width }; MAX_OPERANDS];
        for (node, source) in nodes.iter_mut().zip(sources) {
            *node = self.leaf(source);
        }
        // Pairing neighbours, level by level, splits the tree at the largest power of two.
        let mut stride = 1;
        while 2 * stride < sources.len() {
            let mut left = 0;
            while left + stride < sources.len() {
                let (a, b) = self.at_one_width(&nodes, left, left + stride);
                // SAFETY: the step suits the nodes' width, and `left` indexes `nodes`.
                nodes[left] = unsafe { self.partial(steps.pair(a.width, Width::Partial), a, b, left) };
                left += 2 * stride;
            }
            stride *= 2;
        }
        let (step, a, b) = if let [_] = sources {
            let only = self.widened(&nodes, 0);
            (if width == Width::Element { steps.finish } else { steps.copy }, only, only)
        } else {
            let (a, b) = self.at_one_width(&nodes, 0, stride);
            (steps.pair(a.width, width), a, b)
        };

        let size = self.kernel.size_at(width);
        let target = |target: &ViewMut<'_>| target.as_mut_ptr().wrapping_add(self.start * size);
        let (first, second) = (target(&targets[0]), targets.get(1).map_or(ptr::null_mut(), target));
        // SAFETY: the step suits the widths of the nodes and the targets, which all hold the batch.
        unsafe {
            step(a.values, b.values, first, second, self.count, self.kernel.world);
            for other in targets.iter().skip(2) {
                ptr::copy(first, target(other), self.count * size);
            }
        }
    }

    #[inline]
    fn leaf(&self, source: &Source<'_>) -> Node {
        let size = self.kernel.size_at(source.width);
        Node {
            values: source.bytes.as_ptr().wrapping_add(self.start * size),
            width: if size < self.kernel.size_at(Width::Partial) { Width::Element } else { Width::Partial },
        }
    }

    #[inline(always)]
    fn at_one_width(&self, nodes: &[Node; MAX_OPERANDS], left: usize, right: usize) -> (Node, Node) {
        if nodes[left].width == nodes[right].width {
            (nodes[left], nodes[right])
        } else {
            (self.widened(nodes, left), self.widened(nodes, right))
        }
    }

    #[inline]
    fn widened(&self, nodes: &[Node; MAX_OPERANDS], index: usize) -> Node {
        let node = nodes[index];
        match node.width {
            // SAFETY: the step suits the node's width, and `index` indexes `nodes`.
            Width::Element => unsafe { self.partial(self.kernel.entry.steps.widen, node, node, index) },
            Width::Partial => node,
        }
    }

    /// Runs `step` into the scratch of source `index`.
    ///
    /// # Safety
    /// It must read the nodes' width and write partial results, and `index` be below [`MAX_OPERANDS`].
    #[inline]
    unsafe fn partial(&self, step: Step, a: Node, b: Node, index: usize) -> Node {
        let scratch = self.scratch.wrapping_add(index).cast();
        // SAFETY: nodes hold the batch, which also fits the scratch.
        unsafe { step(a.values, b.values, scratch, ptr::null_mut(), self.count, self.kernel.world) };
        Node { values: scratch, width: Width::Partial }
    }
}
