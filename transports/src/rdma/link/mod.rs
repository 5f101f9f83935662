//! A link whose frames are written straight into the peer's memory.

mod backstop;
mod inbox;
mod opening;
mod outbox;
mod rail;
mod ring;
mod seal;
mod upkeep;

use std::sync::Arc;
use std::{fmt, io};

use fanfold_core::View;

use self::backstop::{Backstop, Message};
use self::inbox::Inbox;
pub use self::opening::{Rails, Terms, negotiate};
use self::outbox::Outbox;
use self::rail::{Notice, Rail, State};
pub use self::rail::{RailWatch, RdmaRail};
use self::ring::{MAX_PAYLOAD, PREFIX_BYTES};
use super::alarm::Alarm;
use super::queue::UNSIGNALLED_BYTES;
use super::remote::Remote;
use crate::{Header, Interest, Link, SharedHeap};

/// A smaller frame leaves at once, by the first rail. Larger ones stripe, and share a doorbell at the flush.
const BULK_BYTES: usize = 16 << 10;
/// A rail counts as flushed with this much unconfirmed, so that a small call never waits for an
/// acknowledgement. A card sends it within microseconds, and `exit` waits for it.
const FLUSHED_BYTES: usize = 2 * UNSIGNALLED_BYTES;

/// See the [module](super).
pub struct RdmaLink {
    /// Best first. They are dropped before the connection, whose end tells the peer that they are gone.
    rails: Vec<Rail>,
    backstop: Backstop,
    inbox: Inbox,
    outbox: Outbox,
    alarm: Arc<Alarm>,
    remote: Remote,
    watch: RailWatch,
    may_use_tcp: bool,
    told: Vec<u32>,
    has_hung_up: bool,
    /// Where the peer's frames end, once it has hung up.
    peers_end: Option<u64>,
    /// Why nothing more will arrive.
    ended: Option<io::Error>,
}

impl RdmaLink {
    /// Follows the state of its rails.
    pub fn watch(&self) -> RailWatch {
        self.watch.clone()
    }

    /// Posts what is batched, polls the cards, and takes what they have brought.
    #[inline]
    fn look(&mut self) {
        for index in 0..self.rails.len() {
            if self.rails[index].is_up()
                && let Err(cause) = self.look_at(index)
            {
                self.close_rail(index, &cause);
                self.attend_to_tcp();
            }
        }
    }

    #[inline]
    fn look_at(&mut self, index: usize) -> Result<(), String> {
        let rail = &mut self.rails[index];
        rail.submit();
        let outcome = rail.pair.look(&mut self.told, !self.alarm.is_armed());
        for value in self.told.drain(..) {
            match Notice::read(value, self.outbox.start()) {
                Notice::Credit(position) => self.outbox.credit(position),
                Notice::Frame(position) => {
                    self.inbox.arrive(position);
                    rail.received += 1;
                }
            }
        }
        outcome.map(|bytes| rail.unconfirmed_bytes = bytes).map_err(|failure| failure.cause)
    }

    /// Like [`Self::look`], and at TCP too if that carries the frames.
    #[inline]
    fn look_everywhere(&mut self) {
        self.look();
        if self.first_rail().is_none() {
            self.attend_to_tcp();
        }
    }

    #[inline]
    fn first_rail(&self) -> Option<usize> {
        self.rails.iter().position(Rail::is_up)
    }

    #[inline]
    fn has_room(&mut self, len: usize) -> bool {
        if !self.outbox.has_room(len) {
            self.look_everywhere();
        }
        self.outbox.has_room(len)
    }

    /// Gives the outbox's frame at `index` to a rail, or to TCP if none is up.
    #[inline]
    fn dispatch(&mut self, index: usize) {
        let frame = &self.outbox.unconsumed[index];
        let (position, len) = (frame.position, frame.len);
        let Some(chosen) = (if len < BULK_BYTES { self.first_rail() } else { self.idlest_rail() }) else {
            self.outbox.stage(index);
            self.outbox.unconsumed[index].carrier = None;
            if self.may_use_tcp {
                self.backstop.add_frame(position, PREFIX_BYTES + len);
            }
            return;
        };
        let rail = &mut self.rails[chosen];
        let lent =
            frame.lent.as_ref().and_then(|(memory, at)| Some((memory.region(rail.track.card).ok()?, *at)));
        if lent.is_none() {
            self.outbox.stage(index);
        }
        let frame = &mut self.outbox.unconsumed[index];
        frame.carrier = Some((chosen, rail.add_frame(frame, lent)));
        if len < BULK_BYTES {
            rail.submit();
        }
    }

    fn idlest_rail(&self) -> Option<usize> {
        let up = self.rails.iter().enumerate().filter(|(_, rail)| rail.is_up());
        up.min_by_key(|(_, rail)| (rail.track.tier, rail.unconfirmed_bytes, rail.sent))
            .map(|(index, _)| index)
    }

