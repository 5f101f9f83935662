//! Starts the shards and the workers, replaces the worker that is killed, and checks the outcome.

use std::fs::{self, File};

use anyhow::{Result, ensure};
use fanfold::Address;
use fanfold_examples::{Host, Process, Scheduler};

use crate::audit::{self, Receipt, digest};
use crate::client::Parameters;
use crate::protocol::Step;
use crate::worker::Orders;
use crate::{Role, model};

const SHARDS: usize = 3;
const WORKERS: u32 = 3;
/// Of each worker.
const STEPS: u32 = 125;
/// The step in which worker 0 is killed.
const KILLED_IN: u32 = 25;
const LEAST_ACCURACY: f32 = 0.95;

pub async fn run() -> Result<()> {
    let (scheduler, folder) = (Scheduler::new()?, tempfile::tempdir()?);
    let rendezvous = format!("file://{}", folder.path().display());
    let shard = |rank| Role::Shard { rank, shards: SHARDS, rendezvous: rendezvous.clone() };
    let mut shards = (1..SHARDS).map(|rank| scheduler.start(&shard(rank))).collect::<Result<Vec<_>>>()?;
    let (first, service) = scheduler.start_and_listen(&shard(0))?;
    shards.push(first);
    let service: Address = service.parse()?;
    let parameters = Parameters::connect(scheduler.settings(), &service, Host).await?;
    let untrained = model::accuracy(&parameters.pull().await?.1);
    println!("{SHARDS} shards hold {} weights: accuracy {untrained:.3}", model::WEIGHTS);

    let log = |worker| folder.path().join(format!("worker-{worker}.jsonl"));
    let start = |worker| {
        let killed_in = (worker == 0).then_some(KILLED_IN);
        let orders = Orders { service: service.clone(), worker, steps: STEPS, killed_in };
        Process::start(scheduler.command(&Role::Worker(orders))?.stdout(File::create(log(worker))?))
    };
    let mut workers = (0..WORKERS).map(start).collect::<Result<Vec<_>>>()?;
    workers.remove(0).killed()?;
    println!("worker 0 was killed in the middle of a push, and worker {WORKERS} joins");
    workers.push(start(WORKERS)?);
    workers.into_iter().try_for_each(Process::finish)?;

    // This is what the shards see of a worker that dies while its commit waits its turn.
    let step = Step { worker: u32::MAX, number: 0 };
    let staged = parameters.stage(0, step, &[1.0; model::WEIGHTS]).await?;
    ensure!(parameters.commit(step).await?.is_none(), "a step that reached one shard was applied");
    drop(staged);
    println!("a step that reached only one shard was refused");

    let (version, weights) = parameters.pull().await?;
    parameters.stop().await?;
    shards.into_iter().try_for_each(Process::finish)?;

    let mut receipts = Vec::new();
    for worker in 0..=WORKERS {
        let lines = fs::read_to_string(log(worker))?;
        let own = lines.lines().map(serde_json::from_str).collect::<Result<Vec<Receipt>, _>>()?;
        println!("worker {worker}: {} steps from {}", own.len(), own[0].place);
        receipts.extend(own);
    }
    ensure!(version == receipts.len() as u64, "version {version} after {} steps", receipts.len());
    ensure!(digest(&audit::replay(receipts)?) == digest(&weights), "a replay gives other weights");
    println!("every pull and the final weights equal a replay of those steps, bit for bit");

    let accuracy = model::accuracy(&weights);
    ensure!(accuracy >= LEAST_ACCURACY, "the accuracy is only {accuracy}");
    println!("version {version}: accuracy {accuracy:.3}");
    Ok(())
}
