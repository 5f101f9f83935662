//! What to change, worked out from the findings alone.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::Findings;
use super::host::Host;
use super::page::count;
use super::pairs::{Pair, Spread, by_path};
use super::process::{Process, TRANSPORTS};

/// A link to each rank, which an all-to-all or a `shrink` opens, and room for the application's files.
const DESCRIPTORS_PER_RANK: u64 = 3;
const SPARE_DESCRIPTORS: u64 = 256;
/// From this speed up, a core cannot keep up with packets of the usual size.
const FAST_MEGABITS: u32 = 25_000;
const USUAL_MTU: u32 = 1500;
/// A pair stands out if it is this many times as slow as the median of at least so many like it.
const SLOW: f64 = 3.0;
const LEAST_ALIKE: usize = 6;

#[derive(Serialize, Deserialize)]
pub struct Advice {
    /// The ranks concerned. There are none if it concerns all, or a rank that has not joined.
    pub ranks: BTreeSet<usize>,
    pub problem: String,
    pub change: String,
}

/// In the order given, with the ranks that need the same change together.
#[derive(Default)]
struct List(Vec<Advice>);

impl List {
    /// Of the problems that one change mends, the first stands for all.
    fn add(&mut self, ranks: impl IntoIterator<Item = usize>, problem: impl Into<String>, change: &str) {
        match self.0.iter_mut().find(|advice| advice.change == change) {
            Some(advice) => advice.ranks.extend(ranks),
            None => {
                let ranks = ranks.into_iter().collect();
                self.0.push(Advice { ranks, problem: problem.into(), change: change.into() });
            }
        }
    }
}

pub fn give(findings: &Findings) -> Vec<Advice> {
    let mut list = List::default();
    let is_whole = findings.error.is_none();
    for pair in &findings.pairs {
        list.on_faults(pair);
    }
    let crowded = list.on_cores(&findings.ranks);
    for host in &findings.hosts {
        list.on_devices(host);
        let own = host.ranks.iter().map(|&rank| &findings.ranks[rank]);
        for process in own.chain(findings.ranks.iter().take_while(|_| !is_whole)) {
            list.on_limits(process, host, findings.ranks.len());
            if !process.unknown_variables.is_empty() {
                let problem =
                    format!("Fanfold has no setting named {}", process.unknown_variables.join(" or "));
                list.add(process.rank, problem, "check the spelling, and write the name in capitals");
            }
        }
    }
    if is_whole {
        let hosts = findings.hosts.iter().flat_map(|host| host.ranks.iter().map(move |&rank| (rank, host)));
        let hosts: BTreeMap<_, _> = hosts.collect();
        for pair in findings.pairs.iter().filter(|pair| pair.transport.is_some()) {
            list.on_path(pair, [pair.from, pair.to].map(|rank| (&findings.ranks[rank], hosts[&rank])));
        }
    }
    list.on_stragglers(&findings.pairs, &crowded);
    if cfg!(debug_assertions) && !findings.pairs.is_empty() {
        list.add([], "this is a debug build, so the figures are far from real", "build with --release");
    }
    list.0
}

impl List {
    fn on_faults(&mut self, pair: &Pair) {
        let &Pair { from, to, .. } = pair;
        if let Some(error) = &pair.error {
            let change = "let these ranks reach each other; behind a firewall, open FANFOLD_LISTEN_PORT";
            self.add([from, to], format!("rank {from} could not measure rank {to}: {error}"), change);
        }
        for (rail, why) in pair.rails.iter().filter_map(|rail| Some((rail, rail.failure.as_ref()?))) {
            let problem =
                format!("the rail from {} of rank {from} to rank {to} has failed: {why}", rail.local);
            self.add([from], problem, "check its cable and switch, or leave it out of FANFOLD_RDMA_DEVICES");
        }
    }

