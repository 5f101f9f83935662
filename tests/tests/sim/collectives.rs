//! Every collective against the scalar reference.

use std::cell::Cell;
use std::time::Duration;

use fanfold::{Communicator, Element, ReduceOp, Result, bf16};
use fanfold_core::reduce::reference;
use fanfold_tests::values::operators;
use fanfold_transports::sim::Layout;
use fastrand::Rng;

use crate::draw::{self, assert_same, for_seeds};
use crate::world::World;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    AllReduce,
    Reduce,
    Broadcast,
    ReduceScatter,
    AllGather,
    Gather,
    Scatter,
    AllToAll,
}

pub const KINDS: [Kind; 8] = {
    use Kind::*;
    [AllReduce, Reduce, Broadcast, ReduceScatter, AllGather, Gather, Scatter, AllToAll]
};

/// One collective call of a whole world, and what it must give.
pub struct Case<T> {
    kind: Kind,
    op: ReduceOp,
    root: usize,
    in_place: bool,
    varied: bool,
    /// The length of each rank's part. In an all-to-all, rank N's are these rotated by N.
    counts: Vec<usize>,
    inputs: Vec<Vec<T>>,
    reduced: Vec<T>,
}

impl<T: Element> Case<T> {
    /// A call on about `elements` or fewer in all the ranks together.
    pub fn draw(random: &mut Rng, kind: Kind, world: usize, elements: usize) -> Self {
        let ops: Vec<_> = operators(T::TYPE).collect();
        let op = if random.bool() { ReduceOp::Sum } else { ops[random.usize(..ops.len())] };
        let is_whole = matches!(kind, Kind::AllReduce | Kind::Reduce | Kind::Broadcast);
        let most = elements / world / if is_whole { 1 } else { world };
        let count = if random.bool() { random.usize(..=most) } else { draw::up_to(random, most) };
        let varied = !is_whole && random.u8(..3) == 0;
        let counts: Vec<_> =
            (0..world).map(|_| if varied { draw::up_to(random, count) } else { count }).collect();
        let len = if is_whole { count } else { counts.iter().sum() };
        let inputs: Vec<Vec<T>> = (0..world).map(|_| draw::values(random, len)).collect();
        let reduces = matches!(kind, Kind::AllReduce | Kind::Reduce | Kind::ReduceScatter);
        let reduced = if reduces { reduced(op, &inputs) } else { Vec::new() };
        Self {
            kind,
            op,
            root: random.usize(..world),
            in_place: random.bool(),
            varied,
            counts,
            inputs,
            reduced,
        }
    }

    /// The same, of any kind.
    pub fn draw_any(random: &mut Rng, world: usize, elements: usize) -> Self {
        let kind = KINDS[random.usize(..KINDS.len())];
        Self::draw(random, kind, world, elements)
    }

    /// Makes the call, and checks its result if it has one.
    pub async fn run(&self, comm: &Communicator) -> Result<()> {
        let (rank, Self { kind, op, root, in_place, varied, .. }) = (comm.rank(), self);
        let (found, expected) = (self.call(comm).await?, self.expected(rank));
        if rank == *root || !matches!(kind, Kind::Reduce | Kind::Gather) {
            assert_same(
                &found,
                &expected,
                (kind, T::TYPE, op, ("rank", rank, "root", root), in_place, varied),
            );
        }
        Ok(())
    }

