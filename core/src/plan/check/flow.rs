//! Runs the plans on symbols, round by round, and compares the outputs with the goal.

use std::collections::VecDeque;
use std::fmt;
use std::rc::Rc;

use arrayvec::ArrayVec;
use rustc_hash::FxHashMap;

use super::{Expected, Flaw, Goal, require};
use crate::Width;
use crate::plan::{Action, Cut, MAX_OPERANDS, Operand, Place, Plan, Span};

/// One block of the inputs of ranks `first..end`, combined as the promised tree.
#[derive(Clone, Copy, PartialEq)]
struct Value {
    first: usize,
    end: usize,
    block: usize,
    state: State,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Input,
    Unfinished,
    Finished,
}

impl Value {
    fn input(rank: usize, block: usize) -> Self {
        Self { first: rank, end: rank.wrapping_add(1), block, state: State::Input }
    }

    fn expected(expected: Expected) -> Option<Self> {
        match expected {
            Expected::Nothing => None,
            Expected::Copy { rank, block } => Some(Self::input(rank, block)),
            Expected::Reduced { ranks, block } => {
                Some(Self { first: ranks.start, end: ranks.end, block, state: State::Finished })
            }
        }
    }

    /// Whether it meets `goal`. A reduction over one rank is that rank's input.
    fn meets(self, goal: Self) -> bool {
        self == goal || self.state == State::Input && goal == Self { state: State::Finished, ..self }
    }

    /// Combines `operands` as a stage does.
    fn tree(operands: &[Self]) -> Result<Self, String> {
        if let [value] = operands {
            require!(value.state != State::Finished, "it combines {value}, which was already rounded");
            return Ok(*value);
        }
        let (left, right) = operands.split_at(operands.len().next_power_of_two() / 2);
        let (left, right) = (Self::tree(left)?, Self::tree(right)?);
        let ranks = left.end - left.first;
        let siblings = left.end == right.first && ranks.is_power_of_two() && right.end - right.first <= ranks;
        require!(left.block == right.block, "it combines different blocks: {left} and {right}");
        require!(siblings, "it combines {left} with {right}, which is not the promised order");
        Ok(Self { end: right.end, state: State::Unfinished, ..left })
    }
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { first, end, block, state } = self;
        match state {
            State::Input => write!(f, "block {block} of rank {first}"),
            State::Unfinished => write!(f, "the partial result for block {block} of ranks {first}..{end}"),
            State::Finished => write!(f, "the result for block {block} of ranks {first}..{end}"),
        }
    }
}

struct Message {
    stage: usize,
    width: Width,
    values: Vec<Value>,
    heard: Rc<[u64]>,
}

/// The messages from one rank to another.
#[derive(Default)]
struct Link {
    waiting: VecDeque<Message>,
    /// How many the sender's plan has in all.
    total: usize,
}

struct Memory {
    output: Vec<Option<Value>>,
    scratch: Vec<Vec<Option<Value>>>,
    /// A bit for each rank that this one knows to have begun.
    heard: Rc<[u64]>,
}

struct Run<'a> {
    plans: &'a [Plan],
    goal: &'a Goal<'a>,
    ranks: Vec<Memory>,
    links: FxHashMap<(usize, usize), Link>,
}

pub(super) fn check(plans: &[Plan], goal: &Goal<'_>) -> Result<(), Flaw> {
    let world = plans.len();
    let mut run = Run { plans, goal, ranks: Vec::new(), links: FxHashMap::default() };
    let mut order = Vec::new();
    for (rank, plan) in plans.iter().enumerate() {
        run.ranks.push(Memory {
            output: vec![None; plan.cut.blocks(world)],
            scratch: plan.scratch.iter().map(|register| vec![None; register.blocks]).collect(),
            heard: (0..world.div_ceil(64)).map(|word| u64::from(word == rank / 64) << (rank % 64)).collect(),
        });
        for (index, stage) in plan.stages.iter().enumerate() {
            order.push((stage.order(), rank, index));
            if let Some(to) = stage.action.destination() {
                run.links.entry((rank, to)).or_default().total += 1;
            }
        }
    }
    order.sort_unstable();
    for (_, rank, index) in order {
        run.stage(rank, index).map_err(|problem| Flaw::in_stage(rank, index, problem))?;
    }
    let lost =
        run.links.iter().filter_map(|(&(from, to), link)| Some((from, link.waiting.front()?.stage, to)));
    if let Some((from, stage, to)) = lost.min() {
        return Err(Flaw::in_stage(from, stage, format!("rank {to} never receives what it sends")));
    }
    (0..world).try_for_each(|rank| run.outcome(rank).map_err(|problem| Flaw::in_plan(rank, problem)))
}

