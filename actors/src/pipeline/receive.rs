//! Receiving one message, from one rank or from any.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use fanfold_core::memory::Loan;
use fanfold_core::{DataType, Error, Result, ViewMut};

use super::device::Inbox;
use super::halves;
use super::lane::Lane;
use super::stepper::QUOTA_BYTES;
use super::turns::{NICS, PortId, Turns};
use super::wait::{Step, Wait, Work};
use crate::nic::{Address, Holder, Kind, Port, Queue, Seat, SleeperId};
use crate::observe::{self, Activity, STAMP_SHIFT, Span, Subject};

/// Where a message goes.
pub trait Destination: Unpin {
    /// Fails if no message could go here.
    #[inline]
    fn check(&self) -> Result<()> {
        Ok(())
    }

    /// Gets ready for `count` elements from rank `from`. If it fails, the message stays where it is.
    fn prepare(&mut self, from: usize, count: usize) -> Result<()>;

    /// Room for at least the elements that were prepared for.
    fn view(&mut self) -> ViewMut<'_>;

    /// Lends that room for writing and returns its offset, if it is in the heap.
    fn lend(&self) -> Option<(u64, Loan)> {
        None
    }

    /// The room, if it is on a GPU. It then takes the place of [`Self::view`].
    #[inline]
    fn inbox(&mut self) -> Option<&mut Inbox> {
        None
    }
}

/// A wait for the next message, which resolves to its sender and its count. If it is dropped, the
/// message is left for the next receive.
pub struct Receive<'a, D: Destination> {
    wait: Wait,
    work: Incoming<'a, D>,
    span: Span,
}

struct Incoming<'a, D> {
    lane: &'a Lane,
    from: Option<usize>,
    dtype: DataType,
    destination: D,
    /// The ids under which it is among the NICs' receivers, once it has had to wait.
    ids: [Option<SleeperId>; NICS],
    claim: Option<Claim>,
    /// The destination, while the sender of the claimed message may write [half](halves) of it.
    loan: Option<Loan>,
    /// How many peers had died when it was first polled, not counting those never reported.
    known_deaths: Option<usize>,
    /// That of the send whose message it took.
    stamp: u64,
}

#[derive(Clone, Copy)]
struct Claim {
    port: PortId,
    seat: Seat,
    bytes: usize,
}

impl<'a, D: Destination> Receive<'a, D> {
    /// A receive from rank `from`, or from any. It takes its place in line when first polled.
    #[inline(always)]
    pub fn new(
        lane: &'a Lane,
        from: Option<usize>,
        dtype: DataType,
        destination: D,
        timeout: Option<Duration>,
    ) -> Self {
        let work = Incoming {
            lane,
            from,
            dtype,
            destination,
            ids: [None; NICS],
            claim: None,
            loan: None,
            known_deaths: None,
            stamp: 0,
        };
        Self { wait: Wait::new(timeout), work, span: Span::default() }
    }

    #[inline(never)]
    fn go_on(&mut self, cx: &mut Context<'_>) -> Poll<Result<(usize, usize)>> {
        let Self { wait, work, span } = self;
        let lane = work.lane;
        if wait.is_fresh() {
            *span = Span::begin(|| Activity::message("recv", &lane.node, lane.id).peer(work.from));
        }
        let polled = span.within(|| wait.poll(&lane.node, work, cx));
        if let Poll::Ready(Ok((from, count))) = polled {
            span.learn(Some(from), count * work.dtype.size(), work.stamp);
        }
        span.poll(|| polled)
    }

    /// Where the message went.
    pub fn destination(&mut self) -> &mut D {
        &mut self.work.destination
    }
}

impl<D: Destination> Future for Receive<'_, D> {
    type Output = Result<(usize, usize)>;

    #[inline(always)]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let Self { wait, work, .. } = &mut *self;
        if wait.is_fresh()
            && !observe::is_on()
            && let Some(received) = work.sprint()
        {
            wait.skip();
            return Poll::Ready(Ok(received));
        }
        self.get_mut().go_on(cx)
    }
}

impl<D: Destination> Drop for Receive<'_, D> {
    #[inline]
    fn drop(&mut self) {
        self.wait.cancel(&self.work.lane.node, &mut self.work);
    }
}

