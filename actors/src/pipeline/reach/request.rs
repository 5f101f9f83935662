//! What a holder asks of an owner, and what it is told.
//!
//! | request | then from the holder | from the owner |
//! | --- | --- | --- |
//! | `Open` | | a length, and an [`Opened`] of that length |
//! | `Put` | the data | a word once it is in place, and for a large put one before it is sent |
//! | `Get` | | the data |
//! | any other | | a word |

use std::sync::atomic::{AtomicU64, Ordering};

use fanfold_core::DataType;
use fanfold_transports::rdma::Key;
use serde::{Deserialize, Serialize};

use super::near::Location;
use super::runs::{MOST_RANGES, Pages, Run, Runs};

/// A larger put waits until the owner is reading. Sent unasked, it would be set aside and copied again,
/// which from here on takes longer than the round trip.
pub const UNASKED_BYTES: usize = 512 << 10;
/// Two lists, with each run as two numbers of up to ten bytes, and room to spare.
pub const LONGEST_REQUEST_BYTES: usize = 64 * MOST_RANGES;

/// Names a grant to its owner.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Voucher {
    /// The owner's rank.
    pub owner: usize,
    /// Drawn at random by the owner's node, so that it means nothing to another.
    pub(super) issuer: u64,
    pub(super) grant: u64,
}

#[derive(Serialize, Deserialize)]
pub struct Request {
    pub voucher: Voucher,
    pub verb: Verb,
}

/// Positions are bytes, counted through the grant's pages.
#[derive(Serialize, Deserialize)]
pub enum Verb {
    Open(DataType, Means),
    Put(Runs),
    Get(Runs),
    /// A put that the owner's GPU is to copy from the holder's. The answer is 0 if it cannot reach that.
    Fetch {
        data: Box<Location>,
        from: Runs,
        to: Runs,
    },
    Atomic(usize, Atomic),
    Notify(u64),
    Finish,
}

/// What a holder could reach the owner's memory with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Means {
    /// Only their link.
    Frames,
    /// The [visit](super::visit) with this token, from this process.
    Visit { token: u64, process: u64 },
    /// RDMA [cards](super::cards).
    Cards,
}

/// A change to one 64-bit word, which gives back what the word held.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Atomic {
    /// Adds this, wrapping.
    Add(u64),
    /// Stores the second if the word holds the first.
    Swap(u64, u64),
}

impl Atomic {
    #[inline]
    pub(super) fn apply(self, word: &AtomicU64) -> u64 {
        match self {
            Self::Add(addend) => word.fetch_add(addend, Ordering::SeqCst),
            Self::Swap(expected, new) => word
                .compare_exchange(expected, new, Ordering::SeqCst, Ordering::SeqCst)
                .unwrap_or_else(|held| held),
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct Opened {
    pub len_bytes: usize,
    pub is_writable: bool,
    pub way: Way,
}

/// How the holder's data moves.
#[derive(Serialize, Deserialize)]
pub enum Way {
    /// In frames, which the owner's control thread serves.
    Served,
    /// Straight to and from the window, at these offsets of the owner's heap.
    Mapped { window: Run, gate: u64, pages: Pages },
    /// For its data on a GPU, [near](super::near) enough. The gate is at this offset of the owner's heap.
    Lent { window: Box<Location>, gate: u64, pages: Pages },
    /// By the holder's cards, with a key for each page.
    Exposed { keys: Vec<Key>, pages: Pages },
}
