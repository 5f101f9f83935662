//! A sharded parameter server, whose workers come and go while they train a network.
//!
//!     cargo run --release -p fanfold-examples --example parameter_server
//!
//! It starts three shards and three workers, loses one worker in the middle of a push, and starts another.
//! Then it replays the acknowledged steps in one process, and checks that this gives the same bits.

mod audit;
mod client;
mod model;
mod protocol;
mod shard;
mod supervisor;
mod worker;

use anyhow::Result;
use fanfold_examples::{Host, gpu_for};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
enum Role {
    Shard { rank: usize, shards: usize, rendezvous: String },
    Worker(worker::Orders),
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    match fanfold_examples::role()? {
        None => supervisor::run().await,
        Some(Role::Shard { rank, shards, rendezvous }) => shard::run(rank, shards, &rendezvous).await,
        Some(Role::Worker(orders)) => match gpu_for(orders.worker as usize)? {
            Some(gpu) => worker::run(orders, gpu).await,
            None => worker::run(orders, Host).await,
        },
    }
}
