//! The short way through a port, for a call that has its channel to itself and ends within one turn.
//!
//! Such a call needs no conversation: an idle channel is the same before it and after it. The port only
//! notes what has passed, so that a call which has to wait after all can [adopt](Port::adopt) a
//! conversation and go on the general way.

use fanfold_core::View;

use super::{Head, Port};
use crate::nic::budget::UNIT_BYTES;
use crate::nic::channel::Seat;
use crate::nic::frame::{Address, ChannelId, Frame, Kind, Label};

/// What has passed since [`Port::begin_whole`].
#[derive(Clone, Copy, Debug, Default)]
pub struct Passed {
    pub spoke: bool,
    pub heard: bool,
    pub sent: u32,
    pub arrived: u32,
    pub offer: Option<[u64; 2]>,
}

impl Port {
    /// The most bytes in such a frame. A larger one is better read straight into the caller's memory.
    pub const LARGEST_WHOLE_BYTES: usize = 64 << 10;

    /// Whether the short way is open in this channel.
    #[inline(always)]
    pub fn begin_whole(&mut self, id: ChannelId) -> bool {
        self.passed = Passed::default();
        self.gone.is_none() && self.outbox.is_empty() && self.channels.is_idle(id)
    }

    /// Sends one frame at once: all of the call's bytes for this peer if `kind` is [`Kind::Paid`].
    #[inline(always)]
    pub fn send_whole(&mut self, address: Address, kind: Kind, label: Label, payload: View<'_>) -> bool {
        let Some(link) = self.link.as_mut() else { return false };
        let len = if kind == Kind::Paid { payload.len() as u64 } else { 0 };
        let charge = self.budget.quote(len);
        let header = address.header(kind, !self.passed.spoke, label, charge, self.budget.released());
        if u64::from(charge) * UNIT_BYTES < len || !link.send(&header, payload).unwrap_or(false) {
            return false;
        }
        self.budget.sent(charge);
        self.accepted += 1;
        (self.passed.spoke, self.passed.sent) = (true, len as u32);
        true
    }

    /// The label and length of the next frame on the link, if it is the call's and of this kind. It looks
    /// again as long as there is no frame and `relax` returns true, and consumes nothing.
    #[inline(always)]
    pub fn await_whole(
        &mut self,
        address: Address,
        kind: Kind,
        mut relax: impl FnMut() -> bool,
    ) -> Option<(Label, usize)> {
        self.attended = true;
        let link = self.link.as_mut().filter(|_| self.head == Head::Unread)?;
        loop {
            match link.peek_whole(Self::LARGEST_WHOLE_BYTES) {
                Ok(Some((header, len @ ..=Self::LARGEST_WHOLE_BYTES))) => {
                    return address.label_in(header, kind, !self.passed.heard).zip(Some(len));
                }
                Ok(None) if relax() => {}
                _ => return None,
            }
        }
    }

    /// The payload that [`Self::await_whole`] found.
    #[inline(always)]
    pub fn whole(&self) -> View<'_> {
        self.link.as_ref().map_or(View::EMPTY, |link| link.payload())
    }

    /// Consumes the frame that [`Self::await_whole`] found, which held `data` of the call's bytes.
    #[inline(always)]
    pub fn take_whole(&mut self, data: usize) {
        let Some(link) = &mut self.link else { return };
        let (charge, released) = Frame::accounts(&link.take_whole());
        self.refund(released);
        self.budget.release(charge.into());
        self.send_credit_if_due();
        (self.passed.heard, self.passed.arrived) = (true, data as u32);
    }

    /// Whether every frame is on its way for good, as of the last flush.
    #[inline(always)]
    pub fn is_flushed(&self) -> bool {
        self.flushed == self.accepted
    }

    /// Enters what has passed in the conversation that the call has since been given.
    pub fn adopt(&mut self, seat: Seat, label: Label) {
        let Passed { spoke, heard, sent, arrived, offer } = std::mem::take(&mut self.passed);
        self.channels[seat.channel].sent(spoke.into());
        self.channels[seat.channel].follow(heard.into());
        let conversation = &mut self.channels[seat];
        (conversation.label, conversation.described) = (label, true);
        let (out, inflow) = (&mut conversation.out, &mut conversation.inflow);
        (out.spoke, out.sent, out.allowed) = (spoke, sent.into(), sent.into());
        out.last_frame = if spoke { self.accepted } else { 0 };
        (inflow.heard, inflow.arrived, inflow.consumed) = (heard, arrived.into(), arrived.into());
        inflow.offer = offer;
    }
}
