//! Puts a new checkpoint in place of the old one in a single step.
//!
//! Files are written as hidden drafts and synced. One rename then makes the checkpoint: of its only
//! file, or of its index, which names files that no earlier save had. That name is all that a save
//! replaces. What a failed or killed one left, and the files of ours that the old index named, are known
//! from a list that is written first, and are swept away under a lock.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::time::{Duration, Instant};

use fanfold_actors::storage::blocking;
use fanfold_core::Result;
use rustix::fs::{FallocateFlags, FlockOperation};
use rustix::io::Errno;

use super::index::{INDEX_SUFFIX, Index, is_index, names_in};
use super::layout::FileLayout;
use super::target::Target;

/// Long enough for a save that was dropped or killed to let go.
const LOCK_PATIENCE: Duration = Duration::from_secs(10);

/// A save that has begun. Dropping it clears up in the background.
pub(super) struct Draft(Option<Locked>);

struct Locked {
    target: Target,
    _lock: File,
    /// The final names of the files, and the index, unless it is one file.
    shards: Option<(Vec<String>, Vec<u8>)>,
}

impl Draft {
    /// Makes every file at its full length, with its header. This blocks.
    pub fn begin(target: &Target, files: &[FileLayout]) -> Result<Self> {
        let begin = || {
            if target.folder == target.path {
                make_folder(&target.folder)?;
            } else if !target.folder.try_exists()? {
                return Err(io::Error::other(format!("there is no folder {}", target.folder.display())));
            }
            let mut locked = Locked { target: target.clone(), _lock: lock(&target.lock())?, shards: None };
            locked.sweep()?;
            locked.shards = target.has_index(files.len())?.then(|| name_shards(target, files));
            for (number, layout) in files.iter().enumerate() {
                let file = locked.create(&target.draft(number))?;
                match rustix::fs::fallocate(&file, FallocateFlags::empty(), 0, layout.len) {
                    Err(Errno::OPNOTSUPP | Errno::NOSYS) => file.set_len(layout.len)?,
                    reserved => reserved?,
                }
                file.write_all_at(&layout.header, 0)?;
                file.sync_all()?;
            }
            Ok(Self(Some(locked)))
        };
        begin().map_err(|cause| target.failed(cause))
    }

    /// Commits the files if they were `written`, and clears up either way.
    pub async fn end(mut self, written: Result<()>) -> Result<()> {
        let locked = self.0.take().expect("a draft ends once");
        blocking(move || written.and_then(|()| locked.commit().map_err(|cause| locked.target.failed(cause))))
            .await
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        if let Some(locked) = self.0.take() {
            drop(blocking(move || {
                drop(locked);
                Ok(())
            }));
        }
    }
}

fn name_shards(target: &Target, files: &[FileLayout]) -> (Vec<String>, Vec<u8>) {
    let names: Vec<_> = (0..files.len()).map(|number| target.shard(number, files.len())).collect();
    let tensors = files
        .iter()
        .zip(&names)
        .flat_map(|(file, name)| file.tensors.iter().map(move |(tensor, _)| (tensor.name(), &**name)));
    let index =
        Index::encode(tensors.collect(), files.iter().map(|file| file.len - file.header.len() as u64).sum());
    (names, index)
}

impl Locked {
    /// A checkpoint that was private stays so.
    fn create(&self, path: &Path) -> io::Result<File> {
        let old = fs::metadata(self.target.single()).or_else(|_| fs::metadata(self.target.index()));
        let mode = old.map_or(0o666, |old| old.mode() & 0o666 | 0o600);
        File::options().write(true).create_new(true).mode(mode).open(path)
    }

    fn write_synced(&self, path: &Path, bytes: &[u8]) -> io::Result<()> {
        let mut file = self.create(path)?;
        file.write_all(bytes)?;
        file.sync_all()
    }

    fn commit(&self) -> io::Result<()> {
        let target = &self.target;
        let Some((names, index)) = &self.shards else {
            fs::rename(target.draft(0), target.single())?;
            return sync_folder(&target.folder);
        };
        let old = Index::read(&target.index()).map(files_of).unwrap_or_default();
        let listed: Vec<_> = names.iter().chain(&old).collect();
        self.write_synced(&target.list(), &serde_json::to_vec(&listed)?)?;
        self.write_synced(&target.draft(names.len()), index)?;
        for (number, name) in names.iter().enumerate() {
            fs::rename(target.draft(number), target.folder.join(name))?;
        }
        sync_folder(&target.folder)?;
        fs::rename(target.draft(names.len()), target.index())?;
        sync_folder(&target.folder)
    }