impl<D: Destination> Incoming<'_, D> {
    /// Takes a small message straight off the link, if it is next there and comes soon.
    #[inline(never)]
    fn sprint(&mut self) -> Option<(usize, usize)> {
        let (node, channel) = (&*self.lane.node, self.lane.channel(Queue::Incoming));
        let from = self.from.filter(|&from| from < node.world && self.destination.check().is_ok())?;
        if self.destination.inbox().is_some() {
            return None;
        }
        let mut turns = node.turns();
        let id = node.port(&mut turns, from);
        let is_next = turns.nic(id.nic).receivers.next_for(self.lane.id, from).is_none();
        let (port, mut spin) = (&mut turns[id], node.manner.spin());
        if !(is_next && port.begin_whole(channel)) {
            return None;
        }
        let ([dtype, bytes], len) = port.await_whole(Address::of(channel), Kind::Paid, || spin.again())?;
        let count = bytes as usize >> self.dtype.size().ilog2();
        if dtype as u16 != self.dtype as u16
            || bytes.max(1) != len as u64
            || bytes as usize & (self.dtype.size() - 1) != 0
            || self.destination.prepare(from, count).is_err()
        {
            return None;
        }
        self.destination.view().write(port.whole().part(0, bytes as usize));
        port.take_whole(len);
        turns.flush(id);
        node.record_message(Subject::recv(self.lane.id, Some(from), self.dtype, bytes as usize));
        Some((from, count))
    }

    /// The oldest message of the lane on a port, if it has begun to arrive and no receive has it.
    #[inline]
    fn oldest(&self, port: &Port) -> Option<Seat> {
        let channel = port.channels.find(self.lane.channel(Queue::Incoming))?;
        let oldest = port.channels[channel].conversations.front()?;
        let seat = Seat { channel, ticket: port.channels[channel].first_ticket() };
        (oldest.inflow.heard && oldest.holder == Holder::Nobody).then_some(seat)
    }

    /// Claims the next message on a port, unless an earlier receive is waiting for it.
    #[inline]
    fn claim_from(&mut self, turns: &mut Turns<'_>, id: PortId) -> Result<Option<Claim>> {
        let peer = turns[id].peer;
        let next = turns.nic(id.nic).receivers.next_for(self.lane.id, peer);
        if next.is_some() && next != self.ids[id.nic as usize] {
            return Ok(None);
        }
        let port = &mut turns[id];
        let mut oldest = self.oldest(port);
        while oldest.is_none() {
            let in_the_way = port.read_notices();
            oldest = self.oldest(port);
            if oldest.is_none() && !in_the_way.is_some_and(|owner| port.skip_frame(owner)) {
                turns.flush(id);
                return Ok(None);
            }
        }
        let claimed = oldest.map(|seat| self.claim(port, id, seat)).transpose();
        if claimed.is_err() {
            turns.flush(id);
        }
        claimed
    }

    #[inline]
    fn claim(&mut self, port: &mut Port, id: PortId, seat: Seat) -> Result<Claim> {
        let [tags, bytes] = port.channels[seat].label;
        let (dtype, bytes) = (usize::from(tags as u8), bytes as usize);
        self.stamp = tags >> STAMP_SHIFT;
        if dtype != self.dtype as usize {
            let sent = DataType::ALL.get(dtype).copied().unwrap_or(DataType::U8);
            return Err(Error::MessageType { from: port.peer, sent, wanted: self.dtype });
        }
        if bytes & (self.dtype.size() - 1) != 0 {
            let cause = format!("it sent {bytes} bytes, which is not a whole number of {}", self.dtype);
            return Err(Error::Failed { rank: port.peer, cause });
        }
        self.destination.prepare(port.peer, bytes >> self.dtype.size().ilog2())?;
        port.channels[seat].holder = Holder::Call;
        if let Some(inbox) = self.destination.inbox() {
            inbox.begin();
        } else if !port.channels[seat].inflow.returned {
            port.expect(seat, 0, bytes.max(1) as u64, 0);
        }
        let (is_open, inflow) = (port.is_open(seat), &mut port.channels[seat].inflow);
        if tags & halves::OFFERED != 0
            && is_open
            && inflow.arrived <= halves::middle(bytes) as u64
            && !std::mem::replace(&mut inflow.invited, true)
            && let Some((offset, loan)) = self.destination.lend()
        {
            self.loan = Some(loan);
            port.answer_with(seat, Kind::Destination, offset);
            port.flush();
        }
        Ok(Claim { port: id, seat, bytes })
    }

    /// Looks at every open link, starting after the one that last had a message, so that none starves.
    fn claim_from_any(&mut self, turns: &mut Turns<'_>) -> Result<Option<Claim>> {
        let mut counts = [0; NICS];
        turns.nics().for_each(|(number, nic)| counts[number] = nic.ports.len());
        let (total, start) = (counts[0] + counts[1], turns.first_nic().receivers.rotation);
        for position in (0..total).map(|offset| (start + offset) % total) {
            let (nic, index) = position.checked_sub(counts[0]).map_or((0, position), |index| (1, index));
            if let Some(claim) = self.claim_from(turns, PortId { nic, index: index as u32 })? {
                turns.first_nic().receivers.rotation = position + 1;
                return Ok(Some(claim));
            }
        }
        Ok(None)
    }

    #[inline]
    fn read(&mut self, port: &mut Port, Claim { seat, bytes, .. }: Claim) -> Step<()> {
        let inflow = &port.channels[seat].inflow;
        let (total, mut quota) = (inflow.total, QUOTA_BYTES);
        if inflow.returned {
            // Copied in one poll, so that receives which keep being cancelled still get somewhere.
            quota = if is_whole_again(port, seat) { usize::MAX } else { 0 };
        }
        let mut moved = 0;
        loop {
            let more = match port.channels[seat].inflow.consumed {
                consumed if consumed == total => return Step::Done(()),
                _ if moved >= quota => 0,
                _ if bytes == 0 => port.read_into(seat, (&mut [0u8][..]).into(), 0),
                consumed => self.read_piece(port, seat, consumed as usize, bytes),
            };
            if more == 0 {
                return Step::after(moved);
            }
            moved += more;
        }
    }

    fn read_piece(&mut self, port: &mut Port, seat: Seat, consumed: usize, bytes: usize) -> usize {
        let middle = halves::middle(bytes);
        if self.loan.is_none() || consumed < middle {
            let end = if self.loan.is_some() { middle } else { bytes };
            return port.read_into(seat, self.destination.view().part(consumed, end - consumed), bytes);
        }
        // If the sender has placed this half, it said so before these frames.
        let len = port.readable(seat).min(bytes - consumed);
        if len > 0 {
            if !port.channels[seat].inflow.placed {
                self.destination.view().skip(consumed).write(port.bytes(seat).part(0, len));
            }
            port.consume(seat, len);
        }
        len
    }

    fn has_message(&self, port: &Port) -> bool {
        let channel = port.channels.find(self.lane.channel(Queue::Incoming));
        let oldest = channel.and_then(|channel| port.channels[channel].conversations.front());
        oldest.is_some_and(|oldest| oldest.inflow.heard)
    }

    /// Fails a receive from any rank if one has died meanwhile, or if none is left.
    fn check_anyone(&mut self, turns: &mut Turns<'_>) -> Result<()> {
        let (node, mut gone, mut dead) = (&self.lane.node, 0, Vec::new());
        for (_, nic) in turns.nics() {
            nic.ended().map_or(Ok(()), |cause| Err(cause.clone()))?;
            for (port, cause) in nic.ports.iter().filter_map(|port| Some((port, port.gone()?))) {
                // An earlier receive is next for that message, and may leave others behind it.
                gone += usize::from(!self.has_message(port));
                dead.extend((!port.peer_said_goodbye()).then(|| (port.peer, cause.clone())));
            }
        }
        let reported = &mut turns.first_nic().receivers.reported_deaths;
        let known = *self.known_deaths.get_or_insert(reported.len());
        let Some((peer, cause)) = dead.into_iter().find(|(peer, _)| !reported[..known].contains(peer)) else {
            return if gone > 0 && gone + 1 == node.world { Err(Error::AllGone) } else { Ok(()) };
        };
        if !reported.contains(&peer) {
            reported.push(peer);
        }
        Err(cause)
    }
}

