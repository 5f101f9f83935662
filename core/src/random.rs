//! Random numbers that cannot fail, for ids and choices. They are not for secrets.

use std::hash::{BuildHasher, RandomState};

/// Random bits, with no system call. A forked child draws the same ones as its parent.
pub fn random_bits() -> u64 {
    RandomState::new().hash_one(())
}

/// Random bits that no other process draws, even a forked one.
pub fn random_id() -> u64 {
    RandomState::new().hash_one(std::process::id())
}
