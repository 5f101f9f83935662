//! A prefill service hands paged KV caches to a decode service, which reads them through window tickets.
//!
//!     cargo run --release -p fanfold-examples --example kv_transfer
//!
//! The first decoder is killed halfway through a transfer. Its pages come back, and a second decoder is
//! served from them. All tokens and logits are checked against the same model in one process.

mod decode;
mod model;
mod pages;
mod prefill;
mod protocol;
mod supervisor;

use anyhow::Result;
use fanfold::Address;
use fanfold_examples::{Host, Memory, gpu_for};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
enum Role {
    Prefill,
    Decode {
        prefill: Address,
        /// How many pages it reads before it is killed.
        killed_after: Option<usize>,
    },
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let Some(role) = fanfold_examples::role()? else { return supervisor::run().await };
    match gpu_for(usize::from(matches!(role, Role::Decode { .. })))? {
        Some(gpu) => serve(role, gpu).await,
        None => serve(role, Host).await,
    }
}

async fn serve(role: Role, memory: impl Memory) -> Result<()> {
    match role {
        Role::Prefill => prefill::run(memory).await,
        Role::Decode { prefill, killed_after } => decode::run(&prefill, killed_after, memory).await,
    }
}
