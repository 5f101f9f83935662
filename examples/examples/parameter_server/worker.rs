//! A worker: pull, compute, push. It knows of no other, and keeps nothing from one step to the next.

use anyhow::Result;
use fanfold::{Address, Builder};
use fanfold_examples::{Memory, crash};
use serde::{Deserialize, Serialize};

use crate::audit::{Receipt, digest};
use crate::client::Parameters;
use crate::model;
use crate::protocol::Step;

#[derive(Serialize, Deserialize)]
pub struct Orders {
    pub service: Address,
    pub worker: u32,
    pub steps: u32,
    /// The step in whose push it is killed.
    pub killed_in: Option<u32>,
}

/// Prints a receipt for each step that the service acknowledges.
pub async fn run(Orders { service, worker, steps, killed_in }: Orders, memory: impl Memory) -> Result<()> {
    let place = memory.describe();
    let parameters = Parameters::connect(Builder::default(), &service, memory).await?;
    for number in 0..steps {
        let step = Step { worker, number };
        let (pulled, weights) = parameters.pull().await?;
        let gradient = model::gradient(&weights, step);
        if killed_in == Some(number) {
            let _staged = parameters.stage(0, step, &gradient).await?;
            crash();
        }
        let made = parameters.push(step, &gradient).await?;
        let receipt = Receipt { step, place: place.clone(), pulled, digest: digest(&weights), made };
        println!("{}", serde_json::to_string(&receipt)?);
    }
    Ok(())
}
