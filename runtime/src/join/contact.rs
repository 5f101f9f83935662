//! A rank's one TCP port, and the addresses at which it says it may be reached.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use fanfold_core::{Error, Result};
use serde::{Deserialize, Serialize};

use super::address::{Host, HostPort};
use super::settings::{PORT, Settings};
use super::socket::{self, Listeners, TcpListener};

/// Two families on each of sixteen networks. A Kubernetes node may have an address for every Service.
const MAX_ADDRESSES: usize = 32;

/// Who is to call a rank.
#[derive(Clone, Copy, Debug)]
pub(super) enum Callers {
    /// Only ranks in its own network namespace.
    Local,
    /// Others too. They should try first the address that the rendezvous has shown to work.
    Remote { proven: Option<IpAddr> },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Contact {
    port: u16,
    /// For ranks in other network namespaces, best first. Some may lead nowhere, or to another host.
    pub addresses: Vec<HostPort>,
}

impl Contact {
    /// Listens, on loopback alone if that serves all the `callers`.
    pub fn open(settings: &Settings, callers: Callers) -> Result<(TcpListener, Self)> {
        let rank = settings.rank;
        let listener =
            listen(settings, callers).and_then(|listener| Ok((listener.local_addr()?.port(), listener)));
        let (port, listener) = listener.map_err(|cause| match &settings.ports {
            None => Error::system(format!("listen on rank {rank}"), cause),
            Some(_) => Error::system(
                format!("listen on rank {rank} at {PORT}, which needs a free port for each rank of a host"),
                cause,
            ),
        })?;
        let addresses = match (callers, &settings.advertise) {
            (Callers::Local, _) => Vec::new(),
            (_, Some((host, outer))) => vec![HostPort { host: host.clone(), port: outer.unwrap_or(port) }],
            (Callers::Remote { proven }, None) => {
                let ips = own_addresses(proven)
                    .map_err(|cause| Error::system(format!("list the addresses of rank {rank}"), cause))?;
                ips.into_iter().map(|ip| HostPort { host: Host::Ip(ip), port }).collect()
            }
        };
        tracing::debug!(rank, port, ?addresses, "listening");
        Ok((listener, Self { port, addresses }))
    }

    /// As [`Self::open`], adding the listener to a rank's others.
    pub fn open_in(listeners: &mut Listeners, settings: &Settings, callers: Callers) -> Result<Self> {
        let (listener, contact) = Self::open(settings, callers)?;
        listeners.tcp = Some(listener);
        Ok(contact)
    }

    /// For ranks in the same network namespace.
    pub fn loopback(&self) -> SocketAddr {
        (Ipv4Addr::LOCALHOST, self.port).into()
    }
}

fn listen(settings: &Settings, callers: Callers) -> io::Result<TcpListener> {
    let on = |port| match callers {
        Callers::Local => socket::listen_tcp((Ipv4Addr::LOCALHOST, port).into()),
        Callers::Remote { .. } => socket::listen_everywhere(port),
    };
    let is_taken =
        |outcome: &io::Result<_>| matches!(outcome, Err(cause) if cause.kind() == io::ErrorKind::AddrInUse);
    let mut outcomes = settings.ports.clone().unwrap_or(0..=0).map(on);
    outcomes.find(|outcome| !is_taken(outcome)).unwrap_or_else(|| Err(io::ErrorKind::AddrInUse.into()))
}

/// Loopback counts only if it is proven: ranks with no `/proc` cannot tell that they share a host.
pub(super) fn own_addresses(proven: Option<IpAddr>) -> io::Result<Vec<IpAddr>> {
    let running = if_addrs::get_if_addrs()?.into_iter().filter(|interface| interface.is_oper_up());
    let ips = running.map(|interface| interface.ip());
    let mut ips: Vec<_> = ips.filter(|&ip| !ip.is_loopback() || Some(ip) == proven).collect();
    ips.sort_by_key(|&ip| Some(ip) != proven);
    ips.truncate(MAX_ADDRESSES);
    Ok(ips)
}
