//! Why a remote call failed.

use serde::{Deserialize, Serialize};

/// Why a remote call failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
#[non_exhaustive]
pub enum RpcError {
    /// The server has no such method.
    #[error("there is no such method")]
    UnknownMethod,
}
