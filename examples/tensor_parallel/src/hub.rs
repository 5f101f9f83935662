//! Finds a model's files, in a folder or on the Hugging Face hub.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use fanfold::Communicator;
use hf_hub::api::tokio::ApiBuilder;
use serde::Deserialize;

/// The other ranks wait this long for a download.
const DOWNLOAD: Duration = Duration::from_secs(24 * 60 * 60);

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

/// The folder that holds `model`. One rank on each host downloads, and the others find it cached.
pub async fn find(comm: &Communicator, model: &str) -> Result<PathBuf> {
    if Path::new(model).is_dir() {
        return Ok(model.into());
    }
    let fetch =
        async || fetch(model).await.with_context(|| format!("{model:?} is not a folder, so asked the hub"));
    if comm.local_rank() == 0 {
        fetch().await?;
    }
    comm.with_timeout(DOWNLOAD).barrier().await?;
    fetch().await
}

async fn fetch(model: &str) -> Result<PathBuf> {
    let repository = ApiBuilder::from_env().build()?.model(model.into());
    let mut folder = repository.get("config.json").await?;
    folder.pop();
    for name in ["tokenizer.json", "tokenizer_config.json"] {
        repository.get(name).await?;
    }
    if let Err(cause) = repository.get("model.safetensors").await {
        let index = repository.get("model.safetensors.index.json").await.or(Err(cause))?;
        let index: Index = serde_json::from_slice(&std::fs::read(index)?)?;
        for name in index.weight_map.values().collect::<BTreeSet<_>>() {
            repository.get(name).await?;
        }
    }
    Ok(folder)
}
