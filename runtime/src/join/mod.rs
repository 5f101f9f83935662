//! From settings to authenticated connections between ranks.
//!
//! Each rank describes itself as a [`Member`]. A rendezvous, whose only job
//! is to give every rank the same list of members, yields the [`Roster`]. From then on the
//! [`Endpoint`] answers calls, and each communicator's [`Switchboard`] connects pairs of ranks on
//! demand. All of it needs a tokio runtime that outlives
//! the communicator: the control thread's.

mod address;
mod contact;
mod dial;
mod door;
mod encryption;
mod endpoint;
mod handshake;
mod launcher;
mod member;
mod rendezvous;
mod roster;
mod secret;
mod service;
mod settings;
mod socket;
mod succession;
mod switchboard;
#[cfg(test)]
mod tests;
mod upgrade;

use std::fmt;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Weak};
use std::time::Duration;

use fanfold_core::{Error, Result};

pub(crate) use self::address::HostPort;
use self::contact::{Callers, Contact};
pub use self::encryption::Encryption;
pub(crate) use self::endpoint::{Endpoint, Line};
use self::endpoint::{FIRST_LINE, SHADOW};
pub(crate) use self::launcher::is_under_a_launcher;
pub(crate) use self::member::Member;
pub(crate) use self::rendezvous::{Arrivals, Intake};
pub(crate) use self::roster::Roster;
use self::secret::{Key, Secret};
pub(crate) use self::service::{Answering, Paired};
use self::settings::{Allowed, Environment, Settings};
pub(crate) use self::socket::Connection;
use self::socket::Listeners;
pub(crate) use self::switchboard::Switchboard;
pub(crate) use self::upgrade::LinkEnd;

/// The settings by which a process joins its job. Those not given come from the environment.
#[derive(Clone, Default)]
#[must_use = "a builder does nothing until it connects"]
pub struct Builder {
    rank: Option<usize>,
    world_size: Option<usize>,
    rendezvous: Option<String>,
    secret: Option<Secret>,
    port: Option<u16>,
    advertise: Option<String>,
    transports: Option<String>,
    encryption: Option<Encryption>,
    timeout: Option<Duration>,
    pub(crate) is_newcomer: bool,
}

impl fmt::Debug for Builder {
    /// Leaves out the secret, and the rendezvous, which may hold a password.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut debug = f.debug_struct("Builder");
        debug.field("rank", &self.rank).field("world_size", &self.world_size).finish_non_exhaustive()
    }
}

impl Builder {
    /// This process's rank, counted from 0. Otherwise `FANFOLD_RANK`, or the launcher's.
    pub fn rank(self, rank: usize) -> Self {
        Self { rank: Some(rank), ..self }
    }

    /// The number of ranks, at most 65,536. Otherwise `FANFOLD_WORLD_SIZE`, or the launcher's.
    pub fn world_size(self, world_size: usize) -> Self {
        Self { world_size: Some(world_size), ..self }
    }

    /// Joins a job that is running, when its ranks call [`grow`](crate::Communicator::grow). The job gives
    /// this process its rank, so any rank and world size, set here or in the environment, are ignored.
    pub fn newcomer(self) -> Self {
        Self { is_newcomer: true, ..self }
    }

    /// Where the ranks meet: `tcp://host:port`, on which rank 0 listens, `file:///folder` or
    /// `redis://host:port/job`. Otherwise `FANFOLD_RENDEZVOUS`. A launcher's ranks on one host need none.
    pub fn rendezvous(self, address: impl Into<String>) -> Self {
        Self { rendezvous: Some(address.into()), ..self }
    }

    /// The secret that every rank must hold, of at most 4 KiB; white space around it is ignored.
    /// Otherwise `FANFOLD_SECRET`, the file named by `FANFOLD_SECRET_FILE`, or a key file in the
    /// user's config folder that is made on first use.
    pub fn secret(self, secret: impl AsRef<[u8]>) -> Self {
        Self { secret: Some(Secret::from(secret.as_ref().to_vec())), ..self }
    }

    /// The one TCP port that this rank listens on, if it needs any. Otherwise `FANFOLD_LISTEN_PORT`, or a free one.
    pub fn port(self, port: u16) -> Self {
        Self { port: Some(port), ..self }
    }

    /// The `host` or `host:port` at which other hosts are to call this rank. Otherwise
    /// `FANFOLD_ADVERTISE`, or they try each of this host's addresses.
    pub fn advertise(self, address: impl Into<String>) -> Self {
        Self { advertise: Some(address.into()), ..self }
    }

    /// The transports that this rank may use, some of `"shm,rdma,tcp"`. Otherwise `FANFOLD_TRANSPORTS`,
    /// or all of them.
    pub fn transports(self, list: impl Into<String>) -> Self {
        Self { transports: Some(list.into()), ..self }
    }

