//! What a save's path stands for, and the names of all the files that a save makes.

use std::path::{Path, PathBuf};
use std::{fs, io};

use fanfold_actors::storage::file_error;
use fanfold_core::Result;

use super::index::{EXTENSION, INDEX_SUFFIX, MODEL, is_index};

const ID_DIGITS: usize = 16;
/// What Hugging Face's tools have long split models at.
const DEFAULT_FILE_BYTES: u64 = 5_000_000_000;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Form {
    File,
    Index,
    /// One file or an index, whichever it has already, or else whichever is needed.
    Folder,
}

/// Where a save goes, and the names of its files.
#[derive(Clone)]
pub(super) struct Target {
    pub path: PathBuf,
    form: Form,
    pub folder: PathBuf,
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

    /// The most data that a file may hold. This blocks.
    pub fn file_limit(&self, asked: Option<u64>) -> Result<u64> {
        match (self.form, asked) {
            (Form::File, Some(_)) => Err(file_error(
                &self.path,
                "`file_bytes` needs a folder or an index: end a new folder's name with /",
            )),
            (Form::File, None) => Ok(u64::MAX),
            (Form::Folder, None) if exists(&self.single()) => Ok(u64::MAX),
            (_, asked) => Ok(asked.unwrap_or(DEFAULT_FILE_BYTES)),
        }
    }

    /// Whether `count` files get an index. A folder keeps its form, since readers differ on which of two
    /// checkpoints there they take, and the old one may be someone else's to remove. This blocks.
    pub fn has_index(&self, count: usize) -> io::Result<bool> {
        match self.form {
            Form::File => Ok(false),
            Form::Index => Ok(true),
            Form::Folder if !exists(&self.single()) => Ok(count > 1 || exists(&self.index())),
            Form::Folder if count == 1 => Ok(false),
            Form::Folder => Err(io::Error::other(format!(
                "its {MODEL} would hide the index of {count} files: move that away, or raise `file_bytes`"
            ))),
        }
    }

    /// Lists the files that are this save's to remove unless an index names them.
    pub fn list(&self) -> PathBuf {
        self.folder.join(format!(".{}.{:0ID_DIGITS$x}-0.list", self.name, self.id))
    }

    pub fn is_list(&self, name: &str) -> bool {
        numbers_in(name, &format!(".{}.", self.name), ".list") == Some("0")
    }

    /// Where file `number` is written. The index comes after the last.
    pub fn draft(&self, number: usize) -> PathBuf {
        self.folder.join(format!(".{}.{:0ID_DIGITS$x}-{number}.draft", self.name, self.id))
    }

    pub fn shard(&self, number: usize, count: usize) -> String {
        let stem = self.name.strip_suffix(EXTENSION).unwrap_or(&self.name);
        format!("{stem}-{:0ID_DIGITS$x}-{:05}-of-{count:05}{EXTENSION}", self.id, number + 1)
    }

    pub fn is_draft(&self, name: &str) -> bool {
        numbers_in(name, &format!(".{}.", self.name), ".draft").is_some_and(is_number)
    }

    pub fn is_shard(&self, name: &str) -> bool {
        let numbers = self
            .name
            .strip_suffix(EXTENSION)
            .and_then(|stem| numbers_in(name, &format!("{stem}-"), EXTENSION));
        numbers
            .and_then(|numbers| numbers.split_once("-of-"))
            .is_some_and(|(one, all)| is_number(one) && is_number(all))
    }

    pub fn single(&self) -> PathBuf {
        self.folder.join(&self.name)
    }

    pub fn index(&self) -> PathBuf {
        self.folder.join(format!("{}{INDEX_SUFFIX}", self.name))
    }

    pub fn lock(&self) -> PathBuf {
        self.folder.join(format!(".{}.fanfold-lock", self.name))
    }

    pub fn failed(&self, cause: io::Error) -> crate::Error {
        file_error(&self.path, format_args!("could not be saved: {cause}"))
    }
}

/// What follows the save's id in `name`, if it has one between `prefix` and `suffix`.
fn numbers_in<'n>(name: &'n str, prefix: &str, suffix: &str) -> Option<&'n str> {
    let (id, numbers) = name.strip_prefix(prefix)?.strip_suffix(suffix)?.split_once('-')?;
    (id.len() == ID_DIGITS && id.bytes().all(|digit| digit.is_ascii_hexdigit())).then_some(numbers)
}

fn exists(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

fn is_number(text: &str) -> bool {
    text.parse::<usize>().is_ok()
}
