//! Measures pairs of ranks. In round `n` each rank's partner is `rank ^ n`, so all pairs of a round run at once.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use fanfold::{Communicator, HostBuffer};
use serde::{Deserialize, Serialize};

use super::Options;

/// A matrix of so many ranks fits a terminal. A larger world has a round for each power of two, which
/// still tries every rank, near and far.
pub const MOST_RANKS_IN_FULL: usize = 16;
pub const BULK_BYTES: usize = 4 << 20;
const TIME_PER_FIGURE: Duration = Duration::from_millis(20);
/// Enough that reading the clock adds nothing to see.
const SMALL_TRIPS_PER_BATCH: u32 = 16;
const LEAST_BATCHES: usize = 3;

/// What one rank found out about sending to another.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Pair {
    pub from: usize,
    pub to: usize,
    /// `None` if their link did not open.
    pub transport: Option<String>,
    pub is_encrypted: bool,
    pub rails: Vec<Rail>,
    /// Each faster transport, and why it is not used.
    pub passed_over: BTreeMap<String, String>,
    /// Half the round trip of 8 bytes.
    pub latency_us: Option<f64>,
    pub gigabytes_per_second: Option<f64>,
    pub error: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Rail {
    pub local: String,
    pub remote: String,
    pub failure: Option<String>,
}

fn rounds(world: usize, all_pairs: bool) -> impl Iterator<Item = usize> {
    let is_full = all_pairs || world <= MOST_RANKS_IN_FULL;
    (1..world.next_power_of_two()).filter(move |round| is_full || round.is_power_of_two())
}

/// Adds this rank's pairs. One that fails is a finding, and only a world that fails is an error.
pub fn measure(comm: &Communicator, options: &Options, pairs: &mut Vec<Pair>) -> Result<()> {
    let (rank, world) = (comm.rank(), comm.world_size());
    for round in rounds(world, options.all_pairs) {
        // The barrier outlasts a pair that times out.
        comm.with_timeout(4 * options.timeout).barrier().wait()?;
        if rank ^ round < world {
            let lane = comm.lane(round as u64).with_timeout(options.timeout);
            let mut pair = Pair { from: rank, to: rank ^ round, ..Pair::default() };
            pair.error = pair.measure(&lane).err().map(|cause| format!("{cause:#}"));
            pairs.push(pair);
        }
    }
    // No rank surveys its host while others are being timed.
    Ok(comm.with_timeout(4 * options.timeout).barrier().wait()?)
}

impl Pair {
    fn measure(&mut self, lane: &Communicator) -> Result<()> {
        let outcome = match self.from < self.to {
            true => self.lead(lane).and_then(|()| self.follow(lane)),
            false => self.follow(lane).and_then(|()| self.lead(lane)),
        };
        // It comes last, so that it shows a rail that has failed under load.
        if let Some(Ok(path)) = futures::FutureExt::now_or_never(lane.path(self.to)) {
            let rail = |rail: fanfold::RdmaRail| Rail {
                local: rail.local,
                remote: rail.remote,
                failure: rail.failure,
            };
            (self.transport, self.is_encrypted) = (Some(path.transport.to_string()), path.is_encrypted);
            self.rails = path.rails.into_iter().map(rail).collect();
            self.passed_over =
                path.passed_over.into_iter().map(|(faster, why)| (faster.to_string(), why)).collect();
        }
        outcome
    }

    /// Sends messages that are each answered by 8 bytes, and then an empty one.
    fn lead(&mut self, lane: &Communicator) -> Result<()> {
        let answer = || lane.recv(&mut [0u64], self.to).wait();
        let small = median_seconds(SMALL_TRIPS_PER_BATCH, || {
            lane.send(&[0u64], self.to).wait().and_then(|()| answer())
        })?;
        let mut bulk = Bulk::new();
        bulk.words().iter_mut().zip(pattern(self.from)).for_each(|(word, value)| *word = value);
        let large = median_seconds(1, || bulk.send(lane, self.to).and_then(|()| answer()))?;
        lane.send(&[0u64; 0], self.to).wait()?;
        self.latency_us = Some(small / 2.0 * 1e6);
        self.gigabytes_per_second = Some(BULK_BYTES as f64 / large / 1e9);
        Ok(())
    }

