//! A rendezvous, as any rank but 0 sees it.

use std::io;
use std::pin::pin;
use std::slice;
use std::time::Duration;

use fanfold_core::{Error, Result};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::board::{Board, Card};
use super::{
    Contacts, GRACE, Introduction, MAX_VERDICT_BYTES, Verdict, callers, left_during_join, local_name,
};
use crate::join::address::{Host, Rendezvous};
use crate::join::contact::Contact;
use crate::join::dial::{Refusals, call_any, call_local};
use crate::join::door::HANDSHAKE_TIMEOUT;
use crate::join::frame::{read_frame, say, write_frame};
use crate::join::handshake::{Identity, Refusal, version_error};
use crate::join::member::Member;
use crate::join::roster::Roster;
use crate::join::secret::Key;
use crate::join::settings::Settings;
use crate::join::socket::{Connection, Listeners};

/// Ranks started together find rank 0 within milliseconds, so retries begin fast.
const FIRST_PAUSE: Duration = Duration::from_millis(2);
/// Slow enough to cost no CPU, and fast enough to reach a failed host before it leaves.
pub(super) const LONGEST_PAUSE: Duration = Duration::from_millis(200);

pub(super) async fn meet(
    at: &Rendezvous,
    settings: &Settings,
    key: &Key,
    (mut listeners, member): (Listeners, Member),
    deadline: Instant,
) -> Result<(Listeners, Roster)> {
    let Settings { rank, world, timeout: patience, .. } = *settings;
    let mut obstacle = String::from("no answer");
    let found = timeout_at(deadline, find_host(at, settings, key, &mut obstacle)).await;
    let mut connection = found.map_err(|_| {
        let problem = format!(
            "timed out after {patience:?} waiting for rank 0 at {at} ({obstacle}): check that rank 0 is \
             running there, and that no other process has joined as rank {rank}"
        );
        Error::Join { problem }
    })??;

    let host_left = |cause| left_during_join(0, cause);
    let host_is_silent = |_| Error::Join {
        problem: format!("timed out after {patience:?}, and rank 0 at {at} has stopped answering"),
    };
    let (id, own_ip) = (member.id, connection.local_ip());
    let (mut reader, mut writer) = tokio::io::split(connection.stream());
    // If the host has gone, reading finds that out, or else finds the verdict that it left.
    let _ = write_frame(&mut writer, &Introduction { world, member }).await;
    let (verdict, was_in_time) = {
        let mut verdict = pin!(read_frame::<Verdict>(&mut reader, MAX_VERDICT_BYTES));
        match timeout_at(deadline, &mut verdict).await {
            Ok(verdict) => (verdict, true),
            Err(_) => {
                let _ = say(&mut writer, &[0]).await;
                (timeout(GRACE, verdict).await.map_err(host_is_silent)?, false)
            }
        }
    };
    let (members, host_ip) = verdict.map_err(host_left)??;

    // The world may have been complete without this process.
    if members.len() != world {
        return Err(Error::WorldsDisagree { rank, world, expected: members.len() });
    } else if members[rank].id != id {
        return Err(Error::DuplicateRank { rank });
    }
    let mut roster = Roster::new(members)?;
    if roster.needs_tcp() {
        if !was_in_time {
            return Err(Error::Join {
                problem: format!("timed out after {patience:?}, as the last rank came"),
            });
        }
        let ip = if roster.shares_network(0, rank) { host_ip } else { own_ip };
        let contact = Contact::open_in(&mut listeners, settings, callers(&roster, ip));
        let _ = write_frame(&mut writer, &contact).await;
        contact?;
        let contacts = timeout(patience + GRACE, read_frame::<Contacts>(&mut reader, MAX_VERDICT_BYTES));
        roster.set_contacts(contacts.await.map_err(host_is_silent)?.map_err(host_left)??);
    }
    Ok((listeners, roster))
}

