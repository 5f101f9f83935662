//! The rendezvous of a job that grows: its rank 0 is the host again, and only the newcomers come.
//!
//! ```text
//! newcomer -> host   its member
//! newcomer <- host   a Welcome, once enough have come
//! newcomer -> host   its contact, if TCP is needed
//! newcomer <- host   every member and its line, once the running ranks have agreed
//! ```
//!
//! A newcomer that the host hangs up on starts again, so it can wait for a later intake.

use std::collections::{BTreeMap, HashMap};
use std::io::ErrorKind::AddrInUse;
use std::net::IpAddr;
use std::pin::pin;
use std::time::Duration;

use fanfold_core::{Error, Result};
use futures::StreamExt;
use futures::future::{join_all, try_join_all};
use futures::stream::FuturesUnordered;
use serde::{Deserialize, Serialize};
use tokio::io::AsyncReadExt;
use tokio::time::{sleep, timeout};

use super::reception::Reception;
use super::{GRACE, MAX_INTRODUCTION_BYTES, Verdict, callers, left_during_join};
use crate::join::address::Rendezvous;
use crate::join::contact::Callers;
use crate::join::door::Arrival;
use crate::join::frame::{read_frame, write_frame};
use crate::join::handshake::{NEWCOMER, Refusal, version_error};
use crate::join::settings::{PORT, Settings};
use crate::join::{Connection, Member, Origin, Roster, Station};

/// Stands in for the launcher's name for the job, which a newcomer does not share.
pub(super) const JOB: &str = "growing";

#[derive(Serialize, Deserialize)]
pub(super) struct Welcome {
    /// The grown world, in rank order.
    pub members: Vec<Member>,
    pub rank: usize,
    pub local_rank: usize,
    pub crowded_anywhere: bool,
    pub called: Option<IpAddr>,
}

/// How the ranks of the grown world reach each other.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) enum Arrivals {
    #[default]
    SharingMemory,
    OnLoopback,
    /// With the address at which newcomers from elsewhere reached the host.
    Remote {
        called: Option<IpAddr>,
    },
}

/// The newcomers that wait to be told their places.
#[derive(Default)]
pub(crate) struct Intake {
    newcomers: Vec<(Member, Connection)>,
    arrivals: Arrivals,
}

impl Intake {
    /// Waits for `count` newcomers. `local_ranks` are those of the running ranks.
    pub async fn receive(
        origin: &Origin,
        count: usize,
        local_ranks: &[usize],
        patience: Duration,
    ) -> Result<Self> {
        let station = origin.station.upgrade().ok_or(Error::Closed)?;
        let mut newcomers = gather(&station, count, patience).await?;
        let running = (0..origin.roster.world()).map(|rank| origin.roster.member(rank));
        let members: Vec<_> = running.chain(newcomers.iter().map(|(member, _)| member)).cloned().collect();
        let from_elsewhere =
            newcomers.iter().filter(|(member, _)| !member.place.shares_network(&members[0].place));
        let called = from_elsewhere.filter_map(|(_, connection)| connection.local_ip()).next();

        let (first, local_ranks) = (local_ranks.len(), free_local_ranks(&members, local_ranks));
        let welcome = (first..).zip(&mut newcomers).map(async |(rank, (member, connection))| {
            let (members, crowded_anywhere) = (members.clone(), station.crowded_anywhere);
            let welcome = Welcome { members, rank, local_rank: local_ranks[rank], crowded_anywhere, called };
            let exchange = async {
                write_frame(connection.stream(), &welcome).await?;
                read_frame::<Result<_>>(connection.stream(), MAX_INTRODUCTION_BYTES).await
            };
            let answer = timeout(patience, exchange).await.unwrap_or_else(|late| Err(late.into()));
            member.contact = answer.map_err(|cause| left_during_join(rank, cause))??;
            Ok::<_, Error>(())
        });
        try_join_all(welcome).await?;

        let roster = Roster::new(members)?;
        let arrivals = match callers(&roster, called) {
            _ if !roster.needs_tcp() => Arrivals::SharingMemory,
            Callers::Local => Arrivals::OnLoopback,
            Callers::Remote { .. } => Arrivals::Remote { called },
        };
        Ok(Self { newcomers, arrivals })
    }

    pub fn arrivals(&self) -> Arrivals {
        self.arrivals
    }

    pub fn members(&self) -> Vec<Member> {
        self.newcomers.iter().map(|(member, _)| member.clone()).collect()
    }

    /// Tells the newcomers what was agreed. One that does not hear it is found gone by the next call.
    pub async fn admit(mut self, seats: &[(Member, u64)]) {
        let tell = self.newcomers.iter_mut().map(|(_, connection)| write_frame(connection.stream(), &seats));
        let _ = timeout(GRACE, join_all(tell)).await;
    }
}