    #[inline]
    fn rails_are_flushed(&self) -> bool {
        self.rails.iter().all(|rail| match rail.state {
            State::Up => rail.unconfirmed_bytes <= FLUSHED_BYTES,
            State::Closed => false,
            State::Replaced => true,
        })
    }
}

impl Link for RdmaLink {
    fn max_payload(&self) -> usize {
        MAX_PAYLOAD
    }

    fn send(&mut self, header: &Header, payload: View<'_>) -> io::Result<bool> {
        if !self.has_room(payload.len()) {
            return Ok(false);
        }
        self.outbox.push(header, payload)?;
        self.dispatch(self.outbox.unconsumed.len() - 1);
        if !self.backstop.is_idle() {
            self.push_to_tcp();
        }
        Ok(true)
    }

    fn flush(&mut self) -> io::Result<bool> {
        self.send_credit_if_owed();
        self.rails.iter_mut().for_each(Rail::submit);
        if !self.rails_are_flushed() {
            self.look();
        }
        if !self.backstop.is_idle() {
            self.push_to_tcp();
        }
        Ok(self.rails_are_flushed() && self.backstop.is_idle())
    }

    fn peek(&mut self) -> io::Result<Option<(&Header, usize)>> {
        if !self.inbox.has_frame() {
            // A frame that arrived before the connection ended must not be missed.
            let had_ended = self.ended.is_some();
            self.look_everywhere();
            match &self.ended {
                _ if self.inbox.has_frame() => {}
                _ if self.peers_end == Some(self.inbox.position) => {
                    return Err(io::ErrorKind::UnexpectedEof.into());
                }
                Some(cause) if had_ended || self.first_rail().is_none() => {
                    return Err(io::Error::new(cause.kind(), cause.to_string()));
                }
                _ => return Ok(None),
            }
        }
        self.inbox.peek().map(Some)
    }

    fn fill(&mut self) -> io::Result<bool> {
        Ok(true)
    }

    fn payload(&self) -> View<'_> {
        self.inbox.payload()
    }

    fn consume(&mut self, bytes: usize) {
        self.inbox.consume(bytes);
    }

    fn arm(&mut self, interest: Interest) -> io::Result<()> {
        self.alarm.set(Some(interest));
        self.rails.iter().filter(|rail| rail.is_up()).for_each(|rail| rail.pair.arm());
        Ok(())
    }

    fn answer(&mut self) -> io::Result<bool> {
        self.alarm.set(None);
        self.backstop.armed = None;
        for (rail, gate) in self.remote.take_unannounced() {
            self.backstop.tell(Message::Knock { rail, gate });
        }
        // A failed rail rings too, and `peek` would not look while a frame waits to be read.
        self.look();
        self.attend_to_tcp();
        Ok(self.peers_end.is_some() || self.ended.is_some())
    }

    fn check_reachable(&mut self) -> io::Result<()> {
        self.rails.iter().for_each(|rail| rail.pair.check_progress());
        self.remote.check_progress();
        self.backstop.tcp.check_reachable()
    }

    fn hang_up(&mut self) {
        // The connection stays open both ways, since a rail may yet fail under the last frames.
        if !std::mem::replace(&mut self.has_hung_up, true) {
            self.backstop.tell(Message::End(self.outbox.end));
            self.push_to_tcp();
        }
    }

    fn takes_lent_frames(&self) -> bool {
        !self.outbox.is_encrypted()
    }

    fn shared_heap(&mut self) -> Option<&mut dyn SharedHeap> {
        self.takes_lent_frames().then_some(self)
    }

    fn remote(&self) -> Option<Remote> {
        (!self.outbox.is_encrypted()).then(|| self.remote.clone())
    }
}

impl SharedHeap for RdmaLink {
    fn send_lent(&mut self, header: &Header, offset: u64, len: usize) -> bool {
        if !self.has_room(len) {
            return false;
        }
        // Frames that share a doorbell share a credit too.
        let previous = self.outbox.unconsumed.back().and_then(|frame| frame.carrier);
        if previous.is_some_and(|(rail, _)| !self.rails[rail].batch.is_empty()) {
            // SAFETY: it is still in that batch.
            unsafe { self.outbox.stop_awaiting_last() };
        }
        match self.outbox.push_lent(header, offset, len) {
            Ok(()) => self.dispatch(self.outbox.unconsumed.len() - 1),
            Err(cause) => self.end(cause),
        }
        true
    }

    fn taken(&mut self) -> u64 {
        self.look_everywhere();
        self.outbox.taken
    }

    fn reach(&mut self, _: u64, _: usize) -> io::Result<()> {
        Err(io::Error::other("its memory cannot be mapped over RDMA"))
    }
}

impl Drop for RdmaLink {
    fn drop(&mut self) {
        (0..self.rails.len()).for_each(|rail| self.remote.shut(rail));
    }
}

impl fmt::Debug for RdmaLink {
    /// Leaves out the keys and the data.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut debug = f.debug_struct("RdmaLink");
        debug.field("rails", &*self.watch.lock()).field("encrypted", &self.outbox.is_encrypted());
        debug.finish_non_exhaustive()
    }
}
