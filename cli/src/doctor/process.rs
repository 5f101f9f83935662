//! What can differ between the ranks of one host.

use std::collections::BTreeMap;

use rustix::process::{Resource, getrlimit};
use rustix::thread::{CpuSet, sched_getaffinity};
use serde::{Deserialize, Serialize};

use super::read;

pub const TRANSPORTS: &str = "FANFOLD_TRANSPORTS";
const VISIBLE_GPUS: [&str; 3] = ["CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"];
/// Reports get pasted in public, so not the secret, nor the rendezvous, which may hold a password.
const SETTINGS: [&str; 5] =
    [TRANSPORTS, "FANFOLD_ENCRYPTION", "FANFOLD_RDMA_DEVICES", "FANFOLD_LISTEN_PORT", "FANFOLD_ADVERTISE"];
const OTHER_SETTINGS: [&str; 6] = [
    "FANFOLD_RANK",
    "FANFOLD_WORLD_SIZE",
    "FANFOLD_RENDEZVOUS",
    "FANFOLD_SECRET",
    "FANFOLD_SECRET_FILE",
    "FANFOLD_TRACE",
];

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Process {
    /// `None` if it could not take part.
    pub rank: Option<usize>,
    pub host: String,
    /// Equal for the containers of one machine.
    pub boot_id: String,
    pub network_namespace: String,
    pub cpus: Vec<usize>,
    /// How many of those its cgroup lets it keep busy, if not all.
    pub cpu_quota: Option<usize>,
    /// How many threads of the host wanted a CPU, over the minute before the measuring.
    pub load: f64,
    /// `None` is unlimited.
    pub open_files: Option<u64>,
    pub locked_bytes: Option<u64>,
    pub settings: BTreeMap<String, String>,
    /// The names of variables that look like settings, and are none.
    pub unknown_variables: Vec<String>,
}

fn is_unknown(name: &str) -> bool {
    name.to_ascii_uppercase().starts_with("FANFOLD_")
        && !SETTINGS.contains(&name)
        && !OTHER_SETTINGS.contains(&name)
}

impl Process {
    pub fn this(rank: Option<usize>) -> Self {
        let allowed = sched_getaffinity(None).unwrap_or_default();
        let cpus: Vec<_> = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).collect();
        let setting = |name: &str| Some((name.to_owned(), std::env::var_os(name)?.to_string_lossy().into()));
        Self {
            rank,
            host: rustix::system::uname().nodename().to_string_lossy().into(),
            boot_id: read("/proc/sys/kernel/random/boot_id").unwrap_or_default(),
            network_namespace: std::fs::read_link("/proc/self/ns/net")
                .unwrap_or_default()
                .display()
                .to_string(),
            cpu_quota: std::thread::available_parallelism()
                .ok()
                .map(usize::from)
                .filter(|&cores| cores < cpus.len()),
            cpus,
            load: read("/proc/loadavg")
                .and_then(|loads| loads.split(' ').next()?.parse().ok())
                .unwrap_or(0.0),
            open_files: getrlimit(Resource::Nofile).current,
            locked_bytes: getrlimit(Resource::Memlock).current,
            settings: SETTINGS.into_iter().chain(VISIBLE_GPUS).filter_map(setting).collect(),
            unknown_variables: std::env::vars_os()
                .filter_map(|(name, _)| name.into_string().ok())
                .filter(|name| is_unknown(name))
                .collect(),
        }
    }

    /// Whether one survey of devices serves both.
    pub fn sees_the_same_as(&self, other: &Self) -> bool {
        (&self.host, &self.boot_id, &self.network_namespace)
            == (&other.host, &other.boot_id, &other.network_namespace)
            && VISIBLE_GPUS.iter().all(|&name| self.settings.get(name) == other.settings.get(name))
    }

    pub fn allows(&self, transport: &str) -> bool {
        let list = self.settings.get(TRANSPORTS).filter(|list| !list.trim().is_empty());
        list.is_none_or(|list| list.to_lowercase().contains(transport))
    }
}
