//! The trace of a job, and the flight recorder's reports.

use std::sync::Arc;

pub use fanfold_actors::observe::TraceContext;
use fanfold_actors::pipeline::Node;
use fanfold_core::Result;

use crate::join::Membership;
use crate::wiring::{self, Opening};

/// Starts a communicator's node.
#[allow(dead_code)]
pub(crate) fn start(membership: Membership) -> Result<(Arc<Node>, Opening)> {
    wiring::start(membership)
}

/// Notes that a communicator has closed.
#[allow(dead_code)]
pub(crate) fn leave(_: &Node) -> impl Future<Output = ()> + Send + 'static {
    async {}
}
