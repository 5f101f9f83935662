//! Gives every rank the same list of members.
//!
//! Rank 0 is the host and the others are its guests, who find it at a fixed place or through a store.
//! After the handshake a guest sends an [`Introduction`] and waits for the [`Verdict`]. If its deadline
//! comes first it sends one more byte, which ends the join for all with the list of missing ranks.
//!
//! Only the verdict shows whether TCP is needed, and from where. If it is, each rank then opens its port
//! and sends its [`Contact`], and the host answers with everyone's.

mod board;
mod gathering;
mod guest;
mod host;
mod intake;
mod newcomer;
mod reception;
mod store;

use std::io;
use std::net::IpAddr;
use std::time::Duration;

use fanfold_core::{Error, MAX_WORLD, Result};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

pub(crate) use self::intake::{Arrivals, Intake};
pub(super) use self::newcomer::enter;
use super::address::Rendezvous;
use super::contact::{Callers, Contact};
use super::member::Member;
use super::roster::Roster;
use super::secret::Key;
use super::settings::Settings;
use super::socket::Listeners;

/// A member takes under 400 bytes, and a contact under 700.
const MAX_INTRODUCTION_BYTES: usize = 1024;
pub(super) const MAX_VERDICT_BYTES: usize = MAX_WORLD * MAX_INTRODUCTION_BYTES;

/// How long a rank whose join has failed waits for a live peer to give or take the reason.
const GRACE: Duration = Duration::from_secs(2);

#[derive(Serialize, Deserialize)]
struct Introduction {
    world: usize,
    member: Member,
}

/// The members in rank order, and the address at which those from elsewhere reached the host.
type Verdict = Result<(Vec<Member>, Option<IpAddr>)>;

/// In rank order.
type Contacts = Result<Vec<Contact>>;

/// Returns this rank's listeners and the roster.
pub(super) async fn meet(at: &Rendezvous, settings: &Settings, key: &Key) -> Result<(Listeners, Roster)> {
    let (deadline, own) = (Instant::now() + settings.timeout, Member::open(settings.allowed)?);
    match settings.rank {
        _ if settings.world == 1 => Ok((own.0, Roster::new(vec![own.1])?)),
        0 => host::meet(at, settings, key, own, deadline).await,
        _ => guest::meet(at, settings, key, own, deadline).await,
    }
}

/// The name of the host's Unix socket, at a rendezvous whose place is fixed. The secret has no part in
/// it, so that ranks with different secrets meet and are told so.
fn local_name(at: &Rendezvous) -> u128 {
    let place = if let Rendezvous::Local(job) = at { job.clone() } else { at.to_string() };
    let digest = ring::digest::digest(&ring::digest::SHA256, place.as_bytes());
    u128::from_le_bytes(bytemuck::pod_read_unaligned(&digest.as_ref()[..size_of::<u128>()]))
}

fn callers(roster: &Roster, proven: Option<IpAddr>) -> Callers {
    let is_local = (0..roster.world()).all(|rank| roster.shares_network(0, rank));
    if is_local { Callers::Local } else { Callers::Remote { proven } }
}

fn left_during_join(rank: usize, cause: io::Error) -> Error {
    match cause.kind() {
        io::ErrorKind::UnexpectedEof => Error::peer_gone(rank, "it left during the join"),
        _ => Error::peer_gone(rank, format!("it left during the join: {cause}")),
    }
}
