//! The flight recorder: a node's last calls, and those that wait.

use fanfold_core::DataType;

use crate::nic::Label;
use crate::pipeline::{LaneId, Node};

const COLLECTIVE: u64 = 0;
const SEND: u64 = 1;
const RECV: u64 = 2;
const ANY_RANK: u64 = u64::MAX;

/// A call, in the words that are at hand on the hot path: a label, the lane's number, and then a
/// collective's number above the lane's realm and the sort of call.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Subject([u64; 4]);

impl Subject {
    #[inline(always)]
    fn new(sort: u64, lane: LaneId, [first, second]: Label, number: u64) -> Self {
        Self([first, second, lane.number, number << 16 | sort << 8 | lane.realm as u64])
    }

    #[inline(always)]
    pub fn collective(lane: LaneId, label: Label, number: u64) -> Self {
        Self::new(COLLECTIVE, lane, label, number)
    }

    /// The library's own messages are left out.
    #[inline(always)]
    pub fn send(lane: LaneId, to: usize, dtype: DataType, bytes: usize) -> Option<Self> {
        lane.is_users().then(|| Self::new(SEND, lane, [to as u64, bytes as u64], dtype as u64))
    }

    #[inline(always)]
    pub fn recv(lane: LaneId, from: Option<usize>, dtype: DataType, bytes: usize) -> Option<Self> {
        let from = from.map_or(ANY_RANK, |from| from as u64);
        lane.is_users().then(|| Self::new(RECV, lane, [from, bytes as u64], dtype as u64))
    }
}

/// What a node keeps for those who look inside.
#[derive(Debug, Default)]
pub struct Recorder {}

impl Node {
    pub(crate) fn record_message(&self, _: Option<Subject>) {}
}
