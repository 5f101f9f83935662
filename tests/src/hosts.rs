//! Hosts as network namespaces, and switches between them. It needs root and iproute2.
//!
//! Nothing here has a route to the machine's own network. Four hosts on links of 1 Gbit/s:
//!
//! ```no_run
//! # use fanfold_tests::hosts::Switch;
//! let switch = Switch::new();
//! let hosts = switch.hosts(4);
//! hosts.iter().for_each(|host| host.limit("1gbit"));
//! hosts[1].command("ping").args(["-c1", "10.1.0.1"]).status().unwrap();
//! ```

use std::ffi::OsStr;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};

use tempfile::NamedTempFile;

use crate::processes::Process;

/// A network namespace with its own `/etc/hosts`. Dropping it removes it.
pub struct Host {
    namespace: String,
    names: NamedTempFile,
}

impl Host {
    /// A host with loopback only.
    #[allow(clippy::new_without_default, reason = "it changes the system")]
    pub fn new() -> Self {
        static MADE: AtomicUsize = AtomicUsize::new(0);
        let namespace = format!("fanfold-{}-{}", std::process::id(), MADE.fetch_add(1, Ordering::Relaxed));
        Process::start(Command::new("ip").args(["netns", "add", &namespace])).succeeds();
        let host = Self { namespace, names: NamedTempFile::new().unwrap() };
        host.set_names("");
        host.run("ip link set lo up");
        host
    }

    /// A command to run on this host. It has a mount namespace of its own, too.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new("ip");
        command.args([
            "netns",
            "exec",
            &self.namespace,
            "sh",
            "-ec",
            r#"mount --bind "$0" /etc/hosts; exec "$@""#,
        ]);
        command.arg(self.names.path()).arg(program);
        command
    }

    /// Runs a shell script on this host, which must succeed, and returns what it printed.
    #[track_caller]
    pub fn run(&self, script: &str) -> String {
        Process::start(self.command("sh").args(["-ec", script])).succeeds()
    }

    /// Replaces the lines of `/etc/hosts` after localhost's, also for the processes that are running.
    pub fn set_names(&self, lines: &str) {
        std::fs::write(&self.names, format!("127.0.0.1 localhost\n{lines}\n")).unwrap();
    }

    /// Limits what `eth0` sends to a rate as `tc` writes it, such as `1gbit`.
    pub fn limit(&self, rate: &str) {
        self.run(&format!("tc qdisc replace dev eth0 root tbf rate {rate} burst 256kb latency 20ms"));
    }

    /// Drops the incoming packets that an nftables expression matches, such as `ip saddr 10.1.0.2`.
    pub fn drop_incoming(&self, matching: &str) {
        let chain = format!("chain input {{ type filter hook input priority 0; {matching} drop; }}");
        self.run(&format!("nft 'table inet faults {{ {chain}; }}'"));
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        let _ = Command::new("ip").args(["netns", "delete", &self.namespace]).status();
    }
}

/// A bridge in a namespace of its own.
pub struct Switch(Host);

impl Switch {
    /// A switch with nothing plugged in.
    #[allow(clippy::new_without_default, reason = "it changes the system")]
    pub fn new() -> Self {
        let host = Host::new();
        host.run("ip link add switch up type bridge mcast_snooping 0");
        Self(host)
    }

    /// Gives `host` an interface on this switch, with `addresses` such as `10.1.0.1/24` or `fd00::1/64`.
    pub fn plug(&self, host: &Host, interface: &str, addresses: &[&str]) {
        let (namespace, port) = (&host.namespace, host.namespace.rsplit('-').next().unwrap());
        self.0.run(&format!(
            "ip link add {interface}-{port} up master switch type veth peer name {interface} netns {namespace}"
        ));
        let add = |address: &&str| {
            // An IPv6 address is otherwise unusable for a second or two.
            let at_once = if address.contains(':') { "nodad" } else { "" };
            format!("ip address add {address} dev {interface} {at_once}; ")
        };
        host.run(&format!("{}ip link set {interface} up", addresses.iter().map(add).collect::<String>()));
        // The kernel may take a second to notice the carrier.
        let is_up = |host: &Host, link: &str| host.run(&format!("ip link show {link}")).contains("state UP");
        let port = format!("{interface}-{port}");
        crate::processes::wait_until("the link was up", || is_up(host, interface) && is_up(&self.0, &port));
    }

    /// A new host whose `eth0` is on this switch.
    pub fn host(&self, addresses: &[&str]) -> Host {
        let host = Host::new();
        self.plug(&host, "eth0", addresses);
        host
    }

    /// `count` new hosts, at 10.1.0.1, 10.1.0.2 and so on.
    pub fn hosts(&self, count: usize) -> Vec<Host> {
        (1..=count).map(|number| self.host(&[&format!("10.1.0.{number}/24")])).collect()
    }
}
