//! Why a window refused.

use serde::{Deserialize, Serialize};

use crate::DataType;

/// Why a window refused. Positions count elements.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's message explains its fields")]
pub enum WindowError {
    /// The grant has ended, or this holder has finished with it.
    #[error("the grant was revoked, has expired or is finished: its owner must make a new grant")]
    Revoked,

    /// The ticket is for another holder, or comes from another communicator or connection.
    #[error("the ticket was not made for this rank on this communicator or connection: ask for one that is")]
    Foreign,

    /// A put or an atomic was tried on a grant for reading.
    #[error("the grant is read-only: its owner must grant `Access::Write` for a put or an atomic")]
    ReadOnly,

    /// An access does not lie inside the grant.
    #[error("the range {start}..{end} is not inside a grant of {len} elements")]
    OutOfRange { start: usize, end: usize, len: usize },

    /// A ticket was decoded with another element type than it was made with.
    #[error("the grant holds {granted}, but its ticket was opened as {wanted}: open it as {granted}")]
    Type { granted: DataType, wanted: DataType },

    /// The elements are granted or borrowed, and one of the two uses writes.
    #[error(
        "elements {start}..{end} of the window are in use, and one of the two uses writes: take their grant back or drop their guard first"
    )]
    InUse { start: usize, end: usize },

    /// The values to store are not as many as the elements.
    #[error("cannot store {given} values in {len} elements of a window: make them as many")]
    Length { given: usize, len: usize },

    /// A list is longer than any call takes.
    #[error("a list of {count} ranges is longer than the limit of {most}: split it")]
    TooManyRanges { count: usize, most: usize },

    /// The owner is not reading its notices.
    #[error("the grant has {most} unread notices: its owner must await `notified` before it takes more")]
    UnreadNotices { most: usize },
}
