//! The host's count of its guests, and the verdict that follows from it.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use fanfold_core::{Error, MAX_WORLD};
use tokio::time::Instant;

use super::{Introduction, Verdict, guest, left_during_join};
use crate::join::address::Rendezvous;
use crate::join::handshake::{NEWCOMER, Refusal, version_error};
use crate::join::member::Member;
use crate::join::settings::Settings;

/// How long a failed join stays open, so that ranks between retries hear why rather than time out.
const LINGER: Duration = guest::LONGEST_PAUSE.saturating_mul(3);

/// More runs of missing ranks than this would bury the rest of the message.
const MAX_RUNS_LISTED: usize = 16;

#[expect(clippy::large_enum_variant, reason = "nearly every report is an introduction")]
pub(super) enum Report {
    /// With the host's address that the guest called.
    Introduced(Introduction, Option<IpAddr>),
    OutOfTime,
    Left(io::Error),
}

/// Who has come so far, and whether the join has failed.
pub(super) struct Gathering {
    members: Vec<Option<Member>>,
    /// Processes that have proved the secret, rank 0 and the misfits included.
    heard: usize,
    /// The largest world that any of them expects.
    expected: usize,
    failure: Option<Error>,
    wrong_secrets: usize,
    last_wrong_secret: Option<SocketAddr>,
    started: Instant,
    pub deadline: Instant,
    /// The address at which guests from other network namespaces reached the host.
    called: Option<IpAddr>,
}

impl Gathering {
    pub fn new(settings: &Settings, host: Member, deadline: Instant) -> Self {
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
            called: None,
        }
    }

    pub fn is_over(&self) -> bool {
        self.heard >= self.expected
    }

    pub fn record(&mut self, rank: usize, report: Report) {
        match report {
            Report::Introduced(Introduction { world, member }, called) => {
                if self.members[0].as_ref().is_some_and(|host| !host.place.shares_network(&member.place)) {
                    self.called = self.called.or(called);
                }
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
            Report::Left(cause) => self.fail(left_during_join(rank, cause)),
        }
    }

    /// The duplicate may be one process too many, so the count no longer shows that all have come.
    fn fail_as_duplicate(&mut self, rank: usize) {
        self.expected += 1;
        self.fail(Error::DuplicateRank { rank });
    }

    pub fn refuse(&mut self, from: Option<SocketAddr>, why: Refusal) {
        match why {
            // A newcomer is no part of this join.
            Refusal::Version { rank, theirs } if rank != NEWCOMER => {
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

    pub fn fail(&mut self, error: Error) {
        self.failure.get_or_insert(error);
        self.deadline = self.deadline.min(Instant::now() + LINGER);
    }

    pub fn verdict(self, at: &Rendezvous) -> Verdict {
        if let Some(error) = self.failure {
            return Err(error);
        }
        let missing: Vec<_> = (0..self.members.len()).filter(|&rank| self.members[rank].is_none()).collect();
        if missing.is_empty() {
            return Ok((self.members.into_iter().flatten().collect(), self.called));
        }
        let mut problem = format!(
            "timed out after {:.1?} waiting for {} in a world of {}: check that every rank was started, \
             and can reach rank 0 at {at}",
            self.started.elapsed(),
            list_ranks(&missing),
            self.members.len()
        );
        if let Some(from) = self.last_wrong_secret {
            problem += &format!(
                ". Rank 0 refused {} connection(s) with a different secret, the last from {}: give every \
                 rank the same FANFOLD_SECRET or FANFOLD_SECRET_FILE",
                self.wrong_secrets,
                from.ip().to_canonical()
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
