//! Times each operation through each interface, at odd sizes, to show which one lags.
//!
//!     cargo bench -p fanfold-tests --bench wide [-- WORD...]
//!
//! Each row changes one thing in the first row of its operation. Words choose the rows whose names hold them.

use std::thread;
use std::time::{Duration, Instant};

use fanfold::{Communicator, DataMut, DataType, Element, Encryption, HostBuffer, ReduceOp, with_element};
use futures::future::join_all;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use tokio::runtime::Builder;

const SIZES: [usize; 4] = [24, 5_000, 300_008, 7_000_008];
const TIME_PER_SIZE: Duration = Duration::from_millis(40);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Driver {
    /// Each rank has a thread and a current-thread runtime.
    CurrentThread,
    MultiThread,
    Wait,
    /// The ranks are spawned tasks of one multi-thread runtime.
    Spawned,
    /// The ranks are joined futures on one thread.
    Joined,
    /// Like `CurrentThread`, but the ranks' threads end up on one core, as on a busy machine.
    OneCore,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Operation {
    AllReduce,
    Reduce,
    Broadcast,
    ReduceScatter,
    AllGather,
    AllToAll,
    Gather,
    Scatter,
    AllGatherV,
    AllToAllV,
    /// A message goes round all the ranks.
    Relay,
}

#[derive(Clone, Copy)]
struct Case {
    operation: Operation,
    dtype: DataType,
    op: ReduceOp,
    scaled: bool,
    buffer: bool,
    /// Elements that are left out at the start, so that the data is not aligned.
    skipped: usize,
    world: usize,
    transport: &'static str,
    encryption: Encryption,
    driver: Driver,
}

/// The rows of one operation.
fn cases(operation: Operation) -> Vec<(String, Case)> {
    let first = Case {
        operation,
        dtype: DataType::F32,
        op: ReduceOp::Sum,
        scaled: false,
        buffer: false,
        skipped: 0,
        world: 2,
        transport: "shm",
        encryption: Encryption::Off,
        driver: Driver::CurrentThread,
    };
    let (buffer, tcp) = (Case { buffer: true, ..first }, Case { transport: "tcp", ..first });
    let named = [
        ("slice", first),
        ("slice, unaligned", Case { skipped: 1, ..first }),
        ("buffer", buffer),
        ("buffer, unaligned", Case { skipped: 1, ..buffer }),
        ("tcp", tcp),
        ("tcp, encrypted", Case { encryption: Encryption::Always, ..tcp }),
    ];
    let mut cases = Vec::from(named.map(|(name, case)| (name.to_owned(), case)));
    for driver in [Driver::MultiThread, Driver::Wait, Driver::Spawned, Driver::Joined, Driver::OneCore] {
        cases.push((format!("driver {driver:?}"), Case { driver, ..first }));
        cases.push((format!("driver {driver:?}, tcp"), Case { driver, ..tcp }));
    }
    for world in [3, 4, 8] {
        for (name, case) in [("slice", first), ("buffer", buffer), ("tcp", tcp)] {
            cases.push((format!("{world} ranks, {name}"), Case { world, ..case }));
        }
    }
    // Every reduction has the same kernels, and the other operations only move bytes.
    if operation == Operation::AllReduce {
        cases.push(("slice, scaled".into(), Case { scaled: true, ..first }));
        cases.push(("buffer, scaled".into(), Case { scaled: true, ..buffer }));
        let is_bitwise = |op: &ReduceOp| matches!(op, ReduceOp::BitAnd | ReduceOp::BitOr | ReduceOp::BitXor);
        for &dtype in DataType::ALL.iter() {
            let ops = ReduceOp::ALL.iter().filter(|op| !(dtype.is_float() && is_bitwise(op)));
            cases.extend(ops.map(|&op| (format!("type {dtype} {op:?}"), Case { dtype, op, ..first })));
        }
    }
    cases.into_iter().map(|(name, case)| (format!("{operation:?}: {name}"), case)).collect()
}

fn main() {
    use Operation::*;
    let words: Vec<_> = std::env::args().skip(1).filter(|argument| !argument.starts_with("--")).collect();
    let is_chosen = |name: &str| words.is_empty() || words.iter().any(|word| name.contains(word));
    println!("{:<40}{}", "µs (over the first row)", SIZES.map(|bytes| format!("{bytes:>18} B")).concat());
    let rooted = [Reduce, Broadcast, Gather, Scatter];
    let others = [ReduceScatter, AllGather, AllToAll, AllGatherV, AllToAllV, Relay];
    for cases in [AllReduce].into_iter().chain(rooted).chain(others).map(cases) {
        let (mut first, is_wanted) = (None, cases.iter().any(|(name, _)| is_chosen(name)));
        for (name, case) in cases {
            if is_wanted && first.is_none() || is_chosen(&name) {
                let times = time(case);
                let cells = times.iter().zip(&*first.get_or_insert(times));
                let cells = cells.map(|(time, first)| format!("{time:>12.2} ({:>5.2})", time / first));
                println!("{name:<40}{}", cells.collect::<String>());
            }
        }
    }
}

fn time(case: Case) -> [f64; SIZES.len()] {
    let builder = Communicator::builder().transports(case.transport).encryption(case.encryption);
    let ranks = builder.local(case.world).wait().unwrap().into_iter().map(|comm| rank(comm, case));
    let runtime = || match case.driver {
        Driver::MultiThread | Driver::Spawned => Builder::new_multi_thread().build().unwrap(),
        _ => Builder::new_current_thread().build().unwrap(),
    };
    match case.driver {
        Driver::Joined => runtime().block_on(join_all(ranks))[0],
        Driver::Spawned => {
            runtime().block_on(async { join_all(ranks.map(tokio::spawn)).await.remove(0) }).unwrap()
        }
        _ => thread::scope(|scope| {
            let mut threads: Vec<_> = ranks.map(|rank| scope.spawn(|| runtime().block_on(rank))).collect();
            threads.remove(0).join().unwrap()
        }),
    }
}

async fn rank(comm: Communicator, case: Case) -> [f64; SIZES.len()] {
    if case.driver == Driver::OneCore {
        let (allowed, mut first) = (sched_getaffinity(None).unwrap(), CpuSet::new());
        first.set((0..).find(|&core| allowed.is_set(core)).unwrap());
        sched_setaffinity(None, &first).unwrap();
    }
    let mut times = [0.0; SIZES.len()];
    for (time, bytes) in times.iter_mut().zip(SIZES) {
        *time = with_element!(case.dtype, T => median::<T>(&comm, case, bytes / size_of::<T>()).await);
    }
    times
}

/// An input or an output.
struct Memory<T: Element> {
    slice: Vec<T>,
    buffer: HostBuffer<T>,
}

type Data<'a, T> = dyn DataMut<T> + Send + Sync + 'a;

impl<T: Element> Memory<T> {
    /// As a float of any width, this is a normal number.
    fn value() -> T {
        bytemuck::pod_read_unaligned(&[0x3c; 8][..size_of::<T>()])
    }

    fn new(len: usize) -> Self {
        Self { slice: vec![Self::value(); len], buffer: HostBuffer::zeroed(len).unwrap() }
    }

    fn fill(&mut self, case: Case) {
        if case.buffer { &mut self.buffer[..] } else { &mut self.slice[..] }.fill(Self::value());
    }

    fn data(&mut self, case: Case) -> Box<Data<'_, T>> {
        match case.buffer {
            true => Box::new(self.buffer.range_mut(case.skipped..).unwrap()),
            false => Box::new(&mut self.slice[case.skipped..]),
        }
    }
}

