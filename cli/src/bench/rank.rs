//! One rank's part: check, then time, each size. The method is that of `tests/peers/mpi_bench.c`.

use anyhow::{Context, Result, bail};
use fanfold::{Communicator, DataType, ReduceOp};
use tokio::runtime::Runtime;

use super::buffers::{Allocator, Buffers, Side};
use super::operation::Operation;
use super::options::Options;
use super::report::Report;
use super::values::Values;

// These are the peers' values. Changing one makes the comparison unfair.
const MIN_BATCHES: usize = 5;
const MAX_BATCHES: usize = 400;
const SECONDS_PER_SIZE: f64 = 0.25;
const SMALL_CALLS_PER_BATCH: usize = 32;
const LARGE_BYTES: usize = 64 << 10;

pub struct Rank {
    pub comm: Communicator,
    pub runtime: Runtime,
    /// Whether calls end in `.wait()`.
    pub blocking: bool,
}

impl Rank {
    pub fn run(&self, options: &Options, sizes: &[usize], allocator: &Allocator) -> Result<()> {
        let (rank, world) = (self.comm.rank(), self.comm.world_size());
        let values = Values::new(options.dtype, world);
        let mut report = (rank == 0).then(|| Report::new(options, world, allocator, sizes.len()));
        for &bytes in sizes {
            report.as_ref().inspect(|report| report.begin(bytes));
            let seconds = self
                .measure(options, bytes, allocator, &values)
                .with_context(|| format!("rank {rank}, at {bytes} bytes"))?;
            let has_reader = report.as_mut().map_or(Ok(true), |report| report.row(bytes, seconds))?;
            // After `| head` has had enough, all ranks stop together and none reports a lost peer.
            if self.greatest((!has_reader).into())? > 0.0 {
                break;
            }
        }
        Ok(self.runtime.block_on(self.comm.close())?)
    }

    /// The median seconds for one call.
    fn measure(
        &self,
        options: &Options,
        bytes: usize,
        allocator: &Allocator,
        values: &Values,
    ) -> Result<f64> {
        let Options { operation, dtype, .. } = *options;
        let (input, output) = operation.lengths(bytes / dtype.size(), self.comm.world_size());
        let mut buffers = allocator.allocate(dtype, [input, output.unwrap_or(0)])?;
        let pattern = values.pattern(self.comm.rank());

        buffers.fill(Side::Input, &pattern)?;
        buffers.fill(Side::Output, &[0xff; 64])?;
        buffers.time(operation, self, 1)?;
        let result = buffers.read(if output.is_some() { Side::Output } else { Side::Input })?;
        let part = bytes / dtype.size() / self.comm.world_size();
        check(&result, dtype, |index| operation.expected(values, self.comm.rank(), part, index))?;
        drop(result);

        let calls = if bytes < LARGE_BYTES { SMALL_CALLS_PER_BATCH } else { 1 };
        Ok(self.median_batch(operation, buffers.as_mut(), &pattern, calls)? / calls as f64)
    }

    fn median_batch(
        &self,
        operation: Operation,
        buffers: &mut dyn Buffers,
        pattern: &[u8],
        calls: usize,
    ) -> Result<f64> {
        let mut batches = Vec::with_capacity(MAX_BATCHES);
        let mut spent = 0.0;
        while batches.len() < MIN_BATCHES || (batches.len() < MAX_BATCHES && spent < SECONDS_PER_SIZE) {
            buffers.fill(Side::Input, pattern)?;
            let slowest = self.greatest(buffers.time(operation, self, calls)?.as_secs_f64())?;
            batches.push(slowest);
            spent += slowest;
        }
        batches.sort_by(f64::total_cmp);
        Ok(batches[batches.len() / 2])
    }

    fn greatest(&self, own: f64) -> Result<f64> {
        let mut value = [own];
        if self.blocking {
            self.comm.all_reduce(&mut value).op(ReduceOp::Max).wait()?;
        } else {
            self.runtime.block_on(async { self.comm.all_reduce(&mut value).op(ReduceOp::Max).await })?;
        }
        Ok(value[0])
    }
}

fn check<'a>(result: &[u8], dtype: DataType, expected: impl Fn(usize) -> Option<&'a [u8]>) -> Result<()> {
    for (index, found) in result.chunks(dtype.size()).enumerate() {
        if let Some(expected) = expected(index).filter(|&expected| found != expected) {
            bail!(
                "wrong result: element {index} has the bytes {found:02x?}, and should have {expected:02x?}"
            );
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use bytemuck::cast_slice;

    use super::*;

    #[test]
    fn one_wrong_element_fails_the_check() {
        let values = Values::new(DataType::F32, 2);
        let mut sums: Vec<f32> = (0..200).map(|i| (2 + i * 7 % 61 + (i * 7 + 13) % 61) as f32).collect();
        check(cast_slice(&sums), DataType::F32, |index| Some(values.sum(index))).unwrap();
        sums[199] = sums[199].next_up();
        let error = check(cast_slice(&sums), DataType::F32, |index| Some(values.sum(index))).unwrap_err();
        assert!(error.to_string().contains("element 199"), "{error}");
    }
}
