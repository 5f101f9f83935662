//! Loads many tensors at once, in one process or on all ranks together.

use std::collections::BTreeMap;
use std::hash::BuildHasher;

use fanfold_actors::storage::{self, Place, Runs, Span, file_error};
use fanfold_core::{DataType, Element, Result};
use rustc_hash::FxBuildHasher;

use super::checkpoint::Stored;
use super::rounds::Work;
use super::slabs::{Claim, Claimed};
use super::tensor::tensor_error;
use super::together::Team;
use super::{Checkpoint, Shard, Transfer, add, target};
use crate::{Communicator, DataMut};

/// Tensors to load, from [`Checkpoint::batch`]. A mistake in one is reported before any is read.
#[must_use = "nothing is loaded until `read` or `read_together` is awaited"]
pub struct Load<'a> {
    checkpoint: &'a Checkpoint,
    /// Each with its tensor's position in the checkpoint, and its bytes in that tensor's file.
    wanted: Result<Vec<((usize, Runs), Place<'a>)>>,
}

impl<'a> Load<'a> {
    pub(super) fn new(checkpoint: &'a Checkpoint) -> Self {
        Self { checkpoint, wanted: Ok(Vec::new()) }
    }

    /// Adds a [`Checkpoint::load`].
    pub fn tensor<T: Element>(&mut self, name: &str, data: &'a mut (impl DataMut<T> + ?Sized)) {
        self.shard(name, Shard::WHOLE, data);
    }

    /// Adds a [`Checkpoint::load_shard`].
    pub fn shard<T: Element>(&mut self, name: &str, shard: Shard, data: &'a mut (impl DataMut<T> + ?Sized)) {
        let wanted = target(data).and_then(|place| Ok((self.select(name, &shard, T::TYPE, &place)?, place)));
        add(&mut self.wanted, wanted);
    }

    fn select(
        &self,
        name: &str,
        shard: &Shard,
        element: DataType,
        place: &Place<'_>,
    ) -> Result<(usize, Runs)> {
        let position = self.checkpoint.position(name)?;
        let Stored { tensor, file, offset } = &self.checkpoint.stored[position];
        match tensor.select(shard, element, place.len_bytes()) {
            Ok(runs) => Ok((position, runs.shifted(*offset))),
            Err(problem) => Err(tensor_error(self.checkpoint.files()[*file].path(), name, problem)),
        }
    }

    /// Loads them in this process, in the order that suits the disk.
    pub fn read(self) -> Transfer<'a> {
        Transfer::new("load", self.len_bytes(), async move {
            let (checkpoint, mut wanted) = (self.checkpoint, self.wanted?);
            wanted.sort_by_key(|&((position, _), _)| checkpoint.stored[position].file);
            let span = |((position, runs), place): ((usize, _), _)| {
                let Stored { tensor, file, .. } = &checkpoint.stored[position];
                Span { file: &checkpoint.files()[*file].0, runs, place, tensor: Some(tensor.name()) }
            };
            storage::read(wanted.into_iter().map(span).collect()).await
        })
    }

    /// Loads them as a collective, in which each byte is read from disk by one rank and sent to those
    /// that want it. Ranks may want different tensors and shards, or none.
    ///
    /// Each rank must have opened the same checkpoint, or a copy. One rank's error is every rank's.
    pub fn read_together(self, comm: &'a Communicator) -> Transfer<'a> {
        let team = Team::gather(comm);
        Transfer::new("load_together", self.len_bytes(), async { self.run(team.await?).await })
    }

    fn len_bytes(&self) -> usize {
        self.wanted.iter().flatten().map(|(_, place)| place.len_bytes()).sum()
    }

    async fn run(self, mut team: Team) -> Result<()> {
        let (checkpoint, mut places) = (self.checkpoint, Vec::new());
        let own = self.wanted.map(|wanted| {
            let selections: Vec<_>;
            (selections, places) = wanted.into_iter().unzip();
            (digest(checkpoint), selections)
        });
        let all = team.agree(own).await?;
        if let Some(rank) = all.iter().position(|(digest, _)| *digest != all[0].0) {
            let problem = format!("rank {rank} has opened another checkpoint than rank 0");
            return team.finish(Err(file_error(checkpoint.path(), problem))).await;
        }

        let mut tensors = BTreeMap::new();
        for (rank, (_, selections)) in all.into_iter().enumerate() {
            for (place, (position, runs)) in
                selections.into_iter().enumerate().filter(|(_, (_, runs))| runs.len_bytes() > 0)
            {
                let Stored { tensor, file, offset } = &checkpoint.stored[position];
                let unclaimed = || Claimed {
                    file: &checkpoint.files()[*file].0,
                    name: tensor.name(),
                    claims: Vec::new(),
                };
                tensors.entry((file, offset)).or_insert_with(unclaimed).claims.push(Claim {
                    rank,
                    place,
                    runs,
                });
            }
        }
        let tensors: Vec<_> = tensors.into_values().collect();
        let outcome = Work::new(&tensors, places, team.peers()).load().await?;
        team.finish(outcome).await
    }
}

/// Covers all that the headers say.
fn digest(checkpoint: &Checkpoint) -> u64 {
    let entries = checkpoint.stored.iter().map(|Stored { tensor, file, offset }| {
        (tensor.name(), tensor.dtype() as u8, tensor.shape(), file, offset)
    });
    FxBuildHasher.hash_one((entries.collect::<Vec<_>>(), checkpoint.metadata()))
}
