//! Finding addresses, on networks that mislead.

use super::*;

/// Runs a job at `tcp://{address}:7411`, and then one that meets in a folder.
fn meet_both_ways(hosts: &[&Host], address: &str) {
    let folder = TempDir::new().unwrap();
    for rendezvous in [format!("tcp://{address}:7411"), url_of(&folder)] {
        all_succeed(start_all(ranks_on(hosts.iter().copied(), &rendezvous)));
    }
}

/// Gives every rank the same port, so that a wrong address leads to a wrong rank.
fn start_at_port(ports: &str, mut ranks: Vec<Command>) -> Vec<Process> {
    ranks.iter_mut().map(|rank| Process::start(rank.env("FANFOLD_LISTEN_PORT", ports))).collect()
}

#[test]
#[ignore = "run by tests/system/run"]
fn a_docker0_with_one_address_on_every_host_is_passed_over() {
    let (switch, folder) = (Switch::new(), TempDir::new().unwrap());
    let dockers = [1, 2, 3].map(|_| Switch::new());
    let hosts = [1, 2, 3].map(|number| {
        let host = Host::new();
        dockers[number - 1].plug(&host, "docker0", &["172.17.0.1/16"]);
        switch.plug(&host, "eth0", &[&format!("10.1.0.{number}/24")]);
        host
    });
    meet_both_ways(&hosts.each_ref(), "10.1.0.1");
    all_succeed(start_at_port("7411", ranks_on(&hosts, &url_of(&folder))));
}

#[test]
#[ignore = "run by tests/system/run"]
fn an_address_that_drops_packets_is_passed_over() {
    let switch = Switch::new();
    let hosts = [1, 2].map(|n| switch.host(&[&format!("10.9.0.{n}/24"), &format!("10.1.0.{n}/24")]));
    hosts.iter().for_each(|host| host.drop_incoming("ip daddr 10.9.0.0/24"));
    meet_both_ways(&hosts.each_ref(), "10.1.0.1");
}

#[test]
#[ignore = "run by tests/system/run"]
fn links_use_the_network_that_the_rendezvous_is_on() {
    let switch = Switch::new();
    let hosts = [1, 2].map(|n| switch.host(&[&format!("10.9.0.{n}/24"), &format!("10.1.0.{n}/24")]));
    // Handshakes get through on the other network, but data does not.
    hosts.iter().for_each(|host| host.drop_incoming("ip daddr 10.9.0.0/24 meta length gt 500"));
    all_succeed(start_all(ranks_on([0, 0, 1, 1].map(|host| &hosts[host]), "tcp://10.1.0.1:7411")));
}

#[test]
#[ignore = "run by tests/system/run"]
fn the_name_of_rank_0_need_not_resolve_well_on_its_own_host() {
    let switch = Switch::new();
    let hosts = switch.hosts(2);
    hosts[1].set_names("10.1.0.1 head");
    for names in ["127.0.1.1 head", ""] {
        hosts[0].set_names(names);
        meet_both_ways(&[&hosts[0], &hosts[0], &hosts[1]], "head");
    }
    Process::start(ranks_on(&hosts, "tcp://nowhere:7411")[1].env("TEST_TIMEOUT", "1"))
        .fails_saying("nowhere:7411: failed to lookup address");
}

#[test]
#[ignore = "run by tests/system/run"]
fn ipv6_alone_is_enough() {
    let switch = Switch::new();
    let hosts = [1, 2].map(|number| switch.host(&[&format!("fd01::{number}/64")]));
    meet_both_ways(&[&hosts[0], &hosts[1], &hosts[1]], "[fd01::1]");
    all_succeed(start_all(ranks_on([&hosts[0]; 2], "tcp://[::1]:7411")));
}

#[test]
#[ignore = "run by tests/system/run"]
fn each_pair_finds_a_family_or_is_told_what_was_tried() {
    let switch = Switch::new();
    let both = [1, 2].map(|n| switch.host(&[&format!("10.1.0.{n}/24"), &format!("fd01::{n}/64")]));
    let (only_4, only_6) = (switch.host(&["10.1.0.4/24"]), switch.host(&["fd01::6/64"]));
    both[1].set_names("fd01::1 head");
    [&only_4, &only_6].iter().for_each(|host| host.set_names("fd01::1 head\n10.1.0.1 head"));
    meet_both_ways(&[&both[0], &both[1], &only_4], "head");
    meet_both_ways(&[&both[0], &both[1], &only_6], "head");

    let ranks = start_all(ranks_on([&both[0], &only_4, &only_6], "tcp://head:7411"));
    let [_rank_0, rank_1, _rank_2] = ranks.try_into().ok().unwrap();
    let (status, output) = rank_1.finish();
    let tried =
        output.contains("rank 2 cannot be reached from rank 1 ([fd01::6]:") && output.contains("unreachable");
    assert!(!status.success() && tried, "{output}");
}

