//! Collectives on the caller's stream, against a model. One thread enqueues for all ranks.

use std::time::Duration;

use fanfold::{Communicator, DeviceBuffer, Error, Gpu, StreamCommunicator};
use fanfold_core::reduce::reference;
use fanfold_core::{DataType, Element, ReduceOp, bf16, with_element};
use fanfold_gpu::{Device, Priority, Stream};
use fanfold_tests::driver::StandIn;
use fanfold_tests::ranks::{TIMEOUT, run, together, world};
use fanfold_tests::rerun::in_processes;
use fanfold_tests::values::{assert_same, draw, from_bits, numbers, operators, sum_of_numbers};

use super::assert_fails;

pub struct Rank {
    pub ordered: StreamCommunicator,
    pub gpu: Gpu,
    _stream: Stream,
}

/// The three ways in which ranks move their data.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Route {
    OneGpu,
    TwoGpus,
    Network,
}

pub const ROUTES: [Route; 3] = [Route::OneGpu, Route::TwoGpus, Route::Network];

/// The stand-in has new GPUs for each world. On hardware they may both be the same.
pub fn two_gpus() -> [usize; 2] {
    match Gpu::open(0).unwrap().name().starts_with("Stand-in") {
        true => StandIn::pair().map(|gpu| gpu.0),
        false => [0, 1 % Gpu::count()],
    }
}

pub async fn join(comm: &Communicator, ordinal: usize) -> Rank {
    let gpu = Gpu::open(ordinal).unwrap();
    let stream = Stream::new(Device::open(ordinal).unwrap(), Priority::Normal).unwrap();
    // SAFETY: the stream is of that GPU, and is dropped after the communicator.
    let ordered = unsafe { comm.on_raw_stream(&gpu, stream.handle() as _) }.await.unwrap();
    Rank { ordered, gpu, _stream: stream }
}

pub fn ranks_within(size: usize, route: Route, timeout: Duration) -> Vec<Rank> {
    println!("{size} ranks, {route:?}");
    let (gpus, comms) = (two_gpus(), world(size, if route == Route::Network { "tcp" } else { "shm" }));
    let gpu_of = |rank: usize| gpus[if route == Route::OneGpu { 0 } else { rank % 2 }];
    together(&comms, async |comm| join(&comm.with_timeout(timeout), gpu_of(comm.rank())).await)
}

pub fn ranks(size: usize, route: Route) -> Vec<Rank> {
    ranks_within(size, route, TIMEOUT)
}

impl Rank {
    pub fn buffer<T: Element>(&self, values: &[T]) -> DeviceBuffer<T> {
        DeviceBuffer::from_slice(&self.gpu, values).unwrap()
    }

    pub fn outcome(&self) -> fanfold::Result<()> {
        run(self.ordered.synchronize())
    }
}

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

use Form::*;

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

pub fn all_numbers(world: usize, len: usize) -> Vec<Vec<u32>> {
    (0..world).map(|rank| numbers(rank, len)).collect()
}

pub fn every_call_on_a_stream_matches_the_model() {
    let worlds = ROUTES.into_iter().flat_map(|route| [2, 3].map(|size| (size, route)));
    for (size, route) in
        worlds.chain([(1, Route::OneGpu), (8, Route::OneGpu), (8, Route::TwoGpus), (9, Route::OneGpu)])
    {
        let ranks = ranks(size, route);
        assert_eq!(ranks[0].ordered.capturable().is_ok(), route != Route::Network && size <= 8);
        let sizes = if size < 8 {
            &[(0, 0), (1, 1), (701, 3), (7001, 0), (7002, 1)][..]
        } else {
            &[(5, 1), (2100, 0)]
        };
        let cases =
            sizes.iter().flat_map(|&(count, skew)| FORMS.map(|form| Case { skew, ..Case::sum(form, count) }));
        check(&ranks, &cases.collect::<Vec<_>>(), &draw::<bf16>(size, size * sizes[sizes.len() - 1].0));
    }
}

pub fn every_type_and_operator_on_a_stream_matches_the_reference() {
    for route in ROUTES {
        let ranks = ranks(3, route);
        for &dtype in DataType::ALL {
            let large = Case { op: ReduceOp::Avg, ..Case::sum(AllReduceInto, 13_000 / dtype.size()) };
            let small = operators(dtype).map(|op| Case { op, ..Case::sum(AllReduce, 101) });
            let cases: Vec<_> = small.chain([large]).collect();
            with_element!(dtype, T => check(&ranks, &cases, &draw::<T>(3, large.count)));
        }
    }
}

pub fn calls_on_a_stream_of_many_rounds_match_the_model() {
    for route in [Route::OneGpu, Route::TwoGpus] {
        let forms = [AllReduce, AllReduceInto, Broadcast, AllToAll, AllGatherInPlace, ReduceScatterInPlace];
        let cases = forms.map(|form| Case::sum(form, if form == AllReduce { 200_003 } else { 70_001 }));
        check(&ranks(3, route), &cases, &all_numbers(3, 3 * 70_001));
    }
    // A chunk on the network has 2^20 of these, over all parts.
    let cases =
        [(BroadcastInto, 2_200_001), (AllToAll, 600_001), (AllGatherInPlace, 1 << 19), (AllReduce, 1)];
    check(
        &ranks(2, Route::Network),
        &cases.map(|(form, count)| Case::sum(form, count)),
        &all_numbers(2, 2_200_001),
    );
}

