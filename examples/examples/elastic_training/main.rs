//! Data-parallel training that loses its rank 0, goes on without it, and takes in a replacement.
//!
//!     cargo run --example elastic_training
//!
//! It starts its own processes, since a launcher would end the whole job when one of them dies.

mod model;
mod supervisor;

use std::process;
use std::time::Duration;

use anyhow::{Result, ensure};
use fanfold::{Communicator, Error, ReduceOp};
use serde::{Deserialize, Serialize};

use self::model::Model;

const WORLD: usize = 4;
const STEPS: u64 = 600;
/// The step in which the first rank 0 crashes.
const CRASH: u64 = 50;
/// How many steps pass between looks for a replacement.
const EPOCH: u64 = 100;
/// How long training pauses for one.
const PATIENCE: Duration = Duration::from_secs(20);

#[derive(PartialEq, Serialize, Deserialize)]
enum Role {
    Rank(usize),
    Newcomer,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let Some(role) = fanfold_examples::role()? else { return supervisor::run() };
    let builder = match role {
        Role::Rank(rank) => Communicator::builder().rank(rank).world_size(WORLD),
        Role::Newcomer => Communicator::builder().newcomer(),
    };
    let mut comm = builder.connect().await?;
    let mut model = Model::new();
    loop {
        comm = match train(&comm, &mut model, role == Role::Rank(0)).await {
            Ok(Some(grown)) => grown,
            Ok(None) => return finish(&comm, &model).await,
            Err(cause) => {
                let survivors = comm.shrink().await?;
                let dropped = survivors.dropped_ranks();
                say(&survivors, &model, &format!("going on without {dropped:?}, after: {cause}"));
                survivors
            }
        };
    }
}

/// Trains to the end, or until the world has grown.
async fn train(comm: &Communicator, model: &mut Model, crashes: bool) -> Result<Option<Communicator>, Error> {
    // A newcomer has no weights, and after a failure some ranks may be a step ahead of the others.
    (model.step, model.weights) = comm.broadcast_value(Some(&(model.step, model.weights.clone())), 0).await?;
    say(comm, model, &format!("loss {:.3}", model.evaluate().loss));

    while model.step < STEPS {
        if crashes && model.step == CRASH {
            process::exit(1);
        }
        let mut gradient = model.gradient(comm.rank(), comm.world_size());
        comm.all_reduce(&mut gradient).op(ReduceOp::Avg).await?;
        model.descend(&gradient);

        if comm.world_size() < WORLD && model.step.is_multiple_of(EPOCH) {
            match comm.with_timeout(PATIENCE).grow(WORLD - comm.world_size()).await {
                Err(cause @ Error::Join { .. }) => say(comm, model, &cause.to_string()),
                outcome => return outcome.map(Some),
            }
        }
    }
    Ok(None)
}

async fn finish(comm: &Communicator, model: &Model) -> Result<()> {
    let all = comm.all_gather_value(&model.weights).await?;
    ensure!(all.iter().all(|weights| *weights == model.weights), "the ranks' weights differ");
    let model::Score { loss, accuracy } = model.evaluate();
    ensure!(accuracy > 0.95, "the accuracy is only {accuracy}");
    say(comm, model, &format!("loss {loss:.3}, accuracy {accuracy:.3}, the same weights on every rank"));
    Ok(comm.close().await?)
}

fn say(comm: &Communicator, model: &Model, what: &str) {
    if comm.rank() == 0 {
        println!("step {}, {} ranks: {what}", model.step, comm.world_size());
    }
}
