//! The header of a safetensors file: its length in eight bytes, and then JSON.
//!
//! The `safetensors` crate parses only a file that is wholly in memory, and its errors name no tensor.

use std::collections::BTreeMap;
use std::os::unix::fs::FileExt;

use fanfold_actors::storage::OpenFile;
use fanfold_core::Result;
use safetensors::tensor::TensorInfo;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::Tensor;
use super::tensor::tensor_error;

/// The limit of the format's own library. It also holds for an index.
pub(super) const LARGEST_HEADER_BYTES: u64 = 100_000_000;
pub(super) const METADATA_KEY: &str = "__metadata__";
const LENGTH_BYTES: usize = size_of::<u64>();
/// Data that starts on a block can go straight between the disk and a buffer.
const DATA_ALIGNMENT: usize = 4096;

pub(super) type Metadata = BTreeMap<String, String>;

pub(super) struct Header {
    pub metadata: Metadata,
    /// With their offsets in the file, in that order.
    pub tensors: Vec<(Tensor, u64)>,
}

impl Header {
    /// Reads it, and checks that its tensors cover the rest of the file exactly. This blocks.
    pub fn read(file: &OpenFile) -> Result<Self> {
        let file_len = file.len_bytes()?;
        let start = read_bytes(file, 0, file_len.min(64))?;
        let Some(&length) = start.first_chunk() else {
            return Err(
                file.error(format_args!("it is truncated: {file_len} bytes hold no safetensors header"))
            );
        };
        let len = u64::from_le_bytes(length);
        if len > LARGEST_HEADER_BYTES {
            return Err(file.error(other_format(&start).map_or_else(
                || format!("it is not a safetensors file, or its header of {len} bytes is over the limit of {LARGEST_HEADER_BYTES}"),
                Into::into,
            )));
        }
        let data_start = LENGTH_BYTES as u64 + len;
        if data_start > file_len {
            return Err(file.error(format_args!(
                "it is truncated: it has {file_len} bytes, and its header alone {data_start}"
            )));
        }
        let mut entries: Map<String, Value> =
            serde_json::from_slice(&read_bytes(file, LENGTH_BYTES as u64, len)?).map_err(|cause| {
                file.error(format_args!("it is not a safetensors file: in its header, {cause}"))
            })?;
        let metadata = Option::<Metadata>::deserialize(entries.remove(METADATA_KEY).unwrap_or_default())
            .map_err(|cause| file.error(format_args!("its metadata is not all text: {cause}")))?;

        let describe = |(name, entry): (String, Value)| {
            let described =
                TensorInfo::deserialize(entry).map_err(|cause| format!("is described wrongly: {cause}"));
            described
                .and_then(|info| Ok((Tensor::new(name.clone(), info.dtype, info.shape)?, info.data_offsets)))
                .map_err(|problem| tensor_error(file.path(), &name, problem))
        };
        let mut tensors = entries.into_iter().map(describe).collect::<Result<Vec<_>>>()?;
        tensors.sort_by_key(|&(_, offsets)| offsets);
        check_cover(file, &tensors, file_len - data_start)?;
        let tensors = tensors.into_iter().map(|(tensor, (start, _))| (tensor, data_start + start as u64));
        Ok(Self { metadata: metadata.unwrap_or_default(), tensors: tensors.collect() })
    }

    /// The header of a file that holds `tensors` end to end.
    pub fn encode<'t>(metadata: &Metadata, tensors: impl Iterator<Item = &'t Tensor>) -> Vec<u8> {
        #[derive(Serialize)]
        struct Entries<'t> {
            #[serde(rename = "__metadata__", skip_serializing_if = "Metadata::is_empty")]
            metadata: Metadata,
            #[serde(flatten)]
            tensors: BTreeMap<&'t str, TensorInfo>,
        }
        let mut end = 0;
        let entry = |tensor: &'t Tensor| {
            let data_offsets = (end, end + tensor.len_bytes());
            end = data_offsets.1;
            (tensor.name(), TensorInfo { dtype: tensor.dtype(), shape: tensor.shape().into(), data_offsets })
        };
        let entries = Entries { metadata: metadata.clone(), tensors: tensors.map(entry).collect() };
        let mut text = serde_json::to_vec(&entries).expect("every key is text");
        text.resize((LENGTH_BYTES + text.len()).next_multiple_of(DATA_ALIGNMENT) - LENGTH_BYTES, b' ');
        [&(text.len() as u64).to_le_bytes(), &text[..]].concat()
    }
}

fn check_cover(file: &OpenFile, tensors: &[(Tensor, (usize, usize))], data_len: u64) -> Result<()> {
    let mut covered = 0;
    for &(ref tensor, (start, end)) in tensors {
        let problem = if end.checked_sub(start) != Some(tensor.len_bytes()) {
            let (dtype, shape, len) = (tensor.dtype(), tensor.shape(), tensor.len_bytes());
            format!("is {dtype} {shape:?}, which takes {len} bytes, but is given the bytes {start}..{end}")
        } else if start != covered {
            format!("starts at byte {start} of the data, but the tensors before it end at {covered}")
        } else if end as u64 > data_len {
            format!("is cut short: the file is truncated, with {data_len} bytes of data where it needs {end}")
        } else {
            covered = end;
            continue;
        };
        return Err(tensor_error(file.path(), tensor.name(), problem));
    }
    match data_len - covered as u64 {
        0 => Ok(()),
        extra => Err(file.error(format_args!("it has {extra} bytes after its last tensor"))),
    }
}

/// Names what people often have in place of the file that they meant.
pub(super) fn other_format(start: &[u8]) -> Option<&'static str> {
    let formats: [(&[u8], _); 4] = [
        (b"version https://git-lfs", "it is a Git LFS pointer, not the file itself: run `git lfs pull`"),
        (b"PK\x03\x04", "it is a zip archive, as `torch.save` writes, not a safetensors file"),
        (b"GGUF", "it is a GGUF file, not a safetensors file"),
        (b"<!DOCTYPE", "it is a web page, not a safetensors file: download it again"),
    ];
    formats.into_iter().find(|(magic, _)| start.starts_with(magic)).map(|(_, what)| what)
}

pub(super) fn read_bytes(file: &OpenFile, offset: u64, len: u64) -> Result<Vec<u8>> {
    let mut bytes = vec![0; len as usize];
    file.plain().read_exact_at(&mut bytes, offset).map(|()| bytes).map_err(|cause| file.error(cause))
}
