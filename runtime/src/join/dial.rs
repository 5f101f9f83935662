//! Calling a rank. Of its addresses, the right one is the first at which the handshake succeeds.

use std::fmt;
use std::io;
use std::time::Duration;

use fanfold_transports::Side;
use futures::StreamExt;
use futures::future::join_all;
use futures::stream::FuturesUnordered;
use rustix::io::Errno;
use tokio::time::{sleep, timeout};

use super::address::HostPort;
use super::handshake::{Identity, Refusal};
use super::socket::{self, Connection};

/// An address's lead over the next, as RFC 8305 advises.
const HEAD_START: Duration = Duration::from_millis(250);

/// The kernel sends its fourth SYN after 7 s. An address that has answered none drops packets.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(8);

/// A live peer drops a handshake that is slow or crowded out, but an exited one refuses the next call.
const ATTEMPTS: usize = 4;

/// Why each address that was tried did not lead to the rank.
#[derive(Debug, Default)]
pub(super) struct Refusals(pub Vec<(String, Refusal)>);

impl Refusals {
    /// Whether every address was answered by something other than the rank, so that it has exited.
    pub fn show_absence(&self) -> bool {
        let shows_absence = |why: &Refusal| match why {
            Refusal::Io(cause) => cause.kind() == io::ErrorKind::ConnectionRefused,
            _ => true,
        };
        !self.0.is_empty() && self.0.iter().all(|(_, why)| shows_absence(why))
    }

    /// The cause, if the fault is this process's own lack of something.
    pub fn shortage(&self) -> Option<&io::Error> {
        let is_shortage = |errno| matches!(errno, Errno::MFILE | Errno::NFILE | Errno::NOMEM | Errno::NOBUFS);
        self.0.iter().find_map(|(_, why)| match why {
            Refusal::Io(cause) if Errno::from_io_error(cause).is_some_and(is_shortage) => Some(cause),
            _ => None,
        })
    }
}

impl fmt::Display for Refusals {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let each: Vec<_> = self.0.iter().map(|(address, why)| format!("{address}: {why}")).collect();
        if each.is_empty() {
            f.write_str("it has announced no address")
        } else {
            f.write_str(&each.join("; "))
        }
    }
}

/// Calls `peer` at the Unix socket `name`.
pub(super) async fn call_local(name: u128, identity: &Identity, peer: usize) -> Result<Connection, Refusals> {
    let dial = || async move { socket::dial_unix(name).await.map(Connection::Shm) };
    call(dial, identity, peer).await.map_err(|why| Refusals(vec![("its local socket".into(), why)]))
}

/// Calls `peer` at each address in turn, without waiting for those that are silent. So the peer may admit
/// several calls, and must go by the one on which more is said.
pub(super) async fn call_any(
    addresses: &[HostPort],
    identity: &Identity,
    peer: usize,
) -> Result<Connection, Refusals> {
    let (mut refusals, mut resolved) = (Refusals::default(), Vec::new());
    for (address, outcome) in addresses.iter().zip(join_all(addresses.iter().map(HostPort::resolve)).await) {
        match outcome {
            Ok(found) => resolved.extend(found),
            Err(cause) => refusals.0.push((address.to_string(), cause.into())),
        }
    }
    let mut untried = resolved.into_iter().map(|address| async move {
        let dial =
            || async move { timeout(CONNECT_TIMEOUT, socket::dial_tcp(address)).await?.map(Connection::Tcp) };
        call(dial, identity, peer).await.map_err(|why| (address.to_string(), why))
    });
    let mut calls = FuturesUnordered::new();
    loop {
        calls.extend(untried.next());
        tokio::select! {
            ended = calls.next() => match ended {
                Some(Ok(connection)) => return Ok(connection),
                Some(Err(refusal)) => refusals.0.push(refusal),
                None => return Err(refusals),
            },
            () = sleep(HEAD_START), if untried.len() > 0 => {}
        }
    }
}

async fn call<F>(dial: impl Fn() -> F, identity: &Identity, peer: usize) -> Result<Connection, Refusal>
where
    F: Future<Output = io::Result<Connection>>,
{
    let mut attempts = 0;
    loop {
        attempts += 1;
        let mut connection = match dial().await {
            // The listener closed with this call in its backlog.
            Err(cause) if cause.kind() == io::ErrorKind::ConnectionReset && attempts < ATTEMPTS => continue,
            dialled => dialled?,
        };
        let handshake = async move {
            let key = identity.call(connection.stream(), peer).await?;
            Ok(connection.encrypt(key, Side::Caller).await?)
        };
        match handshake.await {
            Err(Refusal::Io(_)) if attempts < ATTEMPTS => {}
            outcome => return outcome,
        }
    }
}
