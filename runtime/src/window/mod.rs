//! One-sided access to a peer's memory.
