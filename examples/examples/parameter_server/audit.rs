//! Checks what the workers saw against training in one process, with no shards.

use std::hash::{DefaultHasher, Hasher};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::model::{self, Adam};
use crate::protocol::{Step, Version};

/// A worker's record of a step that was acknowledged.
#[derive(Serialize, Deserialize)]
pub struct Receipt {
    pub step: Step,
    /// Where the worker kept its tensors.
    pub place: String,
    pub pulled: Version,
    /// Of the weights that it pulled.
    pub digest: u64,
    pub made: Version,
}

pub fn digest(weights: &[f32]) -> u64 {
    let mut hasher = DefaultHasher::new();
    hasher.write(bytemuck::cast_slice(weights));
    hasher.finish()
}

/// The weights after just these steps. It fails if any pull saw weights that no version had.
pub fn replay(mut receipts: Vec<Receipt>) -> Result<Vec<f32>> {
    receipts.sort_by_key(|receipt| receipt.made);
    let (mut weights, mut optimiser) = (model::initial_weights(), Adam::new(model::WEIGHTS));
    let mut versions = Vec::new();
    for Receipt { step, pulled, digest: seen, made, .. } in receipts {
        versions.push(weights.clone());
        ensure!(made == versions.len() as Version, "{step:?} made version {made}, not {}", versions.len());
        let base = versions.get(pulled as usize).with_context(|| format!("{step:?} pulled the future"))?;
        ensure!(digest(base) == seen, "{step:?} pulled weights that are not those of version {pulled}");
        optimiser.descend(&mut weights, &model::gradient(base, step));
    }
    Ok(weights)
}
