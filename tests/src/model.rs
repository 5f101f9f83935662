//! Every collective as a case that can be drawn, run and compared with a scalar model.

use std::ops::Range;

use fanfold::custom::{Custom, Cut, Expected, Goal, Operand, Span, Width};
use fanfold::{Communicator, DataMut, DataType, Element, ReduceOp, Reduction, Result, with_element};
use fanfold_core::reduce::reference;
use futures::future::BoxFuture;
use futures::{FutureExt, TryFutureExt};

use self::Form::*;
use crate::held::{Held, Memory, junk};
use crate::ranks::each;
use crate::values::{PERIOD, cycle, difference, draw};

macro_rules! forms {
    ($($name:ident)*) => {
        /// A method of `Communicator`, or one of two custom collectives.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[allow(missing_docs, reason = "they are named after the methods")]
        pub enum Form { $($name),* }

        /// Every form.
        pub const FORMS: &[Form] = &[$($name),*];
    };
}

forms! {
    Barrier AllReduce AllReduceInto Reduce ReduceInto Broadcast BroadcastInto BroadcastValue
    ReduceScatter ReduceScatterInPlace ReduceScatterV AllGather AllGatherInPlace AllGatherV AllGatherValue
    Gather GatherInPlace GatherV Scatter ScatterInPlace ScatterV AllToAll AllToAllV CustomShift CustomWindow
}

/// One call on every rank.
#[derive(Clone, Debug)]
pub struct Case {
    /// What is called.
    pub form: Form,
    /// The element type.
    pub dtype: DataType,
    /// The operator, if the form has one.
    pub op: ReduceOp,
    /// The root, if the form has one.
    pub root: usize,
    /// One for each rank. Forms with equal parts, or none, take the first.
    pub counts: Vec<usize>,
    /// The memory of the inputs and outputs, dealt out to the ranks in turn.
    pub memory: Vec<[Memory; 2]>,
    /// Whether even ranks scale their values, if the form can.
    pub scaled: bool,
}

/// One rank's side of a case.
pub struct Side<T> {
    /// What the call reads.
    pub input: Held<T>,
    /// What it writes, and reads too if it works in place.
    pub output: Held<T>,
    expected: [Vec<T>; 2],
    extras: Extras<T>,
}

struct Extras<T> {
    case: Case,
    factor: Option<T>,
    counts: Vec<usize>,
    custom: Option<Custom>,
}

/// A side's memory, borrowed for a call.
pub struct Arguments<'a, T> {
    input: Box<dyn DataMut<T> + 'a>,
    output: Box<dyn DataMut<T> + 'a>,
    extras: &'a Extras<T>,
}

impl Case {
    /// A sum of `f32` with the last rank as its root, and `count` elements for each rank.
    pub fn new(form: Form, world: usize, count: usize, memory: Memory) -> Self {
        let (counts, memory) = (vec![count; world], vec![[memory; 2]]);
        Self { form, dtype: DataType::F32, op: ReduceOp::Sum, root: world - 1, counts, memory, scaled: false }
    }

    /// Runs it with a thread for each rank, and compares every rank's memory with the model.
    pub fn check(&self, comms: &[Communicator]) {
        with_element!(self.dtype, T => self.check_as::<T>(comms));
    }

    fn check_as<T: Element>(&self, comms: &[Communicator]) {
        let mut sides = self.sides::<T>(comms);
        let mut arguments: Vec<_> = sides.iter_mut().map(Side::arguments).collect();
        let calls = arguments.iter_mut().zip(comms).map(|(arguments, comm)| arguments.call(comm));
        let outcomes = finish_on_threads(comms, calls.collect());
        assert!(outcomes.iter().all(Result::is_ok), "{self:?}: {outcomes:?}");
        drop(arguments);
        sides.iter().for_each(Side::assert_is_right);
    }

    /// Runs one rank's call on `f32`, and compares that rank's memory with the model.
    pub async fn check_rank(&self, comm: &Communicator) {
        let mut side = self.sides::<f32>(std::slice::from_ref(comm)).remove(0);
        assert_eq!(side.arguments().call(comm).await, Ok(()), "{self:?}");
        side.assert_is_right();
    }

