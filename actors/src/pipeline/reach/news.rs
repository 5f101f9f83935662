//! What an owner hears of a grant.

use std::fmt;

use fanfold_core::Error;

/// Why a grant ended.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Ending {
    /// Every holder has finished.
    Finished,
    /// Its time ran out.
    Expired,
    /// Its owner took it back, or closed the communicator or connection of its last holder.
    Revoked,
    /// A holder went away without finishing, and no other is left. The error says which, and why.
    HolderGone(Error),
}

impl fmt::Display for Ending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Finished => f.write_str("its holders finished"),
            Self::Expired => f.write_str("it expired"),
            Self::Revoked => f.write_str("it was revoked"),
            Self::HolderGone(cause) => cause.fmt(f),
        }
    }
}

/// What a holder has told a grant's owner.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Notice {
    /// The holder's rank in its communicator. It means nothing for the other end of a connection.
    pub from: usize,
    /// What it said.
    pub value: u64,
}
