//! A safetensors file in memory. Tensors are edited where they lie, so the header is saved unchanged.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use safetensors::tensor::TensorInfo;
use safetensors::{Dtype, SafeTensors};
use tempfile::NamedTempFile;

pub struct Checkpoint {
    path: PathBuf,
    bytes: Vec<u8>,
    data_start: usize,
    /// Sorted by name, the one order that files from different writers have in common.
    tensors: BTreeMap<String, TensorInfo>,
}

impl Checkpoint {
    pub fn load(path: &Path) -> Result<Self> {
        ensure!(fs::metadata(path)?.is_file(), "it is not a regular file");
        let bytes = fs::read(path)?;
        let (header_len, header) = SafeTensors::read_metadata(&bytes)
            .map_err(|cause| anyhow::anyhow!("it is truncated, or not a safetensors file ({cause})"))?;
        let tensors = header.tensors().into_iter().map(|(name, info)| (name, info.clone())).collect();
        Ok(Self { path: path.into(), bytes, data_start: size_of::<u64>() + header_len, tensors })
    }

    /// Visits the tensors in order of name.
    pub fn tensors_mut(&mut self) -> impl Iterator<Item = (&str, Dtype, &mut [u8])> {
        let mut by_offset: Vec<_> = self.tensors.iter().collect();
        by_offset.sort_by_key(|(_, info)| info.data_offsets);
        // `read_metadata` has checked that the tensors cover the data exactly.
        let mut rest = &mut self.bytes[self.data_start..];
        let mut by_name = BTreeMap::new();
        for (name, TensorInfo { dtype, data_offsets: (start, end), .. }) in by_offset {
            let own;
            (own, rest) = rest.split_at_mut(end - start);
            by_name.insert(name.as_str(), (*dtype, own));
        }
        by_name.into_iter().map(|(name, (dtype, bytes))| (name, dtype, bytes))
    }

    /// The type and shape of each tensor, by name.
    pub fn listing(&self) -> BTreeMap<String, String> {
        let describe = |info: &TensorInfo| format!("{} {:?}", info.dtype, info.shape);
        self.tensors.iter().map(|(name, info)| (name.clone(), describe(info))).collect()
    }

    /// Fails on the first tensor whose name, type or shape is not as in the first checkpoint.
    pub fn check_listing(&self, first: &BTreeMap<String, String>) -> Result<()> {
        let (own, path) = (self.listing(), self.path.display());
        for name in first.keys().chain(own.keys()) {
            let [here, there] =
                [&own, first].map(|listing| listing.get(name).map_or("absent", String::as_str));
            ensure!(
                here == there,
                "tensor {name:?} is {here} in {path}, but {there} in the first checkpoint"
            );
        }
        Ok(())
    }

    /// Replaces `path` in one step, so that a failure or crash leaves what was there.
    pub fn save(&self, path: &Path) -> Result<()> {
        let save = || -> Result<()> {
            let mut draft = draft_beside(path)?;
            draft.write_all(&self.bytes)?;
            draft.as_file().sync_all()?;
            draft.persist(path).map_err(|failure| failure.error)?;
            Ok(())
        };
        save().with_context(|| format!("cannot write {}", path.display()))
    }
}

/// Fails, before any work is done, if saving to `output` would fail or destroy an input.
pub fn check_output(output: &Path, inputs: &[PathBuf]) -> Result<()> {
    ensure!(!output.as_os_str().as_encoded_bytes().ends_with(b"/"), "it names a folder");
    if let Ok(existing) = fs::metadata(output) {
        ensure!(existing.is_file(), "it is not a regular file");
        let is_output = |file: fs::Metadata| (file.dev(), file.ino()) == (existing.dev(), existing.ino());
        if let Some(input) = inputs.iter().find(|input| fs::metadata(input).is_ok_and(is_output)) {
            bail!("it is the input {}: choose another output", input.display());
        }
    }
    draft_beside(output).map(drop)
}

fn draft_beside(path: &Path) -> Result<NamedTempFile> {
    let folder = path.parent().context("it names no file")?;
    // The umask narrows these permissions, as for any new file.
    Ok(tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(folder)?)
}
