//! Collectives among ranks that can reach each other's buffers.
//!
//! The ranks first offer their buffers. If all do, nothing needs to be sent: each rank does its
//! [`Share`] straight from the inputs into the outputs, and a barrier ends the call.

use std::ops::Range;

use arrayvec::ArrayVec;
use fanfold_core::memory::{Buffers, Loan, Side};
use fanfold_core::plan::{MAX_OPERANDS, Share};
use fanfold_core::reduce::Source;
use fanfold_core::{Description, Error, Result, View, Width};

use super::node::Node;
use super::stepper::{Arithmetic, QUOTA_BYTES};
use super::ticket::Ticket;
use super::turns::Turns;
use super::wait::Step;
use crate::nic::{Kind, Port};

/// Below this, copying the data is faster than the second exchange of frames.
const LEAST_MAPPED_BYTES: usize = 4 << 10;

/// Each rank's offer, in rank order. This rank's own entry is unused.
pub type Offers = [[u64; 2]; MAX_OPERANDS];

/// Whether the call is one to offer these buffers for.
#[inline(always)]
pub fn suits(node: &Node, call: &Description, buffers: &Buffers<'_>) -> bool {
    let in_heap = |side| buffers.heap_offset(side).is_some();
    (call.count as usize).saturating_mul(call.dtype.size()) >= LEAST_MAPPED_BYTES
        && (in_heap(Side::Input) || in_heap(Side::Output))
        && node.one_host
        && (2..=MAX_OPERANDS).contains(&node.world)
        && Share::exposes(call.kind, call.root as usize == node.rank).is_some_and(|[input, output]| {
            (in_heap(Side::Input) || !input) && (in_heap(Side::Output) || !output)
        })
}

/// The share of `node`'s rank in a call that suits.
#[inline(always)]
pub fn share(node: &Node, call: &Description) -> Share {
    let share = Share::of(call.kind, node.rank, node.world, call.root as usize, call.count as usize);
    share.expect("only calls that have shares are mapped")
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

/// `None` until every peer has spoken, and then their offers if all made one.
fn offers(turns: &mut Turns<'_>, ticket: &Ticket<'_>) -> Option<Option<Offers>> {
    let mut offers = Offers::default();
    for (id, seat) in ticket.seats() {
        if !turns[id].channels[seat].inflow.heard {
            turns[id].readable(seat);
            turns.flush(id);
        }
        let (peer, inflow) = (turns[id].peer, &turns[id].channels[seat].inflow);
        match inflow.offer {
            _ if !inflow.heard => return None,
            Some(offer) => offers[peer] = offer,
            None => return Some(None),
        }
    }
    Some(Some(offers))
}

/// Does `elements` of the rank's share.
///
/// # Safety
/// `ports` are those of all the other ranks. Each must have made its offer in this call, and not have
/// closed the lane since.
#[inline]
pub unsafe fn work(
    ports: &mut [Port],
    offers: &Offers,
    buffers: &mut Buffers<'_>,
    (share, reduces): (&Share, bool),
    Arithmetic { dtype, kernel, .. }: Arithmetic,
    elements: Range<usize>,
) -> Result<()> {
    let size = dtype.size();
    let (from, to) = ((share.from + elements.start) * size, (share.to + elements.start) * size);
    let (len, stride) = (elements.len() * size, share.stride * size);
    for port in ports.iter_mut() {
        let [input, output] = offers[port.peer];
        if share.sources.contains(&port.peer) {
            port.reach(input, from + len)?;
        }
        if share.targets.contains(&port.peer) {
            port.reach(output, to + len)?;
        }
    }
    let (input, output) = buffers.views();
    let mut inputs = [input; MAX_OPERANDS];
    let mut outputs = [output; MAX_OPERANDS];
    for port in ports.iter() {
        let (heap, [input, output]) = (port.peer_heap().ok_or(Error::Closed)?, offers[port.peer]);
        // SAFETY: the peer lent these buffers to the call, and takes them back only after this rank's
        // barrier or its `Close` frame. Only this rank's share of them is touched below.
        let view = |offset, len| unsafe { heap.view(offset, len) };
        if share.sources.contains(&port.peer) {
            inputs[port.peer] = *view(input, from + len);
        }
        if share.targets.contains(&port.peer) {
            outputs[port.peer] = view(output, to + len);
        }
    }
    if reduces {
        let source = |rank: usize| Source { bytes: inputs[rank].part(from, len), width: Width::Element };
        let sources: ArrayVec<_, MAX_OPERANDS> = share.sources.clone().map(source).collect();
        let target = |rank: usize| outputs[rank].part(to, len);
        let targets: ArrayVec<_, MAX_OPERANDS> = share.targets.clone().map(target).collect();
        kernel.reduce(elements.len(), &sources, &targets, Width::Element);
    } else {
        let total = share.len * size * (ports.len() + 1);
        for target in share.targets.clone() {
            outputs[target]
                .part(to, len)
                .write_part_of(total, inputs[share.sources.start].part(from + target * stride, len));
        }
    }
    Ok(())
}

/// The work on host buffers, a piece at a time.
pub struct Mapped {
    /// The elements of the rank's share that are done.
    done: usize,
}

impl Mapped {
    /// Makes the offer to the peers that have not had it.
    pub fn offer(turns: &mut Turns<'_>, ticket: &Ticket<'_>, buffers: &Buffers<'_>) -> Self {
        for (port, seat) in ticket.seats() {
            if !turns[port].channels[seat].out.spoke {
                turns[port].say(seat, Kind::Offer, View::from(&offsets(buffers)[..]));
            }
        }
        ticket.flush(turns);
        Self { done: 0 }
    }

    /// Done with true once the rank's share is, or with false if some rank's data is not in the heap.
    pub fn advance(
        &mut self,
        turns: &mut Turns<'_>,
        ticket: &Ticket<'_>,
        buffers: &mut Buffers<'_>,
        call: &Description,
        arithmetic: Arithmetic,
    ) -> Result<Step<bool>> {
        let offers = match offers(turns, ticket) {
            None => return Ok(Step::Stuck),
            Some(None) => return Ok(Step::Done(false)),
            Some(Some(offers)) => offers,
        };
        // A peer that has closed the lane may have taken its buffers back.
        if !ticket.seats().all(|(port, seat)| turns[port].is_open(seat)) {
            return Ok(Step::Stuck);
        }
        let (node, start) = (&*ticket.lane.node, self.done);
        let share = share(node, call);
        self.done = share.len.min(start + QUOTA_BYTES / call.dtype.size());
        let ports = &mut turns.first_nic().ports[..node.neighbours.len()];
        // SAFETY: every peer has offered, and its conversation is open.
        unsafe {
            work(ports, &offers, buffers, (&share, call.kind.reduces()), arithmetic, start..self.done)
        }?;
        Ok(if self.done == share.len { Step::Done(true) } else { Step::Moved(QUOTA_BYTES) })
    }
}
