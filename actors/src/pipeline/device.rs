//! A [mapped](super::mapped) all-reduce on device buffers, whose block is one kernel of the GPU actor.

use std::pin::Pin;
use std::task::{Context, Poll};

use arrayvec::ArrayVec;
use fanfold_core::plan::MAX_OPERANDS;
use fanfold_core::{Collective, Description, Error, Result};

use super::mapped::{Offers, offer, offers, share};
use super::node::Node;
use super::ticket::Ticket;
use super::turns::Turns;
use super::wait::Step;
use crate::gpu::{self, Completion, DeviceLoan, DeviceRegion};
use crate::nic::Kind;

/// A call's input and output on a GPU.
pub struct DeviceBuffers(Buffers);

enum Buffers {
    Held([DeviceRegion; 2]),
    Lent([DeviceLoan; 2]),
    Settled,
}

impl DeviceBuffers {
    /// The two may be the same region.
    pub fn new(input: DeviceRegion, output: DeviceRegion) -> Self {
        Self(Buffers::Held([input, output]))
    }

    fn tokens(&mut self) -> [u64; 2] {
        if let Buffers::Held([input, output]) = &self.0 {
            self.0 = Buffers::Lent([input.lend(false), output.lend(true)]);
        }
        if let Buffers::Lent(loans) = &self.0 { loans.each_ref().map(DeviceLoan::token) } else { [0; 2] }
    }

    /// Takes the buffers back once every rank's kernel has ended.
    pub(super) fn settle(&mut self) {
        if let Buffers::Lent(loans) = std::mem::replace(&mut self.0, Buffers::Settled) {
            loans.into_iter().for_each(DeviceLoan::settle);
        }
    }
}

pub enum DeviceWork {
    Offered,
    Launched(Completion),
    Finished(Result<()>),
}

fn unsupported(problem: String) -> Error {
    Error::Unsupported { problem: problem + ": copy the data to a HostBuffer for this call" }
}

impl DeviceWork {
    pub fn check(node: &Node, call: &Description, scaled: bool) -> Result<()> {
        if call.kind != Collective::AllReduce || scaled {
            Err(unsupported("device buffers work only with an unscaled all-reduce".into()))
        } else if node.world > MAX_OPERANDS {
            Err(unsupported(format!("device buffers work among at most {MAX_OPERANDS} ranks")))
        } else {
            Ok(())
        }
    }

    pub fn offer(turns: &mut Turns<'_>, ticket: &Ticket<'_>, buffers: &mut DeviceBuffers) -> Self {
        offer(turns, ticket, Kind::DeviceOffer, buffers.tokens());
        Self::Offered
    }

    /// Done once the rank's kernel has ended.
    pub fn advance(
        &mut self,
        turns: &mut Turns<'_>,
        ticket: &Ticket<'_>,
        buffers: &mut DeviceBuffers,
        call: &Description,
    ) -> Result<Step<()>> {
        match self {
            Self::Offered => {
                let Some(offers) = offers(turns, ticket, Kind::DeviceOffer) else { return Ok(Step::Stuck) };
                ticket.check(turns)?;
                let kernel = launch(&ticket.lane.node, offers, buffers.tokens(), call).or_else(|problem| {
                    // A peer's buffers also vanish when it gives up the call, and then it says why.
                    for (port, _) in ticket.seats() {
                        turns[port].drain(false);
                    }
                    ticket.check(turns).and(Err(problem))
                });
                *self = Self::Launched(kernel?);
                Ok(Step::Moved(0))
            }
            Self::Launched(kernel) => {
                kernel.is_done().map_or(Ok(Step::Stuck), |outcome| outcome.map(Step::Done))
            }
            Self::Finished(outcome) => outcome.clone().map(Step::Done),
        }
    }

    pub fn listen(&mut self, cx: &mut Context<'_>) {
        if let Self::Launched(kernel) = self
            && let Poll::Ready(outcome) = Pin::new(kernel).poll(cx)
        {
            *self = Self::Finished(outcome);
        }
    }
}

fn launch(
    node: &Node,
    offers: Result<Offers, usize>,
    own: [u64; 2],
    call: &Description,
) -> Result<Completion> {
    let elsewhere =
        |rank| unsupported(format!("rank {rank}'s data is not in a device buffer of this process"));
    let mut offers = offers.map_err(elsewhere)?;
    offers[node.rank] = own;
    let regions = |side: usize| -> Result<ArrayVec<_, MAX_OPERANDS>> {
        (0..node.world)
            .map(|rank| DeviceRegion::claim(offers[rank][side]).ok_or_else(|| elsewhere(rank)))
            .collect()
    };
    let share = share(node, call);
    gpu::reduce(
        call.dtype,
        call.op,
        node.rank,
        share.from..share.from + share.len,
        &regions(0)?,
        &regions(1)?,
    )
}
