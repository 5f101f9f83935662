//! What workers and shards say to each other.
//!
//! `B` is a host or a device buffer. The two ends of a call need not agree on which.

use std::ops::Range;
use std::sync::Arc;

use fanfold::Address;
use fanfold::rpc::{Method, Streaming};
use serde::{Deserialize, Serialize};

/// How many steps have been applied.
pub type Version = u64;

/// Names one gradient among those of all workers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Step {
    pub worker: u32,
    pub number: u32,
}

/// One shard's weights, which never change.
#[derive(Serialize, Deserialize)]
pub struct Snapshot<B> {
    pub version: Version,
    pub weights: B,
}

/// Where the shards are, in order.
pub const SHARDS: Method<(), Vec<Address>> = Method::new("shards");

/// A shard's weights at this version, or else its latest. `None` means that the version is too old.
pub const fn pull<B>() -> Method<Option<Version>, Option<Arc<Snapshot<B>>>> {
    Method::new("pull")
}

/// Hands a shard its part of a gradient. It replies once, and keeps the part while the call is open.
pub const fn stage<B>() -> Streaming<(Step, B), ()> {
    Streaming::new("stage")
}

/// Has all shards apply a step, and gives the new version. If one lacks its part, none does. Ask shard 0.
pub const COMMIT: Method<Step, Option<Version>> = Method::new("commit");

/// Ends the service. Ask shard 0.
pub const STOP: Method<(), ()> = Method::new("stop");

/// Which of `len` weights a shard holds.
pub fn share(len: usize, shard: usize, shards: usize) -> Range<usize> {
    len * shard / shards..len * (shard + 1) / shards
}
