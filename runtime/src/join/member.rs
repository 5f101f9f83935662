//! What a rank tells the others about itself: where it runs and how to reach it.

use std::hash::BuildHasher;
use std::net::{IpAddr, SocketAddr};
use std::os::unix::fs::MetadataExt;
use std::sync::OnceLock;

use fanfold_core::{Error, Result};
use rustix::thread::{CpuSet, sched_getaffinity};
use serde::{Deserialize, Serialize};

use super::secret::random;
use super::settings::Allowed;
use super::socket::{self, Listeners};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Member {
    /// Random, and new at each join. It names the rank's Unix socket and keys the calls to it.
    pub id: u128,
    /// Whether it listens on that Unix socket.
    pub shm: bool,
    pub tcp: Option<SocketAddr>,
    pub(super) place: Place,
}

impl Member {
    /// Opens a listener for each allowed transport, the TCP one on a free port of `ip`.
    pub(super) fn open(allowed: Allowed, ip: IpAddr) -> Result<(Listeners, Self)> {
        let id = u128::from_le_bytes(random()?);
        let shm = allowed.shm.then(|| socket::listen_unix(id)).transpose();
        let shm = shm.map_err(|cause| Error::system("listen on a Unix socket", cause))?;
        let failed = |cause| Error::system(format!("listen on {ip}"), cause);
        let tcp = allowed.tcp.then(|| socket::listen_tcp((ip, 0).into())).transpose().map_err(failed)?;
        let address = tcp.as_ref().map(|listener| listener.local_addr()).transpose().map_err(failed)?;
        Ok((Listeners { shm, tcp }, Self { id, shm: allowed.shm, tcp: address, place: Place::here()? }))
    }

    /// Ranks for which this is equal, and not `None`, use shared memory together.
    pub fn memory_domain(&self) -> Option<(u128, u64)> {
        self.shm.then_some((self.place.kernel, self.place.network))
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
