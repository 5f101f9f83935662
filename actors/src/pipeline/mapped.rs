//! All-reduce among ranks that can reach each other's buffers.
//!
//! The ranks first offer their buffers. If all do, the direct plan needs no transfers: each rank
//! reduces its block straight from all the inputs into all the outputs, and a barrier ends the call.

use std::ops::Range;
use std::pin::Pin;
use std::task::{Context, Poll};

use arrayvec::ArrayVec;
use fanfold_core::memory::{Buffers, Loan, Side};
use fanfold_core::plan::MAX_OPERANDS;
use fanfold_core::reduce::Source;
use fanfold_core::{Collective, Description, Error, Result, View, Width};

use super::layout::BLOCK_ALIGNMENT;
use super::node::Node;
use super::stepper::{Arithmetic, QUOTA_BYTES, Stepper};
use super::ticket::Ticket;
use super::turns::Turns;
use super::wait::Step;
use crate::gpu::{self, Completion, DeviceLoan, DeviceRegion};
use crate::nic::Kind;

/// Below this, copying the data is faster than the second exchange of frames.
const LEAST_MAPPED_BYTES: usize = 2 << 10;

/// Each rank's offer, in rank order. This rank's own entry is unused.
type Offers = [[u64; 2]; MAX_OPERANDS];

fn offer(turns: &mut Turns<'_>, ticket: &Ticket<'_>, kind: Kind, offer: [u64; 2]) {
    for (port, seat) in ticket.seats() {
        turns[port].say(seat, kind, View::from(&offer[..]));
    }
    ticket.flush(turns);
}

/// `None` until every peer has spoken, and then their offers, or the rank that made none of `kind`.
fn offers(turns: &mut Turns<'_>, ticket: &Ticket<'_>, kind: Kind) -> Option<Result<Offers, usize>> {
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
fn own_block(node: &Node, count: usize) -> Range<usize> {
    let len = count.div_ceil(node.world).next_multiple_of(BLOCK_ALIGNMENT);
    count.min(node.rank * len)..count.min((node.rank + 1) * len)
}

/// The work on host buffers.
pub struct Mapped {
    /// The offers, and the bytes of the rank's block that are left.
    work: Option<(Offers, Range<usize>)>,
}

impl Mapped {
    #[inline]
    pub fn suits(node: &Node, call: &Description, buffers: &Buffers<'_>) -> bool {
        buffers.len(Side::Output) >= LEAST_MAPPED_BYTES
            && call.kind == Collective::AllReduce
            && node.one_host
            && (2..=MAX_OPERANDS).contains(&node.world)
            && buffers.heap_offset(Side::Input).and(buffers.heap_offset(Side::Output)).is_some()
    }

    pub fn offer(
        turns: &mut Turns<'_>,
        ticket: &Ticket<'_>,
        buffers: &Buffers<'_>,
        loans: &mut [Option<Loan>; 2],
    ) -> Self {
        loans[Side::Output as usize] = buffers.lend(Side::Output, true);
        if !buffers.is_in_place() {
            loans[Side::Input as usize] = buffers.lend(Side::Input, false);
        }
        let offsets = [Side::Input, Side::Output].map(|side| buffers.heap_offset(side).unwrap_or(u64::MAX));
        offer(turns, ticket, Kind::HostOffer, offsets);
        Self { work: None }
    }

    /// Done with true once the rank's block is, or with false if some rank's data is not in the heap.
    pub fn advance(
        &mut self,
        turns: &mut Turns<'_>,
        ticket: &Ticket<'_>,
        buffers: &mut Buffers<'_>,
        Arithmetic { dtype, kernel, .. }: Arithmetic,
    ) -> Result<Step<bool>> {
        let (node, bytes) = (&*ticket.lane.node, buffers.len(Side::Output));
        let (offers, left) = match &mut self.work {
            Some(work) => work,
            unknown => match offers(turns, ticket, Kind::HostOffer) {
                None => return Ok(Step::Stuck),
                Some(Err(_)) => return Ok(Step::Done(false)),
                Some(Ok(offers)) => {
                    let block = own_block(node, bytes / dtype.size());
                    unknown.insert((offers, block.start * dtype.size()..block.end * dtype.size()))
                }
            },
        };
        let (start, len) = (left.start, left.len().min(QUOTA_BYTES));
        for (port, seat) in ticket.seats() {
            let port = &mut turns[port];
            // A peer that has closed the lane may have taken its buffers back.
            if port.peer_heap(seat).is_none() {
                return Ok(Step::Stuck);
            }
            offers[port.peer].iter().try_for_each(|&offset| port.reach(offset, bytes))?;
        }
        let (input, output) = buffers.views();
        let mut sources =
            ArrayVec::from([Source { bytes: input.part(start, len), width: Width::Element }; MAX_OPERANDS]);
        let mut targets = ArrayVec::from([output.part(start, len); MAX_OPERANDS]);
        for (port, seat) in ticket.seats() {
            let (peer, Some(heap)) = (turns[port].peer, turns[port].peer_heap(seat)) else {
                return Ok(Step::Stuck);
            };
            // SAFETY: the peer lent these buffers to the call, and takes them back only after this
            // rank's barrier or its `Close` frame. No other rank touches this rank's block of them.
            let [input, output] = offers[peer].map(|offset| unsafe { heap.view(offset + start as u64, len) });
            (sources[peer].bytes, targets[peer]) = (*input, output);
        }
        sources.truncate(node.world);
        targets.truncate(node.world);
        kernel.reduce(len / dtype.size(), &sources, &targets, Width::Element);
        left.start += len;
        Ok(if left.start == left.end { Step::Done(true) } else { Step::Moved(len) })
    }
}

/// The work on device buffers, which the GPU actor does in one kernel.
pub struct DeviceWork<'a> {
    loans: ArrayVec<DeviceLoan, 2>,
    stage: DeviceStage<'a>,
}

