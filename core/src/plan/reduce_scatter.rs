//! Reduce-scatter: straight to each owner, or by a [`Reduction`] that halves.

use std::ops::Range;

use super::reduction::Reduction;
use super::topology::others;
use super::{Cut, MAX_OPERANDS, Operand, Plan, PlanBuilder, Span};
use crate::Width;

/// One round in which every rank sends every other its block. Parts may differ in length.
pub(super) fn direct(rank: usize, world: usize) -> Plan {
    let mut plan = PlanBuilder::new(rank, world, Cut::Parts);
    for peer in others(0..world, rank) {
        plan.send(0, peer, Span::input(peer));
    }
    reduce_ranks(&mut plan, 0..world, Span::output(rank));
    plan.finish_synchronized()
}

/// Reduces the contributions of a subtree, through scratch if they are too many for one stage.
fn reduce_ranks(plan: &mut PlanBuilder, ranks: Range<usize>, into: Span) {
    let own = Span::input(plan.rank());
    let run = MAX_OPERANDS.pow((ranks.len() - 1).checked_ilog(MAX_OPERANDS).unwrap_or(0));
    let mut operands = Vec::new();
    for first in ranks.clone().step_by(run) {
        let subtree = first..ranks.end.min(first + run);
        operands.push(if subtree.len() == 1 {
            plan.operand(first, own)
        } else {
            let sum = plan.scratch(own.range(), Width::Partial);
            reduce_ranks(plan, subtree, sum);
            Operand::Local(sum)
        });
    }
    plan.reduce(0, operands, into);
}

/// Packs the blocks so that each message is one span, then halves tier by tier.
pub(super) fn halving(rank: usize, world: usize, mut shape: Reduction) -> Plan {
    let mut plan = PlanBuilder::new(rank, world, Cut::Parts);
    shape.blocks = world;
    let trunk = shape.trunk;
    let position = |block: usize| {
        let first = shape.piece(block, trunk).start + block / trunk;
        first..first + 1
    };
    let packed = plan.scratch(0..world, Width::Element);
    for block in 0..world {
        plan.copy(0, Span::input(block), packed.at(position(block)));
    }

    // A rank of the trunk also finishes the block of its counterpart beyond it.
    let finishes_two = rank + trunk < world;
    let own = Span::output(rank);
    let result = if finishes_two { plan.scratch(shape.piece(rank, trunk), Width::Element) } else { own };
    let round = shape.add_to(&mut plan, 1, packed, result);
    if finishes_two {
        plan.send(round, rank + trunk, result.at(position(rank + trunk)));
        plan.copy(round, result.at(position(rank)), own);
    } else if rank >= trunk {
        plan.receive(round, rank - trunk, own);
    }
    plan.finish_synchronized()
}