/// Ranks start in any order, and a pod's name resolves only once it runs, so this keeps trying.
pub(super) async fn find_host(
    at: &Rendezvous,
    settings: &Settings,
    key: &Key,
    obstacle: &mut String,
) -> Result<Connection> {
    let board = Board::of(at, settings, key);
    let identity = Identity::new(key.clone(), settings.rank);
    let mut pause = FIRST_PAUSE;
    loop {
        let outcome = match &board {
            None => timeout(HANDSHAKE_TIMEOUT, visit(at, &identity)).await.ok(),
            Some(board) => match board.card().await? {
                Some(card) => follow(board, &card, &identity).await?,
                None => {
                    *obstacle = format!("it has posted nothing under this rank's secret{}", key.caveat());
                    None
                }
            },
        };
        match outcome {
            Some(Ok(connection)) => return Ok(connection),
            Some(Err(refusals)) => *obstacle = worth_retrying(refusals, at, key)?,
            None => {}
        }
        if pause < LONGEST_PAUSE && pause * 2 >= LONGEST_PAUSE {
            tracing::info!(rank = identity.rank, %at, obstacle, "waiting for rank 0");
        }
        sleep(pause).await;
        pause = LONGEST_PAUSE.min(pause * 2);
    }
}

/// One attempt at a host whose place is fixed. On that host itself, its name need not resolve.
pub(super) async fn visit(at: &Rendezvous, identity: &Identity) -> Result<Connection, Refusals> {
    let local = async || call_local(local_name(at), identity, 0).await;
    let Rendezvous::Tcp(address) = at else { return local().await };
    if let Host::Name(_) = address.host {
        match local().await {
            Err(refusals) if nobody_listens(&refusals) => {}
            outcome => return outcome,
        }
    }
    call_any(slice::from_ref(address), identity, 0).await
}

/// One attempt at the host of `card`. `None` if another card was posted meanwhile: the addresses on a
/// stale one may be silent.
async fn follow(
    board: &Board,
    card: &Card,
    identity: &Identity,
) -> Result<Option<Result<Connection, Refusals>>> {
    let identity = Identity::new(identity.key.for_member(card.id), identity.rank);
    match call_local(card.id, &identity, 0).await {
        Err(refusals) if nobody_listens(&refusals) => {}
        outcome => return Ok(Some(outcome)),
    }
    if card.addresses.is_empty() {
        board.knock(card).await?;
    }
    let replaced = async {
        loop {
            sleep(LONGEST_PAUSE).await;
            if board.card().await?.is_some_and(|posted| posted != *card) {
                return Ok(None);
            }
        }
    };
    tokio::select! {
        outcome = call_any(&card.addresses, &identity, 0) => Ok(Some(outcome)),
        replaced = replaced => replaced,
    }
}

fn nobody_listens(refusals: &Refusals) -> bool {
    matches!(&refusals.0[..], [(_, Refusal::Io(cause))] if cause.kind() == io::ErrorKind::ConnectionRefused)
}

/// What stands in the way, unless waiting will not remove it.
fn worth_retrying(refusals: Refusals, at: &Rendezvous, key: &Key) -> Result<String> {
    if let Some(cause) = refusals.shortage() {
        return Err(Error::system("connect to rank 0", cause));
    }
    for (_, why) in &refusals.0 {
        match why {
            Refusal::Version { rank, theirs } => return Err(version_error(*rank, *theirs)),
            Refusal::Io(_) | Refusal::PortReused => {}
            // A stale card's address may be anybody's by now.
            _ if matches!(at, Rendezvous::Store(_)) => {}
            Refusal::WrongSecret => {
                return Err(Error::WrongSecret { peer: format!("rank 0 at {at}{}", key.caveat()) });
            }
            _ => {
                return Err(Error::Join {
                    problem: format!("rank 0 is not at {at}: {why}: use a free port"),
                });
            }
        }
    }
    Ok(refusals.to_string())
}
