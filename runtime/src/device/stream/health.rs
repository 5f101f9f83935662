//! Whether a rank's calls on a stream have failed, and why.

use std::sync::OnceLock;

use fanfold_core::{Error, Result};
use fanfold_gpu::kernel::{Failure, Status};
use tokio::sync::watch;

use super::messages::disagreement;
use crate::Communicator;

/// What the caller's handles, the watcher and the carrier share.
pub(super) struct Health {
    /// It has no other user.
    pub comm: Communicator,
    pub status: Status,
    /// For each rank of a team, why it makes no more calls. Those that it has made may still succeed.
    absences: Vec<OnceLock<Error>>,
    first: OnceLock<Error>,
    /// Holds `first` too, for futures that must not keep the rest alive.
    announced: watch::Sender<Option<Error>>,
}

impl Health {
    pub fn new(comm: Communicator, status: Status, team_size: usize) -> Self {
        let (absences, announced) = (vec![OnceLock::new(); team_size], watch::Sender::new(None));
        Self { comm, status, absences, first: OnceLock::new(), announced }
    }

    /// Closes the communicator, and returns the first error to have done so.
    #[cold]
    pub fn fail(&self, error: Error) -> Error {
        let first =
            self.first.get_or_init(|| self.status.failure().map_or(error, |failure| self.explain(failure)));
        self.announced.send_replace(Some(first.clone()));
        first.clone()
    }

    pub fn check(&self) -> Result<()> {
        match (self.first.get(), self.status.failure()) {
            (None, None) => Ok(()),
            (Some(first), _) => Err(first.clone()),
            (None, Some(failure)) => Err(self.fail(self.explain(failure))),
        }
    }

    /// Whether a new call with these ranks could succeed.
    pub fn admit(&self, ranks: impl IntoIterator<Item = usize>) -> Result<()> {
        self.check()?;
        let absence = ranks.into_iter().map_while(|rank| self.absences.get(rank)).find_map(OnceLock::get);
        absence.map_or(Ok(()), |cause| Err(self.fail(cause.clone())))
    }

    /// Ends the kernels' waits for a rank of the team.
    pub fn note_absence(&self, peer: usize, cause: Error) {
        self.absences[peer].get_or_init(|| cause);
        self.status.stop_waiting_for(peer);
    }

    pub fn failure(&self) -> impl Future<Output = Error> + Send + use<> {
        let mut announced = self.announced.subscribe();
        async move {
            announced
                .wait_for(Option::is_some)
                .await
                .ok()
                .and_then(|first| first.clone())
                .unwrap_or(Error::Closed)
        }
    }

    /// An error as the other ranks should hear it: one that names no rank is about this one.
    pub fn for_peers(&self, error: &Error) -> Error {
        match error {
            Error::Closed => Error::Cancelled { rank: self.comm.rank() },
            _ => self.comm.node().for_peers(error),
        }
    }

    fn explain(&self, failure: Failure) -> Error {
        let own = self.comm.rank();
        match failure {
            Failure::Timeout(rank) => Error::Timeout { rank, entered: false, after: self.comm.timeout },
            Failure::Mismatch(peer, [ours, theirs]) if peer < own => {
                Error::Mismatch { ranks: [peer, own], calls: [theirs, ours] }
            }
            Failure::Mismatch(peer, calls) => Error::Mismatch { ranks: [own, peer], calls },
            Failure::MessageEnds(peer, ends) if ends[0].root as usize == own => disagreement(peer, ends),
            Failure::MessageEnds(_, [wanted, sent]) => disagreement(own, [sent, wanted]),
            Failure::StalledHost => Error::Timeout { rank: own, entered: true, after: self.comm.timeout },
            // A kernel can learn of it from the peer's kernel before the hosts have spoken.
            Failure::Abandoned(rank) => {
                let known = self.absences.get(rank).into_iter().chain(&self.absences).find_map(OnceLock::get);
                known
                    .cloned()
                    .unwrap_or_else(|| Error::Failed { rank, cause: "its kernel gave up waiting".into() })
            }
        }
    }
}
