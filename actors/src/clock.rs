//! The time that calls and actors go by.

use std::time::Instant;

/// Where the time comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Clock {
    /// The system. A caller's runtime may be paused, so its clock will not do.
    Real,
    /// The paused runtime that runs a whole simulated world. No call spins, since no time would pass.
    Virtual,
}

impl Clock {
    #[inline]
    pub(crate) fn now(self) -> Instant {
        match self {
            Self::Real => Instant::now(),
            Self::Virtual => tokio::time::Instant::now().into_std(),
        }
    }
}
