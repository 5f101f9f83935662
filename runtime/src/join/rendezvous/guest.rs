//! A `tcp://` rendezvous, as any rank but 0 sees it.

use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::time::Duration;

use fanfold_core::{Error, Result};
use futures::future::select_ok;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::{GRACE, Introduction, MAX_VERDICT_BYTES, Verdict, frame, left_during_join, read_frame};
use crate::join::address::HostPort;
use crate::join::door::HANDSHAKE_TIMEOUT;
use crate::join::handshake::{Identity, Refusal, version_error};
use crate::join::member::Member;
use crate::join::settings::Settings;
use crate::join::socket::{self, Listeners};

/// Ranks started together find rank 0 within milliseconds, so retries begin fast.
const FIRST_PAUSE: Duration = Duration::from_millis(2);
/// Slow enough to cost no CPU, and fast enough to reach a failed host before it leaves.
pub(super) const LONGEST_PAUSE: Duration = Duration::from_millis(200);

pub(super) async fn meet(
    at: &HostPort,
    settings: &Settings,
    identity: &Identity,
    deadline: Instant,
) -> Result<(Listeners, Vec<Member>)> {
    let Settings { rank, world, timeout: patience, .. } = *settings;
    let mut obstacle = String::from("no answer");
    let mut stream = timeout_at(deadline, find_host(at, identity, &mut obstacle)).await.map_err(|_| {
        let problem = format!(
            "timed out after {patience:?} waiting for rank 0 at {at} ({obstacle}): check that rank 0 is \
             running there, and that no other process has joined as rank {rank}"
        );
        Error::Join { problem }
    })??;

    let host_left = |cause| left_during_join(0, cause);
    let (listeners, member) = Member::open(settings.allowed, stream.local_addr().map_err(host_left)?.ip())?;
    let id = member.id;
    let (mut reader, mut writer) = stream.split();
    // If the host has gone, reading finds that out, or else finds the verdict that it left.
    let _ = writer.write_all(&frame(&Introduction { world, member }).map_err(host_left)?).await;
    let mut verdict = pin!(read_frame::<Verdict>(&mut reader, MAX_VERDICT_BYTES));
    let verdict = match timeout_at(deadline, &mut verdict).await {
        Ok(verdict) => verdict,
        Err(_) => {
            let _ = writer.write_u8(0).await;
            timeout(GRACE, verdict).await.map_err(|_| Error::Join {
                problem: format!("timed out after {patience:?}, and rank 0 at {at} has stopped answering"),
            })?
        }
    };
    let members = verdict.map_err(host_left)??;

    // The world may have been complete without this process.
    if members.len() != world {
        Err(Error::WorldsDisagree { rank, world, expected: members.len() })
    } else if members[rank].id != id {
        Err(Error::DuplicateRank { rank })
    } else {
        Ok((listeners, members))
    }
}

/// Ranks start in any order, and a pod's name resolves only once it runs, so this keeps trying.
async fn find_host(at: &HostPort, identity: &Identity, obstacle: &mut String) -> Result<TcpStream> {
    let mut pause = FIRST_PAUSE;
    loop {
        let outcome = match at.resolve().await {
            Ok(addresses) => visit(&addresses, identity).await,
            Err(cause) => Err(cause.into()),
        };
        match outcome {
            Ok(stream) => return Ok(stream),
            Err(Refusal::Io(cause)) => *obstacle = cause.to_string(),
            Err(Refusal::Version { rank, theirs }) => return Err(version_error(rank, theirs)),
            Err(Refusal::WrongSecret) => {
                let note = " (a key file made on first use differs between home folders)";
                let note = if identity.key.is_per_home { note } else { "" };
                return Err(Error::WrongSecret { peer: format!("rank 0 at {at}{note}") });
            }
            Err(why) => {
                return Err(Error::Join {
                    problem: format!("rank 0 is not at {at}: {why}: use a free port"),
                });
            }
        }
        if pause < LONGEST_PAUSE && pause * 2 >= LONGEST_PAUSE {
            tracing::info!(rank = identity.rank, %at, obstacle, "waiting for rank 0");
        }
        sleep(pause).await;
        pause = LONGEST_PAUSE.min(pause * 2);
    }
}

/// One attempt at the host. All its addresses are dialled at once, since some may drop packets.
pub(super) async fn visit(addresses: &[SocketAddr], identity: &Identity) -> Result<TcpStream, Refusal> {
    if addresses.is_empty() {
        return Err(io::Error::other("the name has no address").into());
    }
    let attempt = async {
        let dials = addresses.iter().map(|&address| Box::pin(socket::dial_tcp(address)));
        let (mut stream, _) = select_ok(dials).await?;
        identity.call(&mut stream, 0).await.map(|()| stream)
    };
    timeout(HANDSHAKE_TIMEOUT, attempt).await.map_err(io::Error::from)?
}
