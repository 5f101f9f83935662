//! What a link does over TCP: replacing a rail that has failed, and connecting gates.
//!
//! An end that finds a rail failed, or hears that it has, destroys its queue pair and says how many frames
//! it had received there. A rail delivers in order, so the other end then sends exactly the rest again.
//! No late write can land, and no frame arrives twice.

use std::io;

use super::RdmaLink;
use super::backstop::Message;
use super::rail::State;
use crate::rdma::pair::{Pair, Purpose};
use crate::rdma::verbs::Address;

impl RdmaLink {
    /// Reads and answers all that has come over TCP.
    pub(super) fn attend_to_tcp(&mut self) {
        while self.ended.is_none() {
            match self.backstop.read(&mut self.inbox) {
                Ok(None) => break,
                Ok(Some(message)) => {
                    if let Err(cause) = message.map_or(Ok(()), |message| self.obey(message)) {
                        self.end(cause);
                    }
                    self.alarm.ring();
                }
                Err(cause) => self.end(cause),
            }
        }
        self.push_to_tcp();
    }

    pub(super) fn push_to_tcp(&mut self) {
        if self.ended.is_some() {
            return;
        }
        if !self.backstop.is_idle() {
            self.backstop.push();
            self.alarm.ring_for_room();
        }
        self.backstop.arm().unwrap_or_else(|cause| self.end(cause));
    }

    pub(super) fn end(&mut self, cause: io::Error) {
        self.ended.get_or_insert(cause);
        self.alarm.ring();
    }

    /// Credits keep to one rail, so that they stay in order and their number is bounded.
    #[inline]
    pub(super) fn send_credit_if_owed(&mut self) {
        if self.inbox.owes_credit {
            let position = self.inbox.take_credit();
            match self.first_rail() {
                Some(rail) => self.rails[rail].add_credit(position),
                None => self.backstop.tell(Message::Credit(position)),
            }
        }
    }

    fn obey(&mut self, message: Message) -> io::Result<()> {
        match message {
            Message::Closed { rail, .. } | Message::Knock { rail, .. } if rail >= self.rails.len() => {
                return Err(io::Error::other("it named a rail that the link does not have"));
            }
            Message::Closed { rail, received } => return self.replace_rail(rail, received),
            Message::Credit(position) => self.outbox.credit(position),
            Message::End(position) => self.peers_end = Some(position),
            Message::Knock { rail, gate } => {
                let accessed = self.admit(rail, gate);
                let accessed =
                    accessed.inspect_err(|why| tracing::warn!(%why, "windows cannot use a rail")).ok();
                self.backstop.tell(Message::Admit { rail, gate, accessed });
            }
            Message::Admit { rail, gate, accessed } => self.remote.connect(rail, gate, accessed),
        }
        Ok(())
    }

    fn admit(&mut self, index: usize, gate: Address) -> io::Result<Address> {
        let rail = &mut self.rails[index];
        rail.accessed = None;
        if !rail.is_up() || self.outbox.is_encrypted() {
            return Err(io::Error::other("it has failed, or its link is encrypted"));
        }
        let pair = Pair::new(rail.track.card, Purpose::Accessed)?;
        pair.connect(&rail.track.route, gate)?;
        Ok(rail.accessed.insert(pair).address)
    }

    #[cold]
    pub(super) fn close_rail(&mut self, index: usize, cause: &str) {
        self.rails[index].pair.close(cause);
        let cause = self.look_at(index).err().unwrap_or_else(|| cause.into());
        let rail = &mut self.rails[index];
        (rail.state, rail.accessed) = (State::Closed, None);
        self.backstop.tell(Message::Closed { rail: index, received: rail.received });
        self.remote.shut(index);
        self.watch.lock()[index].failure = Some(cause);
        // The last credit may have been lost with the rail.
        self.inbox.owes_credit = true;
        self.send_credit_if_owed();
        self.rails.iter_mut().for_each(|rail| rail.submit());
    }

    fn replace_rail(&mut self, index: usize, received: u64) -> io::Result<()> {
        if self.rails[index].is_up() {
            self.close_rail(index, "it failed at the peer's end");
        }
        self.rails[index].state = State::Replaced;
        let (rail, is_last) = (self.watch.lock()[index].clone(), self.first_rail().is_none());
        let (local, remote, why) = (rail.local, rail.remote, rail.failure.unwrap_or_default());
        if is_last && !self.may_use_tcp {
            self.backstop.push();
            return Err(io::Error::other(format!(
                "its last RDMA rail failed, and tcp is not allowed: {why}"
            )));
        }
        let successor = if is_last { "TCP" } else { "the other rails" };
        tracing::warn!(local, remote, why, "an RDMA rail has failed, and its traffic moves to {successor}");
        for frame in 0..self.outbox.unconsumed.len() {
            if self.outbox.unconsumed[frame]
                .carrier
                .is_some_and(|(rail, number)| rail == index && number >= received)
            {
                self.dispatch(frame);
            }
        }
        self.rails.iter_mut().for_each(|rail| rail.submit());
        self.backstop.push();
        // Until now, `exit` has waited for this rail.
        self.rails[index].pair.set_alarm(None);
        Ok(())
    }
}
