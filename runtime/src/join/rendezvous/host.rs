//! A `tcp://` rendezvous, as rank 0 sees it.
//!
//! No guest hears the verdict before the port has closed. So a rank that goes straight on to another
//! join at the same address cannot land in this one.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use fanfold_core::{Error, MAX_WORLD, Result};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until, timeout, timeout_at};

use super::{
    GRACE, Introduction, MAX_INTRODUCTION_BYTES, Verdict, frame, guest, left_during_join, read_frame,
};
use crate::join::address::HostPort;
use crate::join::door::{Arrival, Door};
use crate::join::handshake::{Identity, Refusal, version_error};
use crate::join::member::Member;
use crate::join::settings::Settings;
use crate::join::socket::{self, Connection, Listeners};

/// How long a failed join stays open, so that ranks between retries hear why rather than time out.
const LINGER: Duration = guest::LONGEST_PAUSE.saturating_mul(3);

/// More runs of missing ranks than this would bury the rest of the message.
const MAX_RUNS_LISTED: usize = 16;

pub(super) async fn meet(
    at: &HostPort,
    settings: &Settings,
    identity: Identity,
    deadline: Instant,
) -> Result<(Listeners, Vec<Member>)> {
    let listener = listen(at, &identity, deadline).await?;
    let address = listener.local_addr().map_err(|cause| Error::system(format!("listen at {at}"), cause))?;
    let (listeners, member) = Member::open(settings.allowed, address.ip())?;
    let mut door = Door::new(Listeners { shm: None, tcp: Some(listener) }, identity.into(), settings.world);
    let mut gathering = Gathering::new(settings, member, deadline);

    // Each guest reports at most twice.
    let (reports, mut reported) = mpsc::unbounded_channel();
    let (announce, announced) = watch::channel(None);
    let mut guests = JoinSet::new();
    while !gathering.is_over() {
        tokio::select! {
            arrival = door.next() => match arrival {
                Arrival::Admitted { rank, connection } => {
                    guests.spawn(attend(rank, connection, reports.clone(), announced.clone()));
                }
                Arrival::Refused { from, why } => gathering.refuse(from, why),
                Arrival::Jammed(cause) => gathering.fail(Error::system(
                    format!("accept {} ranks on rank 0, at one descriptor each (see ulimit -n)", settings.world),
                    cause,
                )),
            },
            Some((rank, report)) = reported.recv() => gathering.record(rank, report),
            () = sleep_until(gathering.deadline) => break,
        }
    }
    drop(door);

    let verdict = gathering.verdict(address);
    let message = frame(&verdict).map_err(|cause| Error::system("encode the roster", cause))?;
    announce.send_replace(Some(Arc::new(message)));
    let patience = if verdict.is_ok() { settings.timeout } else { GRACE };
    let _ = timeout(patience, async { while guests.join_next().await.is_some() {} }).await;
    Ok((listeners, verdict?))
}

/// Listens on the first of the host's addresses that this machine has.
async fn listen(at: &HostPort, identity: &Identity, deadline: Instant) -> Result<TcpListener> {
    let cannot = |problem| Error::Join { problem: format!("rank 0 cannot listen at {at}: {problem}") };
    let addresses = timeout_at(deadline, at.resolve()).await.unwrap_or_else(|elapsed| Err(elapsed.into()));
    let addresses = addresses.map_err(|cause| cannot(format!("{cause}: check the host's name")))?;
    let mut obstacle = io::Error::from(io::ErrorKind::AddrNotAvailable);
    for address in addresses {
        match socket::listen_tcp(address) {
            Ok(listener) => return Ok(listener),
            Err(cause) if cause.kind() == io::ErrorKind::AddrInUse => {
                // A handshake finds out who has the port, and tells another rank 0 of this one.
                return Err(match timeout(GRACE, guest::visit(&[address], identity)).await {
                    Ok(Ok(_)) => Error::DuplicateRank { rank: 0 },
                    Ok(Err(Refusal::Version { rank, theirs })) => version_error(rank, theirs),
                    Ok(Err(Refusal::WrongSecret)) => cannot(
                        "the port is in use by a Fanfold job with another secret: use a free one".into(),
                    ),
                    _ => cannot("the port is in use by another program: use a free one".into()),
                });
            }
            Err(cause) => obstacle = cause,
        }
    }
    Err(cannot(format!("{obstacle}: give an address of rank 0's own host, and a port that it may use")))
}

enum Report {
    Introduced(Introduction),
    OutOfTime,
    Left(io::Error),
}

