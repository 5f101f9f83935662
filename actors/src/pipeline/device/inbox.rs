//! Receiving a message into device memory. The [sender's side](super::outbox) explains the two ways.

use std::collections::VecDeque;
use std::task::Context;

use fanfold_core::{Result, View};

use super::launches::{Footprint, Launches, Mark};
use super::note::{self, Lent, PROCESS, Topic};
use super::outbox::{Answer, CHUNK_BYTES};
use super::paths::log_unreachable;
use super::staged::{Staged, take_signal};
use crate::gpu::{DeviceRegion, PinnedChunk};
use crate::nic::{Kind, Port, Seat};
use crate::pipeline::node::Node;
use crate::pipeline::receive::is_whole_again;
use crate::pipeline::stepper::QUOTA_BYTES;
use crate::pipeline::wait::Step;

/// Device memory that a receive writes to.
pub struct Inbox {
    region: DeviceRegion,
    /// Made for the first message.
    loan: Option<Lent>,
    launches: Launches,
    way: Way,
    staged: Staged,
    /// The bytes that are in the region, and the chunks that are on their way to follow them.
    landed: usize,
    uploading: VecDeque<(PinnedChunk, Mark)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Way {
    /// Work from before this message has yet to end.
    Undecided,
    Asked,
    Copying,
    Bytes,
}

impl Inbox {
    /// An inbox for one receive.
    pub fn new(region: DeviceRegion) -> Box<Self> {
        let (launches, staged, uploading) = Default::default();
        Box::new(Self { region, loan: None, launches, way: Way::Undecided, staged, landed: 0, uploading })
    }

    /// Forgets a message that its sender has withdrawn.
    pub(in crate::pipeline) fn begin(&mut self) {
        (self.way, self.staged, self.landed) = (Way::Undecided, Staged::default(), 0);
        self.uploading.clear();
    }

    /// Goes on with a message of `bytes`.
    pub(in crate::pipeline) fn read(
        &mut self,
        node: &Node,
        port: &mut Port,
        seat: Seat,
        bytes: usize,
    ) -> Result<Step<()>> {
        if self.loan.is_none() {
            self.loan = Some(Lent::new(self.region.clone(), true));
            self.launches.await_caller(&self.region);
        }
        let mut moved = self.launches.retire()?;
        let way = self.way;
        let is_done = match way {
            Way::Undecided if !self.launches.is_idle() => false,
            Way::Undecided => {
                self.ask(port, seat, bytes);
                false
            }
            Way::Asked => self.hear(node, port, seat, bytes).map(|()| false)?,
            Way::Copying if self.launches.is_idle() => {
                port.answer_with(seat, Kind::Destination, Answer::Taken as u64);
                true
            }
            Way::Copying => false,
            Way::Bytes if bytes == 0 => take_signal(port, seat),
            Way::Bytes if port.channels[seat].inflow.returned => self.upload_at_once(port, seat, bytes)?,
            Way::Bytes => self.upload(port, seat, bytes, &mut moved)?,
        };
        if !is_done {
            return Ok(Step::after(moved + usize::from(self.way != way)));
        }
        self.loan.take().into_iter().for_each(Lent::settle);
        Ok(Step::Done(()))
    }

    fn ask(&mut self, port: &mut Port, seat: Seat, bytes: usize) {
        let inflow = &port.channels[seat].inflow;
        // An earlier receive may have asked, or have had the sender send it all.
        let may_ask = inflow.total == 0 && inflow.arrived < bytes as u64;
        match note::next(port, seat).filter(|note| may_ask && note.is(Topic::Message)) {
            Some(note) => {
                let answer = if note.words[0] == *PROCESS { Answer::Where } else { Answer::WhereAbroad };
                port.answer_with(seat, Kind::Destination, answer as u64);
                self.way = Way::Asked;
            }
            None => self.expect_bytes(port, seat, bytes),
        }
    }

