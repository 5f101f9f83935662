//! An open safetensors checkpoint.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::{Path, PathBuf};

use fanfold_actors::storage::{Access, OpenFile};
use fanfold_core::{Element, Result};

use super::header::{Header, Metadata};
use super::index::{self, Index};
use super::tensor::tensor_error;
use super::{File, Load, Route, Shard, Tensor, Transfer};
use crate::DataMut;

/// The tensors of a safetensors file, of the files that an index names, or of a model's folder.
///
/// Opening it checks every header against its file. It keeps the files open, so it stays the same
/// checkpoint even if another is saved in its place.
pub struct Checkpoint {
    path: PathBuf,
    files: Vec<File>,
    /// In order of name.
    pub(super) stored: Vec<Stored>,
    metadata: Metadata,
}

/// A tensor, and where it is.
pub(super) struct Stored {
    pub tensor: Tensor,
    pub file: usize,
    pub offset: u64,
}

impl Checkpoint {
    /// Opens a file, an index (whose name ends in `.json`) or a folder. In a folder it takes
    /// `model.safetensors`, else `model.safetensors.index.json`, else the only checkpoint there.
    pub fn open(path: impl AsRef<Path>) -> Transfer<'static, Self> {
        Self::start(path.as_ref().into(), None)
    }

    /// Like [`Self::open`], with [`Options::route`](super::Options::route) for every file.
    pub fn open_by(path: impl AsRef<Path>, route: Route) -> Transfer<'static, Self> {
        Self::start(path.as_ref().into(), Some(route))
    }

    fn start(path: PathBuf, route: Option<Route>) -> Transfer<'static, Self> {
        let access = Access { read: true, route, ..Access::default() };
        Transfer::blocking("open_checkpoint", move || {
            let mut found = find(&path);
            loop {
                let opened = found.as_ref().map_err(Clone::clone).and_then(|found| Self::read(found, access));
                // A save that finishes meanwhile removes the files that were about to be opened.
                match opened.is_err().then(|| find(&path)) {
                    Some(now) if now != found => found = now,
                    _ => return opened,
                }
            }
        })
    }

    fn read((path, index): &(PathBuf, Option<Index>), access: Access) -> Result<Self> {
        let mut checkpoint =
            Self { path: path.clone(), files: Vec::new(), stored: Vec::new(), metadata: Metadata::new() };
        match index {
            None => checkpoint.add_file(path, access, None)?,
            Some(index) => {
                let mut by_file = BTreeMap::<&Path, Vec<&str>>::new();
                index.weight_map.iter().for_each(|(name, file)| by_file.entry(file).or_default().push(name));
                for (file, names) in by_file {
                    checkpoint.add_file(&path.with_file_name(file), access, Some(&names))?;
                }
            }
        }
        checkpoint.stored.sort_unstable_by(|one, other| one.tensor.name().cmp(other.tensor.name()));
        Ok(checkpoint)
    }

    /// `names` is sorted, and says which of the file's tensors belong to the checkpoint.
    fn add_file(&mut self, path: &Path, access: Access, names: Option<&[&str]>) -> Result<()> {
        let file = OpenFile::open(path, access).map_err(|cause| match (cause, names) {
            (crate::Error::File { problem, .. }, Some([name, ..])) => {
                tensor_error(path, name, format_args!("is in a file that cannot be opened: {problem}"))
            }
            (cause, _) => cause,
        })?;
        let Header { metadata, mut tensors } = Header::read(&file)?;
        if let Some(names) = names {
            let present: BTreeSet<_> = tensors.iter().map(|(tensor, _)| tensor.name()).collect();
            if let Some(name) = names.iter().find(|name| !present.contains(*name)) {
                let problem = format!("is not there, though {} says so", self.path.display());
                return Err(tensor_error(path, name, problem));
            }
            tensors.retain(|(tensor, _)| names.binary_search(&tensor.name()).is_ok());
        }
        for (key, value) in metadata {
            self.metadata.entry(key).or_insert(value);
        }
        self.stored.extend(tensors.into_iter().map(|(tensor, offset)| Stored {
            tensor,
            file: self.files.len(),
            offset,
        }));
        self.files.push(File(file));
        Ok(())
    }

    /// The file or index that it was read from.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The files that hold its tensors, each of which tells its route.
    pub fn files(&self) -> &[File] {
        &self.files
    }

    /// The text that was saved with it. Where files differ on a key, the first by name counts.
    pub fn metadata(&self) -> &BTreeMap<String, String> {
        &self.metadata
    }

    /// Its tensors, in order of name.
    pub fn tensors(&self) -> impl ExactSizeIterator<Item = &Tensor> {
        self.stored.iter().map(|stored| &stored.tensor)
    }

    /// The tensor called `name`.
    pub fn tensor(&self, name: &str) -> Result<&Tensor> {
        self.position(name).map(|position| &self.stored[position].tensor)
    }

    pub(super) fn position(&self, name: &str) -> Result<usize> {
        let position = self.stored.binary_search_by(|stored| stored.tensor.name().cmp(name));
        position.map_err(|_| {
            tensor_error(
                &self.path,
                name,
                format_args!("is not one of the {} that it has", self.stored.len()),
            )
        })
    }

    /// Fills `data` with a tensor. It must be as long, and of the tensor's type or else of `u8` bytes.
    pub fn load<'a, T: Element>(
        &'a self,
        name: &str,
        data: &'a mut (impl DataMut<T> + ?Sized),
    ) -> Transfer<'a> {
        self.load_shard(name, Shard::WHOLE, data)
    }

    /// Like [`Self::load`], for a shard of the tensor.
    pub fn load_shard<'a, T: Element>(
        &'a self,
        name: &str,
        shard: Shard,
        data: &'a mut (impl DataMut<T> + ?Sized),
    ) -> Transfer<'a> {
        let mut load = self.batch();
        load.shard(name, shard, data);
        load.read()
    }

    /// Starts a list of tensors to load at once, by this process or by all ranks together.
    pub fn batch(&self) -> Load<'_> {
        Load::new(self)
    }
}

/// The file or index that `path` stands for, with the index's contents.
fn find(path: &Path) -> Result<(PathBuf, Option<Index>)> {
    let path = if path.is_dir() { index::find_in(path)? } else { path.into() };
    let index = index::is_index(&path).then(|| Index::read(&path)).transpose()?;
    Ok((path, index))
}

impl fmt::Debug for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Checkpoint").field("path", &self.path).field("tensors", &self.stored.len()).finish()
    }
}
