//! Matching: which call a frame belongs to.
//!
//! A **channel** is one queue of one lane on one link. Calls take **tickets** in it in the order they
//! are made. Ranks never compare ticket numbers. A frame says only how far its call lies beyond the
//! furthest one that the sender has mentioned, and the receiver takes the same step among its own.
//! When all calls have ended, both ends stand at their last ticket, which is just where a new channel
//! starts. So either end may forget an idle channel without telling the other.

use std::collections::VecDeque;
use std::ops::{Index, IndexMut};
use std::sync::Arc;

use fanfold_core::Error;
use fanfold_core::memory::Loan;
use rustc_hash::FxHashMap;

use super::conversation::{Conversation, Holder};
use super::frame::{ChannelId, LaneId};

/// A conversation's place on its link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Seat {
    pub channel: u32,
    pub ticket: u32,
}

#[derive(Debug)]
pub struct Channel {
    pub id: ChannelId,
    /// The ticket of the first conversation. All tickets wrap.
    first: u32,
    pub conversations: VecDeque<Conversation>,
    next: u32,
    furthest_sent: u32,
    furthest_heard: u32,
    /// The peer is overdue in a call that this rank has finished, so it is not to blame for the next.
    pub peer_is_held_up: bool,
    /// Why the lane is closed: for its present use, then for later ones that the peer has got to.
    pub closures: VecDeque<Arc<Error>>,
    /// It was closed and without a handle at the last sweep.
    forsaken: bool,
    /// `Close` frames that the peer has yet to answer. Until it has, its frames are stale.
    pub unanswered: u32,
    /// Memory that the peer may touch until then.
    pub loans: Vec<Loan>,
}

impl Channel {
    fn new(id: ChannelId) -> Self {
        Self {
            id,
            first: 0,
            conversations: VecDeque::new(),
            next: 0,
            furthest_sent: 0,
            furthest_heard: 0,
            peer_is_held_up: false,
            closures: VecDeque::new(),
            forsaken: false,
            unanswered: 0,
            loans: Vec::new(),
        }
    }

    pub fn first_ticket(&self) -> u32 {
        self.first
    }

    /// Starts a new use of the lane, after all the conversations there are.
    pub fn restart(&mut self) {
        self.next = self.first.wrapping_add(self.conversations.len() as u32);
        self.furthest_sent = self.next.wrapping_sub(1);
        self.furthest_heard = self.furthest_sent;
        (self.peer_is_held_up, self.forsaken) = (false, false);
    }

    #[inline]
    pub fn get_mut(&mut self, ticket: u32) -> Option<&mut Conversation> {
        self.conversations.get_mut(ticket.wrapping_sub(self.first) as usize)
    }

    /// Makes sure that `ticket` has a conversation, unless it lies in the past.
    #[inline]
    fn reach(&mut self, ticket: u32) -> Option<&mut Conversation> {
        let index = usize::try_from(ticket.wrapping_sub(self.first) as i32).ok()?;
        if self.conversations.capacity() == 0 {
            // Most lanes have one call at a time, and growing would make room for four.
            self.conversations.reserve_exact(1);
        }
        while self.conversations.len() <= index {
            self.conversations.push_back(Conversation::default());
        }
        self.conversations.get_mut(index)
    }

    /// The step that names `ticket` in the next frame.
    #[inline]
    pub fn step_to(&self, ticket: u32) -> i32 {
        ticket.wrapping_sub(self.furthest_sent) as i32
    }

    #[inline]
    pub fn sent(&mut self, step: i32) {
        self.furthest_sent = self.furthest_sent.wrapping_add(step.max(0) as u32);
    }

    #[inline]
    pub fn follow(&mut self, step: i32) {
        self.furthest_heard = self.furthest_heard.wrapping_add(step.max(0) as u32);
    }

    /// Takes the peer's step, and returns the ticket it leads to unless that conversation has ended.
    #[inline]
    pub fn heard(&mut self, step: i32) -> Option<u32> {
        let ticket = self.furthest_heard.wrapping_add_signed(step);
        self.follow(step);
        (self.reach(ticket)?.holder != Holder::Ended).then_some(ticket)
    }

    #[inline]
    fn is_idle(&self) -> bool {
        self.conversations.is_empty() && self.closures.is_empty() && self.unanswered == 0
    }
}

/// The channels of one link.
#[derive(Debug, Default)]
pub struct Channels {
    /// Forgotten channels stay here to be reused, with their capacity.
    all: Vec<Channel>,
    forgotten: Vec<u32>,
    by_id: FxHashMap<ChannelId, u32>,
    /// The one used last, which is kept even if idle: the next call is likely to want it.
    recent: Option<(ChannelId, u32)>,
    /// New channels start at this ticket, so that a late grant never finds a newer conversation.
    issued: u32,
}

