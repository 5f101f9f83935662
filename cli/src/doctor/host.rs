//! The processors, memory, network cards, GPUs, drivers and storage that a rank finds.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use fanfold_gpu::Device;
use serde::{Deserialize, Serialize};

use super::read;

/// The kernel modules behind GPUs, RDMA, and the direct paths between those and disks.
const MODULES: [&str; 8] =
    ["nvidia", "nvidia_peermem", "nvidia_fs", "amdgpu", "ib_uverbs", "mlx5_ib", "efa", "rdma_rxe"];
const NVIDIA: &str = "0x10de";
const DISPLAY_CLASS: &str = "0x03";

#[derive(Default, Serialize, Deserialize)]
pub struct Host {
    pub name: String,
    /// The ranks that see these devices. The first of them looked.
    pub ranks: Vec<usize>,
    pub fanfold: String,
    pub kernel: String,
    pub cpu: Cpu,
    pub memory_bytes: u64,
    pub interfaces: Vec<Interface>,
    pub rdma: Devices<RdmaPort>,
    pub gpus: Devices<Gpu>,
    /// Each that is loaded, and its version if it has one of its own.
    pub drivers: BTreeMap<String, Option<String>>,
    pub storage: Storage,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Cpu {
    pub model: String,
    pub threads: usize,
    pub cores: usize,
    pub numa_nodes: usize,
    pub governor: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Interface {
    pub name: String,
    pub addresses: Vec<IpAddr>,
    pub mtu: Option<u32>,
    pub megabits: Option<u32>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Devices<T> {
    pub found: Vec<T>,
    pub why_none: Option<String>,
    /// How many the kernel lists, whether or not this process can use them.
    pub installed: usize,
}

#[derive(Default, Serialize, Deserialize)]
pub struct RdmaPort {
    pub name: String,
    pub is_usable: bool,
    /// How it would be used, or why it cannot be.
    pub state: String,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Gpu {
    pub ordinal: usize,
    pub name: String,
    pub memory_bytes: u64,
    pub pci_bus_id: String,
    pub numa_node: Option<u32>,
    /// The GPUs whose memory its kernels cannot use.
    pub cannot_reach: Vec<usize>,
    /// Why it could not be opened.
    pub error: Option<String>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Storage {
    pub folder: String,
    /// The route of its files to host memory and why, and then to the first GPU.
    pub to_host: Option<String>,
    pub to_gpu: Option<String>,
    pub uring_refusal: Option<String>,
    pub error: Option<String>,
}

impl Host {
    pub fn survey(ranks: Vec<usize>, folder: &Path) -> Self {
        let (names, system) = (rustix::system::uname(), rustix::system::sysinfo());
        let module = |name: &str| {
            let module = Path::new("/sys/module").join(name);
            module.exists().then(|| (name.to_owned(), read(module.join("version"))))
        };
        Self {
            name: names.nodename().to_string_lossy().into(),
            ranks,
            fanfold: env!("CARGO_PKG_VERSION").into(),
            kernel: names.release().to_string_lossy().into(),
            cpu: cpu(),
            memory_bytes: system.totalram * u64::from(system.mem_unit),
            interfaces: interfaces(),
            rdma: rdma(),
            gpus: gpus(),
            drivers: MODULES.into_iter().filter_map(module).collect(),
            storage: storage(folder),
        }
    }
}

fn entries(folder: &str) -> impl Iterator<Item = PathBuf> {
    std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

fn cpu() -> Cpu {
    let info = read("/proc/cpuinfo").unwrap_or_default();
    let model = info.lines().find_map(|line| line.strip_prefix("model name")?.split_once(':'));
    let siblings = |cpu: PathBuf| read(cpu.join("topology/thread_siblings_list"));
    let threads: Vec<_> = entries("/sys/devices/system/cpu").filter_map(siblings).collect();
    Cpu {
        model: model.map_or(std::env::consts::ARCH, |(_, model)| model.trim()).into(),
        threads: threads.len(),
        cores: BTreeSet::from_iter(threads).len(),
        numa_nodes: entries("/sys/devices/system/node").filter(|node| node.join("cpulist").exists()).count(),
        governor: read("/sys/devices/system/cpu/cpu0/cpufreq/scaling_governor"),
    }
}

/// Those that are running and have an address, fastest first.
fn interfaces() -> Vec<Interface> {
    let mut addresses = BTreeMap::<_, Vec<_>>::new();
    for found in if_addrs::get_if_addrs().unwrap_or_default() {
        if found.is_oper_up() && !found.is_loopback() {
            addresses.entry(found.name.clone()).or_default().push(found.ip());
        }
    }
    let describe = |(name, addresses): (String, _)| {
        let number = |file| read(format!("/sys/class/net/{name}/{file}"))?.parse().ok();
        Interface { mtu: number("mtu"), megabits: number("speed"), addresses, name }
    };
    let mut interfaces: Vec<_> = addresses.into_iter().map(describe).collect();
    interfaces.sort_by_key(|interface| std::cmp::Reverse(interface.megabits));
    interfaces
}

fn rdma() -> Devices<RdmaPort> {
    let port = |device: fanfold::RdmaDevice| RdmaPort {
        name: device.name,
        is_usable: device.state.is_ok(),
        state: device.state.unwrap_or_else(|why| why),
    };
    let (devices, installed) = (fanfold::rdma_devices(), entries("/sys/class/infiniband").count());
    Devices {
        why_none: devices.clone().err(),
        found: devices.into_iter().flatten().map(port).collect(),
        installed,
    }
}

fn gpus() -> Devices<Gpu> {
    let opened: Vec<_> = (0..Device::count()).map(Device::open).collect();
    let describe = |(ordinal, device): (usize, &fanfold::Result<&Device>)| match device {
        Ok(device) => Gpu {
            ordinal,
            name: device.name().into(),
            memory_bytes: device.total_bytes() as u64,
            pci_bus_id: device.pci_bus_id().into(),
            numa_node: read(format!("/sys/bus/pci/devices/{}/numa_node", device.pci_bus_id()))
                .and_then(|node| node.parse().ok()),
            cannot_reach: (opened.iter().flatten())
                .filter(|peer| device.reach(peer).is_err())
                .map(|peer| peer.ordinal())
                .collect(),
            error: None,
        },
        Err(cause) => Gpu { ordinal, error: Some(problem(cause)), ..Gpu::default() },
    };
    // AMD's display devices are left out, since most are not ones that HIP can use.
    let is_nvidias = |device: &PathBuf| {
        read(device.join("vendor")).is_some_and(|vendor| vendor == NVIDIA)
            && read(device.join("class")).is_some_and(|class| class.starts_with(DISPLAY_CLASS))
    };
    Devices {
        found: opened.iter().enumerate().map(describe).collect(),
        why_none: opened.is_empty().then(|| Device::open(0).err().as_ref().map(problem)).flatten(),
        installed: entries("/sys/bus/pci/devices").filter(is_nvidias).count(),
    }
}

fn problem(cause: &fanfold::Error) -> String {
    match cause {
        fanfold::Error::Gpu { problem, .. } => problem.to_string(),
        other => other.to_string(),
    }
}

fn storage(folder: &Path) -> Storage {
    let gpu = fanfold::Gpu::open(0).ok();
    let named = Storage { folder: folder.display().to_string(), ..Storage::default() };
    match fanfold::storage::probe(folder, gpu.as_ref()).wait() {
        Ok(probe) => Storage {
            to_host: Some(probe.host.to_string()),
            to_gpu: probe.device.map(|choice| choice.to_string()),
            uring_refusal: probe.uring_refusal,
            ..named
        },
        Err(cause) => Storage { error: Some(cause.to_string()), ..named },
    }
}
