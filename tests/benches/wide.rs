//! Times an all-reduce through each interface, at odd sizes, to show which one lags.
//!
//!     cargo bench -p fanfold-tests --bench wide [-- WORD...]
//!
//! Each row changes one thing in the first row's case. Words choose the rows whose names hold them.

use std::ops::Range;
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

#[derive(Clone, Copy)]
struct Case {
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

fn cases() -> Vec<(String, Case)> {
    let first = Case {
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
        ("f32 Sum, slice, 2 ranks", first),
        ("slice, unaligned", Case { skipped: 1, ..first }),
        ("slice, scaled", Case { scaled: true, ..first }),
        ("buffer", buffer),
        ("buffer, unaligned", Case { skipped: 1, ..buffer }),
        ("buffer, scaled", Case { scaled: true, ..buffer }),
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
    for &dtype in DataType::ALL.iter() {
        let is_bitwise = |op: &ReduceOp| matches!(op, ReduceOp::BitAnd | ReduceOp::BitOr | ReduceOp::BitXor);
        let ops = ReduceOp::ALL.iter().filter(|op| !(dtype.is_float() && is_bitwise(op)));
        cases.extend(ops.map(|&op| (format!("type {dtype} {op:?}"), Case { dtype, op, ..first })));
    }
    cases
}

fn main() {
    let words: Vec<_> = std::env::args().skip(1).filter(|argument| !argument.starts_with("--")).collect();
    println!("{:<28}{}", "µs (over the first row)", SIZES.map(|bytes| format!("{bytes:>18} B")).concat());
    let mut first = None;
    for (name, case) in cases() {
        if first.is_none() || words.is_empty() || words.iter().any(|word| name.contains(word)) {
            let times = time(case);
            let cells = times.iter().zip(&*first.get_or_insert(times));
            let cells = cells.map(|(time, first)| format!("{time:>12.2} ({:>5.2})", time / first));
            println!("{name:<28}{}", cells.collect::<String>());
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
        let range = case.skipped..case.skipped + bytes / case.dtype.size();
        *time = with_element!(case.dtype, T => median::<T>(&comm, case, range).await);
    }
    times
}

/// The slowest rank's microseconds for a call, in the median batch.
async fn median<T: Element>(comm: &Communicator, case: Case, range: Range<usize>) -> f64 {
    // As a float of any width, this is a normal number.
    let value: T = bytemuck::pod_read_unaligned(&[0x3c; 8][..size_of::<T>()]);
    let (mut slice, mut buffer) = (vec![value; range.end], HostBuffer::<T>::zeroed(range.end).unwrap());
    let calls = if range.len() * size_of::<T>() < 64 << 10 { 16 } else { 1 };
    let (mut batches, begun) = (Vec::new(), Instant::now());
    loop {
        let data: &mut (dyn DataMut<T> + Send) = match case.buffer {
            true => {
                buffer.fill(value);
                &mut buffer.range_mut(range.clone()).unwrap()
            }
            false => {
                slice.fill(value);
                &mut &mut slice[range.clone()]
            }
        };
        comm.barrier().await.unwrap();
        let start = Instant::now();
        for _ in 0..calls {
            let call = comm.all_reduce(data).op(case.op);
            let call = if case.scaled { call.scale(value) } else { call };
            if case.driver == Driver::Wait { call.wait() } else { call.await }.unwrap();
        }
        let mut most = [start.elapsed().as_secs_f64(), begun.elapsed().as_secs_f64()];
        comm.all_reduce(&mut most).op(ReduceOp::Max).await.unwrap();
        batches.push(most[0] * 1e6 / f64::from(calls));
        if batches.len() >= 7 && most[1] > TIME_PER_SIZE.as_secs_f64() {
            batches.sort_by(f64::total_cmp);
            return batches[batches.len() / 2];
        }
    }
}
