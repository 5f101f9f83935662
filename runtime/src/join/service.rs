//! Connections between two processes that share no job.
//!
//! The caller dials the address that it was given, and after the handshake each end describes itself. That
//! first connection is encrypted like a rendezvous, since nothing is known yet about its path. Between
//! hosts it becomes the link. If the two turn out to share a network namespace, the caller hangs up and
//! calls again, straight to the listener's own socket, for shared memory or plain loopback.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use fanfold_actors::pipeline::Node;
use fanfold_core::{Error, Result};
use serde::{Deserialize, Serialize};
use tokio::io::AsyncReadExt;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::Builder;
use super::address::{Host, HostPort, without_scheme};
use super::contact::own_addresses;
use super::dial::{Refusals, call_any, call_local};
use super::door::{Arrival, Door, HANDSHAKE_TIMEOUT};
use super::encryption::Route;
use super::frame::{read_frame, say, write_frame};
use super::handshake::{ANY_RANK, Identity, Refusal, VERSION};
use super::member::Member;
use super::roster::Roster;
use super::secret::Key;
use super::settings::{self, Allowed, Environment, invalid};
use super::socket::{self, Connection};
use crate::wiring;

/// The ranks of the two ends in their private world.
const LISTENER: usize = 0;
const CALLER: usize = 1;

/// The caller's word that this connection is to be the link.
const KEEP: u8 = 1;

/// A member takes under 400 bytes.
const MAX_CARD_BYTES: usize = 2048;

/// Connections that are open and have not been accepted. Later callers wait, and in the end give up.
const BACKLOG: usize = 1024;

/// Room at the door beyond its spare handshakes. Strangers can hold twice the sum in descriptors.
const CALLERS_AT_ONCE: usize = 64;

/// What each end says about itself.
#[derive(Clone, Serialize, Deserialize)]
struct Card {
    member: Member,
    process: u32,
    /// Where a listener is called from its own network namespace.
    direct: Option<SocketAddr>,
}

/// One end of a connection whose link is open.
pub(crate) struct Paired {
    pub node: Arc<Node>,
    /// What to call the other end.
    pub name: String,
    pub timeout: Duration,
}

/// What both ends take from the builder and the environment.
struct Terms {
    key: Key,
    caveat: &'static str,
    allowed: Allowed,
    timeout: Duration,
}

impl Builder {
    async fn terms(&self) -> Result<Terms> {
        let environment = Environment::of_process();
        let (timeout, allowed) = (settings::timeout(self)?, Allowed::resolve(self, &environment)?);
        let key = self.key(environment).await?;
        Ok(Terms { key: key.for_services(), caveat: key.caveat(), allowed, timeout })
    }

    /// Listens at `place` until the receiver is dropped, and returns the addresses to call.
    pub(crate) async fn listen_at(self, place: &str) -> Result<(Vec<HostPort>, Answering)> {
        let terms = self.terms().await?;
        let listener = bind(place.trim()).await?;
        let bound = listener.local_addr();
        let bound = bound.map_err(|cause| Error::system(format!("find the address of {place}"), cause))?;
        let addresses = self.addresses(bound, &Environment::of_process())?;
        let (mut listeners, member) = Member::open(terms.allowed)?;
        let direct = if bound.ip().is_unspecified() { loopback(bound) } else { bound };
        let card = Card { member, process: std::process::id(), direct: Some(direct) };
        listeners.tcp = Some(listener);
        let door = Door::new(listeners, Identity::new(terms.key, ANY_RANK), CALLERS_AT_ONCE);
        let ((queue, arrivals), mut task) = (mpsc::channel(BACKLOG), JoinSet::new());
        task.spawn(answer(door, card, terms.timeout, queue));
        Ok((addresses, Answering { arrivals, _task: task }))
    }

    /// What a listener at `bound` announces. The variable is for the whole process, so it does not speak
    /// for a listener that has chosen one interface, and a port in it leads to a rank.
    pub(super) fn addresses(&self, bound: SocketAddr, environment: &Environment) -> Result<Vec<HostPort>> {
        if !bound.ip().is_unspecified() && self.advertise.is_none() {
            return Ok(vec![bound.into()]);
        }
        let is_for_services = |(_, port): &(_, Option<u16>)| port.is_none() || self.advertise.is_some();
        match settings::advertise(self, environment)?.filter(is_for_services) {
            Some((host, port)) => Ok(vec![HostPort { host, port: port.unwrap_or(bound.port()) }]),
            None => everywhere(bound).map_err(|cause| Error::system("list this host's addresses", cause)),
        }
    }

