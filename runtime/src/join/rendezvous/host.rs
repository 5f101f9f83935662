//! A rendezvous, as rank 0 sees it.
//!
//! No guest hears the verdict before the host has stopped listening. So a rank that goes straight on to
//! another join at the same address cannot land in this one.

use std::io;
use std::sync::Arc;

use fanfold_core::{Error, Result};
use futures::future::{join_all, try_join_all};
use tokio::io::AsyncReadExt;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until, timeout};

use super::gathering::{Gathering, Report};
use super::reception::Reception;
use super::{Contacts, GRACE, Introduction, MAX_INTRODUCTION_BYTES, callers, guest, left_during_join};
use crate::join::address::Rendezvous;
use crate::join::contact::Contact;
use crate::join::door::Arrival;
use crate::join::frame::{frame, read_frame, say, write_frame};
use crate::join::handshake::{Identity, NEWCOMER, Refusal, version_error};
use crate::join::member::Member;
use crate::join::roster::Roster;
use crate::join::secret::Key;
use crate::join::settings::Settings;
use crate::join::socket::{Connection, Listeners};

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
    let mut reception = match Reception::open(at, settings, key, settings.world) {
        Ok(reception) => reception,
        Err(cause) => {
            return Err(explain(cause, at, key, Introduction { world: settings.world, member }).await);
        }
    };
    let mut gathering = Gathering::new(settings, member, deadline);

    // Each guest reports at most twice.
    let (reports, mut reported) = mpsc::unbounded_channel();
    let (announce, announced) = watch::channel(None);
    let mut attending = JoinSet::new();
    while !gathering.is_over() {
        tokio::select! {
            arrival = reception.next() => match arrival {
                // It keeps trying until the job is running, and grows.
                Ok(Arrival::Admitted { rank: NEWCOMER, .. }) => {}
                Ok(Arrival::Admitted { rank, connection }) => {
                    attending.spawn(attend(rank, connection, reports.clone(), announced.clone()));
                }
                Ok(Arrival::Refused { from, why }) => gathering.refuse(from, why),
                Ok(Arrival::Jammed(cause)) => gathering.fail(Error::system(
                    format!("accept {} ranks on rank 0, at one descriptor each", settings.world),
                    cause,
                )),
                Err(error) => gathering.fail(error),
            },
            Some((rank, report)) = reported.recv() => gathering.record(rank, report),
            () = sleep_until(gathering.deadline) => break,
        }
    }
    reception.close().await;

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

/// Why rank 0 cannot listen. If another rank 0 does, this one introduces itself, so that both fail.
async fn explain(cause: io::Error, at: &Rendezvous, key: &Key, own: Introduction) -> Error {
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
    let why = match timeout(GRACE, guest::visit(at, &Identity::new(key.clone(), 0))).await {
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
