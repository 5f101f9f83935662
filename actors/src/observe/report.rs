//! What the flight recorder says.

use std::collections::BTreeSet;
use std::fmt;
use std::time::Duration;

use fanfold_core::{DataType, Description, Error};
use serde::{Deserialize, Serialize};

/// How many of a rank's finished calls are printed, unless `{:#}` asks for all.
const PRINTED_CALLS: usize = 3;

/// Who is waiting for whom, in which call, and what each rank did last.
///
/// `{}` prints the last three finished calls of each rank, and `{:#}` all that are kept.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Report {
    /// The ranks that answered, in rank order.
    pub ranks: Vec<RankReport>,
    /// The ranks that were asked and did not answer, in rank order, and why not.
    pub unanswered: Vec<(usize, String)>,
}

/// One rank's part of a [`Report`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RankReport {
    /// The rank.
    pub rank: usize,
    /// The calls that have been polled and have not ended, oldest first: at most 256.
    pub waiting: Vec<CallRecord>,
    /// How many more there are.
    pub unlisted: usize,
    /// Its last 64 calls that have ended, oldest first.
    pub finished: Vec<CallRecord>,
}

/// A call that a rank has made.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CallRecord {
    /// What was called.
    pub operation: Operation,
    /// The lane's id, or `None` for the communicator's own lane.
    pub lane: Option<u64>,
    /// How it stands.
    pub outcome: CallOutcome,
    /// The ranks that it needs, or needed when it failed.
    pub awaited: Vec<Awaited>,
    /// How long it has waited, or had when it failed. It is zero for a call that succeeded.
    pub waited: Duration,
}

/// What was called.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant explains its fields")]
pub enum Operation {
    /// A collective. Its `number` grows along the lane, for as long as the rank keeps a handle to that.
    Collective { call: Description, number: u64 },
    /// A send of `count` elements.
    Send { to: usize, dtype: DataType, count: u64 },
    /// A receive, from any rank if `from` is `None`. `count` is 0 until a message has come.
    Recv { from: Option<usize>, dtype: DataType, count: u64 },
}

/// How a call stands.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum CallOutcome {
    /// It has not ended.
    Waiting,
    /// It succeeded.
    Done,
    /// It failed, or was dropped.
    Failed(Error),
}

/// A rank that a call needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Awaited {
    /// The rank.
    pub rank: usize,
    /// Whether anything of its side of the call has arrived.
    pub entered: bool,
}

impl RankReport {
    /// The calls that wait, and the last one if it failed: a timeout may have ended it a moment ago.
    pub(super) fn held_up(&self) -> impl Iterator<Item = &CallRecord> {
        self.waiting.iter().chain(self.finished.last().filter(|call| call.outcome != CallOutcome::Done))
    }

    pub(super) fn awaited(&self) -> impl Iterator<Item = Awaited> {
        self.held_up().flat_map(|call| &call.awaited).copied()
    }
}

impl Report {
    /// The ranks that others wait for and that wait for nobody, or did not answer: look there first. If
    /// ranks wait and there is none, they wait for each other, or for ranks that were not asked.
    pub fn suspects(&self) -> Vec<usize> {
        let idle = self.ranks.iter().filter(|rank| rank.awaited().next().is_none()).map(|rank| rank.rank);
        let ends: BTreeSet<_> = idle.chain(self.unanswered.iter().map(|&(rank, _)| rank)).collect();
        self.awaited().intersection(&ends).copied().collect()
    }

    fn awaited(&self) -> BTreeSet<usize> {
        self.ranks.iter().flat_map(RankReport::awaited).map(|awaited| awaited.rank).collect()
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let suspects: Vec<_> = self.suspects().iter().map(|rank| format!("rank {rank}")).collect();
        let awaited = self.awaited();
        let has_answered = |&rank: &usize| self.ranks.binary_search_by_key(&rank, |own| own.rank).is_ok();
        if !suspects.is_empty() {
            write!(f, "the waiting ends at {}", suspects.join(", "))?;
        } else if awaited.is_empty() {
            write!(f, "no call waits for a particular rank")?;
        } else if awaited.iter().all(has_answered) {
            write!(f, "the ranks wait for each other")?;
        } else {
            write!(f, "the waiting leads to ranks that were not asked: `report` asks them all")?;
        }
        for RankReport { rank, waiting, unlisted, finished } in &self.ranks {
            write!(f, "\nrank {rank}{}", if waiting.is_empty() { " waits in no call" } else { "" })?;
            let shown = if f.alternate() { finished.len() } else { PRINTED_CALLS };
            for call in waiting.iter().rev().chain(finished.iter().rev().take(shown)) {
                write!(f, "\n  {call}")?;
            }
            if *unlisted > 0 {
                write!(f, "\n  and waits in {unlisted} newer calls")?;
            }
        }
        self.unanswered.iter().try_for_each(|(rank, why)| write!(f, "\nrank {rank} did not answer: {why}"))
    }
}

impl fmt::Display for CallRecord {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { operation, lane, outcome, awaited, waited } = self;
        match outcome {
            CallOutcome::Waiting => write!(f, "has waited {waited:.1?} in {operation}")?,
            CallOutcome::Done => write!(f, "finished {operation}")?,
            CallOutcome::Failed(_) => write!(f, "waited {waited:.1?} in {operation}")?,
        }
        lane.map_or(Ok(()), |lane| write!(f, " of lane {lane}"))?;
        for (index, Awaited { rank, entered }) in awaited.iter().enumerate() {
            let note = if *entered { "" } else { " (nothing heard)" };
            write!(f, "{} rank {rank}{note}", if index == 0 { " for" } else { "," })?;
        }
        let is_message = !matches!(operation, Operation::Collective { .. });
        match outcome {
            // The error's own words are about a collective, which closes its lane.
            CallOutcome::Failed(Error::Cancelled { .. }) if is_message => write!(f, ", and was dropped"),
            CallOutcome::Failed(cause) => write!(f, ", and failed: {cause}"),
            _ => Ok(()),
        }
    }
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Collective { call, number } => write!(f, "{call} #{number}"),
            Self::Send { to, dtype, count } => write!(f, "send({count} x {dtype}, to {to})"),
            Self::Recv { from: None, dtype, .. } => write!(f, "recv({dtype}, from any rank)"),
            Self::Recv { from: Some(from), dtype, count: 0 } => write!(f, "recv({dtype}, from {from})"),
            Self::Recv { from: Some(from), dtype, count } => {
                write!(f, "recv({count} x {dtype}, from {from})")
            }
        }
    }
}