impl Channels {
    #[inline]
    pub fn find(&self, id: ChannelId) -> Option<u32> {
        match self.recent {
            Some((recent, index)) if recent == id => Some(index),
            _ => self.by_id.get(&id).copied(),
        }
    }

    /// Finds or makes a channel. If it is idle, the index lasts only until another is opened.
    #[inline]
    pub fn open(&mut self, id: ChannelId) -> u32 {
        match self.recent {
            Some((recent, index)) if recent == id => index,
            _ => self.switch_to(id),
        }
    }

    #[inline(never)]
    fn switch_to(&mut self, id: ChannelId) -> u32 {
        if let Some((_, previous)) = self.recent.take() {
            self.tidy(previous);
        }
        let index = *self.by_id.entry(id).or_insert_with(|| {
            let index = self.forgotten.pop().unwrap_or_else(|| {
                self.all.push(Channel::new(id));
                self.all.len() as u32 - 1
            });
            let channel = &mut self.all[index as usize];
            (channel.id, channel.first) = (id, self.issued);
            channel.restart();
            index
        });
        self.recent = Some((id, index));
        index
    }

    /// Whether nothing is going on in a channel.
    #[inline(always)]
    pub fn is_idle(&self, id: ChannelId) -> bool {
        match self.recent {
            Some((recent, index)) if recent == id => self[index].is_idle(),
            // Only the recent channel is kept while idle.
            recent => self.by_id.len() <= recent.iter().len() || !self.by_id.contains_key(&id),
        }
    }

    /// Keeps the next ticket of a channel for a call.
    pub fn reserve(&mut self, index: u32) {
        self.issued = self.issued.wrapping_add(1);
        let channel = &mut self[index];
        let ticket = channel.next;
        channel.next = ticket.wrapping_add(1);
        channel.reach(ticket);
    }

    /// Gives a call the ticket that was reserved so many `back`, where 1 is the latest.
    pub fn claim(&mut self, index: u32, back: u32) -> Seat {
        let seat = Seat { channel: index, ticket: self[index].next.wrapping_sub(back) };
        self[seat].holder = Holder::Call;
        seat
    }

    /// Gives a call the next ticket of a channel.
    pub fn issue(&mut self, index: u32) -> Seat {
        self.reserve(index);
        self.claim(index, 1)
    }

    /// Drops the conversations that have ended, and the channel if that leaves it idle.
    #[inline(always)]
    pub fn tidy(&mut self, index: u32) {
        let channel = &mut self.all[index as usize];
        while channel.conversations.front().is_some_and(|first| first.holder == Holder::Ended) {
            channel.conversations.pop_front();
            channel.first = channel.first.wrapping_add(1);
        }
        if self.recent.is_none_or(|(_, recent)| recent != index) {
            self.forget_if_idle(index);
        }
    }

    fn forget_if_idle(&mut self, index: u32) {
        let channel = &self.all[index as usize];
        if channel.is_idle() && self.by_id.get(&channel.id) == Some(&index) {
            self.by_id.remove(&channel.id);
            self.forgotten.push(index);
        }
    }

    /// Reopens the channels that were closed and had no handle at the last sweep too.
    pub fn sweep(&mut self, has_handle: impl Fn(LaneId) -> bool) {
        for index in 0..self.all.len() as u32 {
            let channel = &mut self[index];
            let is_forsaken = !channel.closures.is_empty() && !has_handle(channel.id.lane);
            if std::mem::replace(&mut channel.forsaken, is_forsaken) && is_forsaken {
                channel.closures.clear();
                self.tidy(index);
            }
        }
    }

    /// The conversations that neither rank has begun, which exist because the peer has begun a later one.
    #[cold]
    pub fn skipped(&self) -> usize {
        let skipped = |channel: &Channel| {
            let made_here = (channel.next.wrapping_sub(channel.first) as i32).max(0) as usize;
            channel.conversations.iter().skip(made_here).filter(|ahead| !ahead.inflow.heard).count()
        };
        self.all.iter().map(skipped).sum()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Channel> {
        self.all.iter_mut()
    }
}

impl Index<u32> for Channels {
    type Output = Channel;

    #[inline]
    fn index(&self, index: u32) -> &Channel {
        &self.all[index as usize]
    }
}

impl IndexMut<u32> for Channels {
    #[inline]
    fn index_mut(&mut self, index: u32) -> &mut Channel {
        &mut self.all[index as usize]
    }
}

impl Index<Seat> for Channels {
    type Output = Conversation;

    #[inline]
    fn index(&self, seat: Seat) -> &Conversation {
        let channel = &self[seat.channel];
        &channel.conversations[seat.ticket.wrapping_sub(channel.first) as usize]
    }
}

impl IndexMut<Seat> for Channels {
    #[inline]
    fn index_mut(&mut self, seat: Seat) -> &mut Conversation {
        let channel = &mut self[seat.channel];
        &mut channel.conversations[seat.ticket.wrapping_sub(channel.first) as usize]
    }
}
