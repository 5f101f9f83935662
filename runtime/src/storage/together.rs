//! The ranks of a load or save, which take many steps on a lane of their own.

use fanfold_core::{Error, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Communicator;

/// The ranks that make a call, or this process alone.
pub(super) struct Team {
    lane: Option<Communicator>,
    /// The same on every rank, and another for every call.
    pub id: u64,
    is_finished: bool,
}

impl Team {
    pub fn alone() -> Self {
        Self { lane: None, id: fanfold_core::random_id(), is_finished: false }
    }

    /// Takes its places in the caller's lane now, as every collective does when it is called.
    pub fn gather(comm: &Communicator) -> impl Future<Output = Result<Self>> + Send {
        let (id, all_gathered) = (comm.broadcast_value(Some(&Self::alone().id), 0), comm.barrier());
        async {
            let id = id.await?;
            let team = Self { lane: Some(comm.lane(id)), id, is_finished: false };
            // Past this, every rank has a team whose drop tells the others.
            all_gathered.await.map(|()| team)
        }
    }

    /// The lane, if there is another rank.
    pub fn peers(&self) -> Option<&Communicator> {
        self.lane.as_ref().filter(|lane| lane.world_size() > 1)
    }

    pub fn rank(&self) -> usize {
        self.lane.as_ref().map_or(0, Communicator::rank)
    }

    /// Every rank's value, or else the error of the lowest rank that has one.
    pub async fn agree<V: Serialize + DeserializeOwned + Send>(&mut self, own: Result<V>) -> Result<Vec<V>> {
        let Some(lane) = self.peers() else { return Ok(vec![own?]) };
        let all = lane.all_gather_value(&own.map_err(|cause| on_rank(cause, lane.rank())));
        let all: Result<_> = all.await?.into_iter().collect();
        // All ranks leave here, and closing the lane could hide the cause from a slower one.
        self.is_finished = all.is_err();
        all
    }

    /// This rank's value, once no rank has had an error. The values stay where they are.
    pub async fn confirm<T>(&mut self, own: Result<T>) -> Result<T> {
        self.agree(own.as_ref().map(drop).map_err(Clone::clone)).await?;
        own
    }

    /// The last step.
    pub async fn finish(mut self, own: Result<()>) -> Result<()> {
        self.agree(own).await?;
        self.is_finished = true;
        Ok(())
    }
}

impl Drop for Team {
    fn drop(&mut self) {
        if let Some(lane) = self.peers().filter(|_| !self.is_finished) {
            // A dropped collective closes the lane, so the others do not wait for this rank.
            drop(lane.barrier());
        }
    }
}

fn on_rank(mut cause: Error, rank: usize) -> Error {
    if let Error::File { problem, .. } | Error::Tensor { problem, .. } | Error::Gpu { problem, .. } =
        &mut cause
    {
        *problem += &format!(" (on rank {rank})");
    }
    cause
}
