//! Assembles a plan, and adds the signals that its rules call for.

use std::collections::BTreeSet;
use std::ops::Range;

use super::butterfly::Butterfly;
use super::topology::GROUP;
use super::{Action, Cut, Operand, Place, Plan, Register, Span, Stage, neighbours};
use crate::Width;

/// Builds one rank's [`Plan`].
///
/// Rounds may be filled in any order. Within one, the sends run first and so see only what earlier
/// rounds wrote; otherwise stages run in the order they were added. Nothing is validated here:
/// that is the job of [`check`](super::check()).
///
/// ```
/// use fanfold_core::plan::{Cut, Expected, Goal, PlanBuilder, Span, check};
///
/// let world = 12;
/// let previous = |rank| (rank + world - 1) % world;
/// let plans: Vec<_> = (0..world)
///     .map(|rank| {
///         let mut plan = PlanBuilder::new(rank, world, Cut::Even(1));
///         plan.send(0, (rank + 1) % world, Span::input(0));
///         plan.receive(0, previous(rank), Span::output(0));
///         plan.finish()
///     })
///     .collect();
/// let goal = Goal::new(|rank, block| Expected::Copy { rank: previous(rank), block });
/// check(&plans, &goal.in_place(true)).unwrap();
/// ```
#[derive(Clone, Debug)]
pub struct PlanBuilder {
    rank: usize,
    world: usize,
    plan: Plan,
    /// Rounds and peers for which any message will do, so a signal is added only if there is none.
    signals_to: BTreeSet<(usize, usize)>,
    signals_from: BTreeSet<(usize, usize)>,
}

impl PlanBuilder {
    /// An empty plan for `rank`.
    pub fn new(rank: usize, world: usize, cut: Cut) -> Self {
        let plan = Plan { cut, stages: Vec::new(), scratch: Vec::new() };
        Self { rank, world, plan, signals_to: BTreeSet::new(), signals_from: BTreeSet::new() }
    }

    /// The rank whose plan this is.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks.
    pub fn world(&self) -> usize {
        self.world
    }

    /// A new register for the blocks with these numbers.
    pub fn scratch(&mut self, blocks: Range<usize>, width: Width) -> Span {
        let span = Span::new(Place::Scratch(self.plan.scratch.len()), blocks);
        self.plan.scratch.push(Register { first: span.first, blocks: span.blocks, width });
        span
    }

    /// Sends `span` to a rank, which must take it in the same round.
    pub fn send(&mut self, round: usize, to: usize, span: Span) {
        self.push(round, Action::Send { to, span });
    }

    /// Stores what a rank sent in this round.
    pub fn receive(&mut self, round: usize, from: usize, span: Span) {
        self.push(round, Action::Receive { from, span });
    }

    /// Copies local blocks.
    pub fn copy(&mut self, round: usize, from: Span, into: Span) {
        self.push(round, Action::Copy { from, into });
    }

    /// Combines operands, as [`Action::Reduce`] describes.
    pub fn reduce(&mut self, round: usize, operands: impl IntoIterator<Item = Operand>, into: Span) {
        self.push(round, Action::Reduce { operands: operands.into_iter().collect(), into });
    }

    /// The plan, with the signals by which every rank learns that all the others made the same call.
    pub fn finish(mut self) -> Plan {
        // A smaller world is all neighbours, so their signals suffice.
        if self.world > GROUP && self.rank < self.world {
            Butterfly::new(self.world).barrier(&mut self);
        }
        self.finish_synchronized()
    }

    /// As [`Self::finish`], for stages that already make every rank depend on all the others.
    pub(super) fn finish_synchronized(mut self) -> Plan {
        let (mut sent, mut taken) = (BTreeSet::new(), BTreeSet::new());
        for Stage { round, action } in &self.plan.stages {
            sent.extend(action.destination().map(|to| (*round, to)));
            taken.extend(action.sources().map(|from| (*round, from)));
        }
        for &(round, to) in &(&self.signals_to - &sent) {
            self.send(round, to, Span::SIGNAL);
        }
        for &(round, from) in &(&self.signals_from - &taken) {
            self.receive(round, from, Span::SIGNAL);
        }

        let sent: BTreeSet<_> = sent.union(&self.signals_to).map(|&(_, peer)| peer).collect();
        let taken: BTreeSet<_> = taken.union(&self.signals_from).map(|&(_, peer)| peer).collect();
        let mut peers = &sent | &taken;
        peers.extend(neighbours(self.rank, self.world));
        let last = self.plan.stages.iter().map(|stage| stage.round).max().unwrap_or(0);
        for &to in peers.difference(&sent) {
            self.send(0, to, Span::SIGNAL);
        }
        for &from in peers.difference(&taken) {
            self.receive(last, from, Span::SIGNAL);
        }
        self.plan.stages.sort_by_key(Stage::order);
        self.plan
    }

    /// Makes sure that `to` hears from `from` in this round. This rank is one of the two.
    pub(super) fn signal(&mut self, round: usize, from: usize, to: usize) {
        if from == self.rank {
            self.signals_to.insert((round, to));
        } else {
            self.signals_from.insert((round, from));
        }
    }

    /// Moves `span` from one rank to another. This rank is one of the two.
    pub(super) fn transfer(&mut self, round: usize, from: usize, to: usize, span: Span) {
        if from == self.rank { self.send(round, to, span) } else { self.receive(round, from, span) }
    }

    /// The operand that `from` contributes, when every rank holds its own in `span`.
    pub(super) fn operand(&self, from: usize, span: Span) -> Operand {
        let width = self.plan.width(span.place);
        if from == self.rank { Operand::Local(span) } else { Operand::Incoming { from, width } }
    }

    fn push(&mut self, round: usize, action: Action) {
        self.plan.stages.push(Stage { round, action });
    }
}
