//! What a rank tells the others about itself: where it runs and how to reach it.

use std::hash::BuildHasher;
use std::os::unix::fs::MetadataExt;
use std::sync::OnceLock;

use fanfold_core::{Error, Result};
use fanfold_transports::ShmLink;
use fanfold_transports::rdma::rdma_devices;
use rustix::thread::{CpuSet, sched_getaffinity};
use serde::{Deserialize, Serialize};

use super::contact::Contact;
use super::secret::random;
use super::settings::Allowed;
use super::socket::{self, Listeners};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Member {
    /// Random, and new at each join. It names the rank's Unix socket and keys the calls to it.
    pub id: u128,
    /// Why it does not listen on that Unix socket, as in "rank 1 does not allow shm".
    pub without_shm: Option<String>,
    /// Why it will not try RDMA. One that allows TCP looks for its devices only when a link needs them.
    pub without_rdma: Option<String>,
    pub allows_tcp: bool,
    /// Set once the roster has shown that TCP is needed.
    pub(super) contact: Option<Contact>,
    pub(super) place: Place,
}

impl Member {
    /// Describes this process, and listens on its Unix socket if it can share memory.
    pub(super) fn open(allowed: Allowed) -> Result<(Listeners, Self)> {
        let id = u128::from_le_bytes(random()?);
        let without_shm = match allowed.shm.then(ShmLink::probe) {
            None => Some("does not allow shm".into()),
            Some(Ok(())) => None,
            Some(Err(cause)) => {
                tracing::warn!(%cause, "this rank cannot use shared memory");
                Some(format!("cannot share memory, since {cause}"))
            }
        };
        let without_rdma = match allowed.rdma.then(|| (!allowed.tcp).then(rdma_devices)) {
            None => Some("does not allow rdma".into()),
            Some(Some(Err(why))) => Some(format!("has no RDMA device: {why}")),
            Some(_) => None,
        };
        // If this fails for want of a descriptor, so does what follows, and that is reported.
        let place = Place::here()?;
        let shm = without_shm.is_none().then(|| socket::listen_unix(id)).transpose();
        let shm = shm.map_err(|cause| Error::system("listen on a Unix socket", cause))?;
        let member = Self { id, without_shm, without_rdma, allows_tcp: allowed.tcp, contact: None, place };
        Ok((Listeners { shm, tcp: None }, member))
    }

    /// Ranks for which this is equal, and not `None`, use shared memory together.
    pub fn memory_domain(&self) -> Option<(u128, u64)> {
        self.without_shm.is_none().then_some((self.place.kernel, self.place.network))
    }
}

/// Where a process runs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Place {
    /// The boot id.
    pub kernel: u128,
    /// The network namespace, beyond which an abstract Unix socket cannot be seen.
    pub network: u64,
    /// The affinity mask, 64 cores to a word.
    pub cores: Vec<u64>,
    pub cgroup: u64,
    /// The cgroup's CPU quota in cores, where that is tighter than the affinity mask.
    pub quota: Option<usize>,
}

impl Place {
    /// Whether the two can reach each other on loopback.
    pub fn shares_network(&self, other: &Self) -> bool {
        (self.kernel, self.network) == (other.kernel, other.network)
    }

    fn here() -> Result<Self> {
        static DRAWN: OnceLock<u128> = OnceLock::new();
        let drawn = u128::from_le_bytes(random()?);
        // A forked child inherits the draw, but not the process id.
        let process = DRAWN.get_or_init(|| drawn) ^ u128::from(std::process::id());

        let (kernel, network) = boot_id().zip(namespace("net")).unwrap_or_else(|| {
            tracing::warn!("/proc does not identify this kernel, so no other process counts as sharing it");
            (process, 0)
        });
        let cgroup = (namespace("cgroup"), std::fs::read("/proc/self/cgroup").ok());
        let cgroup = rustc_hash::FxBuildHasher.hash_one(cgroup);
        Ok(Self { kernel, network, cores: cores(), cgroup, quota: quota() })
    }
}

fn boot_id() -> Option<u128> {
    let text = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    u128::from_str_radix(&text.trim().replace('-', ""), 16).ok()
}

fn namespace(kind: &str) -> Option<u64> {
    Some(std::fs::metadata(format!("/proc/self/ns/{kind}")).ok()?.ino())
}

/// The main thread's mask, which is the one that launchers and `taskset` set. Empty if unknown.
fn cores() -> Vec<u64> {
    let Ok(mask) = sched_getaffinity(Some(rustix::process::getpid())) else { return Vec::new() };
    let word = |first: usize| (0..64).map(|bit| u64::from(mask.is_set(first + bit)) << bit).sum();
    (0..CpuSet::MAX_CPU).step_by(64).map(word).collect()
}

/// The standard library reports the lesser of this thread's mask and the quota.
fn quota() -> Option<usize> {
    let usable = std::thread::available_parallelism().ok()?.get();
    (usable < sched_getaffinity(None).ok()?.count() as usize).then_some(usable)
}
