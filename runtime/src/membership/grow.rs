//! Taking newcomers into a running job.

use std::pin::pin;
use std::time::Duration;

use fanfold_core::{Collective, Error, MAX_WORLD, Result};
use tokio::time::timeout;

use super::Succession;
use crate::join::{Arrivals, Intake};
use crate::wiring::on_control_thread;
use crate::{Communicator, Steps};

/// While rank 0 waits for newcomers it says so this often, which is how it hears of a failure meanwhile.
const HEARTBEAT: Duration = Duration::from_millis(250);

impl Communicator {
    /// Waits for `count` [newcomers](crate::Builder::newcomer) at the job's rendezvous, and gives every rank
    /// a new communicator in which they come last. It is a collective on this lane, which must have no
    /// other call until it resolves.
    ///
    /// If too few have come by the timeout, every rank gets [`Error::Join`] and can go on in this
    /// communicator. Otherwise it ends as [`Self::shrink`] does, and closes this one.
    ///
    /// This communicator's rank 0 receives the newcomers, so with `tcp://` it must be on the host that the
    /// rendezvous names. A folder or Redis serves any host.
    ///
    /// # Cancel safety
    ///
    /// Until the newcomers have come, as for any collective. After that, as for [`Self::shrink`].
    pub fn grow(&self, count: usize) -> Steps<'_, Self> {
        let wishes = self.gather_encoded(Collective::Grow, self.encode(&(count, self.local_rank())));
        let mut unfinished = Unfinished(Some(self.clone()));
        Steps::new(async move {
            let wishes = wishes.await.inspect_err(|_| unfinished.finish())?;
            let comm = self.clone();
            on_control_thread(async move {
                let intake = comm.prepare(count, wishes).await;
                unfinished.finish();
                let intake = intake?;
                Succession::begin(&comm)?.conclude(intake).await
            })
            .await
        })
    }

    /// Every rank gets the same error, unless a collective fails. Only rank 0's intake has the newcomers.
    async fn prepare(&self, count: usize, wishes: Vec<(usize, usize)>) -> Result<Intake> {
        let (counts, local_ranks): (Vec<_>, Vec<_>) = wishes.into_iter().unzip();
        let (rank, world) = (self.rank(), self.world_size());
        if let Some(other) = counts.iter().position(|&theirs| theirs != counts[0]) {
            return Err(Error::CountsDisagree { ranks: [0, other], rank, counts: vec![count] });
        } else if count > MAX_WORLD - world {
            let problem = format!("a world has at most {MAX_WORLD} ranks, so {world} cannot grow by {count}");
            return Err(Error::Unsupported { problem });
        }
        let origin = self.origin()?;
        let mut receiving = pin!(Intake::receive(origin, count, &local_ranks, self.timeout));
        let (intake, arrivals) = loop {
            let received = match rank {
                0 => timeout(HEARTBEAT.min(self.timeout / 4), &mut receiving).await.ok(),
                _ => None,
            };
            let news =
                received.as_ref().map(|intake| intake.as_ref().map(Intake::arrivals).map_err(Error::clone));
            if let Some(arrivals) = self.broadcast_value::<Option<Result<Arrivals>>>(Some(&news), 0).await? {
                break (received.transpose()?.unwrap_or_default(), arrivals?);
            }
        };
        let listening = self.all_gather_value(&origin.listen_for(rank, arrivals)).await?;
        listening.into_iter().collect::<Result<()>>().map(|()| intake)
    }
}

/// Closes the lane if `grow` is dropped between two of its collectives.
struct Unfinished(Option<Communicator>);

impl Unfinished {
    fn finish(&mut self) {
        self.0 = None;
    }
}

impl Drop for Unfinished {
    fn drop(&mut self) {
        self.0.iter().for_each(|comm| drop(comm.barrier()));
    }
}
