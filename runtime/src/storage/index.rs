//! The index of a checkpoint in several files, and the names that a model's folder uses.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::{Component, Path, PathBuf};

use fanfold_actors::storage::{Access, OpenFile, Route, file_error};
use fanfold_core::Result;
use serde::Deserialize;

use super::header::{LARGEST_HEADER_BYTES, other_format, read_bytes};
use super::tensor::tensor_error;

pub(super) const MODEL: &str = "model.safetensors";
pub(super) const EXTENSION: &str = ".safetensors";
/// Follows the name that the checkpoint would have as one file.
pub(super) const INDEX_SUFFIX: &str = ".index.json";

#[derive(Deserialize, PartialEq)]
pub(super) struct Index {
    /// The file of each tensor, relative to the index's folder.
    pub weight_map: BTreeMap<String, PathBuf>,
}

impl Index {
    /// This blocks.
    pub fn read(path: &Path) -> Result<Self> {
        Self::try_read(path)?
    }

    /// The outer error is that the file cannot be read, and the inner one that it is no index.
    pub fn try_read(path: &Path) -> Result<Result<Self>> {
        let file =
            OpenFile::open(path, Access { read: true, route: Some(Route::Plain), ..Access::default() })?;
        let len = file.len_bytes()?;
        if len > LARGEST_HEADER_BYTES {
            let problem = format!("an index of {len} bytes is over the limit of {LARGEST_HEADER_BYTES}");
            return Ok(Err(file.error(problem)));
        }
        Ok(Self::parse(&file, &read_bytes(&file, 0, len)?))
    }

    fn parse(file: &OpenFile, text: &[u8]) -> Result<Self> {
        let index: Self = serde_json::from_slice(text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text))
            .map_err(|cause| match other_format(text) {
                Some(what) => file.error(what),
                None => file.error(format_args!("it is not a safetensors index: {cause}")),
            })?;
        // Only the names are judged: in Hugging Face's cache every file is a link to another folder.
        let leaves = |name: &Path| {
            name.components().any(|part| !matches!(part, Component::Normal(_) | Component::CurDir))
        };
        match index.weight_map.iter().find(|(_, name)| leaves(name)) {
            Some((tensor, name)) => Err(tensor_error(
                file.path(),
                tensor,
                format_args!("is said to be in {name:?}, outside the index's folder"),
            )),
            None => Ok(index),
        }
    }

    pub fn encode(weight_map: BTreeMap<&str, &str>, total_size: u64) -> Vec<u8> {
        format!(
            "{:#}\n",
            serde_json::json!({ "metadata": { "total_size": total_size }, "weight_map": weight_map })
        )
        .into()
    }
}

pub(super) fn is_index(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json"))
}

/// The file or index that stands for `folder`. As in `transformers`, a single file comes first.
pub(super) fn find_in(folder: &Path) -> Result<PathBuf> {
    for name in [MODEL.to_owned(), format!("{MODEL}{INDEX_SUFFIX}")] {
        if !folder.join(&name).symlink_metadata().is_err_and(|cause| cause.kind() == ErrorKind::NotFound) {
            return Ok(folder.join(name));
        }
    }
    // One of several numbered files is never a checkpoint by itself.
    let stands_alone = |name: &String| {
        let name = name.to_ascii_lowercase();
        let is_numbered = name.contains("-of-0");
        !name.starts_with('.') && !is_numbered && name.trim_end_matches(INDEX_SUFFIX).ends_with(EXTENSION)
    };
    let mut names = names_in(folder).map_err(|cause| file_error(folder, cause))?;
    names.retain(stands_alone);
    names.sort_unstable();
    match &names[..] {
        [name] => Ok(folder.join(name)),
        [] => Err(file_error(folder, format_args!("it holds neither {MODEL} nor {MODEL}{INDEX_SUFFIX}"))),
        names => {
            Err(file_error(folder, format_args!("it holds several checkpoints, so name one of {names:?}")))
        }
    }
}

pub(super) fn names_in(folder: &Path) -> std::io::Result<Vec<String>> {
    let name = |entry: std::fs::DirEntry| entry.file_name().to_string_lossy().into_owned();
    std::fs::read_dir(folder)?.map(|entry| entry.map(name)).collect()
}
