//! Finds, for each peer of a collective, whether the two can work on each other's device memory.
//!
//! A rank offers its buffers to its peers on this host, and again with IPC handles to those that turn out
//! to be in other processes. Whoever gets an offer tries to open it, and says whether that worked.
//! A peer that speaks without having offered has its data on the host.

use std::fmt::Display;

use fanfold_core::plan::MAX_OPERANDS;
use fanfold_core::{Error, Result};
use parking_lot::Mutex;
use rustc_hash::FxHashSet;

use super::buffers::DeviceBuffers;
use super::launches::Launches;
use super::note::{self, Note, PROCESS, Topic};
use crate::gpu::DeviceRegion;
use crate::nic::{Port, Seat};
use crate::pipeline::node::Node;
use crate::pipeline::ticket::Ticket;
use crate::pipeline::turns::Turns;

/// The bits in the first word of an offer. The second is the factor.
const IN_PLACE: u64 = 1;
const SCALED: u64 = 2;

/// Why data goes through pinned chunks.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Fallback {
    OtherHost,
    HostMemory,
    Unreachable,
}

/// The worst path between any two ranks of a call.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Worst {
    /// Some rank is on another host, or may be a host rank, which knows no chunks but its own.
    Unknown,
    /// All ranks are on this host's GPUs, and some cannot reach each other.
    Staged,
    Mapped,
}

/// What a rank brings to a call.
pub struct Offer {
    /// The input and the output.
    pub regions: [DeviceRegion; 2],
    /// The process, and the GPU in it, that does the rank's work.
    pub place: (u64, u64),
    pub in_place: bool,
    pub factor: Option<u64>,
}

#[derive(Default)]
pub struct Path {
    is_awaited: bool,
    /// The peer made an offer, so the two exchange verdicts.
    has_offered: bool,
    verdicts: usize,
    /// It is in another process.
    pub is_abroad: bool,
    /// Kept only if each can reach the other's memory.
    pub offer: Option<Offer>,
}

pub struct Paths {
    /// One for each seat of the ticket.
    pub paths: Vec<Path>,
    /// All ranks end up with the same answer.
    pub worst: Worst,
    /// Those of this rank's offer.
    words: [u64; 2],
    /// How many verdicts each peer has been sent, and is to be.
    told: usize,
    rounds: usize,
}

/// The peers and reasons that have been logged.
#[derive(Default)]
struct Logged(Mutex<FxHashSet<(usize, Fallback)>>);

/// Logs a fallback, the first time that it is taken with this peer.
pub fn log_fallback(node: &Node, peer: usize, fallback: Fallback, reason: impl Display) {
    const MESSAGE: &str = "device data goes through pinned host memory";
    match fallback {
        _ if !node.extension::<Logged>().0.lock().insert((peer, fallback)) => {}
        Fallback::Unreachable => tracing::warn!(rank = node.rank, peer, %reason, "{MESSAGE}"),
        _ => tracing::info!(rank = node.rank, peer, %reason, "{MESSAGE}"),
    }
}

/// Logs why a peer's memory did not open, unless that is because the peer has given up the call.
pub fn log_unreachable(node: &Node, port: &mut Port, seat: Seat, cause: &Error) {
    port.drain(false);
    if port.is_open(seat) && !port.channels[seat].inflow.voided {
        log_fallback(node, port.peer, Fallback::Unreachable, cause);
    }
}

/// Whether `peer` is on this host, as far as the transports know.
pub fn is_near(node: &Node, peer: usize) -> bool {
    let is_near = node.planner.topology().share_a_host(node.rank, peer);
    if !is_near {
        log_fallback(node, peer, Fallback::OtherHost, "the two ranks share no memory");
    }
    is_near
}

impl Path {
    fn kind(&self) -> Worst {
        match (self.has_offered, &self.offer) {
            (false, _) => Worst::Unknown,
            (true, None) => Worst::Staged,
            (true, Some(_)) => Worst::Mapped,
        }
    }
}

impl Paths {
    pub fn offer(
        turns: &mut Turns<'_>,
        ticket: &Ticket<'_>,
        buffers: &mut DeviceBuffers<'_>,
        factor: Option<u64>,
        launches: &mut Launches,
    ) -> Result<Self> {
        let node = &*ticket.lane.node;
        for region in buffers.regions.iter().skip(buffers.in_place.into()).flatten() {
            launches.await_caller(region);
        }
        buffers.lend();
        let flags = (u64::from(buffers.in_place) * IN_PLACE) | (u64::from(factor.is_some()) * SCALED);
        let words = [flags, factor.unwrap_or(0)];
        let path = |(port, seat)| {
            let port = &mut turns[port];
            let is_near = is_near(node, port.peer);
            let is_awaited = is_near && say_offer(port, seat, buffers, words, false);
            if is_near && !is_awaited {
                log_fallback(node, port.peer, Fallback::HostMemory, "a buffer of this rank is on the host");
                port.greet(seat);
            }
            Path { is_awaited, ..Path::default() }
        };
        let paths = ticket.seats().map(path).collect();
        // A verdict spreads by one edge in each round, and this is the fixed graph's diameter.
        let diameter = 1 + node.world.div_ceil(MAX_OPERANDS).next_power_of_two().ilog2() as usize;
        let has_offer = buffers.regions.iter().all(Option::is_some);
        let worst = if node.one_host && has_offer { Worst::Mapped } else { Worst::Unknown };
        Ok(Self { paths, worst, words, told: 0, rounds: if node.one_host { diameter } else { 1 } })
    }

