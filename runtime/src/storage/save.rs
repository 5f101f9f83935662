//! Saves a checkpoint, from one process or from all ranks' shards.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use fanfold_actors::storage::{Access, OpenFile, Place, Runs, blocking, file_error};
use fanfold_core::{DataType, Element, Error, Result};

use super::draft::Draft;
use super::header::{METADATA_KEY, Metadata};
use super::layout::{FileLayout, Holding, lay_out};
use super::rounds::Work;
use super::slabs::Claimed;
use super::target::Target;
use super::tensor::{dtype_of, tensor_error};
use super::together::Team;
use super::{Dtype, Shard, Tensor, Transfer, source};
use crate::{Communicator, Data};

/// Tensors to save as a safetensors checkpoint. A mistake in one is reported before any is written.
///
/// Saving is atomic and durable. Whenever it fails or is killed, the old checkpoint or the new one is
/// there, whole, and once it has resolved the new one is on the disk.
#[derive(Default)]
#[must_use = "nothing is saved until `write` or `write_together` is awaited"]
pub struct Save<'a> {
    given: Vec<Given<'a>>,
    metadata: Metadata,
    file_bytes: Option<u64>,
}

struct Given<'a> {
    name: String,
    dtype: Dtype,
    shape: Vec<usize>,
    shard: Shard,
    element: DataType,
    place: Result<Place<'a>>,
}

impl<'a> Save<'a> {
    /// A checkpoint with nothing in it yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a whole tensor, whose values are in row-major order.
    pub fn tensor<T: Element>(&mut self, name: &str, shape: &[usize], data: &'a (impl Data<T> + ?Sized)) {
        self.shard(name, shape, Shard::WHOLE, data);
    }

    /// Adds a shard of a tensor whose whole shape is `shape`. A tensor's shards must cut the same
    /// dimension and cover it.
    pub fn shard<T: Element>(
        &mut self,
        name: &str,
        shape: &[usize],
        shard: Shard,
        data: &'a (impl Data<T> + ?Sized),
    ) {
        let (dtype, element, place) = (dtype_of(T::TYPE), T::TYPE, source(data));
        self.given.push(Given { name: name.into(), dtype, shape: shape.into(), shard, element, place });
    }

    /// Like [`Self::shard`], from the bytes of a tensor of any type, such as bool.
    pub fn bytes(
        &mut self,
        name: &str,
        dtype: Dtype,
        shape: &[usize],
        shard: Shard,
        bytes: &'a (impl Data<u8> + ?Sized),
    ) {
        let (element, place) = (DataType::U8, source(bytes));
        self.given.push(Given { name: name.into(), dtype, shape: shape.into(), shard, element, place });
    }

    /// Adds text to the header of every file. Where ranks differ on a key, the lowest counts.
    pub fn metadata(&mut self, key: impl Into<String>, value: impl Into<String>) {
        self.metadata.insert(key.into(), value.into());
    }

    /// How much data a file of a folder or an index holds before another is begun: 5 GB unless set.
    /// A tensor is never split.
    pub fn file_bytes(&mut self, bytes: u64) {
        self.file_bytes = Some(bytes);
    }

