//! The TCP connection of an RDMA link. It is always armed, so that reading frames costs no system call.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use fanfold_core::View;
use serde::{Deserialize, Serialize};

use super::inbox::Inbox;
use super::ring::Ring;
use crate::rdma::verbs::Address;
use crate::{Interest, Link, TcpLink};

/// The first word of a header. A frame's position is the second.
const MESSAGE: u64 = 0;
const FRAME: u64 = 1;

/// What the two ends of a link tell each other.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Message {
    /// The sender has closed a rail, on which it had received so many frames.
    Closed { rail: usize, received: u64 },
    /// The frames before this position have been consumed.
    Credit(u64),
    /// The sender has hung up, and its last frame ends at this position.
    End(u64),
    /// The sender has a new gate.
    Knock { rail: usize, gate: Address },
    /// The answer: the queue pair that is connected to it, if one could be made.
    Admit { rail: usize, gate: Address, accessed: Option<Address> },
}

enum Item {
    Message(Message),
    /// So many bytes at a position of the outgoing ring.
    Frame(u64, usize),
}

pub struct Backstop {
    pub tcp: TcpLink,
    ring: Arc<Ring>,
    unsent: VecDeque<Item>,
    is_flushed: bool,
    pub armed: Option<Interest>,
}

impl Backstop {
    pub fn new(tcp: TcpLink, ring: Arc<Ring>) -> Self {
        Self { tcp, ring, unsent: VecDeque::new(), is_flushed: true, armed: None }
    }

    pub fn tell(&mut self, message: Message) {
        self.unsent.push_back(Item::Message(message));
    }

    /// The frame must be whole in the ring.
    pub fn add_frame(&mut self, position: u64, bytes: usize) {
        self.unsent.push_back(Item::Frame(position, bytes));
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.unsent.is_empty() && self.is_flushed
    }

    /// Sends what there is room for. A connection that cannot be written to is found dead by reading.
    pub fn push(&mut self) {
        while let Some(item) = self.unsent.front() {
            let sent = match *item {
                Item::Message(message) => postcard::to_stdvec(&message)
                    .map_err(io::Error::other)
                    .and_then(|bytes| self.tcp.send(&[MESSAGE, 0, 0, 0, 0], bytes[..].into())),
                Item::Frame(position, bytes) => {
                    // SAFETY: no card writes to the outgoing ring.
                    let frame: View<'_> = *unsafe { self.ring.frame(position, bytes) };
                    self.tcp.send(&[FRAME, position, 0, 0, 0], frame)
                }
            };
            if !sent.unwrap_or(false) {
                break;
            }
            self.unsent.pop_front();
        }
        self.is_flushed = self.tcp.flush().unwrap_or(false);
    }

    pub fn arm(&mut self) -> io::Result<()> {
        let interest = if self.is_idle() { Interest::Frames } else { Interest::FramesAndRoom };
        if self.armed.replace(interest) == Some(interest) { Ok(()) } else { self.tcp.arm(interest) }
    }

    /// Reads the next thing that has arrived whole: a message, or else a frame, which goes to `inbox`.
    pub fn read(&mut self, inbox: &mut Inbox) -> io::Result<Option<Option<Message>>> {
        let Some((&[kind, position, ..], len)) = self.tcp.peek_whole(usize::MAX)? else { return Ok(None) };
        let message = if kind == FRAME {
            inbox.deliver(position, self.tcp.payload()).map(|()| None)
        } else {
            let mut bytes = Vec::new();
            self.tcp.payload().append_to(&mut bytes);
            postcard::from_bytes(&bytes).map(Some).map_err(io::Error::other)
        };
        self.tcp.consume(len);
        message.map(Some)
    }
}
