//! How a node gets at a peer's memory without the peer's help.
