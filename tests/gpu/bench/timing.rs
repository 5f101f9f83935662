//! The method that every library is timed by: take the median of batches, and check the last result.

use std::time::Instant;

use fanfold::{Communicator, Element, ReduceOp, bf16};

use crate::Result;

const BATCHES: (usize, usize) = (5, 200);
const SECONDS_PER_SIZE: f64 = 0.1;
/// A batch takes about this long, so that starting and ending it count for little.
const SECONDS_PER_BATCH: f64 = 0.005;
const MOST_CALLS_PER_BATCH: usize = 200;

/// The inputs repeat after so many elements. Their sums are exact in `bf16` on up to 8 ranks.
const PERIOD: usize = 13;

pub trait Float: Element {
    fn from_whole(number: usize) -> Self;
}

impl Float for f32 {
    fn from_whole(number: usize) -> Self {
        number as f32
    }
}

impl Float for bf16 {
    fn from_whole(number: usize) -> Self {
        Self::from_f32(number as f32)
    }
}

fn repeat<T: Float>(bytes: usize, value: impl Fn(usize) -> usize) -> Vec<T> {
    let period: Vec<T> = (1..=PERIOD).map(value).map(T::from_whole).collect();
    fanfold_tests::values::cycle(&period, bytes / size_of::<T>())
}

pub fn input<T: Float>(comm: &Communicator, bytes: usize) -> Vec<T> {
    repeat(bytes, |position| position + comm.rank())
}

pub fn check_sum<T: Float>(comm: &Communicator, output: &[T]) -> Result<()> {
    let sum =
        repeat(size_of_val(output), |position| (0..comm.world_size()).map(|rank| position + rank).sum());
    fanfold_tests::values::difference(output, &sum)
        .map_or(Ok(()), |wrong| Err(format!("wrong result: {wrong}").into()))
}

/// The seconds that `work` takes on the slowest rank.
fn slowest(comm: &Communicator, work: impl FnOnce() -> Result<()>) -> Result<f64> {
    comm.barrier().wait()?;
    let start = Instant::now();
    work()?;
    let mut seconds = [start.elapsed().as_secs_f64()];
    comm.all_reduce(&mut seconds).op(ReduceOp::Max).wait()?;
    Ok(seconds[0])
}

/// Warms up, and returns how many calls make a batch. `batch` makes so many and waits for the last.
pub fn calls_per_batch(comm: &Communicator, mut batch: impl FnMut(usize) -> Result<()>) -> Result<usize> {
    let seconds = slowest(comm, || batch(1))?.min(slowest(comm, || batch(1))?);
    Ok(((SECONDS_PER_BATCH / seconds) as usize).clamp(1, MOST_CALLS_PER_BATCH))
}

/// The seconds for one call, in the median batch.
pub fn median(comm: &Communicator, calls: usize, mut batch: impl FnMut(usize) -> Result<()>) -> Result<f64> {
    let mut times = Vec::new();
    while times.len() < BATCHES.0 || times.len() < BATCHES.1 && times.iter().sum::<f64>() < SECONDS_PER_SIZE {
        times.push(slowest(comm, || batch(calls))?);
    }
    times.sort_by(f64::total_cmp);
    Ok(times[times.len() / 2] / calls as f64)
}