impl Run<'_> {
    fn stage(&mut self, rank: usize, index: usize) -> Result<(), String> {
        let plan = &self.plans[rank];
        let round = plan.stages[index].round;
        match plan.stages[index].action {
            Action::Send { to, span } => {
                let (values, heard) = (self.read(rank, span)?, self.ranks[rank].heard.clone());
                let message = Message { stage: index, width: plan.width(span.place), values, heard };
                self.links.entry((rank, to)).or_default().waiting.push_back(message);
                Ok(())
            }
            Action::Receive { from, span } => {
                let values = self.take(rank, from, round, plan.width(span.place), span.blocks)?;
                self.write(rank, span, values)
            }
            Action::Copy { from, into } => self.write(rank, into, self.read(rank, from)?),
            Action::Reduce { ref operands, into } => {
                let fetch = |operand: &Operand| match *operand {
                    Operand::Local(span) => self.read(rank, span),
                    Operand::Incoming { from, width } => self.take(rank, from, round, width, into.blocks),
                };
                let operands: Vec<_> = operands.iter().map(fetch).collect::<Result<_, _>>()?;
                let finishes = plan.width(into.place) == Width::Element;
                let state = if finishes { State::Finished } else { State::Unfinished };
                let combine = |offset: usize| {
                    let column: ArrayVec<_, MAX_OPERANDS> =
                        operands.iter().map(|values| values[offset]).collect();
                    Ok(Value { state, ..Value::tree(&column)? })
                };
                self.write(rank, into, (0..into.blocks).map(combine).collect::<Result<_, String>>()?)
            }
        }
    }

    fn take(
        &mut self,
        rank: usize,
        from: usize,
        round: usize,
        width: Width,
        blocks: usize,
    ) -> Result<Vec<Value>, String> {
        let link = self.links.entry((from, rank)).or_default();
        let Message { stage, width: sent_width, values, heard } =
            link.waiting.pop_front().ok_or_else(|| {
                format!("it waits in round {round} for a message that rank {from} has not sent by then")
            })?;
        let sent_round = self.plans[from].stages[stage].round;
        require!(
            sent_round == round || link.total == 1 && values.is_empty(),
            "it receives in round {round} what stage {stage} of rank {from} sent in round {sent_round}"
        );
        require!(
            (values.len(), sent_width) == (blocks, width),
            "it expects {blocks} blocks of width {width:?}, but stage {stage} of rank {from} sends {} of width {sent_width:?}",
            values.len()
        );
        Rc::make_mut(&mut self.ranks[rank].heard).iter_mut().zip(&*heard).for_each(|(own, new)| *own |= new);
        Ok(values)
    }

    fn read(&self, rank: usize, span: Span) -> Result<Vec<Value>, String> {
        let (memory, place) = (&self.ranks[rank], span.place);
        let read = |block: usize| {
            let value = match place {
                Place::Input => {
                    let input = Value::input(rank, block);
                    let intact =
                        !self.goal.in_place || memory.output[block].is_none_or(|value| value == input);
                    require!(
                        intact,
                        "it reads block {block} of Input, which a call in place has overwritten"
                    );
                    Some(input)
                }
                Place::Output => memory.output[block],
                Place::Scratch(index) => memory.scratch[index][block - self.plans[rank].scratch[index].first],
            };
            value.ok_or_else(|| format!("it reads block {block} of {place:?}, which nothing has written"))
        };
        span.range().map(read).collect()
    }

    fn write(&mut self, rank: usize, span: Span, values: Vec<Value>) -> Result<(), String> {
        let (plan, memory) = (&self.plans[rank], &mut self.ranks[rank]);
        for (block, value) in span.range().zip(values) {
            let arrived = || {
                span.place == Place::Output && Value::expected((self.goal.output)(rank, block)) == Some(value)
            };
            require!(
                value.block == block || plan.cut == Cut::Parts && (!self.goal.variable || arrived()),
                "it stores {value} in block {block}, which may differ in length"
            );
            match span.place {
                Place::Scratch(index) => {
                    memory.scratch[index][block - plan.scratch[index].first] = Some(value)
                }
                Place::Input | Place::Output => memory.output[block] = Some(value),
            }
        }
        Ok(())
    }

    fn outcome(&self, rank: usize) -> Result<(), String> {
        let Memory { output, heard, .. } = &self.ranks[rank];
        for (block, held) in output.iter().enumerate() {
            let Some(goal) = Value::expected((self.goal.output)(rank, block)) else { continue };
            let held =
                held.ok_or_else(|| format!("output block {block} should hold {goal}, but is never written"))?;
            require!(held.meets(goal), "output block {block} should hold {goal}, but holds {held}");
        }
        for other in 0..self.plans.len() {
            let known = heard[other / 64] >> (other % 64) & 1 == 1;
            require!(known, "it can finish before rank {other} has begun, and so miss a mismatched call");
        }
        Ok(())
    }
}
