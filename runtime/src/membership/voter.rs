//! How the ranks that are left agree on who they are: single-decree Paxos, with no I/O and no clock.
//!
//! The lowest rank that is not lost leads a ballot:
//!
//! ```text
//! leader -> all      Call      "ignore lower ballots"
//! leader <- voter    Report    its offer, the ranks it has lost, and the proposal it last accepted
//! leader -> voters   Propose   the latest proposal reported, or else the ranks that reported
//! leader <- voter    Accept
//! leader -> all      Decide
//! ```
//!
//! The leader collects reports until every rank has reported or is lost, or until the deadline. If a
//! leader is lost, or is silent past the deadline, the next rank calls a higher ballot. Losses and
//! timeouts only choose who leads and who is proposed, so a wrong one cannot split the ranks: any two
//! majorities share a voter, who passes a proposal that may have been decided on to the higher ballot.
//!
//! Fewer than a majority may decide if all the others are known to be [dead](Fate::Dead). Then every
//! voter must accept, and from then on ignores what the dead had sent, so no other proposal can prevail.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use fanfold_core::{Error, Result};
use serde::{Deserialize, Serialize};

/// How long a leader waits for reports even past the deadline: time to open a link on a loaded host.
pub(super) const GRACE: Duration = Duration::from_secs(1);
/// Two leaders with a cut between them would otherwise outbid each other for ever.
const BACK_OFF: Duration = Duration::from_millis(250);
/// How long past its deadline a rank goes on. In the largest world its turn to lead comes after 17 s.
const OVERTIME: Duration = Duration::from_secs(30);

/// The ranks that go on, in order, each with what it offered.
#[doc(hidden)]
pub type Survivors = Vec<(usize, Vec<u8>)>;

