//! Checked settings, from the builder, else Fanfold's variables, else the launcher's.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::time::Duration;

use fanfold_core::{Error, MAX_WORLD, Result};

use super::address::{self, Host, Rendezvous};
use super::launcher::Launcher;
use super::{Builder, Encryption};

const RANK: &str = "FANFOLD_RANK";
const WORLD_SIZE: &str = "FANFOLD_WORLD_SIZE";
const RENDEZVOUS: &str = "FANFOLD_RENDEZVOUS";
/// Kubernetes would set `FANFOLD_PORT` itself, beside a Service called fanfold.
pub(super) const PORT: &str = "FANFOLD_LISTEN_PORT";
const ADVERTISE: &str = "FANFOLD_ADVERTISE";
const ENCRYPTION: &str = "FANFOLD_ENCRYPTION";
const TRANSPORTS: &str = "FANFOLD_TRANSPORTS";
const RDMA_DEVICES: &str = "FANFOLD_RDMA_DEVICES";

/// Long enough for a scheduler to start the last rank, or for a rank to save a checkpoint.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);
/// A longer timeout means "never", and could overflow the clock.
const MAX_TIMEOUT: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

/// A copy of a process's variables. It has no `Debug`, since one of them may be the secret.
pub(super) struct Environment(HashMap<OsString, OsString>);

impl Environment {
    pub fn of_process() -> Self {
        Self(std::env::vars_os().collect())
    }

    #[cfg(test)]
    pub fn of(variables: &[(&str, &str)]) -> Self {
        Self(variables.iter().map(|(name, value)| (name.into(), value.into())).collect())
    }

    pub fn raw(&self, name: &str) -> Option<&OsStr> {
        self.0.get(OsStr::new(name)).map(OsString::as_os_str)
    }

    /// Whether the variable is set to `number`.
    pub fn is(&self, name: &str, number: usize) -> bool {
        matches!(self.number(&[Some(name)]), Ok(Some((_, value))) if value == number)
    }

    /// The builder's value or else the variable's, with the name that an error should blame.
    fn text<'a>(&self, given: &Option<String>, method: &'a str, name: &'a str) -> Option<(&'a str, String)> {
        match given {
            Some(text) => Some((method, text.clone())),
            None => Some((name, self.raw(name)?.to_string_lossy().into_owned())),
        }
    }

    /// The first of these variables that is set, and its value.
    fn number<'a>(&self, names: &[Option<&'a str>]) -> Result<Option<(&'a str, usize)>> {
        let Some((name, text)) = names.iter().flatten().find_map(|&name| Some((name, self.raw(name)?)))
        else {
            return Ok(None);
        };
        match text.to_string_lossy().trim().parse() {
            Ok(number) => Ok(Some((name, number))),
            Err(_) => Err(invalid(name, format!("{text:?} is not a whole number from 0 to {MAX_WORLD}"))),
        }
    }
}

pub(super) fn invalid(name: &str, problem: impl Display) -> Error {
    Error::Setting { name: name.into(), problem: problem.to_string() }
}

/// The transports that a rank may use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Allowed {
    pub shm: bool,
    pub rdma: bool,
    pub tcp: bool,
}

impl Allowed {
    pub fn resolve(builder: &Builder, environment: &Environment) -> Result<Self> {
        rdma_devices(environment)?;
        let Some((name, list)) = environment.text(&builder.transports, "transports", TRANSPORTS) else {
            return Ok(Self { shm: true, rdma: true, tcp: true });
        };
        let list = list.to_ascii_lowercase();
        let words: Vec<_> = words(&list).collect();
        if let Some(word) = words.iter().find(|word| !["shm", "tcp", "rdma"].contains(word)) {
            return Err(invalid(name, format!("{word:?} is not a transport: list some of shm,tcp,rdma")));
        }
        if words.is_empty() {
            return Err(invalid(name, "the list is empty: list some of shm,tcp,rdma"));
        }
        let [shm, rdma, tcp] = ["shm", "rdma", "tcp"].map(|transport| words.contains(&transport));
        Ok(Self { shm, rdma, tcp })
    }
}

fn words(list: &str) -> impl Iterator<Item = &str> {
    list.split(',').flat_map(str::split_whitespace)
}

/// The only RDMA devices to use, if they are named. All of a process's communicators share its devices.
pub(super) fn rdma_devices(environment: &Environment) -> Result<Option<Vec<String>>> {
    let Some(list) = environment.raw(RDMA_DEVICES) else { return Ok(None) };
    match words(&list.to_string_lossy()).map(String::from).collect::<Vec<_>>() {
        names if names.is_empty() => {
            Err(invalid(RDMA_DEVICES, "the list is empty: name some, as in mlx5_0,mlx5_1"))
        }
        names => Ok(Some(names)),
    }
}

#[derive(Clone, Debug)]
pub(super) struct Settings {
    pub rank: usize,
    pub world: usize,
    pub local_rank: Option<usize>,
    /// What a newcomer is told, since every rank must say the same.
    pub crowded_anywhere: Option<bool>,
    /// `None` in a world of one that was given none, and so cannot grow.
    pub rendezvous: Option<Rendezvous>,
    /// What the launcher tells this job from others by, or nothing.
    pub job: String,
    /// The rank listens on the first of these that is free, or else on any port.
    pub ports: Option<RangeInclusive<u16>>,
    /// The one address to announce, and its port if that is not the one listened on.
    pub advertise: Option<(Host, Option<u16>)>,
    pub allowed: Allowed,
    pub timeout: Duration,
}

