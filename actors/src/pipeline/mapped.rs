//! All-reduce among ranks that can reach each other's buffers.
//!
//! The ranks first offer their buffers. If all do, the direct plan needs no transfers: each rank
//! reduces its block straight from all the inputs into all the outputs, and a barrier ends the call.

use std::ops::Range;

use fanfold_core::memory::{Buffers, Loan, Side};
use fanfold_core::plan::MAX_OPERANDS;
use fanfold_core::reduce::{Kernel, Source};
use fanfold_core::{Collective, Description, Error, Result, View, Width};

use super::layout::BLOCK_ALIGNMENT;
use super::node::Node;
use super::stepper::{Arithmetic, QUOTA_BYTES};
use super::ticket::Ticket;
use super::turns::Turns;
use super::wait::Step;
use crate::nic::{Kind, Port};

/// Below this, copying the data is faster than the second exchange of frames.
const LEAST_MAPPED_BYTES: usize = 2 << 10;

/// Each rank's offer, in rank order. This rank's own entry is unused.
pub type Offers = [[u64; 2]; MAX_OPERANDS];

#[inline(always)]
pub fn suits(node: &Node, call: &Description, buffers: &Buffers<'_>) -> bool {
    buffers.len(Side::Output) >= LEAST_MAPPED_BYTES
        && call.kind == Collective::AllReduce
        && node.one_host
        && (2..=MAX_OPERANDS).contains(&node.world)
        && buffers.heap_offset(Side::Input).and(buffers.heap_offset(Side::Output)).is_some()
}

/// The offer of buffers that suit.
#[inline]
pub fn offsets(buffers: &Buffers<'_>) -> [u64; 2] {
    [Side::Input, Side::Output].map(|side| buffers.heap_offset(side).unwrap_or(u64::MAX))
}

pub fn lend(buffers: &Buffers<'_>) -> [Option<Loan>; 2] {
    let input = if buffers.is_in_place() { None } else { buffers.lend(Side::Input, false) };
    [input, buffers.lend(Side::Output, true)]
}

/// Makes the offer to the peers that have not had it.
pub fn offer(turns: &mut Turns<'_>, ticket: &Ticket<'_>, kind: Kind, offer: [u64; 2]) {
    for (port, seat) in ticket.seats() {
        if !turns[port].channels[seat].out.spoke {
            turns[port].say(seat, kind, View::from(&offer[..]));
        }
    }
    ticket.flush(turns);
}

/// `None` until every peer has spoken, and then their offers, or the rank that made none of `kind`.
pub fn offers(turns: &mut Turns<'_>, ticket: &Ticket<'_>, kind: Kind) -> Option<Result<Offers, usize>> {
    let mut offers = Offers::default();
    for (id, seat) in ticket.seats() {
        if !turns[id].channels[seat].inflow.heard {
            turns[id].readable(seat);
            turns.flush(id);
        }
        let (peer, inflow) = (turns[id].peer, &turns[id].channels[seat].inflow);
        match inflow.offer {
            _ if !inflow.heard => return None,
            Some((offered, offer)) if offered == kind => offers[peer] = offer,
            _ => return Some(Err(peer)),
        }
    }
    Some(Ok(offers))
}

/// The elements that `node`'s rank reduces.
#[inline]
pub fn own_block(node: &Node, count: usize) -> Range<usize> {
    let len = count.div_ceil(node.world).next_multiple_of(BLOCK_ALIGNMENT);
    count.min(node.rank * len)..count.min((node.rank + 1) * len)
}

/// Reduces `elements` of the rank's own block, each of `size` bytes.
///
/// `ports` are those of all the other ranks. Each must have made its offer in this call, and not have
/// closed the lane since.
#[inline]
pub fn reduce(
    ports: &mut [Port],
    offers: &Offers,
    buffers: &mut Buffers<'_>,
    kernel: Kernel,
    size: usize,
    elements: Range<usize>,
) -> Result<()> {
    let (start, len) = (elements.start * size, elements.len() * size);
    for port in ports.iter_mut() {
        let [input, output] = offers[port.peer];
        port.reach(input.max(output), start + len)?;
    }
    let (input, output) = buffers.views();
    let mut sources = [Source { bytes: input.part(start, len), width: Width::Element }; MAX_OPERANDS];
    let mut targets = [output.part(start, len); MAX_OPERANDS];
    for port in ports.iter() {
        let heap = port.peer_heap().ok_or(Error::Closed)?;
        // SAFETY: the peer lent these buffers to the call, and takes them back only after this rank's
        // barrier or its `Close` frame. No other rank touches this rank's block of them.
        let [input, output] =
            offers[port.peer].map(|offset| unsafe { heap.view(offset + start as u64, len) });
        (sources[port.peer].bytes, targets[port.peer]) = (*input, output);
    }
    kernel.reduce(elements.len(), &sources[..=ports.len()], &targets[..=ports.len()], Width::Element);
    Ok(())
}

/// The work on host buffers, a piece at a time.
pub struct Mapped {
    /// The elements of the rank's block that are done.
    done: usize,
}

impl Mapped {
    pub fn offer(turns: &mut Turns<'_>, ticket: &Ticket<'_>, buffers: &Buffers<'_>) -> Self {
        offer(turns, ticket, Kind::HostOffer, offsets(buffers));
        Self { done: 0 }
    }

    /// Done with true once the rank's block is, or with false if some rank's data is not in the heap.
    pub fn advance(
        &mut self,
        turns: &mut Turns<'_>,
        ticket: &Ticket<'_>,
        buffers: &mut Buffers<'_>,
        Arithmetic { dtype, kernel, .. }: Arithmetic,
    ) -> Result<Step<bool>> {
        let offers = match offers(turns, ticket, Kind::HostOffer) {
            None => return Ok(Step::Stuck),
            Some(Err(_)) => return Ok(Step::Done(false)),
            Some(Ok(offers)) => offers,
        };
        // A peer that has closed the lane may have taken its buffers back.
        if !ticket.seats().all(|(port, seat)| turns[port].is_open(seat)) {
            return Ok(Step::Stuck);
        }
        let (node, size) = (&*ticket.lane.node, dtype.size());
        let block = own_block(node, buffers.len(Side::Output) / size);
        let start = block.start + self.done;
        let end = block.end.min(start + QUOTA_BYTES / size);
        let ports = &mut turns.first_nic().ports[..node.neighbours.len()];
        reduce(ports, &offers, buffers, kernel, size, start..end)?;
        self.done += end - start;
        Ok(if end == block.end { Step::Done(true) } else { Step::Moved(QUOTA_BYTES) })
    }
}
