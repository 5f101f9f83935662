//! Why a remote call failed.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// Why a remote call failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's message explains its fields")]
pub enum RpcError {
    /// The server has no such method.
    #[error("there is no such method")]
    UnknownMethod,

    /// One end declares the method as streaming, and the other does not.
    #[error("the server's method {}: declare it alike at both ends", if *.streams { "streams its replies" } else { "has one reply" })]
    WrongKind { streams: bool },

    /// The argument could not be serialised, or is not of the type that the handler takes.
    #[error("its argument {0}")]
    Argument(String),

    /// The reply could not be serialised, or is not of the type that the caller expects.
    #[error("its reply {0}")]
    Reply(String),

    /// An argument or a reply is larger than its receiver takes.
    #[error(
        "{bytes} bytes are over the receiver's limit of {limit}: send less in one call, or raise the limit"
    )]
    TooLarge { bytes: u64, limit: u64 },

    /// The handler returned an error, whose message and causes these are.
    #[error("{0}")]
    Handler(String),

    /// The handler panicked.
    #[error("its handler panicked: {0}")]
    Panicked(String),

    /// The call passed its deadline, and its handler has been cancelled.
    #[error("it timed out after {after:?}")]
    Timeout { after: Duration },

    /// The caller no longer waits for the reply.
    #[error("it was cancelled")]
    Cancelled,

    /// The server was stopped before it had replied.
    #[error("the server has stopped")]
    Stopped,

    /// A buffer could not be moved.
    #[error("a buffer could not be moved: {0}")]
    Transfer(String),
}