    /// Returns whether all paths are known, and the buffers of every rank that offered are ready.
    pub fn advance(
        &mut self,
        turns: &mut Turns<'_>,
        ticket: &Ticket<'_>,
        buffers: &DeviceBuffers<'_>,
        launches: &Launches,
        moved: &mut usize,
    ) -> bool {
        if self.told == 0 && !(self.hear_offers(turns, ticket, buffers, moved) && launches.is_idle()) {
            return false;
        }
        while self.hear_verdicts(turns, ticket, moved) {
            if self.told == self.rounds {
                return true;
            }
            for (path, (port, seat)) in self.paths.iter().zip(ticket.seats()) {
                let words = [path.offer.is_some().into(), self.worst as u64];
                if path.has_offered {
                    note::say(&mut turns[port], seat, &[Note::new(Topic::Verdict, words)]);
                }
            }
            (self.told, *moved) = (self.told + 1, *moved + 1);
        }
        false
    }

    fn hear_offers(
        &mut self,
        turns: &mut Turns<'_>,
        ticket: &Ticket<'_>,
        buffers: &DeviceBuffers<'_>,
        moved: &mut usize,
    ) -> bool {
        let node = &*ticket.lane.node;
        for (path, (port, seat)) in
            self.paths.iter_mut().zip(ticket.seats()).filter(|(path, _)| path.is_awaited)
        {
            let port = &mut turns[port];
            match (note::receive(port, seat), note::next(port, seat)) {
                (Some(input), _) if input.memory.process != *PROCESS && !path.is_abroad => {
                    (path.is_abroad, *moved) = (say_offer(port, seat, buffers, self.words, true), *moved + 1);
                    continue;
                }
                (Some(input), Some(output)) => {
                    path.has_offered = true;
                    let offer = open(buffers, input, output);
                    path.offer = offer.inspect_err(|cause| log_unreachable(node, port, seat, cause)).ok();
                }
                _ if port.channels[seat].inflow.heard && !path.is_abroad => {
                    log_fallback(
                        node,
                        port.peer,
                        Fallback::HostMemory,
                        "a buffer of the peer is on the host",
                    );
                }
                _ => continue,
            }
            (path.is_awaited, *moved) = (false, *moved + 1);
        }
        if self.paths.iter().any(|path| path.is_awaited) {
            return false;
        }
        self.worst = self.paths.iter().map(Path::kind).fold(self.worst, Worst::min);
        true
    }

    /// Returns whether every peer has given as many verdicts as it has been sent.
    fn hear_verdicts(&mut self, turns: &mut Turns<'_>, ticket: &Ticket<'_>, moved: &mut usize) -> bool {
        let mut has_all = true;
        for (path, (port, seat)) in self.paths.iter_mut().zip(ticket.seats()) {
            if !path.has_offered || path.verdicts == self.told {
                continue;
            }
            let Some(verdict) = note::receive(&mut turns[port], seat) else {
                has_all = false;
                continue;
            };
            let [reaches, worst] = verdict.words;
            if path.offer.take_if(|_| reaches == 0).is_some() {
                let reason = "the peer cannot reach this rank's GPU, and logs why";
                log_fallback(&ticket.lane.node, turns[port].peer, Fallback::Unreachable, reason);
            }
            self.worst =
                self.worst.min([Worst::Unknown, Worst::Staged, Worst::Mapped][worst.min(2) as usize]);
            (path.verdicts, *moved) = (path.verdicts + 1, *moved + 1);
        }
        has_all
    }
}

/// Returns false if the rank has nothing to offer.
fn say_offer(
    port: &mut Port,
    seat: Seat,
    buffers: &DeviceBuffers<'_>,
    words: [u64; 2],
    is_abroad: bool,
) -> bool {
    let [Some(input), Some(output)] = &buffers.loans else { return false };
    let offer = [input, output].map(|lent| Note::about(Topic::Offer, words, lent.whereabouts(is_abroad)));
    note::say(port, seat, &offer);
    true
}

fn open(buffers: &DeviceBuffers<'_>, input: Note, output: Note) -> Result<Offer> {
    let [flags, factor] = input.words;
    Ok(Offer {
        regions: [input.memory.open(&buffers.gpu)?, output.memory.open(&buffers.gpu)?],
        place: (output.memory.process, output.memory.ordinal),
        in_place: flags & IN_PLACE != 0,
        factor: (flags & SCALED != 0).then_some(factor),
    })
}
