//! The first half of every reducing collective: the promised tree, over edges of the fixed graph.
//!
//! At each tier a rank sends its counterparts their pieces of what it holds, and reduces its own
//! piece. Pieces shrink with every tier until [`Reduction::spread`] ranks share the data, and are
//! exchanged whole from there on. So a spread of 1 is direct exchange or recursive doubling, a spread
//! of the whole world is a direct reduce-scatter or recursive halving, and a spread of one host is the
//! hierarchy.
//!
//! A world that the tiers do not divide is a **trunk** and ever smaller **branches**, each a whole
//! subtree. They all reduce at once. Each branch then hands its sum to the trunk, which passes it
//! along the remaining tiers beside its own, and adds it last.

use std::iter::{self, StepBy};
use std::ops::Range;

use super::topology::{Tier, Tiers, others};
use super::{Operand, PlanBuilder, Span};
use crate::Width;

/// The shape of a reduction. It is the same on every rank.
pub(super) struct Reduction {
    pub tiers: Tiers,
    /// How many ranks the trunk has.
    pub trunk: usize,
    /// How many of them the result is divided among.
    pub spread: usize,
    /// How many blocks the data has.
    pub blocks: usize,
    /// If set, only the `spread` ranks around this one get the result, rather than every such run.
    pub anchor: Option<usize>,
    world: usize,
}

/// The trunk or a branch.
#[derive(Clone, Copy)]
pub(super) struct Subtree {
    pub base: usize,
    pub ranks: usize,
    /// How many of its first ranks hold pieces. It is less than `ranks` only in a last branch that
    /// fits in one tier.
    pub owners: usize,
}

impl Subtree {
    /// The ranks that deal with each other at `tier`.
    pub fn members(self, tier: Tier, rank: usize) -> StepBy<Range<usize>> {
        let all = self.base..self.base + self.ranks;
        if self.owners < self.ranks { all.step_by(1) } else { tier.members(rank) }
    }

    pub fn is_owner(self, rank: usize) -> bool {
        rank < self.base + self.owners
    }
}

impl Reduction {
    /// A reduction that divides the result among at most `spread` ranks, one block each.
    pub fn new(world: usize, tiers: Tiers, spread: usize) -> Self {
        let trunk = tiers.trunk(world);
        let spread = spread.min(trunk);
        Self { tiers, trunk, spread, blocks: spread, anchor: None, world }
    }

    /// The subtree that `rank` is in.
    pub fn subtree(&self, rank: usize) -> Subtree {
        let trunk = Subtree { base: 0, ranks: self.trunk, owners: self.trunk };
        self.branches().take_while(|branch| branch.base <= rank).last().unwrap_or(trunk)
    }

    fn branches(&self) -> impl Iterator<Item = Subtree> {
        let starting_at = |base: usize| {
            let left = self.world - base;
            let owners = 1 << left.checked_ilog2()?;
            Some(Subtree { base, owners, ranks: if left < self.tiers.first { left } else { owners } })
        };
        iter::successors(starting_at(self.trunk), move |branch| starting_at(branch.base + branch.ranks))
    }

    /// The blocks that `rank` answers for among a run of `run` ranks.
    ///
    /// Blocks are dealt out in turn, then ordered by their owner's lowest bit, next bit and so on, so
    /// that a piece is contiguous and lies inside the pieces of shorter runs.
    pub fn piece(&self, rank: usize, run: usize) -> Range<usize> {
        let run = run.min(self.spread);
        let dealt = |owner: usize, among: usize| (self.blocks - owner).div_ceil(among);
        let (mut first, mut from) = (0, 1);
        while from < run {
            let to = if run.is_multiple_of(2 * from) { 2 * from } else { run };
            first += (rank % from..rank % to).step_by(from).map(|owner| dealt(owner, to)).sum::<usize>();
            from = to;
        }
        first..first + dealt(rank % run, run)
    }

