//! What a frame's header says.

use bytemuck::Contiguous;
use fanfold_transports::Header;

/// The purpose of a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Contiguous)]
#[repr(u8)]
pub enum Kind {
    /// Bytes of a conversation, whose sender needs no more grants.
    Paid,
    /// Bytes of a conversation, or none, whose sender will wait for a grant.
    Unpaid,
    /// The sender has entered the call, and has nothing else to say yet.
    Hello,
    /// The offsets of the sender's buffers in its heap.
    Offer,
    /// The sender's call has passed its deadline, or has heard that another has.
    Overdue,
    /// The sender's arguments were invalid. The payload is the error.
    Refusal,
    /// The sender has withdrawn its message.
    Void,
    /// The conversation that the receiver numbered `ticket` may send `label[0]` bytes in all.
    Grant,
    /// Nothing but `released`, for a sender that has run out of budget.
    Credit,
    /// The sender has closed the lane, and what follows belongs to its next use. The payload says why.
    Close,
    /// The sender has closed its communicator.
    Goodbye,
    /// Rank `label[0]` has died.
    Death,
    /// The message that the receiver numbered `ticket` is being read into offset `label[0]` of the heap.
    Destination,
    /// The second half of the message is at that destination already. Its frames follow all the same.
    Placed,
    /// A note about the sender's device memory. A call on host memory never reads it.
    Note,
    /// Bytes for the tray `label[0]`, which tell of leases if `label[1]` is set.
    Letters,
}

/// Which lane: the ids that users choose cannot collide with the library's own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Contiguous)]
#[repr(u8)]
pub enum Realm {
    /// The lane of the communicator itself.
    Main,
    /// A lane that the user numbered.
    Numbered,
    /// A lane that lasts for one call.
    Private,
    /// A lane that carries remote calls.
    Rpc,
    /// A lane that carries accesses to windows.
    Window,
    /// A lane on which ranks tell each other what they are doing.
    Inquiry,
}

/// The three queues that a lane has on a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Contiguous)]
#[repr(u8)]
pub enum Queue {
    /// Collectives, which are conversations in both directions.
    Collectives,
    /// Messages to the peer.
    Outgoing,
    /// Messages from the peer.
    Incoming,
}

impl Queue {
    /// The same queue as the other end of the link names it.
    #[inline(always)]
    fn at_peer(self) -> Self {
        match self {
            Self::Collectives => Self::Collectives,
            Self::Outgoing => Self::Incoming,
            Self::Incoming => Self::Outgoing,
        }
    }
}

/// A lane.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LaneId {
    /// Who chose the number.
    pub realm: Realm,
    /// The number.
    pub number: u64,
}

impl LaneId {
    /// The lane of the communicator itself.
    pub const MAIN: Self = Self { realm: Realm::Main, number: 0 };
}

/// One queue of one lane.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ChannelId {
    pub lane: LaneId,
    pub queue: Queue,
}

/// A call's description, or a message's type and length.
pub type Label = [u64; 2];

#[derive(Clone, Copy, Debug)]
pub struct Frame {
    pub kind: Kind,
    /// As the end that holds this value names it: decoding swaps `Outgoing` and `Incoming`.
    pub channel: ChannelId,
    pub label: Label,
    /// The sender's own number for the conversation.
    pub ticket: u32,
    /// How far the conversation lies beyond the furthest one that the sender had mentioned.
    pub step: i32,
    /// Units of the sender's budget that this frame charges to the conversation.
    pub charge: u16,
    /// All the units of the receiver's budget that the sender has let go of, wrapping.
    pub released: u32,
}

impl Frame {
    /// A frame that belongs to no conversation.
    #[inline]
    pub fn bare(kind: Kind, channel: ChannelId) -> Self {
        Self { kind, channel, label: [0; 2], ticket: 0, step: 0, charge: 0, released: 0 }
    }

    /// A frame about the link as a whole.
    pub fn about_link(kind: Kind) -> Self {
        Self::bare(kind, ChannelId { lane: LaneId::MAIN, queue: Queue::Collectives })
    }

    #[inline]
    pub fn encode(&self) -> Header {
        let mut header =
            Address::of(self.channel).header(self.kind, false, self.label, self.charge, self.released);
        header[1] = u64::from(self.ticket) | u64::from(self.step as u32) << 32;
        header
    }

    /// The `charge` and `released` of a header.
    #[inline(always)]
    pub fn accounts(&[tags, ..]: &Header) -> (u16, u32) {
        ((tags >> 16) as u16, (tags >> 32) as u32)
    }

    #[inline(always)]
    pub fn decode(header: &Header) -> Option<Self> {
        let (&[tags, order, number, first, second], (charge, released)) = (header, Self::accounts(header));
        let queue = Queue::from_integer((tags >> 8) as u8 & 15)?.at_peer();
        let realm = Realm::from_integer((tags >> 12) as u8 & 15)?;
        Some(Self {
            kind: Kind::from_integer(tags as u8)?,
            channel: ChannelId { lane: LaneId { realm, number }, queue },
            label: [first, second],
            ticket: order as u32,
            step: (order >> 32) as i32,
            charge,
            released,
        })
    }
}

/// A channel as it stands in headers, for frames whose step is 0 or 1.
#[derive(Clone, Copy, Debug)]
pub struct Address {
    outgoing: u64,
    incoming: u64,
    number: u64,
}

impl Address {
    #[inline(always)]
    pub fn of(ChannelId { lane, queue }: ChannelId) -> Self {
        let tags = |queue: Queue| (queue as u64) << 8 | (lane.realm as u64) << 12;
        Self { outgoing: tags(queue), incoming: tags(queue.at_peer()), number: lane.number }
    }

    #[inline(always)]
    pub fn header(self, kind: Kind, step: bool, label: Label, charge: u16, released: u32) -> Header {
        let tags = kind as u64 | self.outgoing | u64::from(charge) << 16 | u64::from(released) << 32;
        [tags, u64::from(step) << 32, self.number, label[0], label[1]]
    }

    /// The label of a header from the peer, if it has this channel, kind and step.
    #[inline(always)]
    pub fn label_in(
        self,
        &[tags, order, number, first, second]: &Header,
        kind: Kind,
        step: bool,
    ) -> Option<Label> {
        let is_wanted = tags & 0xffff == kind as u64 | self.incoming
            && order >> 32 == u64::from(step)
            && number == self.number;
        is_wanted.then_some([first, second])
    }
}