/// Reports what one guest says, and then sends it the verdict.
async fn attend(
    rank: usize,
    mut connection: Connection,
    reports: mpsc::UnboundedSender<(usize, Report)>,
    mut announced: watch::Receiver<Option<Arc<Vec<u8>>>>,
) {
    let stream = connection.stream();
    let listen = async {
        let hear = async {
            let introduction = read_frame(stream, MAX_INTRODUCTION_BYTES).await?;
            let _ = reports.send((rank, Report::Introduced(introduction)));
            stream.read_u8().await
        };
        let _ = reports.send((rank, hear.await.map_or_else(Report::Left, |_| Report::OutOfTime)));
        std::future::pending().await
    };
    let verdict = tokio::select! {
        verdict = announced.wait_for(Option::is_some) => verdict.ok().and_then(|verdict| verdict.clone()),
        never = listen => never,
    };
    if let Some(verdict) = verdict {
        // A guest that left at the last moment is found out when a link to it is wanted.
        let _ = stream.write_all(&verdict).await;
    }
}

/// Who has come so far, and whether the join has failed.
struct Gathering {
    members: Vec<Option<Member>>,
    /// Processes that have proved the secret, rank 0 and the misfits included.
    heard: usize,
    /// The largest world that any of them expects.
    expected: usize,
    failure: Option<Error>,
    wrong_secrets: usize,
    last_wrong_secret: Option<SocketAddr>,
    started: Instant,
    deadline: Instant,
}

impl Gathering {
    fn new(settings: &Settings, host: Member, deadline: Instant) -> Self {
        let mut members = vec![None; settings.world];
        members[0] = Some(host);
        Self {
            members,
            heard: 1,
            expected: settings.world,
            failure: None,
            wrong_secrets: 0,
            last_wrong_secret: None,
            started: deadline - settings.timeout,
            deadline,
        }
    }

    fn is_over(&self) -> bool {
        self.heard >= self.expected
    }

    fn record(&mut self, rank: usize, report: Report) {
        match report {
            Report::Introduced(Introduction { world, member }) => {
                self.heard += 1;
                self.expected = self.expected.max(world.min(MAX_WORLD));
                let expected = self.members.len();
                match self.members.get_mut(rank) {
                    _ if world != expected => self.fail(Error::WorldsDisagree { rank, world, expected }),
                    None => self.fail(Error::RankOutsideWorld { rank, world }),
                    Some(Some(_)) => self.fail_as_duplicate(rank),
                    Some(vacant) => *vacant = Some(member),
                }
            }
            Report::OutOfTime => self.deadline = Instant::now(),
            // A second rank 0 hangs up as soon as the handshake has shown it the first.
            Report::Left(_) if rank == 0 => self.fail_as_duplicate(0),
            Report::Left(cause) => self.fail(left_during_join(rank, cause)),
        }
    }

    /// The duplicate may be one process too many, so the count no longer shows that all have come.
    fn fail_as_duplicate(&mut self, rank: usize) {
        self.expected += 1;
        self.fail(Error::DuplicateRank { rank });
    }

    fn refuse(&mut self, from: Option<SocketAddr>, why: Refusal) {
        match why {
            Refusal::Version { rank, theirs } => {
                self.heard += 1;
                self.fail(version_error(rank, theirs));
            }
            Refusal::WrongSecret => {
                if self.wrong_secrets == 0 {
                    tracing::warn!(?from, "rank 0 refused a process that holds a different secret");
                }
                self.wrong_secrets += 1;
                self.last_wrong_secret = from;
            }
            _ => {}
        }
    }

    fn fail(&mut self, error: Error) {
        self.failure.get_or_insert(error);
        self.deadline = self.deadline.min(Instant::now() + LINGER);
    }

    /// The address is shown because a host's name may resolve, on that host, to loopback.
    fn verdict(self, address: SocketAddr) -> Verdict {
        if let Some(error) = self.failure {
            return Err(error);
        }
        let missing: Vec<_> = (0..self.members.len()).filter(|&rank| self.members[rank].is_none()).collect();
        if missing.is_empty() {
            return Ok(self.members.into_iter().flatten().collect());
        }
        let mut problem = format!(
            "timed out after {:.1?} waiting for {} in a world of {}: check that every rank was started, \
             and can reach rank 0 at {address}",
            self.started.elapsed(),
            list_ranks(&missing),
            self.members.len()
        );
        if let Some(from) = self.last_wrong_secret {
            problem += &format!(
                ". Rank 0 refused {} connection(s) with a different secret, the last from {}: give every \
                 rank the same FANFOLD_SECRET or FANFOLD_SECRET_FILE",
                self.wrong_secrets,
                from.ip()
            );
        }
        Err(Error::Join { problem })
    }
}

/// Ascending ranks, as in "rank 1, rank 2, rank 4 to rank 9".
fn list_ranks(ranks: &[usize]) -> String {
    let mut runs = ranks.chunk_by(|a, b| a + 1 == *b);
    let describe = |run: &[usize]| match run {
        [first, _, .., last] => format!("rank {first} to rank {last}"),
        _ => run.iter().map(|rank| format!("rank {rank}")).collect::<Vec<_>>().join(", "),
    };
    let listed = runs.by_ref().take(MAX_RUNS_LISTED).map(describe).collect::<Vec<_>>().join(", ");
    match runs.map(<[usize]>::len).sum::<usize>() {
        0 => listed,
        more => format!("{listed} and {more} more"),
    }
}
