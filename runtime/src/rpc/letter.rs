//! What the two ends of a call write to each other.
//!
//! A letter is its length as four bytes, a head in postcard, and the body of its parcel if that is small.
//!
//! The server ends every call with exactly one last letter, after all the call's messages. A client that
//! gives up on a call, or on sending its messages, says `Cancel` after the last of them. So each end knows
//! when to throw away the messages that nobody will receive.

use std::sync::Arc;
use std::time::Duration;

use fanfold_actors::pipeline::{LaneId, Letterbox, Realm};
use fanfold_core::RpcError;
use serde::{Deserialize, Serialize};

use super::parcel::Label;
use crate::TraceContext;

/// A stream may be this many bytes of [`Label::cost`] ahead of its reader.
pub const WINDOW_BYTES: u32 = 64 << 10;

/// A method's name travels in its call's letter, which must stay small.
pub const MOST_NAME_BYTES: usize = 4 << 10;

/// Letters leave together, which on TCP saves most of their cost, until there are so many bytes.
const BATCH_BYTES: usize = 32 << 10;
/// Several times the largest head and body.
const MOST_LETTER_BYTES: usize = 1 << 20;

#[derive(Serialize, Deserialize)]
pub enum Request<'a> {
    Call(#[serde(borrow)] Opening<'a>),
    Cancel {
        id: u64,
    },
    /// The reader of a stream has taken so many bytes of its window.
    Credit {
        id: u64,
        bytes: u32,
    },
}

#[derive(Serialize, Deserialize)]
pub struct Opening<'a> {
    pub id: u64,
    pub method: &'a str,
    pub streams: bool,
    pub time_left: Option<Duration>,
    pub trace: Option<TraceContext>,
    pub label: Label,
}

#[derive(Serialize, Deserialize)]
pub enum Reply {
    /// One of a stream's replies, or an only one whose messages follow.
    Item { id: u64, label: Label },
    /// An only reply that needs no messages, and the call's last letter.
    Only { id: u64, label: Label },
    /// The last letter of any other call.
    End { id: u64, failure: Option<RpcError> },
}

/// The lane for the messages of a call's argument.
pub fn argument_lane(id: u64) -> LaneId {
    LaneId { realm: Realm::Rpc, number: id << 1 }
}

/// The lane for the messages of its replies.
pub fn reply_lane(id: u64) -> LaneId {
    LaneId { realm: Realm::Rpc, number: id << 1 | 1 }
}

/// The letters to one peer that have yet to leave.
pub struct Outbox {
    letterbox: Arc<Letterbox>,
    bytes: Vec<u8>,
    has_leases: bool,
}

impl Outbox {
    pub fn new(letterbox: Arc<Letterbox>) -> Self {
        Self { letterbox, bytes: Vec::new(), has_leases: false }
    }

    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    /// Adds a letter that has no parcel.
    pub fn say(&mut self, head: &impl Serialize) {
        self.write(head, &[], false);
    }

    pub fn write(&mut self, head: &impl Serialize, body: &[u8], has_leases: bool) {
        let start = self.bytes.len();
        self.bytes.extend_from_slice(&[0; size_of::<u32>()]);
        postcard::to_io(head, &mut self.bytes).expect("a head is plain data, and a Vec takes any bytes");
        self.bytes.extend_from_slice(body);
        let (len, letter) = self.bytes[start..].split_at_mut(size_of::<u32>());
        len.copy_from_slice(&(letter.len() as u32).to_le_bytes());
        self.has_leases |= has_leases;
        if self.bytes.len() >= BATCH_BYTES {
            self.flush();
        }
    }

    /// Returns whether there was anything to send.
    pub fn flush(&mut self) -> bool {
        if self.bytes.is_empty() {
            return false;
        }
        self.letterbox.post(&self.bytes, std::mem::take(&mut self.has_leases));
        self.bytes.clear();
        true
    }
}

/// The peer does not follow the protocol.
pub struct Malformed;

/// The head and body of the first letter in `unread`, which moves past it, if it has arrived whole.
pub fn next<'a, Head: Deserialize<'a>>(unread: &mut &'a [u8]) -> Result<Option<(Head, &'a [u8])>, Malformed> {
    let Some((len, rest)) = unread.split_first_chunk() else { return Ok(None) };
    let len = u32::from_le_bytes(*len) as usize;
    if len > MOST_LETTER_BYTES {
        return Err(Malformed);
    }
    let Some((letter, rest)) = rest.split_at_checked(len) else { return Ok(None) };
    *unread = rest;
    postcard::take_from_bytes(letter).map(Some).map_err(|_| Malformed)
}