    /// Whether `rank` needs its piece of the sum over its run of `run` ranks.
    pub fn needs(&self, rank: usize, run: usize) -> bool {
        self.anchor.is_none_or(|anchor| rank % run / self.spread == anchor % run / self.spread)
    }

    /// Reduces `input` from round `start` on, and returns the first round after that. Each rank of the
    /// trunk that needs its piece gets it in `result`.
    pub fn add_to(&self, plan: &mut PlanBuilder, start: usize, input: Span, result: Span) -> usize {
        let rank = plan.rank();
        let subtree = self.subtree(rank);
        let depth = |from, to| self.tiers.between(from, to).len();
        if self.world == 1 {
            plan.reduce(start, [Operand::Local(input)], result);
            return start + 1;
        }
        let sum = self.reduce_subtree(plan, start, input, result);
        let Some(last) = self
            .branches()
            .map(|branch| start + depth(1, branch.owners) + depth(branch.owners, self.trunk))
            .max()
        else {
            return start + depth(1, self.trunk);
        };

        if rank < self.trunk {
            let carry = |branch: Subtree| self.carry(plan, start + depth(1, branch.owners), branch);
            let mut sums: Vec<_> = sum.into_iter().chain(self.branches().filter_map(carry)).collect();
            while let [.., left, right] = sums[..] {
                sums.truncate(sums.len() - 2);
                let into = if sums.is_empty() { result } else { plan.scratch(left.range(), Width::Partial) };
                plan.reduce(last, [left, right].map(Operand::Local), into);
                sums.push(into);
            }
        } else if let Some(sum) = sum {
            plan.send(start + depth(1, subtree.owners), rank - self.trunk, sum);
        }
        last + 1
    }

    /// Reduces within the rank's subtree, and returns its piece of the sum if it has one.
    fn reduce_subtree(
        &self,
        plan: &mut PlanBuilder,
        start: usize,
        input: Span,
        result: Span,
    ) -> Option<Span> {
        let rank = plan.rank();
        let subtree = self.subtree(rank);
        let mut held = input;
        for (round, tier) in (start..).zip(self.tiers.between(1, subtree.owners)) {
            let members = subtree.members(tier, rank);
            let takes = |&member: &usize| subtree.is_owner(member) && self.needs(member, tier.to);
            for peer in others(members.clone(), rank).filter(takes) {
                plan.send(round, peer, held.at(self.piece(peer, tier.to)));
            }
            if !takes(&rank) {
                return None;
            }
            let piece = held.at(self.piece(rank, tier.to));
            let operands: Vec<_> = members.map(|member| plan.operand(member, piece)).collect();
            held = if tier.to == self.world { result } else { plan.scratch(piece.range(), Width::Partial) };
            plan.reduce(round, operands, held);
        }
        Some(held)
    }

    /// Brings the sum of `branch` into the trunk, and returns the rank's piece of it if it has one.
    fn carry(&self, plan: &mut PlanBuilder, start: usize, branch: Subtree) -> Option<Span> {
        let rank = plan.rank();
        let entry = branch.base - self.trunk;
        let width = if branch.ranks == 1 { Width::Element } else { Width::Partial };
        let take = |plan: &mut PlanBuilder, round, from, run| {
            (rank / run == entry / run && self.needs(rank, run)).then(|| {
                let span = plan.scratch(self.piece(rank, run), width);
                plan.receive(round, from, span);
                span
            })
        };
        let mut held = take(plan, start, rank + self.trunk, branch.owners);
        for (round, tier) in (start + 1..).zip(self.tiers.between(branch.owners, self.trunk)) {
            held = match held {
                Some(span) => {
                    for peer in others(tier.members(rank), rank).filter(|&peer| self.needs(peer, tier.to)) {
                        plan.send(round, peer, span.at(self.piece(peer, tier.to)));
                    }
                    self.needs(rank, tier.to).then(|| span.at(self.piece(rank, tier.to)))
                }
                None => take(plan, round, tier.beside(rank, entry), tier.to),
            };
        }
        held
    }
}