    /// Removes this checkpoint's drafts, and the listed files of ours that no index names.
    fn sweep(&self) -> io::Result<()> {
        let (target, names) = (&self.target, names_in(&self.target.folder)?);
        let remove = |name: &str| match fs::remove_file(target.folder.join(name)) {
            Err(cause) => cause.kind() == ErrorKind::NotFound,
            Ok(()) => true,
        };
        for name in names.iter().filter(|name| target.is_draft(name)) {
            remove(name);
        }
        let lists: Vec<_> = names.iter().filter(|name| target.is_list(name)).collect();
        if lists.is_empty() {
            return Ok(());
        }
        // Until the index is durable, a power cut could bring back the one before it.
        sync_folder(&target.folder)?;
        let mut named = BTreeSet::new();
        // A copy of an index keeps its files too.
        for name in names.iter().filter(|name| name.contains(INDEX_SUFFIX) || is_index(name.as_ref())) {
            let path = target.folder.join(name);
            match Index::try_read(&path) {
                Ok(Ok(index)) => named.extend(files_of(index)),
                _ if path == target.index() => return Ok(()),
                Ok(Err(_)) => {}
                Err(_) if path.is_dir() || path.try_exists().is_ok_and(|exists| !exists) => {}
                // It may name any of them. A later save tries again.
                Err(cause) => {
                    tracing::warn!(%cause, "old checkpoint files are kept, since this may be their index");
                    return Ok(());
                }
            }
        }
        for list in lists {
            // One that was cut short belongs to a save that had renamed nothing.
            let listed: BTreeSet<String> =
                serde_json::from_slice(&fs::read(target.folder.join(list))?).unwrap_or_default();
            if listed.difference(&named).filter(|name| target.is_shard(name)).all(|name| remove(name)) {
                remove(list);
            }
        }
        Ok(())
    }
}

/// The files beside `index` that it names.
fn files_of(index: Index) -> BTreeSet<String> {
    let beside = |file: &Path| Some(file.strip_prefix(".").unwrap_or(file).to_str()?.to_owned());
    index.weight_map.values().filter_map(|file| beside(file)).collect()
}

impl Drop for Locked {
    fn drop(&mut self) {
        // What cannot be removed now is swept by the next save.
        let _ = self.sweep();
        let _ = fs::remove_file(self.target.lock());
    }
}

fn lock(path: &Path) -> io::Result<File> {
    let deadline = Instant::now() + LOCK_PATIENCE;
    while Instant::now() < deadline {
        let file = File::options().write(true).create(true).truncate(false).open(path)?;
        match rustix::fs::flock(&file, FlockOperation::NonBlockingLockExclusive) {
            Err(Errno::WOULDBLOCK) => std::thread::sleep(Duration::from_millis(10)),
            // Some cluster file systems are mounted without locks, and must still be usable.
            Ok(()) | Err(Errno::NOSYS | Errno::OPNOTSUPP | Errno::NOLCK) => {
                // Its last holder removed it, perhaps after it was opened here.
                if fs::metadata(path)
                    .is_ok_and(|now| file.metadata().is_ok_and(|held| held.ino() == now.ino()))
                {
                    return Ok(file);
                }
            }
            Err(cause) => return Err(cause.into()),
        }
    }
    Err(io::Error::other("another save of it is under way: ranks that save together call `write_together`"))
}

fn make_folder(folder: &Path) -> io::Result<()> {
    let missing: Vec<_> =
        folder.ancestors().take_while(|it| !it.as_os_str().is_empty() && !it.exists()).collect();
    fs::create_dir_all(folder)?;
    missing.iter().try_for_each(|made| sync_folder(&made.join("..")))
}

fn sync_folder(folder: &Path) -> io::Result<()> {
    match File::open(folder)?.sync_all() {
        // A file system that has no such call.
        Err(cause) if cause.kind() == ErrorKind::InvalidInput => Ok(()),
        synced => synced,
    }
}
