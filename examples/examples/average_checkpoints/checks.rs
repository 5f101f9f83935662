//! What is checked before any tensor is read.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use fanfold::storage::{Checkpoint, Tensor};

/// The type and shape of each tensor, by name.
pub fn listing(checkpoint: &Checkpoint) -> BTreeMap<String, String> {
    let describe =
        |tensor: &Tensor| (tensor.name().into(), format!("{} {:?}", tensor.dtype(), tensor.shape()));
    checkpoint.tensors().map(describe).collect()
}

/// Fails on the first tensor whose name, type or shape is not as in the first checkpoint.
pub fn check_listing(checkpoint: &Checkpoint, first: &BTreeMap<String, String>) -> Result<()> {
    let (own, path) = (listing(checkpoint), checkpoint.path().display());
    for name in first.keys().chain(own.keys()) {
        let [here, there] = [&own, first].map(|listing| listing.get(name).map_or("absent", String::as_str));
        ensure!(here == there, "tensor {name:?} is {here} in {path}, but {there} in the first checkpoint");
    }
    Ok(())
}

/// Fails if saving to `output` would fail, or destroy an input.
pub fn check_output(output: &Path, inputs: &[PathBuf]) -> Result<()> {
    ensure!(!output.as_os_str().as_encoded_bytes().ends_with(b"/"), "it names a folder");
    if let Ok(existing) = fs::metadata(output) {
        ensure!(existing.is_file(), "it is not a regular file");
        let is_output = |file: fs::Metadata| (file.dev(), file.ino()) == (existing.dev(), existing.ino());
        if let Some(input) = inputs.iter().find(|input| fs::metadata(input).is_ok_and(is_output)) {
            bail!("it is the input {}: choose another output", input.display());
        }
    }
    Ok(tempfile::NamedTempFile::new_in(output.parent().context("it names no file")?).map(drop)?)
}