    /// Returns the ranks that have less than a core each.
    fn on_cores(&mut self, processes: &[Process]) -> BTreeSet<usize> {
        let (mut machines, mut crowded) = (BTreeMap::<_, Vec<_>>::new(), BTreeSet::new());
        processes.iter().for_each(|process| machines.entry(&process.boot_id).or_default().push(process));
        for machine in machines.values() {
            for process in machine {
                // Those that can run nowhere else share this one's CPUs, and those of its container its quota.
                let own = BTreeSet::from_iter(&process.cpus);
                let confined =
                    machine.iter().filter(|other| other.cpus.iter().all(|cpu| own.contains(cpu))).count();
                let contained = machine.iter().filter(|other| other.host == process.host).count();
                let (ranks, cpus, change) = match process.cpu_quota {
                    Some(quota) if contained > quota => (contained, quota, "raise the container's CPU limit"),
                    _ => (
                        confined,
                        own.len(),
                        "start fewer ranks on a host, or bind each to a core of its own",
                    ),
                };
                if ranks > cpus && cpus > 0 {
                    let problem = format!("{ranks} ranks take turns on {}", count(cpus, "CPU"));
                    self.add(process.rank, problem, change);
                    crowded.extend(process.rank);
                }
            }
        }
        crowded
    }

    fn on_devices(&mut self, host: &Host) {
        let ranks = || host.ranks.iter().copied();
        if let Some(why) = host.rdma.why_none.as_ref().filter(|_| host.rdma.installed > 0) {
            let change = "install libibverbs and its providers, and give a container /dev/infiniband";
            self.add(ranks(), format!("the kernel has RDMA devices, but {why}"), change);
        }
        // A card often has a spare port.
        if let Some(port) = host.rdma.found.first().filter(|_| !has_rdma(host)) {
            let problem = format!("no RDMA port can be used; of {}, {}", port.name, port.state);
            self.add(ranks(), problem, "bring a port up, and for RoCE give its interface an address");
        }
        if let Some(why) = host.gpus.why_none.as_ref().filter(|_| host.gpus.installed > 0) {
            let change = "install NVIDIA's driver, give a container the GPUs, and check CUDA_VISIBLE_DEVICES";
            self.add(ranks(), format!("the host has an NVIDIA GPU, but {why}"), change);
        }
        for gpu in &host.gpus.found {
            if let Some(why) = &gpu.error {
                let change = "check that GPU with its vendor's tool, or leave it out of the visible devices";
                self.add(ranks(), format!("GPU {} does not open: {why}", gpu.ordinal), change);
            } else if let Some(peer) = gpu.cannot_reach.first() {
                let problem = format!(
                    "GPU {} cannot reach GPU {peer}, so their data goes through the host",
                    gpu.ordinal
                );
                self.add(ranks(), problem, "give a job GPUs that share NVLink or a PCIe switch");
            }
        }
        if let Some(why) = &host.storage.uring_refusal {
            let change = "allow io_uring in the seccomp profile and in kernel.io_uring_disabled";
            self.add(ranks(), format!("files are read without io_uring: {why}"), change);
        }
    }

    fn on_limits(&mut self, process: &Process, host: &Host, world: usize) {
        if process.load > host.cpu.threads as f64 {
            let problem =
                format!("{} was busy, with a load of {}, which slows every figure", host.name, process.load);
            self.add(process.rank, problem, "stop the other work, or measure again when it has ended");
        }
        let needed = SPARE_DESCRIPTORS + DESCRIPTORS_PER_RANK * world as u64;
        if let Some(limit) = process.open_files.filter(|&limit| limit < needed) {
            let problem =
                format!("a rank may open {limit} files, and a link to every rank could use them up");
            self.add(process.rank, problem, &format!("raise `ulimit -n` to {needed} or more"));
        }
        if let Some(limit) = process.locked_bytes.filter(|&limit| has_rdma(host) && limit < host.memory_bytes)
        {
            let problem = format!("RDMA may lock only {} of buffers", indicatif::BinaryBytes(limit));
            self.add(process.rank, problem, "set `ulimit -l unlimited`");
        }
    }