enum DeviceStage<'a> {
    Offered,
    Launched(Completion),
    Finished(Result<()>),
    Barrier(Stepper<'a>),
}

fn unsupported(problem: String) -> Error {
    Error::Unsupported { problem: problem + ": copy the data to a HostBuffer for this call" }
}

impl<'a> DeviceWork<'a> {
    pub fn check(node: &Node, call: &Description, scaled: bool) -> Result<()> {
        if call.kind != Collective::AllReduce || scaled {
            Err(unsupported("device buffers work only with an unscaled all-reduce".into()))
        } else if node.world > MAX_OPERANDS {
            Err(unsupported(format!("device buffers work among at most {MAX_OPERANDS} ranks")))
        } else {
            Ok(())
        }
    }

    pub fn offer(turns: &mut Turns<'_>, ticket: &Ticket<'_>, [input, output]: &[DeviceRegion; 2]) -> Self {
        let loans = [input.lend(false), output.lend(true)];
        offer(turns, ticket, Kind::DeviceOffer, loans.each_ref().map(DeviceLoan::token));
        Self { loans: loans.into(), stage: DeviceStage::Offered }
    }

    pub fn advance(
        &mut self,
        turns: &mut Turns<'_>,
        ticket: &Ticket<'_>,
        regions: &[DeviceRegion; 2],
        call: &Description,
        barrier: impl FnOnce(&mut Turns<'_>) -> Stepper<'a>,
    ) -> Result<Step<()>> {
        self.stage = match &mut self.stage {
            DeviceStage::Offered => {
                let Some(offers) = offers(turns, ticket, Kind::DeviceOffer) else { return Ok(Step::Stuck) };
                ticket.check(turns)?;
                DeviceStage::Launched(launch(&ticket.lane.node, offers, regions, call).or_else(
                    |problem| {
                        // A peer's buffers also vanish when it gives up the call, and then it says why.
                        for (port, _) in ticket.seats() {
                            turns[port].drain(false);
                        }
                        ticket.check(turns).and(Err(problem))
                    },
                )?)
            }
            DeviceStage::Launched(kernel) => {
                let Some(outcome) = kernel.is_done() else { return Ok(Step::Stuck) };
                DeviceStage::Finished(outcome)
            }
            DeviceStage::Finished(outcome) => DeviceStage::Barrier(outcome.clone().map(|()| barrier(turns))?),
            DeviceStage::Barrier(stepper) => {
                let step = stepper.advance(turns, ticket, &mut { Buffers::NONE }, &mut [None, None]);
                if let Step::Done(()) = step {
                    self.loans.drain(..).for_each(DeviceLoan::settle);
                }
                return Ok(step);
            }
        };
        Ok(Step::Moved(0))
    }

    pub fn listen(&mut self, cx: &mut Context<'_>) {
        if let DeviceStage::Launched(kernel) = &mut self.stage
            && let Poll::Ready(outcome) = Pin::new(kernel).poll(cx)
        {
            self.stage = DeviceStage::Finished(outcome);
        }
    }
}

fn launch(
    node: &Node,
    offers: Result<Offers, usize>,
    own: &[DeviceRegion; 2],
    call: &Description,
) -> Result<Completion> {
    let elsewhere =
        |rank| unsupported(format!("rank {rank}'s data is not in a device buffer of this process"));
    let offers = offers.map_err(elsewhere)?;
    let regions = |side: usize| -> Result<ArrayVec<_, MAX_OPERANDS>> {
        let region = |rank: usize| {
            if rank == node.rank { Some(own[side].clone()) } else { DeviceRegion::claim(offers[rank][side]) }
        };
        (0..node.world).map(|rank| region(rank).ok_or_else(|| elsewhere(rank))).collect()
    };
    let block = own_block(node, call.count as usize);
    gpu::reduce(call.dtype, call.op, node.rank, block, &regions(0)?, &regions(1)?)
}
