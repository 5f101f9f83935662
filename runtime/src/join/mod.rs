//! From settings to authenticated connections between ranks.
//!
//! Each rank describes itself as a [`Member`]. A rendezvous, whose only job is to give every rank the
//! same list of members, yields the [`Roster`]. From then on the [`Station`] answers calls, and each
//! communicator's [`Switchboard`] connects pairs of ranks on demand. All of it needs a tokio runtime that
//! outlives the communicator: the control thread's.

mod address;
mod builder;
mod contact;
mod dial;
mod door;
mod encryption;
mod frame;
mod handshake;
mod launcher;
mod member;
mod rendezvous;
mod roster;
mod secret;
mod service;
mod settings;
mod socket;
mod station;
mod succession;
mod switchboard;
#[cfg(test)]
mod tests;
mod upgrade;

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Weak};
use std::time::Duration;

use fanfold_core::{Error, Result};

pub(crate) use self::address::{HostPort, without_scheme};
pub use self::builder::Builder;
pub use self::encryption::Encryption;
pub(crate) use self::launcher::is_under_a_launcher;
pub(crate) use self::member::Member;
pub(crate) use self::rendezvous::{Arrivals, Intake};
pub(crate) use self::roster::Roster;
use self::secret::Key;
pub(crate) use self::service::{Answering, Paired};
use self::settings::Settings;
pub(crate) use self::socket::Connection;
use self::socket::Listeners;
use self::station::{FIRST_LINE, SHADOW};
pub(crate) use self::station::{Line, Station};
pub(crate) use self::switchboard::Switchboard;
pub(crate) use self::upgrade::LinkEnd;

/// One rank's place in a communicator.
pub(crate) struct Membership {
    pub rank: usize,
    pub timeout: Duration,
    pub roster: Arc<Roster>,
    pub station: Arc<Station>,
    pub switchboard: Switchboard,
    /// Each rank's line.
    pub lines: Vec<u64>,
    /// The ranks of the communicator that this one succeeds which are not in it.
    pub dropped: Vec<usize>,
    pub shadow: Option<Box<Line>>,
}

impl Membership {
    /// The place that a join yields.
    fn first(settings: Settings, key: &Key, roster: Arc<Roster>, listeners: Listeners) -> Self {
        let (rank, world) = (settings.rank, roster.world());
        let line = Station::open(settings, key, &roster, listeners);
        tracing::debug!(rank, world, crowded = line.station.crowded_here, "joined");
        Self::new(rank, line, roster, vec![FIRST_LINE; world])
    }

    /// This rank's place among `seats`: in rank order, each member and the line that it reserved.
    pub fn among(line: Line, seats: Vec<(Member, u64)>) -> Result<Self> {
        let (members, lines): (Vec<_>, _) = seats.into_iter().unzip();
        let rank = members.iter().position(|member| member.id == line.station.id);
        let rank = rank.ok_or_else(|| Error::Join { problem: "the other ranks left this one out".into() })?;
        Ok(Self::new(rank, line, Arc::new(Roster::new(members)?), lines))
    }

    fn new(rank: usize, mut line: Line, roster: Arc<Roster>, lines: Vec<u64>) -> Self {
        let (station, shadow) = (line.station.clone(), line.shadow.take());
        let switchboard = Switchboard::start(rank, line, roster.clone(), lines.clone());
        Self {
            rank,
            timeout: station.settings.timeout,
            roster,
            station,
            switchboard,
            lines,
            dropped: Vec::new(),
            shadow,
        }
    }

    /// The ranks for which this is the first communicator: all at a join, and the newcomers at a `grow`.
    pub fn fresh_ranks(&self) -> impl Iterator<Item = usize> {
        (0..self.lines.len()).filter(|&rank| self.lines[rank] == FIRST_LINE)
    }

    /// A second place among the same ranks. One that does not take its own seems gone there.
    pub fn take_shadow(&mut self) -> Option<Self> {
        let lines = self.lines.iter().map(|line| line | SHADOW).collect();
        Some(Self::new(self.rank, *self.shadow.take()?, self.roster.clone(), lines))
    }

    pub fn origin(&self) -> Origin {
        Origin {
            station: Arc::downgrade(&self.station),
            roster: self.roster.clone(),
            lines: self.lines.clone(),
            dropped: self.dropped.clone(),
            has_voted: AtomicBool::new(false),
        }
    }
}

/// What a communicator needs to derive others. It does not keep the listeners open.
pub(crate) struct Origin {
    pub station: Weak<Station>,
    pub roster: Arc<Roster>,
    lines: Vec<u64>,
    pub dropped: Vec<usize>,
    /// Whether this rank has entered the agreement on a successor.
    pub has_voted: AtomicBool,
}
