//! Rendezvous addresses, as people write them.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::str::FromStr;
use std::{fmt, io};

/// The limit that DNS sets.
const MAX_HOST_BYTES: usize = 253;

/// Where a job's ranks meet.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Rendezvous {
    /// Rank 0 listens here.
    Tcp(HostPort),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct HostPort {
    host: String,
    port: u16,
}

impl FromStr for Rendezvous {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let parsed = match text.split_once("://") {
            Some((scheme, rest)) if scheme.eq_ignore_ascii_case("tcp") => {
                rest.strip_suffix('/').unwrap_or(rest).parse().map(Self::Tcp)
            }
            // Only the scheme is shown, because the rest of another kind of URL may hold a password.
            Some((scheme, _)) => return Err(format!("{scheme}:// is not supported: write tcp://HOST:PORT")),
            None => Err("does not start with tcp://"),
        };
        parsed.map_err(|problem| format!("{text:?} {problem}: write tcp://HOST:PORT or tcp://[IPV6]:PORT"))
    }
}

impl FromStr for HostPort {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (host, port) = text.rsplit_once(':').filter(|_| !text.ends_with(']')).ok_or("has no port")?;
        let port = port.parse().ok().filter(|&port| port != 0).ok_or("has no port from 1 to 65535")?;
        let in_name = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
        let ip: IpAddr = if host.is_empty() {
            return Err("has no host");
        } else if let Some(inner) = host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
            inner.parse::<Ipv6Addr>().map_err(|_| "has a malformed IPv6 address")?.to_canonical()
        } else if host.chars().all(|c| c.is_ascii_digit() || c == '.') {
            host.parse::<Ipv4Addr>().map_err(|_| "has a malformed IPv4 address")?.into()
        } else if host.len() <= MAX_HOST_BYTES && host.chars().all(in_name) {
            return Ok(Self { host: host.to_ascii_lowercase(), port });
        } else {
            return Err("has a malformed host");
        };
        if ip.is_unspecified() {
            return Err("has a wildcard where the address that reaches rank 0 belongs");
        }
        Ok(Self { host: ip.to_string(), port })
    }
}

impl HostPort {
    pub async fn resolve(&self) -> io::Result<Vec<SocketAddr>> {
        Ok(tokio::net::lookup_host((self.host.as_str(), self.port)).await?.collect())
    }
}

impl fmt::Display for HostPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(f, "tcp://[{host}]:{port}") } else { write!(f, "tcp://{host}:{port}") }
    }
}
