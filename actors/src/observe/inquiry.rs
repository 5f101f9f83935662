//! How ranks ask each other what they are doing.

use std::sync::Arc;

use crate::pipeline::{LaneId, Node, Realm};

pub(crate) const LANE: LaneId = LaneId { realm: Realm::Inquiry, number: 0 };

pub(crate) async fn hear(_: Arc<Node>, _: usize) {}

pub(crate) fn start(_: &Arc<Node>) {}
