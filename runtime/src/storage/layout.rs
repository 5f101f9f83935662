//! Turns what the ranks hold into the files of a checkpoint. Every rank works out the same.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::Path;

use fanfold_actors::storage::{Runs, file_error};
use fanfold_core::Result;
use serde::{Deserialize, Serialize};

use super::Tensor;
use super::header::{Header, LARGEST_HEADER_BYTES, Metadata};
use super::slabs::Claim;
use super::tensor::tensor_error;

/// What one rank brings to a save.
#[derive(Serialize, Deserialize)]
pub(super) struct Holding {
    /// For each of its places, the tensor and the bytes of that.
    pub shards: Vec<(Tensor, Runs)>,
    pub metadata: Metadata,
}

/// A tensor, and claims that cover it exactly, in rank order.
pub(super) type Covered = (Tensor, Vec<Claim>);

/// One file of a checkpoint.
pub(super) struct FileLayout {
    pub header: Vec<u8>,
    /// Their claims count from the start of the file.
    pub tensors: Vec<Covered>,
    pub len: u64,
}

/// Lays the tensors out in files of at most `file_bytes` of data, or else of one tensor.
pub(super) fn lay_out(path: &Path, holdings: Vec<Holding>, file_bytes: u64) -> Result<Vec<FileLayout>> {
    let (mut by_name, mut metadata) = (BTreeMap::<String, Covered>::new(), Metadata::new());
    for (rank, holding) in holdings.into_iter().enumerate() {
        for (key, value) in holding.metadata {
            metadata.entry(key).or_insert(value);
        }
        for (place, (tensor, runs)) in holding.shards.into_iter().enumerate() {
            let (first, claims) =
                by_name.entry(tensor.name().into()).or_insert_with(|| (tensor.clone(), Vec::new()));
            if *first != tensor {
                let [before, now] = [&*first, &tensor].map(|it| format!("{} {:?}", it.dtype(), it.shape()));
                let problem = format!("is {before} on rank {}, but {now} on rank {rank}", claims[0].rank);
                return Err(tensor_error(path, tensor.name(), problem));
            }
            claims.push(Claim { rank, place, runs });
        }
    }

    let (mut groups, mut filled) = (vec![Vec::new()], 0u64);
    for (turn, (name, (tensor, claims))) in by_name.into_iter().enumerate() {
        let claims = cover(&tensor, claims, turn).map_err(|problem| tensor_error(path, &name, problem))?;
        let len = tensor.len_bytes() as u64;
        if filled > 0 && filled + len > file_bytes {
            groups.push(Vec::new());
            filled = 0;
        }
        filled += len;
        groups.last_mut().expect("there is a first").push((tensor, claims));
    }
    groups.into_iter().map(|tensors| lay_out_file(path, tensors, &metadata)).collect()
}

fn lay_out_file(path: &Path, mut tensors: Vec<Covered>, metadata: &Metadata) -> Result<FileLayout> {
    // The widest types first, so that every tensor is aligned for a reader that maps the file.
    tensors.sort_by_key(|(tensor, _)| Reverse(tensor.dtype().bitsize()));
    let header = Header::encode(metadata, tensors.iter().map(|(tensor, _)| tensor));
    let mut len = header.len() as u64;
    if len > LARGEST_HEADER_BYTES {
        return Err(file_error(
            path,
            format!("its header of {len} bytes is over the limit of {LARGEST_HEADER_BYTES}"),
        ));
    }
    for (tensor, claims) in &mut tensors {
        claims.iter_mut().for_each(|claim| claim.runs = claim.runs.shifted(len));
        len += tensor.len_bytes() as u64;
    }
    Ok(FileLayout { header, tensors, len })
}

/// Keeps one of each set of replicas, taking turns among their ranks, and checks what is left.
fn cover(tensor: &Tensor, mut claims: Vec<Claim>, turn: usize) -> Result<Vec<Claim>, String> {
    claims.retain(|claim| claim.runs.len_bytes() > 0);
    claims.sort_by_key(|claim| claim.runs);
    if let Some([one, _]) =
        claims.windows(2).find(|two| (two[0].rank, two[0].runs) == (two[1].rank, two[1].runs))
    {
        return Err(format!("is given twice by rank {}", one.rank));
    }
    let replicas = claims.chunk_by(|one, other| one.runs == other.runs);
    let mut claims: Vec<_> = replicas.map(|replicas| replicas[turn % replicas.len()]).collect();

    if let Some([one, next]) = claims.windows(2).find(|two| !two[0].runs.is_beside(&two[1].runs)) {
        let ranks = format!("rank {} and rank {}", one.rank, next.rank);
        return Err(format!("has shards on {ranks} that overlap, leave a gap or cut different dimensions"));
    }
    let given: usize = claims.iter().map(|claim| claim.runs.len_bytes()).sum();
    if given != tensor.len_bytes() {
        return Err(format!("has {} bytes, but its shards hold only {given}", tensor.len_bytes()));
    }
    claims.sort_by_key(|claim| claim.rank);
    Ok(claims)
}
