//! How a node gets at a peer's memory without the peer's help.

/// Has a new node answer the accesses that its peers make.
pub(super) fn start(_: &std::sync::Arc<super::Node>) {}
