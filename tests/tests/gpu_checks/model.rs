//! What each call on a stream must leave in its buffers.

use fanfold::{DeviceBuffer, StreamCommunicator};
use fanfold_core::reduce::reference;
use fanfold_core::{Element, ReduceOp};
use fanfold_tests::values::{assert_same, from_bits};

use self::Form::*;
use super::streams::Rank;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Form {
    AllReduce,
    AllReduceInto,
    Reduce,
    ReduceInto,
    Broadcast,
    BroadcastInto,
    ReduceScatter,
    ReduceScatterInPlace,
    AllGather,
    AllGatherInPlace,
    Gather,
    Scatter,
    AllToAll,
    Barrier,
}

#[rustfmt::skip]
pub const FORMS: [Form; 14] = [
    AllReduce, AllReduceInto, Reduce, ReduceInto, Broadcast, BroadcastInto, ReduceScatter, ReduceScatterInPlace,
    AllGather, AllGatherInPlace, Gather, Scatter, AllToAll, Barrier,
];

/// A call whose root is the last rank. Each rank's ranges start `skew` times its rank into their buffers.
#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub form: Form,
    pub op: ReduceOp,
    pub count: usize,
    pub skew: usize,
}

impl Case {
    pub fn sum(form: Form, count: usize) -> Self {
        Self { form, op: ReduceOp::Sum, count, skew: 0 }
    }

    /// The lengths of a rank's two ranges.
    fn lens(&self, rank: usize, world: usize) -> [usize; 2] {
        let at_root = usize::from(rank == world - 1);
        let parts = match self.form {
            AllReduce | Reduce | Broadcast | Barrier => [1, 0],
            AllReduceInto => [1, 1],
            ReduceInto => [1, at_root],
            BroadcastInto => [at_root, 1],
            ReduceScatter => [world, 1],
            ReduceScatterInPlace | AllGatherInPlace => [world, 0],
            AllGather => [1, world],
            Gather => [1, world * at_root],
            Scatter => [world * at_root, 1],
            AllToAll => [world, world],
        };
        parts.map(|parts| parts * self.count)
    }

    /// Which range is written, from where, and with what.
    fn model<T: Element>(&self, rank: usize, values: &[Vec<T>]) -> (usize, usize, Vec<T>) {
        let (count, root) = (self.count, values.len() - 1);
        let part = |of: usize, part: usize| values[of][part * count..][..count].to_vec();
        let from_each = |which: &dyn Fn(usize) -> usize| {
            (0..=root).map(|of| part(of, which(of))).collect::<Vec<_>>().concat()
        };
        let reduced = |part: usize| {
            let mut column = vec![T::zeroed(); values.len()];
            let reduce = |position: usize| {
                column.iter_mut().zip(values).for_each(|(value, own)| *value = own[position]);
                reference::reduce(self.op, &column)
            };
            (part * count..(part + 1) * count).map(reduce).collect()
        };
        match self.form {
            Reduce | ReduceInto | Gather if rank != root => (0, 0, Vec::new()),
            Barrier => (0, 0, Vec::new()),
            AllReduce | Reduce => (0, 0, reduced(0)),
            AllReduceInto | ReduceInto => (1, 0, reduced(0)),
            Broadcast => (0, 0, part(root, 0)),
            BroadcastInto => (1, 0, part(root, 0)),
            ReduceScatter => (1, 0, reduced(rank)),
            ReduceScatterInPlace => (0, rank * count, reduced(rank)),
            AllGather | Gather => (1, 0, from_each(&|_| 0)),
            AllGatherInPlace => (0, 0, from_each(&|of| of)),
            Scatter => (1, 0, part(root, rank)),
            AllToAll => (1, 0, from_each(&|_| rank)),
        }
    }

    fn enqueue<T: Element>(&self, ordered: &StreamCommunicator, [x, y]: &mut [DeviceBuffer<T>; 2]) {
        let (rank, world, op) = (ordered.rank(), ordered.world_size(), self.op);
        let ([first, second], start, root) = (self.lens(rank, world), rank * self.skew, world - 1);
        let (x, y) = (
            &mut x.range_mut(start..start + first).unwrap(),
            &mut y.range_mut(start..start + second).unwrap(),
        );
        match self.form {
            AllReduce => ordered.all_reduce(x, op),
            AllReduceInto => ordered.all_reduce_into(x, y, op),
            Reduce => ordered.reduce(x, root, op),
            ReduceInto => ordered.reduce_into(x, y, root, op),
            Broadcast => ordered.broadcast(x, root),
            BroadcastInto => ordered.broadcast_into(x, y, root),
            ReduceScatter => ordered.reduce_scatter(x, y, op),
            ReduceScatterInPlace => ordered.reduce_scatter_in_place(x, op),
            AllGather => ordered.all_gather(x, y),
            AllGatherInPlace => ordered.all_gather_in_place(x),
            Gather => ordered.gather(x, y, root),
            Scatter => ordered.scatter(x, y, root),
            AllToAll => ordered.all_to_all(x, y),
            Barrier => ordered.barrier(),
        }
        .unwrap();
    }
}

/// Enqueues all `cases` on each of `ranks` in turn, so that the first runs far ahead, and then checks
/// every element of every buffer. `values` are those of the whole world.
pub fn check<T: Element>(ranks: &[Rank], cases: &[Case], values: &[Vec<T>]) {
    let guards = |count| vec![from_bits::<T>(0x3a3a_3a3a_3a3a_3a3a); count];
    let initial = |rank: usize, case: &Case| {
        let ([first, second], before) = (case.lens(rank, values.len()), guards(rank * case.skew));
        [[&before, &values[rank][..first], &guards(17)].concat(), guards(before.len() + second + 17)]
    };
    let upload = |rank: &Rank| -> Vec<_> {
        cases
            .iter()
            .map(|case| initial(rank.ordered.rank(), case).map(|values| rank.buffer(&values)))
            .collect()
    };
    let mut buffers: Vec<_> = ranks.iter().map(upload).collect();
    for (rank, buffers) in ranks.iter().zip(&mut buffers) {
        cases.iter().zip(buffers).for_each(|(case, buffers)| case.enqueue(&rank.ordered, buffers));
    }
    for (rank, buffers) in ranks.iter().zip(&buffers) {
        rank.outcome().unwrap();
        for (case, buffers) in cases.iter().zip(buffers) {
            let rank = rank.ordered.rank();
            println!("rank {rank}, {}, {case:?}", T::TYPE);
            let (mut expected, (side, start, written)) = (initial(rank, case), case.model(rank, values));
            expected[side][rank * case.skew + start..][..written.len()].copy_from_slice(&written);
            buffers
                .iter()
                .zip(expected)
                .for_each(|(got, expected)| assert_same(&got.to_vec().unwrap(), &expected));
        }
    }
}
