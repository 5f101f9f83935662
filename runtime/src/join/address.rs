//! Addresses and ports, as people write them.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::str::FromStr;
use std::{fmt, io};

use serde::{Deserialize, Serialize};

/// The limit that DNS sets.
const MAX_HOST_BYTES: usize = 253;

const FORMS: &str = "write tcp://HOST:PORT, file:///FOLDER or redis://HOST:PORT/JOB";
const REDIS_PORT: u16 = 6379;

/// Where a job's ranks meet.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Rendezvous {
    /// Rank 0 listens here.
    Tcp(HostPort),
    /// Rank 0 says here where it listens.
    Store(StoreAddress),
    /// A launcher started every rank on this host, and this tells its job from the others there.
    Local(String),
}

#[derive(Clone, PartialEq, Eq)]
pub(super) enum StoreAddress {
    Folder(PathBuf),
    Redis {
        /// `USER:PASSWORD@`, percent-encoded, or empty.
        credentials: String,
        server: HostPort,
        job: String,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Host {
    Ip(IpAddr),
    Name(String),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct HostPort {
    pub host: Host,
    pub port: u16,
}

impl FromStr for Rendezvous {
    type Err = String;

    /// An error never shows what may be a password.
    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let (scheme, rest) = text.split_once("://").unwrap_or(("", text));
        let (credentials, public) = rest.split_at(rest.rfind('@').map_or(0, |at| at + 1));
        let parsed = match scheme.to_ascii_lowercase().as_str() {
            "tcp" => rest.strip_suffix('/').unwrap_or(rest).parse().map(Self::Tcp),
            "file" if rest.starts_with('/') => Ok(Self::Store(StoreAddress::Folder(rest.into()))),
            "file" => Err("is not an absolute path"),
            "redis" => {
                let (server, job) = public.split_once('/').unwrap_or((public, ""));
                let (credentials, job) = (credentials.into(), job.trim_end_matches('/').into());
                host_and_any_port(server).map(|(host, port)| {
                    let server = HostPort { host, port: port.unwrap_or(REDIS_PORT) };
                    Self::Store(StoreAddress::Redis { credentials, server, job })
                })
            }
            "" => Err("does not start with tcp://, file:// or redis://"),
            _ if text.starts_with(['"', '\'']) => {
                return Err("it is in quotation marks: take them away".into());
            }
            _ => return Err(format!("{scheme}:// is not supported: {FORMS}")),
        };
        parsed.map_err(|problem| format!("{public:?} {problem}: {FORMS}"))
    }
}

impl FromStr for Host {
    type Err = &'static str;

    fn from_str(host: &str) -> Result<Self, Self::Err> {
        let in_name = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
        let ip: IpAddr = if host.is_empty() {
            return Err("has no host");
        } else if let Some(inner) = host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
            inner.parse::<Ipv6Addr>().map_err(|_| "has a malformed IPv6 address")?.to_canonical()
        } else if host.chars().all(|c| c.is_ascii_digit() || c == '.') {
            host.parse::<Ipv4Addr>().map_err(|_| "has a malformed IPv4 address")?.into()
        } else if host.len() <= MAX_HOST_BYTES && host.chars().all(in_name) {
            return Ok(Self::Name(host.to_ascii_lowercase()));
        } else {
            return Err("has a malformed host (an IPv6 address goes in brackets)");
        };
        if ip.is_unspecified() {
            return Err("has a wildcard where an address that others can reach belongs");
        }
        Ok(Self::Ip(ip))
    }
}

impl FromStr for HostPort {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (host, port) = host_and_any_port(text)?;
        Ok(Self { host, port: port.ok_or("has no port")? })
    }
}

/// `text` without a leading `tcp://`.
pub(crate) fn without_scheme(text: &str) -> &str {
    match text.split_once("://") {
        Some((scheme, rest)) if scheme.eq_ignore_ascii_case("tcp") => rest.trim_end_matches('/'),
        _ => text,
    }
}

/// `HOST` or `HOST:PORT`.
pub(super) fn host_and_any_port(text: &str) -> Result<(Host, Option<u16>), &'static str> {
    match text.rsplit_once(':').filter(|_| !text.ends_with(']')) {
        Some((host, number)) => Ok((host.parse()?, Some(port(number)?))),
        None => Ok((text.parse()?, None)),
    }
}

/// `PORT` or `FIRST-LAST`.
pub(super) fn ports(text: &str) -> Result<RangeInclusive<u16>, &'static str> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let ports = port(first.trim())?..=port(last.trim())?;
    if ports.is_empty() { Err("ends before it starts") } else { Ok(ports) }
}

fn port(text: &str) -> Result<u16, &'static str> {
    text.parse().ok().filter(|&port| port != 0).ok_or("has no port from 1 to 65535")
}

impl HostPort {
    pub async fn resolve(&self) -> io::Result<Vec<SocketAddr>> {
        match &self.host {
            Host::Ip(ip) => Ok(vec![(*ip, self.port).into()]),
            Host::Name(name) => Ok(tokio::net::lookup_host((name.as_str(), self.port)).await?.collect()),
        }
    }
}

impl From<SocketAddr> for HostPort {
    fn from(address: SocketAddr) -> Self {
        Self { host: Host::Ip(address.ip()), port: address.port() }
    }
}

impl fmt::Display for HostPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.host {
            Host::Ip(ip) => SocketAddr::new(*ip, self.port).fmt(f),
            Host::Name(name) => write!(f, "{name}:{}", self.port),
        }
    }
}

impl fmt::Display for StoreAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Folder(folder) => write!(f, "file://{}", folder.display()),
            Self::Redis { server, job, .. } => write!(f, "redis://{server}/{job}"),
        }
    }
}

impl fmt::Debug for StoreAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl fmt::Display for Rendezvous {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(at) => write!(f, "tcp://{at}"),
            Self::Store(store) => store.fmt(f),
            Self::Local(_) => f.write_str("the job's socket on this host"),
        }
    }
}
