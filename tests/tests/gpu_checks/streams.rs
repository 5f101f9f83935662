//! Collectives on the caller's stream, against a model. One thread enqueues for all ranks.

use std::time::Duration;

use fanfold::{Communicator, DeviceBuffer, Error, Gpu, StreamCommunicator};
use fanfold_core::{DataType, Element, ReduceOp, bf16, with_element};
use fanfold_gpu::{Device, Priority, Stream};
use fanfold_tests::assert_fails;
use fanfold_tests::driver::StandIn;
use fanfold_tests::ranks::{TIMEOUT, run, together, world};
use fanfold_tests::rerun::in_processes;
use fanfold_tests::values::{assert_same, draw, numbers, operators, sum_of_numbers};

use super::model::Form::*;
use super::model::{Case, FORMS, check};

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

/// What `join` makes of each rank of a new world, given the GPU that `route` puts it on.
pub fn placed<T>(size: usize, route: Route, join: impl AsyncFn(&Communicator, usize) -> T) -> Vec<T> {
    println!("{size} ranks, {route:?}");
    let (gpus, comms) = (two_gpus(), world(size, if route == Route::Network { "tcp" } else { "shm" }));
    let gpu_of = |rank: usize| gpus[if route == Route::OneGpu { 0 } else { rank % 2 }];
    together(&comms, async |comm| join(comm, gpu_of(comm.rank())).await)
}

pub fn ranks_within(size: usize, route: Route, timeout: Duration) -> Vec<Rank> {
    placed(size, route, async |comm, gpu| join(&comm.with_timeout(timeout), gpu).await)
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
        let (x, mut y) = (rank[0].buffer(&numbers(comm.rank(), 9000)), rank[0].buffer(&[0u32; 9000]));
        rank[0].ordered.send_recv(&x, (comm.rank() + 1) % 3, &mut y, (comm.rank() + 2) % 3).unwrap();
        rank[0].ordered.close().await.unwrap();
        assert_same(&y.to_vec().unwrap(), &numbers((comm.rank() + 2) % 3, 9000));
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
