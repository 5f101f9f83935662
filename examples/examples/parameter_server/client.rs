//! The whole service, as a worker sees it.

use std::time::Duration;

use anyhow::{Context, Result};
use fanfold::rpc::{Client, ReplyStream};
use fanfold::{Address, Builder};
use fanfold_examples::Memory;
use futures::TryStreamExt;
use futures::future::try_join_all;

use crate::protocol::{COMMIT, SHARDS, STOP, Step, Version, pull, share, stage};

/// A worker that stalls for this long in the middle of a push loses its step.
const TIMEOUT: Duration = Duration::from_secs(30);

pub struct Parameters<M> {
    shards: Vec<Client>,
    memory: M,
}

/// A shard keeps its part of a gradient until this is dropped.
pub type Staged = ReplyStream<()>;

impl<M: Memory> Parameters<M> {
    /// Connects to every shard, given the address of any.
    pub async fn connect(settings: Builder, address: &Address, memory: M) -> Result<Self> {
        let addresses = settings.clone().dial(address).await?.client().call(SHARDS, &()).await?;
        let mut shards = Vec::new();
        for address in addresses {
            let client = settings.clone().dial(address).await?.client().with_timeout(TIMEOUT);
            shards.push(memory.gpu().map(|gpu| client.with_gpu(gpu)).unwrap_or(client));
        }
        Ok(Self { shards, memory })
    }

    /// All the weights, as they were at one recent version.
    pub async fn pull(&self) -> Result<(Version, Vec<f32>)> {
        loop {
            let first = self.shards[0].call(pull(), &None).await?.context("shard 0 has no weights")?;
            let version = first.version;
            let rest = self.shards[1..].iter().map(|shard| shard.call(pull(), &Some(version)));
            let snapshots = [Some(first)].into_iter().chain(try_join_all(rest).await?);
            if let Some(snapshots) = snapshots.collect::<Option<Vec<_>>>() {
                let parts = snapshots.iter().map(|snapshot| M::download(&snapshot.weights));
                return Ok((version, parts.collect::<Result<Vec<_>, _>>()?.concat()));
            }
        }
    }

    /// Applies a gradient on every shard or on none, and gives the version that it made.
    pub async fn push(&self, step: Step, gradient: &[f32]) -> Result<Version> {
        let stages = (0..self.shards.len()).map(|shard| self.stage(shard, step, gradient));
        let _staged = try_join_all(stages).await?;
        self.commit(step).await?.with_context(|| format!("a shard has let go of {step:?}"))
    }

    /// The first half of a push, for one shard.
    pub async fn stage(&self, shard: usize, step: Step, gradient: &[f32]) -> Result<Staged> {
        let part = self.memory.upload(&gradient[share(gradient.len(), shard, self.shards.len())])?;
        let mut call = self.shards[shard].stream(stage(), &(step, part));
        call.try_next().await?.context("a shard did not keep its part")?;
        Ok(call)
    }

    /// The second half.
    pub async fn commit(&self, step: Step) -> Result<Option<Version>> {
        Ok(self.shards[0].call(COMMIT, &step).await?)
    }

    pub async fn stop(self) -> Result<()> {
        Ok(self.shards[0].call(STOP, &()).await?)
    }
}
