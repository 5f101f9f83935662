//! Gives every rank the same list of members.
//!
//! At a `tcp://` rendezvous rank 0 is the host and the others are its guests. After the handshake a
//! guest sends an [`Introduction`] and waits for the [`Verdict`]. If its deadline comes first it sends
//! one more byte, which ends the join for all with the list of missing ranks.

mod guest;
mod host;

use std::io;
use std::time::Duration;

use fanfold_core::{Error, MAX_WORLD, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::time::Instant;

use super::address::Rendezvous;
use super::handshake::Identity;
use super::member::Member;
use super::secret::Key;
use super::settings::Settings;
use super::socket::Listeners;

/// A member takes under 300 bytes, half of it the mask of 1,024 cores.
const MAX_INTRODUCTION_BYTES: usize = 512;
const MAX_VERDICT_BYTES: usize = MAX_WORLD * MAX_INTRODUCTION_BYTES;

/// How long a rank whose join has failed waits for a live peer to give or take the reason.
const GRACE: Duration = Duration::from_secs(2);

#[derive(Serialize, Deserialize)]
struct Introduction {
    world: usize,
    member: Member,
}

type Verdict = Result<Vec<Member>>;

/// Returns this rank's listeners and every rank's description, in rank order.
pub(super) async fn meet(
    rendezvous: &Rendezvous,
    settings: &Settings,
    key: &Key,
) -> Result<(Listeners, Vec<Member>)> {
    let deadline = Instant::now() + settings.timeout;
    let identity = Identity::new(key.clone(), settings.rank);
    match rendezvous {
        Rendezvous::Tcp(at) if settings.rank == 0 => host::meet(at, settings, identity, deadline).await,
        Rendezvous::Tcp(at) => guest::meet(at, settings, &identity, deadline).await,
    }
}

/// A message behind its length, as four little-endian bytes.
fn frame(message: &impl Serialize) -> io::Result<Vec<u8>> {
    let body = postcard::to_stdvec(message).map_err(io::Error::other)?;
    Ok([&(body.len() as u32).to_le_bytes(), body.as_slice()].concat())
}

async fn read_frame<T: DeserializeOwned>(
    stream: &mut (impl AsyncRead + Unpin + ?Sized),
    limit_bytes: usize,
) -> io::Result<T> {
    let malformed = |problem: String| io::Error::new(io::ErrorKind::InvalidData, problem);
    let len = stream.read_u32_le().await? as usize;
    if len > limit_bytes {
        return Err(malformed(format!("it sent a message of {len} bytes, over the limit of {limit_bytes}")));
    }
    let mut body = vec![0; len];
    stream.read_exact(&mut body).await?;
    postcard::from_bytes(&body).map_err(|cause| malformed(format!("it sent a malformed message: {cause}")))
}

fn left_during_join(rank: usize, cause: io::Error) -> Error {
    match cause.kind() {
        io::ErrorKind::UnexpectedEof => Error::peer_gone(rank, "it left during the join"),
        _ => Error::peer_gone(rank, format!("it left during the join: {cause}")),
    }
}