/// What became of a rank whose link has ended.
#[doc(hidden)]
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Fate {
    /// It has exited, or has closed the communicator without learning a decision.
    Dead,
    /// It learnt this decision, and has moved on.
    Decided(Survivors),
    /// It is alive, or cannot be asked.
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Ballot {
    number: u64,
    leader: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Note {
    Call(Ballot),
    Report(Ballot, Report),
    Propose {
        ballot: Ballot,
        survivors: Survivors,
        /// The ranks whose deaths stand in for a majority.
        dead: Vec<usize>,
    },
    Accept(Ballot),
    /// The answer to a ballot lower than this one.
    Outbid(Ballot),
    Decide(Survivors),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Report {
    offer: Vec<u8>,
    lost: Vec<usize>,
    accepted: Option<(Ballot, Survivors)>,
}

/// How far this rank's own ballot has come.
enum Lead {
    Calling(BTreeMap<usize, Report>),
    Proposing { survivors: Survivors, awaited: BTreeSet<usize>, needed: usize },
}

/// One rank's part. Times are counted from when it entered.
pub(super) struct Voter {
    rank: usize,
    world: usize,
    offer: Vec<u8>,
    promised: Option<Ballot>,
    accepted: Option<(Ballot, Survivors)>,
    lead: Option<Lead>,
    /// The ranks whose links have ended, and their fates once those have been asked after.
    lost: BTreeMap<usize, Option<Fate>>,
    deadline: Duration,
    last_called: Duration,
    /// When its own ballot stops waiting for reports.
    closes: Option<Duration>,
    may_lead_at: Duration,
    /// The notes to send, and to whom. That may be this rank.
    pub outbox: VecDeque<(Vec<usize>, Note)>,
    pub decision: Option<Survivors>,
}

impl Voter {
    pub fn new(rank: usize, world: usize, offer: Vec<u8>, deadline: Duration) -> Self {
        Self {
            rank,
            world,
            offer,
            promised: None,
            accepted: None,
            lead: None,
            lost: BTreeMap::new(),
            deadline,
            last_called: Duration::ZERO,
            closes: None,
            may_lead_at: Duration::ZERO,
            outbox: VecDeque::new(),
            decision: None,
        }
    }

    /// The rank whose ballot this one waits for.
    pub fn leader(&self) -> usize {
        let promised = self.promised.map(|ballot| ballot.leader);
        promised.into_iter().chain(0..self.world).find(|&rank| !self.is_lost(rank)).unwrap_or(self.rank)
    }

    pub fn lose(&mut self, rank: usize) {
        self.lost.entry(rank).or_default();
    }

    pub fn learn(&mut self, rank: usize, fate: Fate) {
        match fate {
            Fate::Decided(survivors) => self.decision = Some(survivors),
            _ if self.is_dead(rank) => {}
            fate => _ = self.lost.insert(rank, Some(fate)),
        }
    }

    /// Notes that this rank was not running for a while, which is no fault of the others.
    pub fn resume(&mut self, now: Duration) {
        (self.deadline, self.last_called, self.closes) = (self.deadline.max(now), now, None);
    }

    pub fn hear(&mut self, from: usize, note: Note, now: Duration) {
        match (note, self.promised) {
            _ if self.is_dead(from) => {}
            (Note::Call(ballot) | Note::Propose { ballot, .. }, Some(promised)) if ballot < promised => {
                self.send([from], Note::Outbid(promised));
            }
            (Note::Call(ballot), _) => {
                self.promise(ballot, now);
                let (offer, accepted) = (self.offer.clone(), self.accepted.clone());
                let report = Report { offer, lost: self.lost.keys().copied().collect(), accepted };
                self.send([from], Note::Report(ballot, report));
            }
            (Note::Propose { ballot, survivors, dead }, _) => {
                self.accepted = Some((ballot, survivors));
                self.lost.extend(dead.into_iter().map(|rank| (rank, Some(Fate::Dead))));
                self.send([from], Note::Accept(ballot));
            }
            (Note::Outbid(ballot), promised) if Some(ballot) > promised => self.promise(ballot, now),
            (Note::Report(ballot, report), promised) if Some(ballot) == promised => {
                if let Some(Lead::Calling(reports)) = &mut self.lead {
                    reports.insert(from, report);
                }
            }
            (Note::Accept(ballot), promised) if Some(ballot) == promised => self.count_acceptance(from),
            (Note::Decide(survivors), _) => self.decision = Some(survivors),
            (Note::Outbid(_) | Note::Report(..) | Note::Accept(_), _) => {}
        }
    }

    /// Does what is due, and returns when to be called again unless something happens sooner.
    pub fn advance(&mut self, now: Duration) -> Result<Duration> {
        let end = self.deadline.saturating_add(OVERTIME);
        if now >= end {
            return Err(self.no_majority(self.lost.keys().next().copied().unwrap_or(self.leader())));
        }
        let due = match &self.lead {
            Some(Lead::Calling(reports)) => {
                let is_heard = |rank| reports.contains_key(&rank) || self.is_lost(rank);
                if !(0..self.world).all(is_heard) {
                    // The last stretch is timed from a moment at which this rank was running.
                    let stretch = self.deadline.saturating_sub(GRACE);
                    let due = if now < stretch { stretch } else { *self.closes.get_or_insert(now + GRACE) };
                    if now < due {
                        return Ok(due.min(end));
                    }
                }
                self.propose()?;
                return Ok(end);
            }
            Some(Lead::Proposing { awaited, needed, .. }) => {
                let can_pass = awaited.iter().filter(|&&rank| !self.is_lost(rank)).count() >= *needed;
                if can_pass { self.takeover() } else { now }
            }
            None if self.leader() == self.rank => self.may_lead_at,
            None => self.takeover(),
        };
        if now < due {
            return Ok(due.min(end));
        }
        let number = self.promised.map_or(0, |ballot| ballot.number + 1);
        let ballot = Ballot { number, leader: self.rank };
        self.promise(ballot, now);
        (self.lead, self.closes) = (Some(Lead::Calling(BTreeMap::new())), None);
        self.send(0..self.world, Note::Call(ballot));
        Ok(end)
    }

    /// When to give up on the leader. Twice as many ranks do so after each [`GRACE`], lowest first.
    fn takeover(&self) -> Duration {
        let ahead = self.rank - self.lost.range(..self.rank).count();
        self.deadline.max(self.last_called).saturating_add(GRACE * (2 + ahead.max(1).ilog2()))
    }

    fn promise(&mut self, ballot: Ballot, now: Duration) {
        if self.promised != Some(ballot) && self.lead.take().is_some() {
            self.may_lead_at = now + BACK_OFF;
        }
        (self.promised, self.last_called) = (Some(ballot), now);
    }

    /// Proposes if the reports suffice. Otherwise it fails, unless a fate that is yet to come may help.
    fn propose(&mut self) -> Result<()> {
        let (Some(Lead::Calling(reports)), Some(ballot)) = (&self.lead, self.promised) else { return Ok(()) };
        let voters: BTreeSet<_> = reports.keys().copied().filter(|&rank| !self.is_lost(rank)).collect();
        let missing: Vec<_> = (0..self.world).filter(|rank| !voters.contains(rank)).collect();
        let majority = self.world / 2 + 1;
        let (needed, dead) = match missing.iter().find(|&&rank| !self.is_dead(rank)) {
            _ if voters.len() >= majority => (majority, Vec::new()),
            None => (voters.len(), missing),
            Some(_) if self.lost.values().any(Option::is_none) => return Ok(()),
            Some(&rank) => return Err(self.no_majority(rank)),
        };
        let latest = reports.values().filter_map(|report| report.accepted.as_ref()).max_by_key(|it| it.0);
        let survivors = latest.map_or_else(|| self.choose(reports, &voters), |latest| latest.1.clone());
        self.send(voters.clone(), Note::Propose { ballot, survivors: survivors.clone(), dead });
        self.lead = Some(Lead::Proposing { survivors, awaited: voters, needed });
        Ok(())
    }

    /// The voters, less one end of each link that is lost between two of them. That is the end which the
    /// other reports lost, since it may have died after its own report. If both do, it is the one that
    /// has lost more.
    fn choose(&self, reports: &BTreeMap<usize, Report>, voters: &BTreeSet<usize>) -> Survivors {
        let (mut chosen, mut witnesses) = (voters.clone(), Vec::from_iter(reports));
        witnesses.sort_by_key(|(_, report)| report.lost.len());
        for (witness, Report { lost, .. }) in witnesses {
            if lost.contains(&self.rank) {
                chosen.remove(witness);
            } else if chosen.contains(witness) {
                lost.iter().for_each(|rank| _ = chosen.remove(rank));
            }
        }
        chosen.into_iter().map(|rank| (rank, reports[&rank].offer.clone())).collect()
    }

    fn count_acceptance(&mut self, from: usize) {
        let Some(Lead::Proposing { survivors, awaited, needed }) = &mut self.lead else { return };
        if awaited.remove(&from) && *needed > 0 {
            *needed -= 1;
            if *needed == 0 {
                let decide = Note::Decide(survivors.clone());
                self.send(0..self.world, decide);
            }
        }
    }

    fn send(&mut self, to: impl IntoIterator<Item = usize>, note: Note) {
        self.outbox.push_back((to.into_iter().collect(), note));
    }

    fn is_lost(&self, rank: usize) -> bool {
        self.lost.contains_key(&rank)
    }

    fn is_dead(&self, rank: usize) -> bool {
        matches!(self.lost.get(&rank), Some(Some(Fate::Dead)))
    }

    fn no_majority(&self, rank: usize) -> Error {
        Error::NoMajority { rank, world: self.world }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// This takes too exact an order of deaths and delays for the simulation to draw it.
    #[test]
    fn a_late_decision_of_the_dead_does_not_overturn_a_minoritys() {
        let survivors = |ranks: &[usize]| Survivors::from_iter(ranks.iter().map(|&rank| (rank, Vec::new())));
        let (ballot, mut voter) = (Ballot { number: 1, leader: 3 }, Voter::new(4, 5, Vec::new(), GRACE));
        let notes = [
            (3, Note::Call(ballot)),
            (3, Note::Propose { ballot, survivors: survivors(&[3, 4]), dead: vec![0, 1, 2] }),
            (0, Note::Decide(survivors(&[0, 1, 2, 3, 4]))),
        ];
        notes.into_iter().for_each(|(from, note)| voter.hear(from, note, Duration::ZERO));
        assert_eq!(voter.decision, None);
        voter.hear(3, Note::Decide(survivors(&[3, 4])), Duration::ZERO);
        assert_eq!(voter.decision, Some(survivors(&[3, 4])));
    }
}