    fn hear(&mut self, node: &Node, port: &mut Port, seat: Seat, bytes: usize) -> Result<()> {
        port.drain(false);
        let gpu = self.region.gpu();
        match note::next(port, seat).map(|note| note.memory.open(gpu)) {
            // The sender has finished without having heard.
            _ if port.channels[seat].inflow.arrived == bytes as u64 => self.expect_bytes(port, seat, bytes),
            Some(Ok(message)) => {
                let copy = gpu.copy(&[(message.part(0..bytes)?, self.region.part(0..bytes)?)])?;
                self.launches.push(copy, Footprint::default());
                self.way = Way::Copying;
            }
            Some(Err(cause)) => {
                log_unreachable(node, port, seat, &cause);
                port.answer_with(seat, Kind::Destination, Answer::Bytes as u64);
                self.expect_bytes(port, seat, bytes);
            }
            None => {}
        }
        Ok(())
    }

    fn expect_bytes(&mut self, port: &mut Port, seat: Seat, bytes: usize) {
        if !port.channels[seat].inflow.returned {
            port.expect(seat, 0, bytes.max(1) as u64, 0);
        }
        self.way = Way::Bytes;
    }

    fn upload(&mut self, port: &mut Port, seat: Seat, bytes: usize, moved: &mut usize) -> Result<bool> {
        while self.launches.pop_passed(&mut self.uploading).is_some() {
            self.landed = bytes.min(self.landed + CHUNK_BYTES);
        }
        let gpu = self.region.gpu();
        while let start = self.landed + self.uploading.len() * CHUNK_BYTES
            && start < bytes
            && *moved < QUOTA_BYTES
            && self.launches.admits(&Footprint::default())
            && let Some(chunk) = self.staged.fill((port, seat), gpu, CHUNK_BYTES.min(bytes - start), moved)?
        {
            let target = self.region.part(start..start + chunk.len_bytes())?;
            let uploaded = self.launches.push(gpu.copy(&[(chunk, target)])?, Footprint::default());
            self.uploading.extend(self.staged.take().map(|(chunk, _)| (chunk, uploaded)));
            *moved += 1;
        }
        Ok(self.landed == bytes)
    }

    /// Blocks for the copy, so that receives which keep being cancelled still get somewhere.
    fn upload_at_once(&mut self, port: &mut Port, seat: Seat, bytes: usize) -> Result<bool> {
        let is_whole = is_whole_again(port, seat);
        if let Some(backlog) = port.channels[seat].inflow.backlog.as_ref().filter(|_| is_whole) {
            self.region.part(0..bytes)?.write(backlog.unread())?;
            port.consume(seat, bytes);
        }
        Ok(is_whole)
    }

    pub(in crate::pipeline) fn listen(&mut self, cx: &mut Context<'_>) {
        self.launches.listen(cx);
    }

    /// Leaves the message for the next receive. What has reached the GPU is fetched back, which blocks.
    pub(in crate::pipeline) fn give_back(&mut self, port: &mut Port, seat: Seat) {
        if let Way::Asked | Way::Copying = self.way {
            port.answer_with(seat, Kind::Destination, Answer::Bytes as u64);
        }
        if port.channels[seat].inflow.voided {
            return port.unread(seat, View::EMPTY);
        }
        let mut consumed = vec![0; self.landed];
        if self.landed > 0
            && let Err(cause) = self.region.part(0..self.landed).and_then(|landed| landed.read(&mut consumed))
        {
            tracing::warn!(from = port.peer, %cause, "a message is lost with the GPU that held its start");
            // The sender needs its grants to finish, and later messages must not wait behind this one.
            let total = port.channels[seat].inflow.total;
            port.expect(seat, 0, total, total);
            return port.end(seat);
        }
        let chunks =
            self.uploading.drain(..).map(|(chunk, _)| (chunk, CHUNK_BYTES)).chain(self.staged.take());
        for (chunk, arrived) in chunks {
            // SAFETY: the chunk is this long, and the GPU only ever reads it.
            unsafe { View::from_raw(chunk.as_ptr(), arrived.min(chunk.len())) }.append_to(&mut consumed);
        }
        port.unread(seat, consumed[..].into());
    }
}
