//! Puts a new checkpoint in place of the old one in a single step.
//!
//! Files are written as hidden drafts and synced. One rename then makes the checkpoint: of its only
//! file, or of its index, which names files that no earlier save had. Whatever a save that failed or was
//! killed left behind is known by its name, and swept away under a lock.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use fanfold_actors::storage::{blocking, file_error};
use fanfold_core::Result;
use rustix::fs::{FallocateFlags, FlockOperation};
use rustix::io::Errno;

use super::index::{EXTENSION, INDEX_SUFFIX, Index, MODEL, is_index, names_in};
use super::layout::FileLayout;

/// Long enough for a save that was dropped or killed to let go.
const LOCK_PATIENCE: Duration = Duration::from_secs(10);
const ID_DIGITS: usize = 16;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Form {
    File,
    Index,
    /// One file or an index, whichever is needed, in place of either.
    Folder,
}

/// Where a save goes, and the names of its files.
#[derive(Clone)]
pub(super) struct Target {
    pub path: PathBuf,
    pub form: Form,
    folder: PathBuf,
    /// What it is, or would be, called as one file.
    name: String,
    id: u64,
}

impl Target {
    /// This blocks.
    pub fn new(path: &Path, id: u64) -> Result<Self> {
        let target = |form, folder: &Path, name: &str| {
            let folder = if folder.as_os_str().is_empty() { ".".into() } else { folder.into() };
            Ok(Self { path: path.into(), form, folder, name: name.into(), id })
        };
        if path.is_dir() || path.as_os_str().as_encoded_bytes().ends_with(b"/") {
            return target(Form::Folder, path, MODEL);
        }
        let (Some(folder), Some(name)) = (path.parent(), path.file_name().and_then(|name| name.to_str()))
        else {
            return Err(file_error(path, "it names no file, or is not UTF-8"));
        };
        if fs::metadata(path).is_ok_and(|old| !old.is_file()) {
            return Err(file_error(path, "it is not a regular file"));
        }
        match name.strip_suffix(INDEX_SUFFIX).filter(|name| name.ends_with(EXTENSION)) {
            Some(name) => target(Form::Index, folder, name),
            None if is_index(path) => {
                Err(file_error(path, format!("an index's name must end in {EXTENSION}{INDEX_SUFFIX}")))
            }
            None => target(Form::File, folder, name),
        }
    }

    /// Where file `number` is written. The index comes after the last.
    pub fn draft(&self, number: usize) -> PathBuf {
        self.folder.join(format!(".{}.{:0ID_DIGITS$x}-{number}.draft", self.name, self.id))
    }

    fn shard(&self, number: usize, count: usize) -> String {
        let stem = self.name.strip_suffix(EXTENSION).unwrap_or(&self.name);
        format!("{stem}-{:0ID_DIGITS$x}-{:05}-of-{count:05}{EXTENSION}", self.id, number + 1)
    }

    fn is_draft(&self, name: &str) -> bool {
        numbers_in(name, &format!(".{}.", self.name), ".draft").is_some_and(is_number)
    }

    fn is_shard(&self, name: &str) -> bool {
        let numbers = self
            .name
            .strip_suffix(EXTENSION)
            .and_then(|stem| numbers_in(name, &format!("{stem}-"), EXTENSION));
        numbers
            .and_then(|numbers| numbers.split_once("-of-"))
            .is_some_and(|(one, all)| is_number(one) && is_number(all))
    }

    fn single(&self) -> PathBuf {
        self.folder.join(&self.name)
    }

    fn index(&self) -> PathBuf {
        self.folder.join(format!("{}{INDEX_SUFFIX}", self.name))
    }

    fn lock(&self) -> PathBuf {
        self.folder.join(format!(".{}.lock", self.name))
    }

    fn failed(&self, cause: io::Error) -> crate::Error {
        file_error(&self.path, format_args!("could not be saved: {cause}"))
    }
}