    fn on_path(&mut self, pair: &Pair, [(own, host), (other, other_host)]: [(&Process, &Host); 2]) {
        let (from, to, is_one_machine) = (pair.from, pair.to, own.boot_id == other.boot_id);
        let faster = match is_one_machine {
            true => pair.passed_over.get_key_value("shm"),
            false => {
                pair.passed_over.get_key_value("rdma").filter(|_| has_rdma(host) && has_rdma(other_host))
            }
        };
        // A setting is put down to the rank that has it, which has this pair the other way round.
        if let Some((faster, why)) = faster.filter(|(faster, _)| !own.allows(faster) || other.allows(faster))
        {
            let change = match is_one_machine {
                _ if !own.allows(faster) => &format!("add {faster} to {TRANSPORTS}, or unset it"),
                true if own.network_namespace != other.network_namespace => {
                    "run a host's ranks in one pod, or on the host's network"
                }
                true if why.contains("ulimit -f") => "raise `ulimit -f`",
                true => "allow memfd_create in the seccomp profile",
                false => "put the ports on one fabric, and check FANFOLD_RDMA_DEVICES",
            };
            self.add([from], format!("ranks {from} and {to} do not use {faster}: {why}"), change);
        }
        if pair.is_encrypted {
            let change = "only if all who can reach the network are trusted, set FANFOLD_ENCRYPTION=off";
            self.add([from], "encryption costs bandwidth", change);
        }
        if !is_one_machine
            && pair.transport.as_deref() == Some("tcp")
            && let Some(card) = host.interfaces.first()
            && card.megabits >= Some(FAST_MEGABITS)
            && let Some(mtu) = card.mtu.filter(|&mtu| mtu <= USUAL_MTU)
        {
            let problem = format!("{} is a fast card with an MTU of {mtu}", card.name);
            self.add([from], problem, "use jumbo frames, if every host and switch can");
        }
    }

    /// Ranks that take turns on a core are slow by chance.
    fn on_stragglers(&mut self, pairs: &[Pair], crowded: &BTreeSet<usize>) {
        for mut alike in by_path(pairs) {
            alike.retain(|pair| !crowded.contains(&pair.from) && !crowded.contains(&pair.to));
            let speeds = alike.iter().filter_map(|pair| pair.gigabytes_per_second);
            let Some(Spread { median, .. }) = Spread::of(speeds).filter(|_| alike.len() >= LEAST_ALIKE)
            else {
                continue;
            };
            for &Pair { from, to, gigabytes_per_second, .. } in alike {
                if let Some(speed) = gigabytes_per_second.filter(|speed| speed * SLOW < median) {
                    let problem = format!(
                        "rank {from} sends to rank {to} at {speed:.2} GB/s, and most such pairs reach {median:.2}"
                    );
                    self.add([from, to], problem, "look for other load, or a bad card, cable or switch port");
                }
            }
        }
    }
}

fn has_rdma(host: &Host) -> bool {
    host.rdma.found.iter().any(|port| port.is_usable)
}

#[cfg(test)]
mod tests {
    use super::super::host::{Gpu, Interface, RdmaPort};
    use super::super::pairs::Rail;
    use super::*;

    /// Four hosts with a rank each, on RDMA, with nothing to mend.
    fn cluster() -> Findings {
        let process = |rank| Process {
            rank: Some(rank),
            boot_id: rank.to_string(),
            cpus: vec![0],
            ..Process::default()
        };
        let host = |rank| {
            let mut host = Host { ranks: vec![rank], memory_bytes: 1 << 40, ..Host::default() };
            host.rdma.found.push(RdmaPort {
                name: "mlx5_0".into(),
                is_usable: true,
                state: "it is so".into(),
            });
            host.interfaces.push(Interface {
                name: "eth0".into(),
                addresses: vec![],
                mtu: Some(1500),
                megabits: Some(1000),
            });
            host
        };
        let pair = |(from, to)| Pair {
            from,
            to,
            transport: Some("rdma".into()),
            gigabytes_per_second: Some(20.0),
            ..Pair::default()
        };
        let pairs = (0..16).map(|index| (index / 4, index % 4)).filter(|(from, to)| from != to);
        Findings {
            ranks: (0..4).map(process).collect(),
            hosts: (0..4).map(host).collect(),
            pairs: pairs.map(pair).collect(),
            ..Findings::default()
        }
    }

