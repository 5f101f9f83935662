//! Letters: two streams of bytes on each link that need no conversation, for remote calls.
//!
//! They go ahead of bulk data, and whoever reads the link puts them in their tray. Their senders do the
//! flow control, and the port only ends a link whose peer does none.

use std::io;

use fanfold_core::memory::LenderHeap;

use super::{Alert, Port};
use crate::nic::conversation::Holder;
use crate::nic::frame::{ChannelId, Frame, Kind};
use crate::nic::{Seat, SleeperId};

/// What every link takes in one frame.
const FRAME_BYTES: usize = 64 << 10;
/// Twice what the most calls in flight come to, with the largest letters and full windows.
const MOST_UNREAD_BYTES: usize = 192 << 20;

/// Whom letters are for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tray {
    /// The server.
    Requests,
    /// The client.
    Replies,
}

#[derive(Default)]
pub struct Letters {
    pub unread: [Vec<u8>; 2],
    /// The peer's heap, once it has leased some. It outlasts the link, as unread letters do.
    pub heap: Option<LenderHeap>,
    /// Who reads the replies.
    pub client: Option<SleeperId>,
}

impl Port {
    /// Sends or queues `bytes`. `leases` says that they tell of leases of this process's heap.
    pub fn post_letters(&mut self, tray: Tray, bytes: &[u8], leases: bool) {
        let frame = Frame { label: [tray as u64, leases.into()], ..Frame::about_link(Kind::Letters) };
        bytes.chunks(FRAME_BYTES).for_each(|chunk| self.post(frame, chunk.into()));
    }

    /// Takes a frame of letters that has arrived whole.
    pub(super) fn file_letters(&mut self, frame: &Frame, len: usize) -> io::Result<()> {
        let (Some(link), [tray, leases]) = (&mut self.link, frame.label) else { return Ok(()) };
        let unread = (self.letters.unread.get_mut(tray as usize))
            .filter(|unread| unread.len() + len <= MOST_UNREAD_BYTES)
            .ok_or_else(|| io::Error::other("it sent more remote calls than may be in flight"))?;
        link.payload().append_to(unread);
        link.consume(len);
        if leases != 0 && self.letters.heap.is_none() {
            // Without it the leases cannot be claimed, which fails their calls.
            self.letters.heap = link.peer_heap().and_then(|heap| LenderHeap::new(heap).ok());
        }
        let client = self.letters.client.map(Alert::Sleeper);
        self.alerts.extend(if tray == Tray::Requests as u64 { Some(Alert::Server) } else { client });
        Ok(())
    }

    /// Whether a call is there to read the conversation.
    pub fn is_claimed(&self, seat: Seat) -> bool {
        self.channels[seat].holder == Holder::Call
    }

    /// Throws away the messages of a channel that no receive has claimed.
    pub fn discard_messages(&mut self, id: ChannelId) {
        let Some(channel) = self.channels.find(id) else { return };
        let (first, count) =
            (self.channels[channel].first_ticket(), self.channels[channel].conversations.len());
        for seat in (0..count as u32).map(|offset| Seat { channel, ticket: first.wrapping_add(offset) }) {
            if self.channels[seat].holder == Holder::Nobody {
                self.mark_ended(seat);
            }
        }
        self.channels.tidy(channel);
        self.send_credit_if_due();
    }
}
