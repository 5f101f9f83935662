//! Reads and writes of a file's bytes, singly and in batches.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use fanfold_actors::storage::{self, Access, OpenFile, Place, Runs, Span, blocking};
use fanfold_core::{Element, Result};

use super::{Choice, Route, Transfer, add, source, target};
use crate::{Data, DataMut, Gpu};

/// An open regular file. Clones share it, and any number of calls on it may be under way.
///
/// Offsets count bytes, and neither they nor lengths need any alignment. A write never disturbs a byte
/// outside it. Calls that overlap in time are in no order.
#[derive(Clone)]
pub struct File(pub(super) Arc<OpenFile>);

/// How to open a [`File`]. By default it is only read, by the best route that works.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Options(Access);

impl Options {
    /// Whether it can also be written.
    pub fn write(self, write: bool) -> Self {
        Self(Access { write, ..self.0 })
    }

    /// Whether to make it if it is not there.
    pub fn create(self, create: bool) -> Self {
        Self(Access { create, ..self.0 })
    }

    /// Whether to empty it.
    pub fn truncate(self, truncate: bool) -> Self {
        Self(Access { truncate, ..self.0 })
    }

    /// Reads by `route` even what is small or cached, and fails where that is refused.
    /// [`Route::CuFile`] applies to device buffers only.
    pub fn route(self, route: Route) -> Self {
        Self(Access { route: Some(route), ..self.0 })
    }

    /// Opens the file at `path`.
    pub fn open(self, path: impl AsRef<Path>) -> Transfer<'static, File> {
        let path = path.as_ref().to_owned();
        Transfer::blocking("open", move || OpenFile::open(&path, self.0).map(File))
    }
}

impl File {
    /// Opens a file to read.
    pub fn open(path: impl AsRef<Path>) -> Transfer<'static, Self> {
        Self::options().open(path)
    }

    /// Makes or empties a file, to read and write.
    pub fn create(path: impl AsRef<Path>) -> Transfer<'static, Self> {
        Self::options().write(true).create(true).truncate(true).open(path)
    }

    /// Other ways to open a file.
    pub fn options() -> Options {
        Options(Access { read: true, ..Access::default() })
    }

    /// The path that it was opened by.
    pub fn path(&self) -> &Path {
        self.0.path()
    }

    /// Its size now.
    pub fn len_bytes(&self) -> Result<u64> {
        self.0.len_bytes()
    }

    /// Fills `data` from the bytes at `offset`. It is an error if the file ends sooner.
    pub fn read_at<'a, T: Element>(
        &'a self,
        data: &'a mut (impl DataMut<T> + ?Sized),
        offset: u64,
    ) -> Transfer<'a> {
        let span = target(data).map(|place| self.span(place, offset));
        Transfer::new("read_at", bytes(span.iter()), async { storage::read(vec![span?]).await })
    }

    /// Writes all of `data` at `offset`. It is durable only after [`Self::sync`].
    pub fn write_at<'a, T: Element>(
        &'a self,
        data: &'a (impl Data<T> + ?Sized),
        offset: u64,
    ) -> Transfer<'a> {
        let span = source(data).map(|place| self.span(place, offset));
        Transfer::new("write_at", bytes(span.iter()), async { storage::write(vec![span?]).await })
    }

    /// Makes the writes that have finished durable.
    pub fn sync(&self) -> Transfer<'static> {
        let file = Arc::clone(&self.0);
        Transfer::new("sync", 0, async {
            file.settle().await?;
            blocking(move || file.sync()).await
        })
    }

    /// Its route to and from host memory.
    pub fn choice(&self) -> Choice {
        self.0.choice()
    }

    /// Its route to and from the memory of `gpu`.
    pub fn device_choice(&self, gpu: &Gpu) -> Transfer<'static, Choice> {
        let (file, device) = (Arc::clone(&self.0), gpu.actor().device());
        Transfer::blocking("device_choice", move || file.device_choice(device))
    }

    fn span<'a>(&'a self, place: Place<'a>, offset: u64) -> Span<'a> {
        Span { file: &self.0, runs: Runs::one(offset, place.len_bytes()), place, tensor: None }
    }
}

impl fmt::Debug for File {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("File").field("path", &self.path()).field("route", &self.choice().route).finish()
    }
}

/// Reads and writes, of any files, that keep the disks busy together.
///
/// The writes happen first, in no order among themselves, and then the reads.
#[must_use = "a batch does nothing until it is run"]
pub struct Batch<'a> {
    reads: Result<Vec<Span<'a>>>,
    writes: Result<Vec<Span<'a>>>,
}

impl<'a> Batch<'a> {
    /// An empty batch.
    pub fn new() -> Self {
        Self { reads: Ok(Vec::new()), writes: Ok(Vec::new()) }
    }

    /// Adds a [`File::read_at`].
    pub fn read_at<T: Element>(
        &mut self,
        file: &'a File,
        data: &'a mut (impl DataMut<T> + ?Sized),
        offset: u64,
    ) {
        add(&mut self.reads, target(data).map(|place| file.span(place, offset)));
    }

    /// Adds a [`File::write_at`].
    pub fn write_at<T: Element>(&mut self, file: &'a File, data: &'a (impl Data<T> + ?Sized), offset: u64) {
        add(&mut self.writes, source(data).map(|place| file.span(place, offset)));
    }

    /// Does them all. After an error, any part of them may have been done.
    pub fn run(self) -> Transfer<'a> {
        Transfer::new("batch", bytes(self.reads.iter().chain(&self.writes).flatten()), async {
            let (reads, writes) = (self.reads?, self.writes?);
            storage::write(writes).await?;
            storage::read(reads).await
        })
    }
}

impl Default for Batch<'_> {
    fn default() -> Self {
        Self::new()
    }
}

fn bytes<'s, 'a: 's>(spans: impl Iterator<Item = &'s Span<'a>>) -> usize {
    spans.map(|span| span.runs.len_bytes()).sum()
}
