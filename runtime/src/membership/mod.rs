//! A communicator's successor: the ranks that are left of it, and any that have come since.
//!
//! A communicator has at most one. Shrinking and growing end in the same agreement, so even ranks that
//! disagree on whether a `grow` has failed end up together.

mod agreement;
mod grow;
mod voter;

use std::sync::atomic::Ordering;

use fanfold_core::{Error, Result};

pub use self::voter::{Fate, Survivors};
use crate::join::{Intake, Line, Membership};
use crate::wiring::on_control_thread;
use crate::{Communicator, Steps};

impl Communicator {
    /// Agrees with the other ranks that call it on one set of survivors, and gives them a new communicator
    /// in their old order. [`Self::dropped_ranks`] names the rest. It works whatever has failed before.
    ///
    /// It waits until each rank has called it, has gone or cannot be reached. A rank that has done none
    /// of these by the timeout is left out, and gets [`Error::LeftOut`] if it ever calls. It needs more
    /// than half of the ranks, unless the others have exited or closed: else [`Error::NoMajority`].
    ///
    /// However it ends, it closes this communicator with all its lanes. The new one has the timeout that
    /// the job was joined with. A rank that dies at the last moment may still be in it, and then its first
    /// call fails: shrink again.
    ///
    /// ```
    /// # use fanfold::Communicator;
    /// let comms = Communicator::local(2).wait()?;
    /// comms[0].abort();
    /// assert!(comms[1].barrier().wait().is_err());
    /// let alone = comms[1].shrink().wait()?;
    /// assert_eq!((alone.rank(), alone.world_size(), alone.dropped_ranks()), (0, 1, &[0][..]));
    /// # Ok::<(), fanfold::Error>(())
    /// ```
    ///
    /// # Cancel safety
    ///
    /// Dropping it, even unpolled, closes this communicator, and the other ranks go on without this one.
    pub fn shrink(&self) -> Steps<'static, Self> {
        let succession = Succession::begin(self);
        Steps::new(on_control_thread(async { succession?.conclude(Intake::default()).await }))
    }

    /// The ranks, by their old numbers, that the [`shrink`](Self::shrink) or [`grow`](Self::grow) which
    /// made this communicator left out. It is empty on a newcomer, and on any other communicator.
    pub fn dropped_ranks(&self) -> &[usize] {
        self.origin().map_or(&[], |origin| &origin.dropped)
    }
}

/// A rank's one vote on the successor. Dropping it closes the old communicator, since a voter that came
/// back would have forgotten its promises.
struct Succession {
    old: Communicator,
    line: Option<Line>,
}

impl Succession {
    fn begin(old: &Communicator) -> Result<Self> {
        if old.origin()?.has_voted.swap(true, Ordering::Relaxed) {
            let problem =
                "this communicator has been shrunk or grown already: go on in the one that was returned";
            return Err(Error::Unsupported { problem: problem.into() });
        }
        Ok(Self { old: old.clone(), line: Some(old.reserve_line()?) })
    }

    /// Runs on the control thread.
    async fn conclude(mut self, intake: Intake) -> Result<Communicator> {
        let (line, old) = (self.line.take().ok_or(Error::Closed)?, &self.old);
        let (origin, rank) = (old.origin()?, old.rank());
        let offer = origin.offer(rank, &line, &intake)?;
        let survivors = old.agree(offer, |peer| origin.inquire(&line, rank, peer)).await?;
        origin.record(&line, rank, &survivors);

        let is_dropped = |rank: &usize| survivors.binary_search_by_key(rank, |seat| seat.0).is_err();
        if is_dropped(&rank) {
            return Err(Error::LeftOut { rank });
        }
        let dropped: Vec<_> = (0..old.world_size()).filter(is_dropped).collect();
        let seats = origin.seats(&survivors)?;
        tracing::info!(rank, ?dropped, world = seats.len(), "agreed on a new world");
        intake.admit(&seats).await;
        Ok(Communicator::start_unlinked(Membership { dropped, ..Membership::among(line, seats)? })?.0)
    }
}

impl Drop for Succession {
    fn drop(&mut self) {
        drop(self.old.close());
    }
}