    #[track_caller]
    fn check(spoil: impl FnOnce(&mut Findings), expected: &[(&[usize], &str)]) {
        let mut findings = cluster();
        spoil(&mut findings);
        let mut given = give(&findings);
        given.retain(|advice| !advice.problem.contains("debug build"));
        let shown = serde_json::to_string(&given).unwrap();
        assert_eq!(given.len(), expected.len(), "{shown}");
        for (advice, (ranks, change)) in given.iter().zip(expected) {
            assert!(advice.ranks.iter().eq(*ranks) && advice.change.contains(change), "{shown}");
        }
    }

    #[test]
    fn each_fault_gets_its_own_advice_and_a_sound_cluster_none() {
        check(|_| {}, &[]);
        check(|job| job.pairs[0].gigabytes_per_second = Some(10.0), &[]);
        check(|job| job.pairs[0].gigabytes_per_second = Some(2.0), &[(&[0, 1], "cable")]);
        check(|job| job.pairs[2].error = Some("no route".into()), &[(&[0, 3], "firewall")]);
        check(|job| job.ranks[2].locked_bytes = Some(8 << 20), &[(&[2], "ulimit -l")]);
        check(|job| job.ranks[3].load = 9.0, &[(&[3], "other work")]);
        check(|job| job.ranks[1].boot_id = "0".into(), &[(&[0, 1], "fewer ranks")]);
        check(|job| job.hosts[3].rdma.found[0].is_usable = false, &[(&[3], "port up")]);
        check(|job| job.hosts[1].gpus.why_none = Some("no driver".into()), &[]);
        let hide_gpu = |job: &mut Findings| {
            (job.hosts[1].gpus.why_none, job.hosts[1].gpus.installed) = (Some("no driver".into()), 8)
        };
        check(hide_gpu, &[(&[1], "NVIDIA's driver")]);
        let apart = Gpu { cannot_reach: vec![1], ..Gpu::default() };
        check(|job| job.hosts[0].gpus.found.push(apart), &[(&[0], "NVLink")]);
        let rail = Rail { local: "a".into(), remote: "b".into(), failure: Some("down".into()) };
        check(|job| job.pairs[3].rails.push(rail), &[(&[1], "FANFOLD_RDMA_DEVICES")]);
    }

    #[test]
    fn a_slower_path_is_put_down_to_its_cause() {
        let on_tcp = |job: &mut Findings| {
            for pair in job.pairs.iter_mut().filter(|pair| pair.from + pair.to == 1) {
                pair.transport = Some("tcp".into());
                pair.passed_over = [("shm".into(), "why".into()), ("rdma".into(), "why".into())].into();
            }
        };
        check(on_tcp, &[(&[0, 1], "one fabric")]);
        let forbid = |job: &mut Findings| {
            on_tcp(job);
            job.ranks[1].settings.insert(TRANSPORTS.into(), "SHM, tcp".into());
            job.hosts[0].interfaces[0].megabits = Some(100_000);
        };
        check(forbid, &[(&[0], "jumbo"), (&[1], "add rdma")]);
        let contain = |job: &mut Findings| {
            on_tcp(job);
            let own = &mut job.ranks[1];
            (own.boot_id, own.cpus, own.network_namespace) = ("0".into(), vec![1], "another".into());
        };
        check(contain, &[(&[0, 1], "one pod")]);
    }
}