    /// The side of each of these ranks, before the call.
    pub fn sides<T: Element>(&self, comms: &[Communicator]) -> Vec<Side<T>> {
        let world = comms[0].world_size();
        let patterns = draw::<T>(world, PERIOD);
        let can_scale = matches!(
            self.form,
            AllReduce | AllReduceInto | Reduce | ReduceInto | ReduceScatter | ReduceScatterInPlace
        );
        let factor =
            |rank: usize| (self.scaled && can_scale && rank.is_multiple_of(2)).then(|| patterns[rank][1]);
        let scaled = |rank: usize, position: usize| {
            let value = patterns[rank][position];
            factor(rank).map_or(value, |factor| reference::reduce(ReduceOp::Prod, &[value, factor]))
        };
        let reduced = |ranks: Range<usize>| -> Vec<T> {
            let column = |position| ranks.clone().map(|rank| scaled(rank, position)).collect::<Vec<_>>();
            (0..PERIOD).map(|position| reference::reduce(self.op, &column(position))).collect()
        };
        let all_reduced = reduced(0..world);
        let side = |comm: &Communicator| {
            let rank = comm.rank();
            let window = (self.form == CustomWindow).then(|| reduced(window(rank, world)));
            let [input, output, after] = self.model(rank, &patterns, window.as_ref().unwrap_or(&all_reduced));
            let memory = self.memory[rank % self.memory.len()];
            let counts = (0..world).map(|to| self.count(rank, to)).collect();
            Side {
                input: Held::new(memory[0], &input),
                output: Held::new(memory[1], &output),
                expected: [input, after],
                extras: Extras {
                    case: self.clone(),
                    factor: factor(rank),
                    counts,
                    custom: compose(self.form, comm),
                },
            }
        };
        comms.iter().map(side).collect()
    }

    /// The length of part `part` of the buffer of all parts on `rank`.
    fn count(&self, rank: usize, part: usize) -> usize {
        match self.form {
            ReduceScatterV | AllGatherV | GatherV | ScatterV | AllGatherValue => self.counts[part],
            AllToAllV => self.counts[(rank + part * part) % self.counts.len()],
            _ => self.counts[0],
        }
    }

    /// A rank's input, its output before the call, and its output afterwards.
    fn model<T: Element>(&self, rank: usize, patterns: &[Vec<T>], reduced: &[T]) -> [Vec<T>; 3] {
        let (world, root, count) = (patterns.len(), self.root, self.count(rank, rank));
        let start = |of, part| (0..part).map(|earlier| self.count(of, earlier)).sum::<usize>();
        let (own, total) = (start(rank, rank), start(rank, world));
        let values = |of: usize, len| cycle(&patterns[of], len);
        let own_part = |pattern: &[T], of| {
            let (before, after) = pattern.split_at(start(of, rank) % PERIOD);
            cycle(&[after, before].concat(), self.count(of, rank))
        };
        let joined = |part: &dyn Fn(usize) -> Vec<T>| (0..world).map(part).collect::<Vec<_>>().concat();
        let gathered = || joined(&|of| values(of, self.count(of, of)));
        let with_own_part = |all: &[T], part: Vec<T>| [&all[..own], &part, &all[own + count..]].concat();
        let at_root = |values: Vec<T>| if rank == root { values } else { Vec::new() };
        let apart = |input, after: Vec<T>| [input, junk(after.len()), after];
        let in_place = |before, after| [Vec::new(), before, after];
        let (mine, all_mine) = (|| values(rank, count), || values(rank, total));
        match self.form {
            Barrier | BroadcastValue | AllGatherValue => Default::default(),
            Reduce if rank != root => in_place(mine(), mine()),
            AllReduce | Reduce => in_place(mine(), cycle(reduced, count)),
            AllReduceInto | CustomWindow => apart(mine(), cycle(reduced, count)),
            ReduceInto => apart(mine(), at_root(cycle(reduced, count))),
            Broadcast => in_place(mine(), values(root, count)),
            BroadcastInto => apart(at_root(mine()), values(root, count)),
            ReduceScatter | ReduceScatterV => apart(all_mine(), own_part(reduced, rank)),
            ReduceScatterInPlace => in_place(all_mine(), with_own_part(&all_mine(), own_part(reduced, rank))),
            AllGather | AllGatherV => apart(mine(), gathered()),
            Gather | GatherV => apart(mine(), if rank == root { gathered() } else { Vec::new() }),
            AllGatherInPlace | GatherInPlace => {
                let before = with_own_part(&junk(total), mine());
                in_place(
                    before.clone(),
                    if self.form == GatherInPlace && rank != root { before } else { gathered() },
                )
            }
            Scatter | ScatterV => apart(at_root(all_mine()), own_part(&patterns[root], rank)),
            ScatterInPlace => {
                in_place(all_mine(), with_own_part(&all_mine(), own_part(&patterns[root], rank)))
            }
            AllToAll => apart(all_mine(), joined(&|of| own_part(&patterns[of], of))),
            AllToAllV => apart(all_mine(), [joined(&|of| own_part(&patterns[of], of)), junk(rank)].concat()),
            CustomShift => apart(mine(), values(shifted(rank, world), count)),
        }
    }

    fn value(&self, rank: usize) -> String {
        rank.to_string().repeat(self.count(rank, rank))
    }
}

fn finish_on_threads(comms: &[Communicator], calls: Vec<BoxFuture<'_, Result<()>>>) -> Vec<Result<()>> {
    let calls: Vec<_> = calls.into_iter().map(|call| std::sync::Mutex::new(Some(call))).collect();
    let take = |rank: usize| calls[rank].lock().unwrap().take().unwrap();
    each(comms.to_vec(), async |comm| take(comm.rank()).await)
}

/// The rank whose input [`CustomShift`] gives to `rank`.
fn shifted(rank: usize, world: usize) -> usize {
    (rank + world / 2) % world
}

