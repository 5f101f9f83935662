//! Everything that differs from one operation to the next. A new one takes an arm in each match.

use std::time::{Duration, Instant};

use clap::ValueEnum;
use fanfold::{DataMut, Element, Result};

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
    Reduce,
    Broadcast,
    #[value(alias = "reduce-scatter")]
    ReduceScatter,
    #[value(alias = "all-gather", alias = "allgather")]
    AllGather,
    #[value(alias = "all-to-all", alias = "alltoall")]
    AllToAll,
    Gather,
    Scatter,
    /// Half the round trip of a message between ranks 0 and 1
    #[value(alias = "ping-pong")]
    PingPong,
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
    pub fn lengths(self, count: usize, world: usize) -> (usize, Option<usize>) {
        let (part, all) = (count / world, count - count % world);
        match self {
            Self::AllReduce | Self::Barrier | Self::Reduce | Self::Broadcast | Self::PingPong => {
                (count, None)
            }
            Self::AllReduceInto => (count, Some(count)),
            Self::ReduceScatter | Self::Scatter => (all, Some(part)),
            Self::AllGather | Self::Gather => (part, Some(all)),
            Self::AllToAll => (all, Some(all)),
        }
    }

    /// The element at `index` of the result of one call with root 0, if it is written at all.
    pub fn expected(self, values: &Values, rank: usize, part: usize, index: usize) -> Option<&[u8]> {
        Some(match self {
            Self::Gather if rank != 0 => return None,
            Self::Reduce if rank != 0 => values.input(rank, index),
            Self::PingPong if rank > 1 => values.input(rank, index),
            Self::Barrier => values.input(rank, index),
            Self::AllReduce | Self::AllReduceInto | Self::Reduce => values.sum(index),
            Self::Broadcast | Self::PingPong => values.input(0, index),
            Self::ReduceScatter => values.sum(rank * part + index),
            Self::AllGather | Self::Gather => values.input(index / part, index % part),
            Self::AllToAll => values.input(index / part, rank * part + index % part),
            Self::Scatter => values.input(0, rank * part + index),
        })
    }

    /// Bus bandwidth over algorithm bandwidth, as nccl-tests defines it: the least that the
    /// operation must move over each rank's links, per byte of its size.
    pub fn bus_factor(self, world: usize) -> f64 {
        let others_share = (world - 1) as f64 / world as f64;
        match self {
            Self::AllReduce | Self::AllReduceInto => 2.0 * others_share,
            Self::ReduceScatter | Self::AllGather | Self::AllToAll | Self::Gather | Self::Scatter => {
                others_share
            }
            Self::Reduce | Self::Broadcast | Self::PingPong => 1.0,
            Self::Barrier => 0.0,
        }
    }

    /// This rank's time for a batch, in which a root moves on at each call. It is the only code
    /// compiled for each type, memory and operation.
    pub fn time<T: Element, B: DataMut<T>>(
        self,
        rank: &Rank,
        calls: usize,
        input: &mut B,
        output: &mut B,
    ) -> Result<Duration> {
        let (comm, me, world) = (&rank.comm, rank.comm.rank(), rank.comm.world_size());
        match self {
            Self::AllReduce => timed!(rank, calls, |_| comm.all_reduce(input)),
            Self::AllReduceInto => timed!(rank, calls, |_| comm.all_reduce_into(input, output)),
            Self::Barrier => timed!(rank, calls, |_| comm.barrier()),
            Self::Reduce => timed!(rank, calls, |step| comm.reduce(input, step % world)),
            Self::Broadcast => timed!(rank, calls, |step| comm.broadcast(input, step % world)),
            Self::ReduceScatter => timed!(rank, calls, |_| comm.reduce_scatter(input, output)),
            Self::AllGather => timed!(rank, calls, |_| comm.all_gather(input, output)),
            Self::AllToAll => timed!(rank, calls, |_| comm.all_to_all(input, output)),
            Self::Gather => timed!(rank, calls, |step| comm.gather(input, output, step % world)),
            Self::Scatter => timed!(rank, calls, |step| comm.scatter(input, output, step % world)),
            Self::PingPong => {
                let round_trips: Result<Duration> = timed!(rank, calls, |_|
                    comm.send(input, 1), if me == 0; comm.recv(input, 1 - me), if me < 2; comm.send(input, 0), if me == 1);
                Ok(round_trips? / 2)
            }
        }
    }
}
