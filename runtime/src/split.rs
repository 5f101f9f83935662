//! Communicators of some of a world's ranks.

use fanfold_core::Collective;

use crate::{Communicator, Steps};

impl Communicator {
    /// Gives each rank a new communicator of the ranks that passed the same `color`, numbered in the
    /// order of their `key` and then of their rank here. It is a collective on this lane.
    ///
    /// The new communicator has its own links and lanes, and the timeout that the job was joined with.
    /// It and this one can be closed in either order. [`Self::local_rank`] is the same on both.
    ///
    /// # Cancel safety
    ///
    /// As for any collective. Once the colors have been exchanged, dropping it leaves the lane open, and
    /// the ranks of this color find this rank gone.
    pub fn split(&self, color: usize, key: usize) -> Steps<'_, Self> {
        let line = self.reserve_line();
        let own =
            line.as_ref().map_err(Clone::clone).and_then(|line| self.encode(&(color, key, line.number())));
        let choices = self.gather_encoded::<(usize, usize, u64)>(Collective::Split, own);
        Steps::new(async move {
            let choices = choices.await?.into_iter().enumerate();
            let mut chosen: Vec<_> = choices.filter(|(_, (theirs, ..))| *theirs == color).collect();
            chosen.sort_by_key(|&(rank, (_, key, _))| (key, rank));
            let seats = chosen.into_iter().map(|(rank, (.., line))| Ok((self.member(rank)?, line)));
            self.derive(line?, seats.collect::<fanfold_core::Result<_>>()?).await
        })
    }
}