    /// Connects to the listener at one of `addresses`, trying again for `patience` while nobody is there.
    pub(crate) async fn call_at(
        self,
        addresses: &[HostPort],
        name: String,
        patience: Duration,
    ) -> Result<Paired> {
        /// Short beside the start of a process, and long beside a refused call.
        const RETRY_PAUSE: Duration = Duration::from_millis(50);

        let (terms, started) = (self.terms().await?, tokio::time::Instant::now());
        let attempts = async {
            loop {
                match call(&terms, addresses, &name).await {
                    Err(Error::Connect { .. }) if started.elapsed() < patience => {}
                    outcome => return outcome,
                }
                tokio::time::sleep(RETRY_PAUSE).await;
            }
        };
        let limit = terms.timeout.max(patience.saturating_add(RETRY_PAUSE * 2));
        let late = |_| Err(unreachable(&name, format!("it did not answer within {limit:?}")));
        let node = timeout(limit, attempts).await.unwrap_or_else(late)?;
        Ok(Paired { node, name: format!("the service at {name}"), timeout: terms.timeout })
    }
}

/// The connections that a listener has opened. Dropping it closes the listener.
pub(crate) struct Answering {
    pub arrivals: mpsc::Receiver<Paired>,
    _task: JoinSet<()>,
}

async fn bind(place: &str) -> Result<socket::TcpListener> {
    let malformed =
        || invalid("the address to bind", format!("{place:?} is not HOST:PORT, such as 127.0.0.1:0"));
    let place = without_scheme(place);
    let failed = |cause| Error::system(format!("listen at {place}"), cause);
    let found = tokio::net::lookup_host(place).await;
    let found =
        found.map_err(
            |cause| if cause.kind() == io::ErrorKind::InvalidInput { malformed() } else { failed(cause) },
        );
    // A name's IPv4 address is the one that every caller can reach.
    socket::listen_tcp(found?.min_by_key(SocketAddr::is_ipv6).ok_or_else(malformed)?).map_err(failed)
}

fn loopback(bound: SocketAddr) -> SocketAddr {
    (Ipv4Addr::LOCALHOST, bound.port()).into()
}

/// The addresses of a listener on a wildcard.
fn everywhere(bound: SocketAddr) -> io::Result<Vec<HostPort>> {
    let ips = own_addresses(None)?.into_iter().filter(|ip| ip.is_ipv4() || bound.is_ipv6());
    let addresses: Vec<_> = ips.map(|ip| SocketAddr::new(ip, bound.port()).into()).collect();
    Ok(if addresses.is_empty() { vec![loopback(bound).into()] } else { addresses })
}

async fn answer(mut door: Door, card: Card, patience: Duration, queue: mpsc::Sender<Paired>) {
    let mut opening = JoinSet::new();
    loop {
        tokio::select! {
            arrival = door.next() => match arrival {
                Arrival::Admitted { connection, .. } => {
                    opening.spawn(welcome(connection, card.clone(), patience, queue.clone()));
                }
                Arrival::Refused { .. } => {}
                Arrival::Jammed(cause) => tracing::warn!(%cause, "cannot accept a peer"),
            },
            Some(_) = opening.join_next() => {}
        }
    }
}

async fn welcome(
    mut connection: Connection,
    own: Card,
    timeout: Duration,
    queue: mpsc::Sender<Paired>,
) -> Option<()> {
    let introductions = async {
        let place = queue.reserve().await.ok()?;
        let theirs: Card = read_frame(connection.stream(), MAX_CARD_BYTES).await.ok()?;
        write_frame(connection.stream(), &own).await.ok()?;
        connection.stream().read_u8().await.ok().map(|_| (place, theirs))
    };
    // Opening the link has a longer limit of its own.
    let (place, theirs) = tokio::time::timeout(HANDSHAKE_TIMEOUT, introductions).await.ok()??;
    let host = connection.peer_ip().map_or("this host".into(), |ip| ip.to_string());
    let name = format!("the client on {host} with process id {}", theirs.process);
    let roster = Roster::new(vec![own.member, theirs.member]).ok()?;
    if roster.shares_memory(LISTENER, CALLER) != matches!(connection, Connection::Shm(_)) {
        return None;
    }
    let node = wiring::pair(LISTENER, roster, connection).await;
    let node = node.inspect_err(|cause| tracing::warn!(%cause, "cannot open a link to {name}")).ok()?;
    place.send(Paired { node, name, timeout });
    Some(())
}

