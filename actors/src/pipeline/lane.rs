//! Handles to a node's lanes.

use std::sync::Arc;

use fanfold_core::Error;

use super::node::Node;
use super::reservation::Order;
use super::turns::Turns;
use crate::nic::{ChannelId, LaneId, Queue};

/// A handle to a lane. A lane that has failed stays closed on this rank until its last handle goes.
pub struct Lane {
    pub(super) node: Arc<Node>,
    pub(super) id: LaneId,
    pub(super) order: Arc<Order>,
}

impl Lane {
    /// A handle to the lane `id` of `node`.
    pub fn new(node: Arc<Node>, id: LaneId) -> Self {
        let mut lanes = node.lanes.lock();
        let (handles, order) = lanes.entry(id).or_default();
        *handles += 1;
        let order = order.clone();
        drop(lanes);
        Self { node, id, order }
    }

    /// The node that the lane is on.
    #[inline]
    pub fn node(&self) -> &Arc<Node> {
        &self.node
    }

    /// Why the lane is closed, if this rank has heard that it is. It passes that on.
    pub fn closure(&self) -> Option<Error> {
        self.spread_closure(&mut self.node.turns())
    }

    #[inline]
    pub(super) fn channel(&self, queue: Queue) -> ChannelId {
        ChannelId { lane: self.id, queue }
    }

    /// If the lane is closed on any link, closes it on all of them and returns why.
    pub(super) fn spread_closure(&self, turns: &mut Turns<'_>) -> Option<Error> {
        let id = self.channel(Queue::Collectives);
        let cause = self.node.neighbours.iter().find_map(|&port| turns[port].closure(id))?.clone();
        self.close(turns, &cause);
        Some(cause)
    }

    pub(super) fn close(&self, turns: &mut Turns<'_>, cause: &Error) {
        for &port in &self.node.neighbours {
            let channel = turns[port].channels.open(self.channel(Queue::Collectives));
            turns[port].close_lane(channel, cause);
            turns.flush(port);
        }
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        let mut lanes = self.node.lanes.lock();
        let Some((handles, _)) = lanes.get_mut(&self.id) else { return };
        *handles -= 1;
        if *handles > 0 {
            return;
        }
        lanes.remove(&self.id);
        // A new handle may be made from here on, but its calls wait for these turns.
        let mut turns = self.node.turns();
        drop(lanes);
        if self.spread_closure(&mut turns).is_some() {
            for &port in &self.node.neighbours {
                turns[port].reopen_lane(self.channel(Queue::Collectives));
            }
        }
    }
}
