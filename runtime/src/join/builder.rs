//! The settings that a program gives, and the joins that start from them.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use fanfold_core::Result;

use super::contact::{Callers, Contact};
use super::secret::{Key, Secret};
use super::settings::{self, Allowed, Environment, Settings};
use super::socket::Listeners;
use super::{Encryption, Member, Membership, Roster, rendezvous};

/// The settings by which a process joins its job. Those not given come from the environment.
#[derive(Clone, Default)]
#[must_use = "a builder does nothing until it connects"]
pub struct Builder {
    pub(super) rank: Option<usize>,
    pub(super) world_size: Option<usize>,
    pub(super) rendezvous: Option<String>,
    secret: Option<Secret>,
    pub(super) port: Option<u16>,
    pub(super) advertise: Option<String>,
    pub(super) transports: Option<String>,
    pub(super) encryption: Option<Encryption>,
    pub(super) timeout: Option<Duration>,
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
        Self { secret: Some(Secret(secret.as_ref().to_vec())), ..self }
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

    pub(super) async fn join_in(self, environment: Environment) -> Result<Membership> {
        let settings = Settings::resolve(&self, &environment)?;
        let Some(rendezvous) = &settings.rendezvous else {
            return Ok(self.join_local_in(1, &environment)?.remove(0));
        };
        let key = self.key(environment).await?;
        if self.is_newcomer {
            return rendezvous::enter(rendezvous, &settings, &key).await;
        }
        let (listeners, roster) = rendezvous::meet(rendezvous, &settings, &key).await?;
        Ok(Membership::first(settings, &key, Arc::new(roster), listeners))
    }

    /// The key made of the secret, which asks for the chosen encryption.
    pub(super) async fn key(&self, environment: Environment) -> Result<Key> {
        let encryption = settings::encryption(self, &environment)?;
        Ok(Key::load(self.secret.clone(), environment, settings::timeout(self)?)
            .await?
            .insisting_on(encryption))
    }

    /// Makes every rank of a world in this process, under a secret that never leaves it.
    pub(crate) async fn join_local(self, world: usize) -> Result<Vec<Membership>> {
        self.join_local_in(world, &Environment::of_process())
    }

    pub(super) fn join_local_in(&self, world: usize, environment: &Environment) -> Result<Vec<Membership>> {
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