/// The slowest rank's microseconds for a call on about `count` elements, in the median batch.
async fn median<T: Element>(comm: &Communicator, case: Case, count: usize) -> f64 {
    use Operation::*;
    let part = count.div_ceil(case.world);
    let (all, counts) = (part * case.world, vec![part; case.world]);
    let lens = match case.operation {
        AllReduce | Reduce | Broadcast | Relay => [count, 0],
        ReduceScatter | Scatter => [all, part],
        AllGather | AllGatherV | Gather => [part, all],
        AllToAll | AllToAllV => [all, all],
    };
    let [mut input, mut output] = lens.map(|len| Memory::<T>::new(case.skipped + len));
    let calls = if count * size_of::<T>() < 64 << 10 { 16 } else { 1 };
    let (mut batches, begun) = (Vec::new(), Instant::now());
    loop {
        input.fill(case);
        let (mut input, mut output) = (input.data(case), output.data(case));
        comm.barrier().await.unwrap();
        let start = Instant::now();
        for step in 0..calls {
            call(comm, case, step % case.world, &counts, &mut *input, &mut *output).await;
        }
        let mut most = [start.elapsed().as_secs_f64(), begun.elapsed().as_secs_f64()];
        comm.all_reduce(&mut most).op(ReduceOp::Max).await.unwrap();
        batches.push(most[0] * 1e6 / calls as f64);
        if batches.len() >= 7 && most[1] > TIME_PER_SIZE.as_secs_f64() {
            batches.sort_by(f64::total_cmp);
            return batches[batches.len() / 2];
        }
    }
}

async fn call<T: Element>(
    comm: &Communicator,
    case: Case,
    root: usize,
    counts: &[usize],
    input: &mut Data<'_, T>,
    output: &mut Data<'_, T>,
) {
    macro_rules! finish {
        ($call:expr) => {
            _ = if case.driver == Driver::Wait { $call.wait() } else { $call.await }.unwrap()
        };
    }
    match case.operation {
        Operation::AllReduce if case.scaled => finish!(comm.all_reduce(input).scale(Memory::<T>::value())),
        Operation::AllReduce => finish!(comm.all_reduce(input).op(case.op)),
        Operation::Reduce => finish!(comm.reduce(input, root)),
        Operation::Broadcast => finish!(comm.broadcast(input, root)),
        Operation::ReduceScatter => finish!(comm.reduce_scatter(input, output)),
        Operation::AllGather => finish!(comm.all_gather(input, output)),
        Operation::AllToAll => finish!(comm.all_to_all(input, output)),
        Operation::Gather => finish!(comm.gather(input, output, root)),
        Operation::Scatter => finish!(comm.scatter(input, output, root)),
        Operation::AllGatherV => finish!(comm.all_gather_v(input, output, counts)),
        Operation::AllToAllV => finish!(comm.all_to_all_v(input, counts, output)),
        Operation::Relay => {
            let (rank, world) = (comm.rank(), case.world);
            if rank > 0 {
                finish!(comm.recv(input, rank - 1));
            }
            finish!(comm.send(input, (rank + 1) % world));
            if rank == 0 {
                finish!(comm.recv(input, world - 1));
            }
        }
    }
}