/// Gives each newcomer the lowest local rank that is free on its kernel, such as a dead rank's.
fn free_local_ranks(members: &[Member], running: &[usize]) -> Vec<usize> {
    let mut taken: HashMap<u128, Vec<usize>> = HashMap::new();
    let assign = |(rank, member): (usize, &Member)| {
        let taken = taken.entry(member.place.kernel).or_default();
        let free = || (0..taken.len()).find(|free| !taken.contains(free)).unwrap_or(taken.len());
        let local_rank = running.get(rank).copied().unwrap_or_else(free);
        taken.push(local_rank);
        local_rank
    };
    members.iter().enumerate().map(assign).collect()
}

/// Listens at the rendezvous until `count` newcomers are waiting there at once.
async fn gather(station: &Station, count: usize, patience: Duration) -> Result<Vec<(Member, Connection)>> {
    let settings = Settings { rank: 0, job: JOB.into(), ..station.settings.clone() };
    let Some(at @ (Rendezvous::Tcp(_) | Rendezvous::Store(_))) = &settings.rendezvous else {
        let problem = "the job has no rendezvous for newcomers to come to: start it with FANFOLD_RENDEZVOUS";
        return Err(Error::Join { problem: problem.into() });
    };
    let mut reception = Reception::open(at, &settings, &station.key, count).map_err(|cause| {
        let is_for_links = |port| settings.ports.as_ref().is_some_and(|ports| ports.contains(port));
        let advice = match at {
            Rendezvous::Tcp(address) if cause.kind() == AddrInUse && is_for_links(&address.port) => {
                format!("links have taken that port, so a job that grows needs one outside {PORT}")
            }
            _ => "a job whose rank 0 may change hosts needs a file:// or redis:// rendezvous".into(),
        };
        Error::Join { problem: format!("rank 0 cannot listen for newcomers at {at}: {cause}: {advice}") }
    })?;
    let (mut arriving, mut waiting, mut deadline) =
        (FuturesUnordered::new(), Waiting::default(), pin!(sleep(patience)));
    while waiting.0.len() < count {
        tokio::select! {
            biased;
            () = waiting.lose_one() => {}
            Some(arrived) = arriving.next() => waiting.add(arrived),
            arrival = reception.next() => match arrival? {
                Arrival::Admitted { rank, connection } => arriving.push(introduce(rank, connection)),
                Arrival::Refused { why: Refusal::Version { rank, theirs }, .. } => {
                    tracing::warn!(error = %version_error(rank, theirs), "refused a process");
                }
                Arrival::Refused { .. } => {}
                Arrival::Jammed(cause) => return Err(Error::system("accept a newcomer on rank 0", cause)),
            },
            () = &mut deadline => {
                let problem = format!(
                    "timed out after {patience:?} with {} of {count} newcomers at {at}: check that they have been \
                     started with the job's secret, and that this address leads to the present rank 0",
                    waiting.0.len()
                );
                return Err(Error::Join { problem });
            }
        }
    }
    reception.close().await;
    Ok(waiting.0.into_values().collect())
}

/// `None` unless the caller is a newcomer.
async fn introduce(rank: usize, mut connection: Connection) -> Option<(Member, Connection)> {
    if rank == NEWCOMER {
        return Some((read_frame(connection.stream(), MAX_INTRODUCTION_BYTES).await.ok()?, connection));
    }
    let problem =
        format!("it is running already, and takes only newcomers: connect as one, not as rank {rank}");
    write_frame(connection.stream(), &Verdict::Err(Error::Join { problem })).await.ok()?;
    // Hanging up with its introduction unread would reset the connection.
    let _ = tokio::io::copy(&mut connection.stream(), &mut tokio::io::sink()).await;
    None
}

/// The newcomers that have introduced themselves, by id.
#[derive(Default)]
struct Waiting(BTreeMap<u128, (Member, Connection)>);

impl Waiting {
    fn add(&mut self, arrived: Option<(Member, Connection)>) {
        self.0.extend(arrived.map(|newcomer| (newcomer.0.id, newcomer)));
    }

    /// Resolves when one has hung up: none says anything more before its welcome. Cancel-safe.
    async fn lose_one(&mut self) {
        let reads =
            self.0.iter_mut().map(async |(&id, (_, connection))| (id, connection.stream().read_u8().await));
        let left = reads.collect::<FuturesUnordered<_>>().next().await;
        let Some((id, _)) = left else { return std::future::pending().await };
        self.0.remove(&id);
    }
}