    fn follow(&self, lane: &Communicator) -> Result<()> {
        let mut bulk = Bulk::new();
        while bulk.recv(lane, self.to)? > 0 {
            lane.send(&[0u64], self.to).wait()?;
        }
        let is_intact = bulk.words().iter().copied().eq(pattern(self.to));
        ensure!(is_intact, "what rank {} sent arrived changed", self.to);
        Ok(())
    }
}

/// A host buffer, which is the fastest memory to send, unless the rank may not have one.
enum Bulk {
    Shared(HostBuffer<u64>),
    Private(Vec<u64>),
}

impl Bulk {
    const WORDS: usize = BULK_BYTES / size_of::<u64>();

    fn new() -> Self {
        HostBuffer::zeroed(Self::WORDS).map_or_else(|_| Self::Private(vec![0; Self::WORDS]), Self::Shared)
    }

    fn words(&mut self) -> &mut [u64] {
        match self {
            Self::Shared(words) => words,
            Self::Private(words) => words,
        }
    }

    fn send(&self, lane: &Communicator, to: usize) -> fanfold::Result<()> {
        match self {
            Self::Shared(words) => lane.send(words, to).wait(),
            Self::Private(words) => lane.send(words, to).wait(),
        }
    }

    fn recv(&mut self, lane: &Communicator, from: usize) -> fanfold::Result<usize> {
        match self {
            Self::Shared(words) => lane.recv(words, from).wait(),
            Self::Private(words) => lane.recv(words, from).wait(),
        }
    }
}

fn pattern(rank: usize) -> impl Iterator<Item = u64> {
    (1..=Bulk::WORDS as u64).map(move |index| index.wrapping_mul(0x9e37_79b9_7f4a_7c15) ^ rank as u64)
}

/// The time of a trip in the median batch. The first trip opens the link and touches the pages.
fn median_seconds<T>(trips: u32, mut trip: impl FnMut() -> fanfold::Result<T>) -> Result<f64> {
    trip()?;
    let (began, mut batches) = (Instant::now(), Vec::new());
    while batches.len() < LEAST_BATCHES || began.elapsed() < TIME_PER_FIGURE {
        let start = Instant::now();
        (0..trips).try_for_each(|_| trip().map(drop))?;
        batches.push(start.elapsed().as_secs_f64() / f64::from(trips));
    }
    Ok(Spread::of(batches).map_or(f64::NAN, |spread| spread.median))
}

#[derive(Clone, Copy)]
pub struct Spread {
    pub least: f64,
    pub median: f64,
    pub most: f64,
}

impl Spread {
    pub fn of(values: impl IntoIterator<Item = f64>) -> Option<Self> {
        let mut values = Vec::from_iter(values);
        values.sort_by(f64::total_cmp);
        Some(Self { least: *values.first()?, median: values[values.len() / 2], most: *values.last()? })
    }
}

/// The pairs that have the same path for the same reasons, whichever ranks those name. Most come first.
pub fn by_path(pairs: &[Pair]) -> Vec<Vec<&Pair>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for pair in pairs.iter().filter(|pair| pair.transport.is_some()) {
        let reasons: String =
            pair.passed_over.values().flat_map(|why| why.chars()).filter(|c| !c.is_ascii_digit()).collect();
        let rails = pair.rails.iter().filter(|rail| rail.failure.is_none()).count();
        groups.entry((&pair.transport, pair.is_encrypted, rails, reasons)).or_default().push(pair);
    }
    let mut groups: Vec<_> = groups.into_values().collect();
    groups.sort_by_key(|group| std::cmp::Reverse(group.len()));
    groups
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn small_worlds_measure_every_pair_and_large_ones_every_rank() {
        for (world, all_pairs) in (1..=70).chain([1025]).flat_map(|world| [(world, false), (world, true)]) {
            for rank in 0..world {
                let mut partners: Vec<_> = rounds(world, all_pairs)
                    .map(|round| rank ^ round)
                    .filter(|&other| other < world)
                    .collect();
                partners.sort_unstable();
                if all_pairs || world <= 16 {
                    assert!(partners.into_iter().eq((0..world).filter(|&other| other != rank)));
                } else {
                    assert!((1..=11).contains(&partners.len()), "{rank} of {world}");
                }
            }
        }
    }
}