    /// Saves it from this process. What is written depends on `path`:
    ///
    /// - a folder, or a name that ends in `/`: `model.safetensors` in it, or if that would be too large,
    ///   `model.safetensors.index.json` and its files. A folder that has one of the two keeps that form.
    /// - a name that ends in `.safetensors.index.json`: that index, and its files beside it
    /// - any other name: one file
    ///
    /// It replaces that one file or index. The old index's files are removed only if Fanfold wrote them
    /// and no other index in the folder names them.
    pub fn write(self, path: impl AsRef<Path>) -> Transfer<'a> {
        Transfer::new("save", self.len_bytes(), self.run(Team::alone(), path.as_ref().into()))
    }

    /// Like [`Self::write`], as a collective, to a file system that all ranks share.
    ///
    /// The checkpoint has every tensor that any rank gave. Ranks that give the same shard of a tensor are
    /// taken to hold the same values, and one of them writes it. One rank's error is every rank's.
    pub fn write_together(self, comm: &'a Communicator, path: impl AsRef<Path>) -> Transfer<'a> {
        let (team, path) = (Team::gather(comm), path.as_ref().to_owned());
        Transfer::new("save_together", self.len_bytes(), async { self.run(team.await?, path).await })
    }

    fn len_bytes(&self) -> usize {
        self.given.iter().flat_map(|given| &given.place).map(Place::len_bytes).sum()
    }

    async fn run(self, mut team: Team, path: PathBuf) -> Result<()> {
        let mut places = Vec::new();
        let shards =
            self.given.into_iter().map(|given| given.check(&path, &mut places)).collect::<Result<_>>();
        let holdings = team.agree(shards.map(|shards| Holding { shards, metadata: self.metadata })).await?;

        let (id, is_first, own_path) = (team.id, team.rank() == 0, path.clone());
        let find = move || {
            let target = Target::new(&own_path, id)?;
            Ok((target.file_limit(self.file_bytes)?, target))
        };
        let found = blocking(find).await;
        let limits = team.agree(found.clone().map(|(limit, _)| limit)).await?;
        let (_, target) = found?;
        let files = match lay_out(&path, holdings, limits[0]) {
            Ok(files) => Arc::new(files),
            Err(cause) => return team.finish(Err(cause)).await,
        };

        let (own_target, own_files) = (target.clone(), Arc::clone(&files));
        let begin = move || is_first.then(|| Draft::begin(&own_target, &own_files)).transpose();
        let draft = team.confirm(blocking(begin).await).await?;

        let written = match fill(&target, &files, places, &mut team).await {
            Ok(own) => team.confirm(own.map_err(|cause| naming(&path, cause))).await,
            Err(cause) => Err(cause),
        };
        let is_written = written.is_ok();
        let ended = match draft {
            Some(draft) => draft.end(written).await,
            None => written,
        };
        if is_written { team.finish(ended).await } else { ended }
    }
}

impl<'a> Given<'a> {
    fn check(self, path: &Path, places: &mut Vec<Place<'a>>) -> Result<(Tensor, Runs)> {
        let (place, failed) = (self.place?, |problem| tensor_error(path, &self.name, problem));
        if self.name == METADATA_KEY {
            return Err(failed("has a name that the format keeps for metadata".into()));
        }
        let tensor = Tensor::new(self.name.clone(), self.dtype, self.shape).map_err(failed)?;
        let runs = tensor.select(&self.shard, self.element, place.len_bytes()).map_err(failed)?;
        places.push(place);
        Ok((tensor, runs))
    }
}

/// Writes and syncs this rank's part of the drafts. The errors are as for [`Work::save`].
async fn fill(
    target: &Target,
    files: &[FileLayout],
    places: Vec<Place<'_>>,
    team: &mut Team,
) -> Result<Result<()>> {
    let drafts: Vec<_> = (0..files.len()).map(|number| target.draft(number)).collect();
    // Not to read: an NFS client would then fetch a page that it shares with another, and write it all.
    let open = |draft: &PathBuf| OpenFile::open(draft, Access { write: true, ..Access::default() });
    let unshared = |cause| {
        let problem = format!("all ranks must save to one place on a file system that they share: {cause}");
        file_error(&target.path, problem)
    };
    let opened = blocking(move || drafts.iter().map(open).collect::<Result<Vec<_>>>()).await;
    let opened = team.confirm(opened.map_err(unshared)).await?;

    let mut tensors = Vec::new();
    for (file, layout) in opened.iter().zip(files) {
        let claimed = layout.tensors.iter().map(|(tensor, claims)| Claimed {
            file,
            name: tensor.name(),
            claims: claims.clone(),
        });
        tensors.extend(claimed);
    }
    let written = Work::new(&tensors, places, team.peers()).save().await?;
    Ok(blocking(move || written.and_then(|()| opened.iter().try_for_each(|file| file.sync()))).await)
}

/// A draft's name means nothing to the caller.
fn naming(checkpoint: &Path, mut cause: Error) -> Error {
    if let Error::File { path, .. } | Error::Tensor { path, .. } = &mut cause {
        *path = checkpoint.display().to_string();
    }
    cause
}
