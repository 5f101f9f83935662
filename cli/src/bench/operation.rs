//! Everything that differs from one operation to the next. A new one takes an arm in each match.

use std::time::{Duration, Instant};

use clap::ValueEnum;
use fanfold::{Data, DataMut, Element, Result};

use super::rank::Rank;
use super::values::Values;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum Operation {
    #[value(alias = "all-reduce", alias = "allreduce")]
    AllReduce,
    #[value(alias = "all-reduce-into")]
    AllReduceInto,
    Barrier,
}

/// Times a barrier-aligned batch of calls. The choice of `.await` or `.wait()` is outside the loop.
macro_rules! timed {
    ($rank:ident, $calls:ident, |$step:pat_param| $($call:expr $(, if $condition:expr)?);+) => {
        if $rank.blocking {
            $rank.comm.barrier().wait()?;
            let start = Instant::now();
            for $step in 0..$calls {
                $(if true $(&& $condition)? { $call.wait()?; })+
            }
            Ok(start.elapsed())
        } else {
            $rank.runtime.block_on(async {
                $rank.comm.barrier().await?;
                let start = Instant::now();
                for $step in 0..$calls {
                    $(if true $(&& $condition)? { $call.await?; })+
                }
                Ok(start.elapsed())
            })
        }
    };
}

impl Operation {
    /// The lengths of a rank's input and output, the larger being `count`. An operation without an
    /// output works in place.
    pub fn lengths(self, count: usize, _world: usize) -> (usize, Option<usize>) {
        match self {
            Self::AllReduce | Self::Barrier => (count, None),
            Self::AllReduceInto => (count, Some(count)),
        }
    }

    /// The element at `index` of the result of one call.
    pub fn expected(self, values: &Values, rank: usize, index: usize) -> &[u8] {
        match self {
            Self::AllReduce | Self::AllReduceInto => values.sum(index),
            Self::Barrier => values.input(rank, index),
        }
    }

    /// Bus bandwidth over algorithm bandwidth, as nccl-tests defines it: the least that the
    /// operation must move over each rank's links, per byte of its size.
    pub fn bus_factor(self, world: usize) -> f64 {
        let others_share = (world - 1) as f64 / world as f64;
        match self {
            Self::AllReduce | Self::AllReduceInto => 2.0 * others_share,
            Self::Barrier => 0.0,
        }
    }

    /// This rank's time for a batch. It is the only code compiled for each type, memory and operation.
    pub fn time<T: Element, B: Data<T> + DataMut<T>>(
        self,
        rank: &Rank,
        calls: usize,
        input: &mut B,
        output: &mut B,
    ) -> Result<Duration> {
        let comm = &rank.comm;
        match self {
            Self::AllReduce => timed!(rank, calls, |_| comm.all_reduce(input)),
            Self::AllReduceInto => timed!(rank, calls, |_| comm.all_reduce_into(input, output)),
            Self::Barrier => timed!(rank, calls, |_| comm.barrier()),
        }
    }
}