async fn call(terms: &Terms, addresses: &[HostPort], name: &str) -> Result<Arc<Node>> {
    let own = Card { member: Member::open(terms.allowed)?.1, process: std::process::id(), direct: None };
    let by = |route| Identity { route, ..Identity::new(terms.key.clone(), CALLER) };
    let broke = |cause| unreachable(name, format!("it hung up before the link was open ({cause})"));
    let introduce = async |called: Result<Connection, Refusals>| {
        let mut connection = called.map_err(|refusals| refused(name, terms.caveat, &refusals))?;
        write_frame(connection.stream(), &own).await.map_err(broke)?;
        let theirs: Card = read_frame(connection.stream(), MAX_CARD_BYTES).await.map_err(broke)?;
        Ok::<_, Error>((connection, theirs))
    };
    let (mut connection, theirs) =
        introduce(call_any(&plausible(addresses), &by(Route::Exposed), ANY_RANK).await).await?;
    let id = theirs.member.id;
    let roster =
        Roster::new(vec![theirs.member, own.member.clone()]).map_err(|cause| reworded(name, &cause))?;
    let nearer = match theirs.direct {
        _ if roster.shares_memory(LISTENER, CALLER) => {
            Some(call_local(id, &by(Route::Memory), ANY_RANK).await)
        }
        Some(direct) if roster.shares_network(LISTENER, CALLER) => {
            Some(call_any(&[direct.into()], &by(Route::Loopback), ANY_RANK).await)
        }
        _ => None,
    };
    if let Some(called) = nearer {
        let (direct, card) = introduce(called).await?;
        if card.member.id != id {
            return Err(unreachable(name, "it restarted while the link was opening".into()));
        }
        connection = direct;
    }
    tracing::debug!(name, why_not_shm = roster.obstacle_to_shm(LISTENER, CALLER), "connected to a service");
    say(connection.stream(), &[KEEP]).await.map_err(broke)?;
    wiring::pair(CALLER, roster, connection).await.map_err(|cause| reworded(name, &cause))
}

/// Another host may have an address that this one has too, such as a container bridge's. Calling that
/// could reach a different service here.
fn plausible(addresses: &[HostPort]) -> Vec<HostPort> {
    let own: Vec<IpAddr> =
        if addresses.len() > 1 { own_addresses(None).unwrap_or_default() } else { Vec::new() };
    let is_elsewhere = |address: &&HostPort| !matches!(address.host, Host::Ip(ip) if own.contains(&ip));
    let elsewhere: Vec<_> = addresses.iter().filter(is_elsewhere).cloned().collect();
    if elsewhere.is_empty() { addresses.to_vec() } else { elsewhere }
}

fn unreachable(name: &str, problem: String) -> Error {
    Error::Connect { address: name.into(), problem }
}

fn reworded(name: &str, cause: &Error) -> Error {
    let problem = crate::peer::reword(cause, CALLER, "the service");
    match cause {
        Error::PeerGone { .. } => unreachable(name, problem),
        _ => Error::Peer { problem: format!("could not connect to {name}: {problem}") },
    }
}

fn refused(name: &str, caveat: &str, refusals: &Refusals) -> Error {
    let peer = || format!("the service at {name}");
    let lasting = refusals.0.iter().find_map(|(_, why)| match why {
        Refusal::WrongSecret => Some(Error::WrongSecret { peer: peer() + caveat }),
        &Refusal::Version { theirs, .. } => {
            Some(Error::ProtocolVersion { peer: peer(), theirs, ours: VERSION })
        }
        _ => None,
    });
    let shortage = refusals.shortage().map(|cause| Error::system(format!("connect to {name}"), cause));
    lasting.or(shortage).unwrap_or_else(|| match &refusals.0[..] {
        [(_, why)] => unreachable(name, why.to_string()),
        _ => unreachable(name, refusals.to_string()),
    })
}
