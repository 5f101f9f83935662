//! A rendezvous, as rank 0 sees it.
//!
//! No guest hears the verdict before the host has stopped listening. So a rank that goes straight on to
//! another join at the same address cannot land in this one.

use std::io;
use std::net::Ipv4Addr;
use std::pin::pin;
use std::sync::Arc;

use fanfold_core::{Error, Result};
use futures::StreamExt;
use futures::future::{join_all, try_join_all};
use tokio::io::AsyncReadExt;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until, timeout};

use super::board::Board;
use super::gathering::{Gathering, Report};
use super::intake::NEWCOMER;
use super::{
    Contacts, GRACE, Introduction, MAX_INTRODUCTION_BYTES, callers, guest, left_during_join, local_name,
};
use crate::join::address::{Host, HostPort, Rendezvous};
use crate::join::contact::Contact;
use crate::join::door::{Arrival, Door};
use crate::join::frame::{frame, read_frame, say, write_frame};
use crate::join::handshake::{Identity, Refusal, version_error};
use crate::join::member::Member;
use crate::join::roster::Roster;
use crate::join::secret::{Key, random};
use crate::join::settings::Settings;
use crate::join::socket::{self, Connection, Listeners, TcpListener};

/// A guest that has introduced itself and heard the verdict.
struct Guest {
    rank: usize,
    id: u128,
    connection: Connection,
}

pub(super) async fn meet(
    at: &Rendezvous,
    settings: &Settings,
    key: &Key,
    (mut listeners, member): (Listeners, Member),
    deadline: Instant,
) -> Result<(Listeners, Roster)> {
    let board = Board::of(at, settings, key);
    let (name, key) = credentials(at, board.as_ref(), key)?;
    let identity = Identity::new(key, 0);
    let mut door = match listen(at, name, settings) {
        Ok(listeners) => Door::new(listeners, identity.into(), settings.world),
        Err(cause) => {
            return Err(explain(cause, at, &identity, Introduction { world: settings.world, member }).await);
        }
    };
    let mut gathering = Gathering::new(settings, member, deadline);
    let mut news =
        pin!(futures::stream::iter(board.as_ref().map(|board| board.tend(name, settings))).flatten().fuse());

    // Each guest reports at most twice.
    let (reports, mut reported) = mpsc::unbounded_channel();
    let (announce, announced) = watch::channel(None);
    let mut attending = JoinSet::new();
    while !gathering.is_over() {
        tokio::select! {
            arrival = door.next() => match arrival {
                // It keeps trying until the job is running, and grows.
                Arrival::Admitted { rank: NEWCOMER, .. } => {}
                Arrival::Admitted { rank, connection } => {
                    attending.spawn(attend(rank, connection, reports.clone(), announced.clone()));
                }
                Arrival::Refused { from, why } => gathering.refuse(from, why),
                Arrival::Jammed(cause) => gathering.fail(Error::system(
                    format!("accept {} ranks on rank 0, at one descriptor each", settings.world),
                    cause,
                )),
            },
            Some((rank, report)) = reported.recv() => gathering.record(rank, report),
            Some(news) = news.next() => match news {
                Ok(listener) => door.open_tcp(listener),
                Err(error) => gathering.fail(error),
            },
            () = sleep_until(gathering.deadline) => break,
        }
    }
    drop(door);
    if let Some(board) = &board {
        board.clear().await;
    }

    let verdict = gathering.verdict(at);
    let message = frame(&verdict).map_err(|cause| Error::system("encode the roster", cause))?;
    announce.send_replace(Some(Arc::new(message)));
    let mut guests = Vec::new();
    let tell_all = async {
        while let Some(told) = attending.join_next().await {
            guests.extend(told.ok().flatten());
        }
    };
    let _ = timeout(if verdict.is_ok() { settings.timeout } else { GRACE }, tell_all).await;

    let (members, own_ip) = verdict?;
    guests.retain(|guest| members.get(guest.rank).is_some_and(|member| member.id == guest.id));
    let mut roster = Roster::new(members)?;
    if roster.needs_tcp() {
        let own = Contact::open_in(&mut listeners, settings, callers(&roster, own_ip));
        roster.set_contacts(exchange_contacts(own, guests, settings).await?);
    }
    Ok((listeners, roster))
}

/// The name of the host's Unix socket, and the key that it answers with.
pub(super) fn credentials(at: &Rendezvous, board: Option<&Board>, key: &Key) -> Result<(u128, Key)> {
    match board {
        Some(_) => random().map(u128::from_le_bytes).map(|id| (id, key.for_member(id))),
        None => Ok((local_name(at), key.clone())),
    }
}

/// `name` is that of the Unix socket.
pub(super) fn listen(at: &Rendezvous, name: u128, settings: &Settings) -> io::Result<Listeners> {
    let local = || socket::listen_unix(name).map(Some);
    Ok(match at {
        Rendezvous::Tcp(address @ HostPort { host: Host::Name(_), .. }) => {
            Listeners { shm: local()?, tcp: Some(listen_at(address, settings)?) }
        }
        Rendezvous::Tcp(address) => Listeners { shm: None, tcp: Some(listen_at(address, settings)?) },
        Rendezvous::Store(_) | Rendezvous::Local(_) => Listeners { shm: local()?, tcp: None },
    })
}