    async fn call(&self, comm: &Communicator) -> Result<Vec<T>> {
        let (rank, &Self { op, root, ref counts, .. }) = (comm.rank(), self);
        let (input, own) = (&self.inputs[rank], || part(&self.inputs[rank], counts, rank));
        let mut out = vec![T::zeroed(); self.expected(rank).len()];
        if self.varied {
            match self.kind {
                Kind::ReduceScatter => comm.reduce_scatter_v(input, &mut out, counts, op).await?,
                Kind::AllGather => comm.all_gather_v(own(), &mut out, counts).await?,
                Kind::Gather => comm.gather_v(own(), &mut out, counts, root).await?,
                Kind::Scatter => comm.scatter_v(input, &mut out, counts, root).await?,
                _ => {
                    let told = comm.all_to_all_v(input, &self.sent_by(rank), &mut out).await?;
                    assert!(told.into_iter().eq((0..counts.len()).map(|from| self.sent_by(from)[rank])));
                }
            }
        } else if self.in_place && self.kind != Kind::AllToAll {
            out.clone_from(input);
            match self.kind {
                Kind::AllReduce => comm.all_reduce(&mut out).op(op).await?,
                Kind::Reduce => comm.reduce(&mut out, root).op(op).await?,
                Kind::Broadcast => comm.broadcast(&mut out, root).await?,
                Kind::ReduceScatter => comm.reduce_scatter_in_place(&mut out).op(op).await?,
                Kind::AllGather => comm.all_gather_in_place(&mut out).await?,
                Kind::Gather => comm.gather_in_place(&mut out, root).await?,
                _ => comm.scatter_in_place(&mut out, root).await?,
            }
            if let Kind::ReduceScatter | Kind::Scatter = self.kind {
                out = part(&out, counts, rank).to_vec();
            }
        } else {
            match self.kind {
                Kind::AllReduce => comm.all_reduce_into(input, &mut out).op(op).await?,
                Kind::Reduce => comm.reduce_into(input, &mut out, root).op(op).await?,
                Kind::Broadcast => comm.broadcast_into(input, &mut out, root).await?,
                Kind::ReduceScatter => comm.reduce_scatter(input, &mut out).op(op).await?,
                Kind::AllGather => comm.all_gather(own(), &mut out).await?,
                Kind::Gather => comm.gather(own(), &mut out, root).await?,
                Kind::Scatter => comm.scatter(input, &mut out, root).await?,
                Kind::AllToAll => comm.all_to_all(input, &mut out).await?,
            }
        }
        Ok(out)
    }

    fn expected(&self, rank: usize) -> Vec<T> {
        let (inputs, counts) = (self.inputs.iter().enumerate(), &self.counts);
        let parts: Vec<&[T]> = match self.kind {
            Kind::AllReduce | Kind::Reduce => vec![&self.reduced],
            Kind::Broadcast => vec![&self.inputs[self.root]],
            Kind::ReduceScatter => vec![part(&self.reduced, counts, rank)],
            Kind::Scatter => vec![part(&self.inputs[self.root], counts, rank)],
            Kind::AllGather | Kind::Gather => inputs.map(|(from, all)| part(all, counts, from)).collect(),
            Kind::AllToAll => inputs.map(|(from, all)| part(all, &self.sent_by(from), rank)).collect(),
        };
        parts.concat()
    }

    fn sent_by(&self, rank: usize) -> Vec<usize> {
        [&self.counts[rank..], &self.counts[..rank]].concat()
    }
}

fn part<'a, T>(all: &'a [T], counts: &[usize], rank: usize) -> &'a [T] {
    &all[counts[..rank].iter().sum()..][..counts[rank]]
}

fn reduced<T: Element>(op: ReduceOp, inputs: &[Vec<T>]) -> Vec<T> {
    let mut column = Vec::new();
    let reduce = |index| {
        column.clear();
        column.extend(inputs.iter().map(|input: &Vec<T>| input[index]));
        reference::reduce(op, &column)
    };
    (0..inputs[0].len()).map(reduce).collect()
}

/// Runs a call of each of `kinds`: in one lane and in turn, or in a lane each and all at once.
/// Returns how often a link had no room.
fn check<T: Element>(random: &mut Rng, layout: Layout, kinds: &[Kind], elements: usize) -> u64 {
    let size = layout.hosts.len();
    let cases: Vec<_> = kinds.iter().map(|&kind| Case::<T>::draw(random, kind, size, elements)).collect();
    let lateness: Vec<_> = (0..size).map(|_| draw::delay(random, Duration::from_millis(30))).collect();
    let at_once = random.bool();
    World::run(layout, async |world| {
        let program = async |comm: &Communicator| {
            world.network.sleep(lateness[comm.rank()]).await;
            if at_once {
                let mut calls: Vec<_> = (0..)
                    .zip(&cases)
                    .map(async |(lane, case)| case.run(&comm.lane(lane)).await.unwrap())
                    .collect();
                calls.rotate_left(comm.rank() % cases.len());
                futures::future::join_all(calls).await;
            } else {
                for case in &cases {
                    case.run(comm).await.unwrap();
                }
            }
            comm.close().await.unwrap();
        };
        world.each(program).await;
        world.network.refusals()
    })
}