/// What follows the save's id in `name`, if it has one between `prefix` and `suffix`.
fn numbers_in<'n>(name: &'n str, prefix: &str, suffix: &str) -> Option<&'n str> {
    let (id, numbers) = name.strip_prefix(prefix)?.strip_suffix(suffix)?.split_once('-')?;
    (id.len() == ID_DIGITS && id.bytes().all(|digit| digit.is_ascii_hexdigit())).then_some(numbers)
}

fn is_number(text: &str) -> bool {
    text.parse::<usize>().is_ok()
}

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
            if target.form == Form::Folder {
                make_folder(&target.folder)?;
            }
            let mut locked = Locked { target: target.clone(), _lock: lock(&target.lock())?, shards: None };
            locked.sweep()?;
            for (number, layout) in files.iter().enumerate() {
                let file = locked.create(number)?;
                match rustix::fs::fallocate(&file, FallocateFlags::empty(), 0, layout.len) {
                    Err(Errno::OPNOTSUPP | Errno::NOSYS) => file.set_len(layout.len)?,
                    reserved => reserved?,
                }
                file.write_all_at(&layout.header, 0)?;
                file.sync_all()?;
            }
            locked.shards =
                (target.form == Form::Index || files.len() > 1).then(|| name_shards(target, files));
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
    fn create(&self, number: usize) -> io::Result<File> {
        let old = fs::metadata(self.target.single()).or_else(|_| fs::metadata(self.target.index()));
        let mode = old.map_or(0o666, |old| old.mode() & 0o666 | 0o600);
        File::options().write(true).create_new(true).mode(mode).open(self.target.draft(number))
    }

    fn commit(&self) -> io::Result<()> {
        let target = &self.target;
        let other_form = match &self.shards {
            None => {
                fs::rename(target.draft(0), target.single())?;
                target.index()
            }
            Some((names, index)) => {
                let mut file = self.create(names.len())?;
                file.write_all(index)?;
                file.sync_all()?;
                for (number, name) in names.iter().enumerate() {
                    fs::rename(target.draft(number), target.folder.join(name))?;
                }
                sync_folder(&target.folder)?;
                fs::rename(target.draft(names.len()), target.index())?;
                target.single()
            }
        };
        sync_folder(&target.folder)?;
        // Readers prefer the single file, so a folder changes form at either the rename or this.
        if target.form == Form::Folder && remove(&other_form)? {
            sync_folder(&target.folder)?;
        }
        Ok(())
    }

    /// Removes this checkpoint's drafts, and the files of ours that no index names.
    fn sweep(&self) -> io::Result<()> {
        let target = &self.target;
        let (shards, rest): (Vec<_>, Vec<_>) =
            names_in(&target.folder)?.into_iter().partition(|name| target.is_shard(name));
        for name in rest.iter().filter(|name| target.is_draft(name)) {
            let _ = remove(&target.folder.join(name));
        }
        if shards.is_empty() {
            return Ok(());
        }
        // Until the index is durable, a power cut could bring back the one before it.
        sync_folder(&target.folder)?;
        let mut named = BTreeSet::new();
        // An index that the user has copied or renamed keeps its files too.
        for path in
            rest.iter().filter(|name| name.contains(INDEX_SUFFIX)).map(|name| target.folder.join(name))
        {
            match Index::read(&path) {
                Ok(index) => named
                    .extend(index.weight_map.values().filter_map(|file| Some(file.file_name()?.to_owned()))),
                Err(_) if path == target.index() => return Ok(()),
                Err(_) => {}
            }
        }
        for name in shards.iter().filter(|name| !named.contains(std::ffi::OsStr::new(name))) {
            let _ = remove(&target.folder.join(name));
        }
        Ok(())
    }
}

impl Drop for Locked {
    fn drop(&mut self) {
        // What cannot be removed now is swept by the next save.
        let _ = self.sweep();
        let _ = remove(&self.target.lock());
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

/// Returns whether it was there.
fn remove(path: &Path) -> io::Result<bool> {
    match fs::remove_file(path) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(false),
        removed => removed.map(|()| true),
    }
}