#[test]
#[ignore = "run by tests/system/run"]
fn fixed_ports_pass_a_firewall() {
    let (switch, folder) = (Switch::new(), TempDir::new().unwrap());
    let hosts = switch.hosts(2);
    for host in &hosts {
        host.drop_incoming("iifname eth0 tcp flags == syn tcp dport != 7411-7412");
    }
    for rendezvous in ["tcp://10.1.0.1:7411", &url_of(&folder)] {
        let ranks = start_at_port("7411-7412", ranks_on([0, 1, 1].map(|host| &hosts[host]), rendezvous));
        let outputs = all_succeed(ranks);
        let mut ports: Vec<_> =
            outputs.iter().map(|output| output.split_once(" on ").unwrap().1.trim()).collect();
        ports[1..].sort();
        assert_eq!(ports, ["[[::]:7411]", "[[::]:7411]", "[[::]:7412]"]);
    }
}

#[test]
#[ignore = "run by tests/system/run"]
fn ranks_behind_forwarded_ports_advertise_them() {
    let (outside, folder) = (Switch::new(), TempDir::new().unwrap());
    let (gateways, insides) = (outside.hosts(2), [Switch::new(), Switch::new()]);
    let containers = [0, 1].map(|number| {
        insides[number].plug(&gateways[number], "eth1", &["172.17.0.1/16"]);
        gateways[number].run(
            "echo 1 >/proc/sys/net/ipv4/ip_forward
            nft 'table ip nat {
                chain inward { type nat hook prerouting priority -100; iifname eth0 tcp dport 9000 dnat to 172.17.0.2:7411; }
                chain outward { type nat hook postrouting priority 100; oifname eth0 masquerade; }
            }'",
        );
        let container = insides[number].host(&["172.17.0.2/16"]);
        container.run("ip route add 10.1.0.0/24 via 172.17.0.1");
        container
    });
    let mut ranks = ranks_on(&containers, &url_of(&folder));
    for (number, rank) in (1..).zip(&mut ranks) {
        rank.env("FANFOLD_ADVERTISE", format!("10.1.0.{number}:9000"));
    }
    all_succeed(start_at_port("7411", ranks));
}

#[test]
#[ignore = "run by tests/system/run"]
fn a_stale_card_whose_address_is_silent_delays_nobody() {
    let (switch, folder) = (Switch::new(), TempDir::new().unwrap());
    let hosts = switch.hosts(3);
    let mut earlier = ranks_on(&hosts, &url_of(&folder));
    let killed = start_all(earlier.drain(..2));
    wait_until("the ranks met", || !hosts[0].run("ss -Ht state established").is_empty());
    drop(killed);
    hosts[0].drop_incoming("iifname eth0");

    // The timeout is shorter than a connection's.
    let mut ranks = ranks_on(&hosts[1..], &url_of(&folder));
    let guest = Process::start(ranks[1].env("TEST_TIMEOUT", "7"));
    wait_until("the stale address was called", || !hosts[2].run("ss -Ht state syn-sent").is_empty());
    all_succeed([Process::start(&mut ranks[0]), guest]);
}

#[test]
#[ignore = "run by tests/system/run"]
fn four_hosts_work_on_limited_links() {
    let switch = Switch::new();
    let hosts = switch.hosts(4);
    hosts.iter().for_each(|host| host.limit("1gbit"));
    all_succeed(start_all(ranks_on(&hosts, "tcp://10.1.0.1:7411")));
    let counters = hosts[3].run("tc -s qdisc show dev eth0");
    let sent: usize = counters.split_once("Sent ").unwrap().1.split(' ').next().unwrap().parse().unwrap();
    assert!(counters.contains("rate 1Gbit") && sent > 1 << 20, "{counters}");
}
