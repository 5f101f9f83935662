//! Why a window refused.

use serde::{Deserialize, Serialize};

/// Why a window refused.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
#[non_exhaustive]
pub enum WindowError {
    /// The grant has ended.
    #[error("the grant has been taken back")]
    Revoked,
}