fn listen_at(&HostPort { ref host, port }: &HostPort, settings: &Settings) -> io::Result<TcpListener> {
    match host {
        Host::Name(name) if name == "localhost" => socket::listen_tcp((Ipv4Addr::LOCALHOST, port).into()),
        // What the name means here, often 127.0.1.1 or nothing, says nothing of what it means to the guests.
        Host::Name(_) => socket::listen_everywhere(port),
        Host::Ip(ip) => socket::listen_tcp((*ip, port).into()).or_else(|cause| match cause.kind() {
            // A rank that advertises an address is behind something that forwards to it.
            io::ErrorKind::AddrNotAvailable if settings.advertise.is_some() => {
                socket::listen_everywhere(port)
            }
            _ => Err(cause),
        }),
    }
}

/// Why rank 0 cannot listen. If another rank 0 does, this one introduces itself, so that both fail.
async fn explain(cause: io::Error, at: &Rendezvous, identity: &Identity, own: Introduction) -> Error {
    let cannot = |problem: &str| Error::Join { problem: format!("rank 0 cannot listen at {at}: {problem}") };
    match cause.kind() {
        io::ErrorKind::AddrInUse => {}
        io::ErrorKind::AddrNotAvailable | io::ErrorKind::PermissionDenied => {
            return cannot(&format!(
                "{cause}: give an address of rank 0's own host, and a port that it may use"
            ));
        }
        _ => return Error::system(format!("listen at {at}"), cause),
    }
    let why = match timeout(GRACE, guest::visit(at, identity)).await {
        Ok(Ok(mut connection)) => {
            let _ = write_frame(connection.stream(), &own).await;
            return Error::DuplicateRank { rank: 0 };
        }
        Ok(Err(refusals)) => {
            refusals.0.into_iter().map(|(_, why)| why).find(|why| !matches!(why, Refusal::Io(_)))
        }
        Err(_) => None,
    };
    match why {
        Some(Refusal::Version { rank, theirs }) => version_error(rank, theirs),
        Some(Refusal::WrongSecret) => {
            cannot("the port is in use by a Fanfold job with another secret: use a free one")
        }
        Some(Refusal::PortReused) => cannot("the port is in use by a running Fanfold job: use a free one"),
        _ => cannot("the port is in use by another program: use a free one"),
    }
}

/// Reports what one guest says, and then sends it the verdict.
async fn attend(
    rank: usize,
    mut connection: Connection,
    reports: mpsc::UnboundedSender<(usize, Report)>,
    mut announced: watch::Receiver<Option<Arc<Vec<u8>>>>,
) -> Option<Guest> {
    let (called, mut id) = (connection.local_ip(), None);
    let stream = connection.stream();
    let listen = async {
        let last = match read_frame::<Introduction>(stream, MAX_INTRODUCTION_BYTES).await {
            Ok(introduction) => {
                id = Some(introduction.member.id);
                let _ = reports.send((rank, Report::Introduced(introduction, called)));
                stream.read_u8().await.map_or_else(Report::Left, |_| Report::OutOfTime)
            }
            Err(cause) if cause.kind() == io::ErrorKind::InvalidData => Report::Left(cause),
            // The guest was trying several addresses, and has gone on at another.
            Err(_) => return,
        };
        let _ = reports.send((rank, last));
        std::future::pending().await
    };
    let verdict = tokio::select! {
        verdict = announced.wait_for(Option::is_some) => verdict.ok()?.clone()?,
        () = listen => return None,
    };
    // A guest that left at the last moment is found out when it is next wanted.
    let _ = say(stream, &verdict).await;
    Some(Guest { rank, id: id?, connection })
}

/// The second round: hears where each guest listens, and tells them all.
async fn exchange_contacts(own: Result<Contact>, mut guests: Vec<Guest>, settings: &Settings) -> Contacts {
    let silent = |rank| Error::peer_gone(rank, "it stopped answering during the join");
    guests.sort_by_key(|guest| guest.rank);
    let absent =
        (1..settings.world).find(|&rank| guests.get(rank - 1).is_none_or(|guest| guest.rank != rank));
    let hear = guests.iter_mut().map(|Guest { rank, connection, .. }| async {
        let contact =
            timeout(settings.timeout, read_frame(connection.stream(), MAX_INTRODUCTION_BYTES)).await;
        contact.map_err(|_| silent(*rank))?.map_err(|cause| left_during_join(*rank, cause))?
    });
    let contacts = match absent {
        Some(rank) => Err(silent(rank)),
        None => try_join_all(hear).await.and_then(|heard| Ok([vec![own?], heard].concat())),
    };
    let message = frame(&contacts).map_err(|cause| Error::system("encode the addresses", cause))?;
    let tell = guests.iter_mut().map(|guest| say(guest.connection.stream(), &message));
    let _ = timeout(if contacts.is_ok() { settings.timeout } else { GRACE }, join_all(tell)).await;
    contacts
}