/// Whether all of a message that a cancelled receive gave back has been set aside.
pub(super) fn is_whole_again(port: &mut Port, seat: Seat) -> bool {
    port.drain(false);
    let inflow = &port.channels[seat].inflow;
    inflow.backlog.as_ref().is_some_and(|backlog| backlog.unread().len() as u64 == inflow.total)
}

impl<D: Destination> Work for Incoming<'_, D> {
    type Output = (usize, usize);

    #[inline]
    fn advance(&mut self, turns: &mut Turns<'_>) -> Result<Step<Self::Output>> {
        if self.claim.is_none() {
            self.destination.check()?;
            self.claim = match self.from {
                Some(from) => {
                    self.lane.node.check_rank(from)?;
                    let port = self.lane.node.port(turns, from);
                    self.claim_from(turns, port)?
                }
                None => self.claim_from_any(turns)?,
            };
        }
        let Some(claim) = self.claim else { return Ok(Step::Stuck) };
        let port = &mut turns[claim.port];
        let step = match self.destination.inbox() {
            Some(inbox) => inbox.read(&self.lane.node, port, claim.seat, claim.bytes)?,
            None => self.read(port, claim),
        };
        let step = match step {
            Step::Done(()) => Step::Done((port.peer, claim.bytes >> self.dtype.size().ilog2())),
            _ if port.channels[claim.seat].inflow.voided => {
                port.end(claim.seat);
                (self.claim, self.loan) = (None, None);
                Step::Moved(0)
            }
            Step::Moved(bytes) => Step::Moved(bytes),
            Step::Stuck => Step::Stuck,
        };
        turns.flush(claim.port);
        Ok(step)
    }

    fn seats(&self) -> impl Iterator<Item = (PortId, Seat)> {
        self.claim.into_iter().map(|claim| (claim.port, claim.seat))
    }

    fn subject(&self, turns: &Turns<'_>) -> Option<Subject> {
        let from = self.claim.map(|claim| turns[claim.port].peer).or(self.from);
        Subject::recv(self.lane.id, from, self.dtype, self.claim.map_or(0, |claim| claim.bytes))
    }

    fn review(&mut self, turns: &mut Turns<'_>, wait: &mut Wait, stuck: bool) -> Result<()> {
        let node = &self.lane.node;
        let from = self.claim.map(|claim| turns[claim.port].peer).or(self.from);
        for nic in (0..NICS as u32).filter(|&nic| node.nics[nic as usize].is_some()) {
            let id = wait.sleeper(turns, nic);
            self.ids[nic as usize] = Some(id);
            turns.nic(nic).enlist_receiver(self.lane.id, id, from);
        }
        match (self.claim, from) {
            _ if !stuck => {}
            (Some(claim), _) => turns[claim.port].check(claim.seat).inspect_err(|_| {
                // The rest will never come, so the message must not block those behind it.
                turns[claim.port].channels[claim.seat].inflow.voided = turns[claim.port].gone().is_some();
            })?,
            (None, Some(from)) => {
                let port = node.port(turns, from);
                let is_next =
                    turns.nic(port.nic).receivers.next_for(self.lane.id, from) == self.ids[port.nic as usize];
                turns[port].gone().filter(|_| is_next).map_or(Ok(()), |cause| Err(cause.clone()))?;
            }
            (None, None) => self.check_anyone(turns)?,
        }
        wait.expired().map_or(Ok(()), |after| Err(Error::RecvTimeout { rank: from, after }))
    }

    fn listen(&mut self, turns: &mut Turns<'_>, wait: &mut Wait, cx: &mut Context<'_>) {
        self.destination.inbox().into_iter().for_each(|inbox| inbox.listen(cx));
        if let Some(Claim { port, seat, .. }) = self.claim {
            let sleeper = wait.sleeper(turns, port.nic);
            turns[port].listen(seat, sleeper);
        }
    }

    #[inline]
    fn conclude(&mut self, turns: &mut Turns<'_>, failure: Option<&Error>) {
        if let Some(Claim { port, seat, bytes }) = self.claim.take() {
            if failure.is_none() {
                turns[port].end(seat);
                self.loan = None;
            } else if let Some(inbox) = self.destination.inbox() {
                inbox.give_back(&mut turns[port], seat);
            } else {
                self.loan.take().into_iter().for_each(|loan| turns[port].hold_destination(seat, loan));
                let consumed = bytes.min(turns[port].channels[seat].inflow.consumed as usize);
                turns[port].unread(seat, *self.destination.view().part(0, consumed));
            }
            turns.flush(port);
        }
        for (nic, id) in (0..).zip(self.ids) {
            if let Some(id) = id {
                turns.nic(nic).dismiss_receiver(self.lane.id, id);
            }
        }
    }
}
