//! The work that a call has given its GPU and not yet seen end.
//!
//! The GPU runs separate submissions in any order, so that uploads, downloads and kernels overlap. Work
//! that touches the memory of earlier work is therefore held back here until that has ended.

use std::collections::VecDeque;
use std::ops::Range;
use std::pin::Pin;
use std::task::{Context, Poll};

use fanfold_core::Result;
use smallvec::SmallVec;

use crate::gpu::{Completion, DeviceRegion};

/// Enough to keep the copy engines busy. Each holds some staging memory, which this bounds.
const MOST_RUNNING: usize = 8;

/// Stands for all the work that had been submitted at some point.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Mark(u64);

/// The addresses that some work reads and writes.
#[derive(Default)]
pub struct Footprint(SmallVec<[(Range<u64>, bool); 3]>);

#[derive(Default)]
pub struct Launches {
    running: VecDeque<(Completion, Footprint)>,
    ended: u64,
    /// How the oldest ended, if it did while [`Self::listen`] looked.
    outcome: Option<Result<()>>,
}

impl Footprint {
    /// Adds everything from the first of `pieces`, which ascend, to the last.
    pub fn add(&mut self, pieces: &[DeviceRegion], writes: bool) {
        if let (Some(first), Some(last)) = (pieces.first(), pieces.last()) {
            self.0.push((first.address()..last.address() + last.len_bytes() as u64, writes));
        }
    }

    fn conflicts(&self, other: &Self) -> bool {
        self.0.iter().any(|(ours, we_write)| {
            let overlaps = |theirs: &Range<u64>| ours.start < theirs.end && theirs.start < ours.end;
            other.0.iter().any(|(theirs, they_write)| (*we_write || *they_write) && overlaps(theirs))
        })
    }
}

impl Launches {
    /// Whether work with this footprint may be submitted now.
    pub fn admits(&self, footprint: &Footprint) -> bool {
        self.running.len() < MOST_RUNNING && !self.running.iter().any(|(_, other)| footprint.conflicts(other))
    }

    pub fn push(&mut self, completion: Completion, footprint: Footprint) -> Mark {
        self.running.push_back((completion, footprint));
        Mark(self.ended + self.running.len() as u64)
    }

    /// Waits for whatever the caller has queued on `region`.
    pub fn await_caller(&mut self, region: &DeviceRegion) -> Mark {
        self.push(region.ready(), Footprint::default())
    }

    /// Lets go of the work that has ended, oldest first, and returns how much that was.
    pub fn retire(&mut self) -> Result<usize> {
        let before = self.ended;
        while let Some((oldest, _)) = self.running.front_mut()
            && let Some(outcome) = self.outcome.take().or_else(|| oldest.is_done())
        {
            outcome?;
            self.running.pop_front();
            self.ended += 1;
        }
        Ok((self.ended - before) as usize)
    }

    pub fn has_passed(&self, mark: Mark) -> bool {
        self.ended >= mark.0
    }

    /// Takes the first of `queue`, if the work that it waits for has ended.
    pub fn pop_passed<T>(&self, queue: &mut VecDeque<(T, Mark)>) -> Option<(T, Mark)> {
        queue.front().filter(|(_, mark)| self.has_passed(*mark))?;
        queue.pop_front()
    }

    pub fn is_idle(&self) -> bool {
        self.running.is_empty()
    }

    /// Has `cx` woken when the oldest work ends.
    pub fn listen(&mut self, cx: &mut Context<'_>) {
        if let Some((oldest, _)) = self.running.front_mut().filter(|_| self.outcome.is_none())
            && let Poll::Ready(outcome) = Pin::new(oldest).poll(cx)
        {
            self.outcome = Some(outcome);
        }
    }
}