    /// Which TCP and RDMA links to encrypt. Otherwise `FANFOLD_ENCRYPTION`, or those between hosts.
    pub fn encryption(self, encryption: Encryption) -> Self {
        Self { encryption: Some(encryption), ..self }
    }

    /// How long joining, and afterwards each call, may take. Otherwise ten minutes.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Meets the job's other ranks. A world of one with no rendezvous opens no socket and reads no secret.
    pub(crate) async fn join(self) -> Result<Membership> {
        self.join_in(Environment::of_process()).await
    }

    async fn join_in(self, environment: Environment) -> Result<Membership> {
        let settings = Settings::resolve(&self, &environment)?;
        let Some(rendezvous) = &settings.rendezvous else {
            return Ok(self.join_local_in(1, &environment)?.remove(0));
        };
        let encryption = settings::encryption(&self, &environment)?;
        let key = Key::load(self.secret, environment, settings.timeout).await?.insisting_on(encryption);
        if self.is_newcomer {
            return rendezvous::enter(rendezvous, &settings, &key).await;
        }
        let (listeners, roster) = rendezvous::meet(rendezvous, &settings, &key).await?;
        Ok(Membership::first(settings, &key, Arc::new(roster), listeners))
    }

    /// Makes every rank of a world in this process, under a secret that never leaves it.
    pub(crate) async fn join_local(self, world: usize) -> Result<Vec<Membership>> {
        self.join_local_in(world, &Environment::of_process())
    }

    fn join_local_in(&self, world: usize, environment: &Environment) -> Result<Vec<Membership>> {
        settings::check_world("world size", world)?;
        let timeout = settings::timeout(self)?;
        let allowed = Allowed::resolve(self, environment)?;
        let needed = Allowed { shm: world > 1 && allowed.shm, ..allowed };
        let settings = |rank| Settings::local(rank, world, allowed, timeout);
        let (mut listeners, members): (Vec<_>, Vec<_>) =
            (0..world).map(|_| Member::open(needed)).collect::<Result<_>>()?;
        let mut roster = Roster::new(members)?;
        if roster.needs_tcp() {
            let open = |(rank, listeners): (usize, &mut Listeners)| {
                Contact::open_in(listeners, &settings(rank), Callers::Local)
            };
            roster.set_contacts(listeners.iter_mut().enumerate().map(open).collect::<Result<_>>()?);
        }
        let (roster, key) =
            (Arc::new(roster), Key::random()?.insisting_on(settings::encryption(self, environment)?));
        let seat = |(rank, listeners)| Membership::first(settings(rank), &key, roster.clone(), listeners);
        Ok(listeners.into_iter().enumerate().map(seat).collect())
    }
}

/// One rank's place in a communicator.
pub(crate) struct Membership {
    pub rank: usize,
    pub timeout: Duration,
    pub roster: Arc<Roster>,
    pub endpoint: Arc<Endpoint>,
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
        let line = Endpoint::open(settings, key, &roster, listeners);
        tracing::debug!(rank, world, crowded = line.endpoint.crowded_here, "joined");
        Self::new(rank, line, roster, vec![FIRST_LINE; world])
    }

    /// This rank's place among `seats`: in rank order, each member and the line that it reserved.
    pub fn among(line: Line, seats: Vec<(Member, u64)>) -> Result<Self> {
        let (members, lines): (Vec<_>, _) = seats.into_iter().unzip();
        let rank = members.iter().position(|member| member.id == line.endpoint.id);
        let rank = rank.ok_or_else(|| Error::Join { problem: "the other ranks left this one out".into() })?;
        Ok(Self::new(rank, line, Arc::new(Roster::new(members)?), lines))
    }

    fn new(rank: usize, mut line: Line, roster: Arc<Roster>, lines: Vec<u64>) -> Self {
        let (endpoint, shadow) = (line.endpoint.clone(), line.shadow.take());
        let switchboard = Switchboard::start(rank, line, roster.clone(), lines.clone());
        Self {
            rank,
            timeout: endpoint.settings.timeout,
            roster,
            endpoint,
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
            endpoint: Arc::downgrade(&self.endpoint),
            roster: self.roster.clone(),
            lines: self.lines.clone(),
            dropped: self.dropped.clone(),
            has_voted: AtomicBool::new(false),
        }
    }
}

/// What a communicator needs to derive others. It does not keep the listeners open.
pub(crate) struct Origin {
    pub endpoint: Weak<Endpoint>,
    pub roster: Arc<Roster>,
    lines: Vec<u64>,
    pub dropped: Vec<usize>,
    /// Whether this rank has entered the agreement on a successor.
    pub has_voted: AtomicBool,
}