/// The ranks whose inputs [`CustomWindow`] reduces for `rank`.
fn window(rank: usize, world: usize) -> Range<usize> {
    rank..world.min(rank + 3)
}

fn compose(form: Form, comm: &Communicator) -> Option<Custom> {
    let (world, input, output) = (comm.world_size(), Span::input(0), Span::output(0));
    let sources = |rank| match form {
        CustomShift => shifted(rank, world)..shifted(rank, world) + 1,
        _ => window(rank, world),
    };
    let goal = Goal::new(|rank, block| match form {
        CustomShift => Expected::Copy { rank: shifted(rank, world), block },
        _ => Expected::Reduced { ranks: sources(rank), block },
    });
    let composed = matches!(form, CustomShift | CustomWindow).then(|| {
        comm.compose(Cut::Even(1), &goal, |plan| {
            let rank = plan.rank();
            (0..world)
                .filter(|&to| to != rank && sources(to).contains(&rank))
                .for_each(|to| plan.send(0, to, input));
            let operand = |from| match from == rank {
                true => Operand::Local(input),
                false => Operand::Incoming { from, width: Width::Element },
            };
            match form {
                CustomShift if world == 1 => plan.copy(0, input, output),
                CustomShift => plan.receive(0, shifted(rank, world), output),
                _ => plan.reduce(0, sources(rank).map(operand), output),
            }
        })
    });
    composed.map(Result::unwrap)
}

impl<T: Element> Side<T> {
    /// Borrows its memory.
    pub fn arguments(&mut self) -> Arguments<'_, T> {
        Arguments { input: self.input.data(), output: self.output.data(), extras: &self.extras }
    }

    /// Panics unless its input is unchanged and its output is the model's.
    pub fn assert_is_right(&self) {
        for (held, expected) in [&self.input, &self.output].into_iter().zip(&self.expected) {
            assert_eq!(difference(held.values(), expected), None, "{:?}", self.extras.case);
        }
    }
}

impl<T: Element> Arguments<'_, T> {
    /// Makes the call. What it resolves to is compared with the model on the way.
    pub fn call<'a>(&'a mut self, comm: &'a Communicator) -> BoxFuture<'a, Result<()>> {
        let (input, output, Extras { case, factor, counts, custom }) =
            (&self.input, &mut self.output, self.extras);
        let (rank, ranks, root) = (comm.rank(), 0..comm.world_size(), case.root);
        let reduce = |call: Reduction<'a, T>| match *factor {
            Some(factor) => call.op(case.op).scale(factor).boxed(),
            None => call.op(case.op).boxed(),
        };
        match case.form {
            Barrier => comm.barrier().boxed(),
            AllReduce => reduce(comm.all_reduce(output)),
            AllReduceInto => reduce(comm.all_reduce_into(input, output)),
            Reduce => reduce(comm.reduce(output, root)),
            ReduceInto => reduce(comm.reduce_into(input, output, root)),
            Broadcast => comm.broadcast(output, root).boxed(),
            BroadcastInto => comm.broadcast_into(input, output, root).boxed(),
            ReduceScatter => reduce(comm.reduce_scatter(input, output)),
            ReduceScatterInPlace => reduce(comm.reduce_scatter_in_place(output)),
            ReduceScatterV => comm.reduce_scatter_v(input, output, counts, case.op).boxed(),
            AllGather => comm.all_gather(input, output).boxed(),
            AllGatherInPlace => comm.all_gather_in_place(output).boxed(),
            AllGatherV => comm.all_gather_v(input, output, counts).boxed(),
            Gather => comm.gather(input, output, root).boxed(),
            GatherInPlace => comm.gather_in_place(output, root).boxed(),
            GatherV => comm.gather_v(input, output, counts, root).boxed(),
            Scatter => comm.scatter(input, output, root).boxed(),
            ScatterInPlace => comm.scatter_in_place(output, root).boxed(),
            ScatterV => comm.scatter_v(input, output, counts, root).boxed(),
            AllToAll => comm.all_to_all(input, output).boxed(),
            CustomShift | CustomWindow => reduce(custom.as_ref().unwrap().run(comm, input, output)),
            AllToAllV => {
                let expected: Vec<_> = ranks.map(|from| case.count(from, rank)).collect();
                expecting(comm.all_to_all_v(input, counts, output), expected)
            }
            BroadcastValue => {
                let value = (rank == root).then(|| case.value(root));
                expecting(comm.broadcast_value(value.as_ref(), root), case.value(root))
            }
            AllGatherValue => {
                expecting(comm.all_gather_value(&case.value(rank)), ranks.map(|of| case.value(of)).collect())
            }
        }
    }
}

fn expecting<'a, V: PartialEq + Send + 'a>(
    call: fanfold::Steps<'a, V>,
    expected: V,
) -> BoxFuture<'a, Result<()>> {
    call.map_ok(move |got| assert!(got == expected, "the call resolved to the wrong value")).boxed()
}