pub fn processes_call_on_their_streams() {
    in_processes([3], async |comm| {
        let rank = [join(comm, comm.rank() % Gpu::count().min(2)).await];
        let shares_memory = std::env::var("FANFOLD_TRANSPORTS").unwrap() == "shm";
        assert_eq!(rank[0].ordered.capturable().is_ok(), shares_memory);
        let cases = [100, 9000].map(|count| FORMS.map(|form| Case::sum(form, count))).concat();
        std::thread::scope(|scope| scope.spawn(|| check(&rank, &cases, &all_numbers(3, 27_000))).join())
            .unwrap();
        rank[0].ordered.close().await.unwrap();
        assert_eq!(rank[0].ordered.barrier(), Err(Error::Closed));
        comm.close().await.unwrap();
    });
}

/// Each rank starts an all-reduce of its count, unless it has none, and the buffers are returned.
pub fn start_sums(ranks: &[Rank], counts: &[Option<usize>]) -> Vec<DeviceBuffer<u32>> {
    let callers = ranks.iter().zip(counts).filter_map(|(rank, count)| Some((rank, (*count)?)));
    let buffers: Vec<_> =
        callers.map(|(rank, count)| (rank, rank.buffer(&numbers(rank.ordered.rank(), count)))).collect();
    let start =
        |(rank, mut x): (&Rank, _)| rank.ordered.all_reduce(&mut x, ReduceOp::Sum).map(|()| x).unwrap();
    buffers.into_iter().map(start).collect()
}

#[track_caller]
pub fn assert_spoiled(buffer: &DeviceBuffer<u32>) {
    assert_same(&buffer.to_vec().unwrap(), &vec![u32::MAX; buffer.len()]);
}

pub fn ranks_that_disagree_on_a_stream_are_told_so() {
    let counts = [[10, 11], [10, 50_000], [50_000, 50_001]];
    let worlds = ROUTES.into_iter().flat_map(|route| counts.map(|counts| (route, counts)));
    for (route, counts) in worlds.chain([(Route::Network, [1 << 20, 2 << 20])]) {
        let ranks = ranks(2, route);
        let buffers = start_sums(&ranks, &counts.map(Some));
        for (rank, buffer) in ranks.iter().zip(&buffers) {
            let Err(Error::Mismatch { ranks: [0, 1], calls }) = rank.outcome() else {
                panic!("{:?}", rank.outcome())
            };
            assert_eq!(calls.map(|call| call.count as usize), counts);
            assert_spoiled(buffer);
            assert_eq!(rank.ordered.barrier(), rank.outcome());
        }
    }
}

pub fn a_rank_that_never_calls_on_its_stream_is_named() {
    for (route, count) in [(Route::OneGpu, 50_000), (Route::TwoGpus, 10), (Route::Network, 10)] {
        let ranks = ranks_within(3, route, Duration::from_secs(1));
        let buffers = start_sums(&ranks, &[Some(count), None, Some(count)]);
        for (rank, buffer) in [&ranks[0], &ranks[2]].into_iter().zip(&buffers) {
            let failure = run(rank.ordered.failure());
            assert!(matches!(failure, Error::Timeout { rank: 1, entered: false, .. }), "{failure:?}");
            assert_spoiled(buffer);
        }
        // The late rank does not take the others' abandoned call for its own.
        let mut late = ranks[1].buffer(&numbers(1, count));
        let outcome = ranks[1].ordered.all_reduce(&mut late, ReduceOp::Sum).and_then(|()| ranks[1].outcome());
        if outcome.is_ok() {
            assert_same(&late.to_vec().unwrap(), &sum_of_numbers(0..3, count));
        }
    }
}

pub fn a_rank_that_gives_up_frees_every_stream() {
    for (route, count) in [(Route::OneGpu, 50_000), (Route::TwoGpus, 50_000), (Route::Network, 10)] {
        for ending in ["abort", "drop", "bad argument", "abort while waiting"] {
            let mut ranks = ranks(2, route);
            let buffers = start_sums(&ranks, &[Some(count)]);
            let words = match ending {
                "abort" => (ranks[1].ordered.abort(), "rank 1").1,
                "drop" => (drop(ranks.pop()), "rank 1").1,
                "abort while waiting" => (ranks[0].ordered.abort(), "closed").1,
                _ => {
                    let (x, mut y) = (ranks[1].buffer(&[1u32; 3]), ranks[1].buffer(&[1u32; 2]));
                    let words = "rank 1 passed 2 elements as the output of all_reduce, where 3";
                    assert_fails(ranks[1].ordered.all_reduce_into(&x, &mut y, ReduceOp::Sum), words);
                    words
                }
            };
            assert_fails(ranks[0].outcome(), words);
            assert_spoiled(&buffers[0]);
        }
    }
}

pub fn calls_on_a_stream_outlive_their_communicator() {
    for route in ROUTES {
        let mut ranks = ranks(2, route);
        let first = start_sums(&ranks, &[Some(50_000)]);
        drop(ranks.remove(0));
        let second = start_sums(&ranks, &[Some(50_000)]);
        ranks[0].outcome().unwrap();
        for buffer in [first, second] {
            assert_same(&buffer[0].to_vec().unwrap(), &sum_of_numbers(0..2, 50_000));
        }
    }
}
