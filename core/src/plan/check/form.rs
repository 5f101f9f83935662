//! The rules that each plan must keep by itself. The later passes rely on them to index safely.

use std::collections::BTreeSet;

use super::{Expected, Flaw, Goal, require};
use crate::MAX_WORLD;
use crate::plan::{Action, Cut, MAX_OPERANDS, Place, Plan, Span, Stage, neighbours};

/// Enough for a chain through the largest world and back.
const MAX_ROUNDS: usize = 2 * MAX_WORLD;
/// With more, not even one 8-byte element of each block fits in a call's 16 MiB of scratch.
const MAX_SCRATCH_BLOCKS: usize = 1 << 21;

pub(super) fn check(plans: &[Plan], goal: &Goal<'_>) -> Result<(), Flaw> {
    let world = plans.len();
    if !(1..=MAX_WORLD).contains(&world) {
        return Err(Flaw::in_plan(
            0,
            format!("there are {world} plans, but a world has 1 to {MAX_WORLD} ranks"),
        ));
    }
    for (rank, plan) in plans.iter().enumerate() {
        let form = Form { rank, world, plan, goal };
        form.layout(plans[0].cut).map_err(|problem| Flaw::in_plan(rank, problem))?;
        for index in 0..plan.stages.len() {
            form.stage(index).map_err(|problem| Flaw::in_stage(rank, index, problem))?;
        }
        form.peers().map_err(|problem| Flaw::in_plan(rank, problem))?;
    }
    Ok(())
}

struct Form<'a> {
    rank: usize,
    world: usize,
    plan: &'a Plan,
    goal: &'a Goal<'a>,
}

impl Form<'_> {
    fn layout(&self, first_cut: Cut) -> Result<(), String> {
        let cut = self.plan.cut;
        let blocks = cut.blocks(self.world);
        require!(cut == first_cut, "its cut is {cut:?}, but rank 0's is {first_cut:?}");
        require!((1..=MAX_WORLD).contains(&blocks), "it has {blocks} blocks, but a cut has 1 to {MAX_WORLD}");
        require!(cut == Cut::Parts || !self.goal.variable, "parts of any lengths need Cut::Parts");
        let mut total = 0;
        for (index, register) in self.plan.scratch.iter().enumerate() {
            let held = register.first..register.first.saturating_add(register.blocks);
            require!(
                held.end <= blocks,
                "register {index} holds blocks {held:?}, but there are only {blocks}"
            );
            require!(
                !self.goal.variable || held == (self.rank..self.rank + 1),
                "register {index} holds blocks {held:?}, but with parts of any lengths it may hold only the rank's own"
            );
            total += held.len();
        }
        require!(
            total <= MAX_SCRATCH_BLOCKS,
            "it has {total} blocks of scratch, more than {MAX_SCRATCH_BLOCKS}"
        );
        Ok(())
    }

    fn stage(&self, index: usize) -> Result<(), String> {
        let stage @ Stage { round, action } = &self.plan.stages[index];
        require!(*round < MAX_ROUNDS, "it is in round {round}, but a plan has at most {MAX_ROUNDS} rounds");
        require!(
            index == 0 || self.plan.stages[index - 1].order() <= stage.order(),
            "it is out of order: stages are sorted by round, with each round's sends first"
        );
        if let Action::Reduce { operands, .. } = action {
            let count = operands.len();
            require!((1..=MAX_OPERANDS).contains(&count), "it has {count} operands, not 1 to {MAX_OPERANDS}");
        }
        for peer in action.sources().chain(action.destination()) {
            require!(peer < self.world, "rank {peer} is outside a world of {}", self.world);
            require!(peer != self.rank, "it deals with its own rank: use a copy or a local operand");
            let taken = action.sources().filter(|&from| from == peer).count();
            require!(taken <= 1, "it takes data from rank {peer} more than once");
        }
        action.reads().chain(action.writes()).try_for_each(|span| self.span(span))?;

        let Some(into) = action.writes() else { return Ok(()) };
        require!(into.place != Place::Input, "it writes to the input");
        for from in action.reads() {
            require!(from.blocks == into.blocks, "it makes {} blocks out of {}", into.blocks, from.blocks);
            require!(
                from.first == into.first || !from.overlaps(into, self.goal.in_place),
                "it reads blocks {:?} and writes blocks {:?} of the same memory",
                from.range(),
                into.range()
            );
        }
        if let Action::Copy { from, into } = action {
            let (from, into) = (self.plan.width(from.place), self.plan.width(into.place));
            require!(from == into, "it copies from width {from:?} to width {into:?}");
        }
        Ok(())
    }

    fn span(&self, span: Span) -> Result<(), String> {
        let (place, blocks) = (span.place, span.range());
        let bounds = match place {
            Place::Input | Place::Output => 0..self.plan.cut.blocks(self.world),
            Place::Scratch(index) => {
                let register =
                    self.plan.scratch.get(index).ok_or_else(|| format!("there is no register {index}"))?;
                register.first..register.first + register.blocks
            }
        };
        require!(
            bounds.start <= blocks.start && blocks.end <= bounds.end,
            "blocks {blocks:?} are outside {place:?}, which has blocks {bounds:?}"
        );
        require!(span.blocks > 0 || span == Span::SIGNAL, "it has an empty span other than Span::SIGNAL");
        require!(span.blocks <= 1 || !self.goal.variable, "with parts of any lengths, a span is one block");
        for block in blocks {
            let exists = match place {
                Place::Input => (self.goal.input)(self.rank, block),
                Place::Output => (self.goal.output)(self.rank, block) != Expected::Nothing,
                Place::Scratch(_) => true,
            };
            require!(exists, "it touches block {block} of {place:?}, which the goal does not give this rank");
        }
        Ok(())
    }

    fn peers(&self) -> Result<(), String> {
        let actions = || self.plan.stages.iter().map(|stage| &stage.action);
        let sent: BTreeSet<_> = actions().filter_map(Action::destination).collect();
        let taken: BTreeSet<_> = actions().flat_map(Action::sources).collect();
        let advice =
            "a rank both sends to and receives from each neighbour, and each other rank it deals with";
        for peer in neighbours(self.rank, self.world).chain(sent.symmetric_difference(&taken).copied()) {
            require!(sent.contains(&peer), "it never sends to rank {peer}: {advice}");
            require!(taken.contains(&peer), "it never receives from rank {peer}: {advice}");
        }
        Ok(())
    }
}