/// As [`check`], on a random layout and a type of each size: one of them has wider partial sums.
fn check_any(random: &mut Rng, world: usize, kinds: &[Kind], elements: usize) -> u64 {
    let layout = draw::layout(random, world);
    let check = [check::<u8>, check::<bf16>, check::<f32>, check::<i64>][random.usize(..4)];
    check(random, layout, kinds, elements)
}

#[test]
fn small_worlds_match_the_reference() {
    for_seeds(0..40, |random| {
        let world = random.usize(1..=12);
        check_any(random, world, &KINDS, 30_000);
    });
}

#[test]
fn large_worlds_match_the_reference() {
    for_seeds(0..5, |random| {
        let world = random.usize(13..=70);
        check_any(random, world, &KINDS, 50_000);
    });
}

#[test]
fn large_calls_match_the_reference_on_full_links() {
    for_seeds(0..1, |random| {
        let mut refusals = 0;
        for kind in KINDS {
            let world = random.usize(2..=10);
            let mut layout = draw::layout(random, world);
            for path in [&mut layout.inside, &mut layout.between] {
                (path.room_bytes, path.packet_bytes) = (random.usize(10_000..40_000), 16 << 10);
            }
            refusals += check::<i64>(random, layout, &[kind; 3], 2_000_000);
        }
        assert!(refusals > 0, "no link was ever full");
    });
}

#[test]
fn values_are_broadcast_and_gathered() {
    for_seeds(0..8, |random| {
        let size = random.usize(1..=20);
        let words: Vec<_> =
            (0..size).map(|rank| rank.to_string().repeat(draw::up_to(random, 3000))).collect();
        let root = random.usize(..size);
        World::run(draw::layout(random, size), async |world| {
            let program = async |comm: &Communicator| {
                let own = &words[comm.rank()];
                assert_eq!(comm.broadcast_value(Some(own), root).await.unwrap(), words[root]);
                assert_eq!(comm.all_gather_value(own).await.unwrap(), words);
            };
            world.each(program).await;
        });
    });
}

/// Every rank enters the barrier at a time of its own, and then reduces.
fn check_barrier_and_sum(random: &mut Rng, layout: Layout) {
    let size = layout.hosts.len();
    let lateness: Vec<_> = (0..size).map(|_| draw::delay(random, Duration::from_millis(50))).collect();
    let inputs: Vec<Vec<f32>> = (0..size).map(|_| draw::values(random, 100)).collect();
    let (sum, entered) = (reduced(ReduceOp::Sum, &inputs), Cell::new(0));
    World::run(layout, async |world| {
        let program = async |comm: &Communicator| {
            world.network.sleep(lateness[comm.rank()]).await;
            entered.set(entered.get() + 1);
            comm.barrier().await.unwrap();
            assert_eq!(entered.get(), size, "rank {} left the barrier early", comm.rank());
            let mut data = inputs[comm.rank()].clone();
            comm.all_reduce(&mut data).await.unwrap();
            assert_same(&data, &sum, comm.rank());
        };
        world.each(program).await;
    });
}

#[test]
fn no_rank_leaves_a_barrier_before_the_last_enters() {
    for_seeds(0..10, |random| {
        let world = random.usize(1..=70);
        let layout = draw::layout(random, world);
        check_barrier_and_sum(random, layout);
    });
}

#[test]
fn a_world_of_1024_passes_a_barrier_and_reduces() {
    check_barrier_and_sum(&mut Rng::with_seed(0), Layout::new((0..1024).map(|rank| rank / 8).collect()));
}
