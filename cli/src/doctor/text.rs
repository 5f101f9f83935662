//! The report for people. Hosts and ranks that are alike are shown once, so it stays short in any world.

use std::collections::BTreeSet;

use indicatif::BinaryBytes;

use super::host::{Gpu, Host, Interface};
use super::page::{MOST_LISTED, Page, count, list, ranks, runs};
use super::process::Process;
use super::{Findings, links};

pub fn report(findings: &Findings) -> String {
    let mut page = Page::default();
    page.some(&alike(&findings.hosts, likeness), "sort", |page, hosts| show_host(page, hosts));
    page.heading("Ranks");
    page.some(&alike(&findings.ranks, describe_process), "sort", |page, processes| {
        let who = ranks(processes.iter().filter_map(|process| process.rank));
        page.line(format!("  {}: {}", who.as_deref().unwrap_or("this one"), describe_process(processes[0])));
    });
    links::show(&mut page, findings);
    if let Some(error) = &findings.error {
        page.heading("The examination ended early");
        page.line(format!("  {error}"));
    }
    if findings.error.is_none() || !findings.advice.is_empty() {
        page.heading(if findings.advice.is_empty() { "Nothing to change" } else { "What to change" });
    }
    for advice in &findings.advice {
        let who = ranks(advice.ranks.iter().copied()).map_or(String::new(), |who| format!(" ({who})"));
        page.line(format!("  - {}", advice.problem));
        page.line(format!("    {}{who}", advice.change));
    }
    page.into_text()
}

/// Groups with equal keys, in the order of their first members.
fn alike<T>(items: &[T], key: impl Fn(&T) -> String) -> Vec<Vec<&T>> {
    let (mut places, mut groups) = (std::collections::HashMap::new(), Vec::new());
    for item in items {
        let place = *places.entry(key(item)).or_insert(groups.len());
        groups.resize_with(groups.len().max(place + 1), Vec::new);
        groups[place].push(item);
    }
    groups
}

/// All but what every host has of its own, such as addresses.
fn likeness(host: &Host) -> String {
    let cards: Vec<_> = host.interfaces.iter().map(|card| (card.megabits, card.mtu)).collect();
    // A port's state ends with its speed.
    let ports: Vec<_> =
        host.rdma.found.iter().map(|port| (&port.name, port.state.rsplit(',').next())).collect();
    let gpus: Vec<_> = host.gpus.found.iter().map(|gpu| (&gpu.name, &gpu.cannot_reach, &gpu.error)).collect();
    let absent = (&host.rdma.why_none, &host.gpus.why_none);
    let software = (&host.fanfold, &host.kernel, &host.drivers, describe_storage(host));
    format!("{:?}", (describe_cpu(host), host.memory_bytes >> 30, cards, ports, gpus, absent, software))
}

fn show_host(page: &mut Page, hosts: &[&Host]) {
    let (host, Host { rdma, gpus, .. }) = (hosts[0], hosts[0]);
    let others: BTreeSet<_> =
        hosts.iter().map(|other| &other.name).filter(|&name| *name != host.name).collect();
    let others = if others.is_empty() { String::new() } else { format!(", and like it {}", list(others)) };
    let who = ranks(hosts.iter().flat_map(|host| host.ranks.iter().copied()));
    page.heading(format!(
        "Host {}{others}{}",
        host.name,
        who.map_or(String::new(), |who| format!(": {who}"))
    ));

    let none = |why: &Option<String>| why.as_ref().map(|why| format!("none: {why}"));
    page.facts("CPU", [describe_cpu(host)]);
    page.facts("memory", [BinaryBytes(host.memory_bytes).to_string()]);
    let loopback = host.interfaces.is_empty().then(|| "loopback only".into());
    page.facts("network", host.interfaces.iter().take(MOST_LISTED).map(describe_card).chain(loopback));
    let ports = rdma.found.iter().map(|port| format!("{}: {}", port.name, port.state));
    page.facts("RDMA", ports.chain(none(&rdma.why_none)));
    page.facts("GPUs", gpus.found.iter().map(describe_gpu).chain(none(&gpus.why_none)));
    let drivers = host.drivers.iter().map(|(name, version)| match version {
        Some(version) => format!(", {name} {version}"),
        None => format!(", {name}"),
    });
    page.facts(
        "software",
        [format!("Fanfold {}, Linux {}{}", host.fanfold, host.kernel, String::from_iter(drivers))],
    );
    page.facts("files", describe_storage(host));
}

fn describe_cpu(Host { cpu, .. }: &Host) -> String {
    let counts = [(cpu.cores, "core"), (cpu.threads, "thread"), (cpu.numa_nodes.max(1), "NUMA node")];
    let governor = cpu.governor.as_ref().map_or(String::new(), |name| format!(", governor {name}"));
    format!("{}: {}{governor}", cpu.model, counts.map(|(number, noun)| count(number, noun)).join(", "))
}

fn describe_card(card: &Interface) -> String {
    let speed = card.megabits.map(|megabits| format!("{} Gb/s", f64::from(megabits) / 1e3));
    let facts = [Some(list(&card.addresses)), card.mtu.map(|mtu| format!("MTU {mtu}")), speed];
    format!("{}: {}", card.name, list(facts.into_iter().flatten()))
}

fn describe_gpu(gpu: &Gpu) -> String {
    let facts = [
        Some(format!("{}, {}, {}", gpu.name, BinaryBytes(gpu.memory_bytes), gpu.pci_bus_id)),
        gpu.numa_node.map(|node| format!("NUMA node {node}")),
        (!gpu.cannot_reach.is_empty())
            .then(|| format!("cannot reach {}", runs(gpu.cannot_reach.iter().copied()))),
    ];
    format!("{}: {}", gpu.ordinal, gpu.error.clone().unwrap_or_else(|| list(facts.into_iter().flatten())))
}

fn describe_storage(Host { storage, .. }: &Host) -> Vec<String> {
    let route =
        |to, route: &Option<String>| Some(format!("from {:?} to {to}: {}", storage.folder, route.as_ref()?));
    let error = storage.error.as_ref().map(|why| format!("not tried: {why}; name another --folder"));
    [route("memory", &storage.to_host), route("GPU 0", &storage.to_gpu), error]
        .into_iter()
        .flatten()
        .collect()
}

fn describe_process(process: &Process) -> String {
    let limit = |limit: Option<String>| limit.unwrap_or("unlimited".into());
    let mut facts = vec![count(process.cpus.len(), "CPU")];
    facts.extend(process.cpu_quota.map(|quota| format!("a quota of {quota}")));
    facts.push(format!("open files {}", limit(process.open_files.map(|files| files.to_string()))));
    facts.push(format!(
        "locked memory {}",
        limit(process.locked_bytes.map(|bytes| BinaryBytes(bytes).to_string()))
    ));
    facts.extend(process.settings.iter().map(|(name, value)| format!("{name}={value}")));
    facts.join(", ")
}