impl Settings {
    /// For a rank of a world that is made in one process.
    pub fn local(rank: usize, world: usize, allowed: Allowed, timeout: Duration) -> Self {
        let job = String::new();
        Self {
            rank,
            world,
            local_rank: None,
            crowded_anywhere: None,
            rendezvous: None,
            job,
            ports: None,
            advertise: None,
            allowed,
            timeout,
        }
    }

    pub fn resolve(builder: &Builder, environment: &Environment) -> Result<Self> {
        let launcher = Launcher::detect(environment);
        let rank = match builder.rank {
            _ if builder.is_newcomer => None,
            Some(rank) => Some(("rank", rank)),
            None => environment.number(&[Some(RANK), launcher.map(|launcher| launcher.rank)])?,
        };
        let world = match builder.world_size {
            _ if builder.is_newcomer => None,
            Some(world) => Some(("world_size", world)),
            None => environment.number(&[Some(WORLD_SIZE), launcher.and_then(|launcher| launcher.world)])?,
        };
        if let Some((name, world)) = world {
            check_world(name, world)?;
        }
        // A launcher's local rank means nothing once its rank has been overridden.
        let ranked_by = launcher.filter(|launcher| rank.is_some_and(|(name, _)| name == launcher.rank));
        let local_rank = environment.number(&[ranked_by.and_then(|launcher| launcher.local_rank)])?;
        let rendezvous = environment
            .text(&builder.rendezvous, "rendezvous", RENDEZVOUS)
            .map(|(name, text)| text.parse::<Rendezvous>().map_err(|problem| invalid(name, problem)))
            .transpose()?;

        let (rank, world) = match (rank, world) {
            (Some((_, rank)), Some((_, world))) => (rank, world),
            _ if builder.is_newcomer && rendezvous.is_none() => {
                return Err(invalid(
                    RENDEZVOUS,
                    "not set, but this is a newcomer: set it to the running job's",
                ));
            }
            _ if builder.is_newcomer => (0, 1),
            (None, Some((_, 1))) => (0, 1),
            (None, None) if rendezvous.is_none() => (0, 1),
            (None, None) => {
                return Err(invalid(RANK, format!("not set, but a rendezvous is: set it and {WORLD_SIZE}")));
            }
            (None, Some((name, world))) => {
                return Err(invalid(
                    RANK,
                    format!("not set, but {name} is {world}: give each process a rank"),
                ));
            }
            (Some((name, rank)), None) => {
                let problem = format!("not set, but {name} is {rank}: set it to the number of ranks");
                return Err(invalid(WORLD_SIZE, problem));
            }
        };
        if rank >= world {
            return Err(Error::RankOutsideWorld { rank, world });
        }
        let launchers = || Launcher::agreeing(environment, rank, world);
        let rendezvous = rendezvous
            .or_else(|| launchers().find_map(|by| by.rendezvous(environment, world)).filter(|_| world > 1));
        if world > 1 && rendezvous.is_none() {
            let problem = format!(
                "not set, but this is rank {rank} of {world}, and no launcher says that all are on this \
                 host: set it on every rank to tcp://HOST:PORT, a free port on rank 0's host, or to \
                 file:///FOLDER or redis://HOST:PORT/JOB"
            );
            return Err(invalid(RENDEZVOUS, problem));
        }
        let ports = environment.text(&builder.port.map(|port| port.to_string()), "port", PORT);
        Ok(Self {
            rank,
            world,
            local_rank: local_rank.map(|(_, local_rank)| local_rank),
            crowded_anywhere: None,
            rendezvous,
            job: launchers().find_map(|launcher| launcher.job(environment)).unwrap_or_default(),
            ports: parse(ports, address::ports, "PORT or FIRST-LAST")?,
            advertise: advertise(builder, environment)?,
            allowed: Allowed::resolve(builder, environment)?,
            timeout: timeout(builder)?,
        })
    }
}

/// Parses a setting, if it was given, along with the name to blame.
fn parse<T>(
    setting: Option<(&str, String)>,
    parse: fn(&str) -> Result<T, &'static str>,
    forms: &str,
) -> Result<Option<T>> {
    let Some((name, text)) = setting else { return Ok(None) };
    parse(text.trim())
        .map(Some)
        .map_err(|problem| invalid(name, format!("{text:?} {problem}: write {forms}")))
}

pub(super) fn advertise(builder: &Builder, environment: &Environment) -> Result<Option<(Host, Option<u16>)>> {
    parse(
        environment.text(&builder.advertise, "advertise", ADVERTISE),
        host_to_advertise,
        "HOST or HOST:PORT",
    )
}

/// Kubernetes gives a pod's IPv6 address without brackets.
fn host_to_advertise(text: &str) -> Result<(Host, Option<u16>), &'static str> {
    match text.parse::<std::net::Ipv6Addr>() {
        Ok(ip) => address::host_and_any_port(&format!("[{ip}]")),
        Err(_) => address::host_and_any_port(text),
    }
}

pub(super) fn check_world(name: &str, world: usize) -> Result<()> {
    match world {
        1..=MAX_WORLD => Ok(()),
        _ => Err(invalid(name, format!("a world has from 1 to {MAX_WORLD} ranks, not {world}"))),
    }
}

pub(super) fn encryption(builder: &Builder, environment: &Environment) -> Result<Encryption> {
    let variable =
        || parse(environment.text(&None, "encryption", ENCRYPTION), str::parse, "off, auto or always");
    builder.encryption.map_or_else(|| Ok(variable()?.unwrap_or_default()), Ok)
}

pub(super) fn timeout(builder: &Builder) -> Result<Duration> {
    match builder.timeout.unwrap_or(DEFAULT_TIMEOUT) {
        Duration::ZERO => Err(invalid("timeout", "nothing finishes in no time: give a longer one")),
        timeout => Ok(timeout.min(MAX_TIMEOUT)),
    }
}
