//! Finds out whether the ranks can be a team, and gives each what its route needs.

use std::sync::Arc;
use std::time::Duration;

use fanfold_actors::gpu::{DeviceLoan, DeviceRegion, GpuActor, SharedRegion};
use fanfold_core::{Error, Result};
use fanfold_gpu::kernel::{MAX_TEAM, Status, Team, WaitingBlocks};
use fanfold_gpu::{FreesPaused, process_id};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

use super::carrier::Carrier;
use super::data::Target;
use super::farewell::Farewell;
use super::health::Health;
use super::rank::Route;
use super::watch::{Holdings, Watcher};
use crate::Communicator;

/// Where a rank is.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Card {
    process: u128,
    gpu: usize,
    /// Absent for the per-thread stream.
    stream: Option<usize>,
    waiting_room: u32,
}

/// How to open a rank's workspace, from its own process and from others.
#[derive(Serialize, Deserialize)]
struct Offer {
    token: u64,
    shared: Option<SharedRegion>,
}

impl Card {
    fn shares_gpu_with(&self, other: &Self) -> bool {
        (self.process, self.gpu) == (other.process, other.gpu)
    }
}

/// Runs driver calls that may block away from the control thread.
pub(super) async fn blocking<T: Send + 'static>(
    calls: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(calls).await.map_err(|cause| Error::system("call a GPU's driver", cause))?
}

/// Gives every rank what each has to tell of its `outcome`, or else the first rank that failed, and why.
async fn agree<T, V: Serialize + DeserializeOwned>(
    comm: &Communicator,
    outcome: Result<(T, V)>,
) -> Result<Result<(T, Vec<V>), (usize, Error)>> {
    let (kept, told) = match outcome {
        Ok((kept, told)) => (Some(kept), Ok(told)),
        Err(error) => (None, Err(error)),
    };
    let all = comm.all_gather_value(&told).await?.into_iter().enumerate();
    let all: Result<Vec<V>, _> = all.map(|(rank, told)| told.map_err(|error| (rank, error))).collect();
    Ok(all.map(|all| (kept.expect("no rank failed, so this one did not"), all)))
}

/// Runs on the control thread. `timeout` is for the calls to come: starting a driver can take seconds.
pub(super) async fn connect(
    mut comm: Communicator,
    timeout: Duration,
    open: impl FnOnce() -> Result<Target> + Send + 'static,
) -> Result<(Target, Arc<Health>, Route, oneshot::Sender<Farewell>)> {
    let (rank, world) = (comm.rank(), comm.world_size());
    let blame = |(culprit, error): (usize, Error)| match culprit == rank {
        true => error,
        false => Error::Failed { rank: culprit, cause: error.to_string() },
    };
    let opened = blocking(|| {
        let target = open()?;
        let device = target.stream.device();
        let card = Card {
            process: process_id(),
            gpu: device.ordinal(),
            stream: (!target.stream.is_per_thread()).then(|| target.stream.handle()),
            waiting_room: WaitingBlocks::available(device),
        };
        Ok(((target, GpuActor::open(card.gpu)?, Status::new(device)?, FreesPaused::begin()), card))
    });
    let ((target, gpu, status, paused), cards) = agree(&comm, opened.await).await?.map_err(blame)?;
    refuse_shared_streams(&cards)?;

    let mut holdings = Holdings::default();
    let team = form_team(&comm, &gpu, &cards, &status, timeout, &mut holdings).await?;
    let patient = comm.clone();
    comm.timeout = timeout;
    let health = Arc::new(Health::new(comm, status, if team.is_ok() { world } else { 0 }));
    let (route, workspace) = match team {
        Ok((team, workspace)) => (Route::Team(team), Some(workspace)),
        Err(reason) => {
            tracing::info!(rank, reason, "calls on a stream go through pinned host memory");
            let (gpu, shared) = (gpu.clone(), health.clone());
            let started = blocking(move || Ok((Carrier::start(&gpu, shared, reason)?, ())));
            let ((carrier, memory), _) = agree(&patient, started.await).await?.map_err(blame)?;
            holdings = Holdings { memory, ..Holdings::default() };
            (Route::Carried(carrier), None)
        }
    };
    holdings.frees_paused = Some(paused);
    let (leave, farewell) = oneshot::channel();
    tokio::spawn(
        Watcher { health: health.clone(), device: gpu.device(), holdings, workspace, farewell }.run(),
    );
    Ok((target, health, route, leave))
}

/// The first rank's kernel would wait for that of the second, which is behind it.
fn refuse_shared_streams(cards: &[Card]) -> Result<()> {
    let mut seen = rustc_hash::FxHashMap::default();
    for (rank, card) in cards.iter().enumerate().filter(|(_, card)| card.stream.is_some()) {
        if let Some(first) = seen.insert((card.process, card.gpu, card.stream), rank) {
            let problem = format!("rank {first} and rank {rank} passed the same stream: give each its own");
            return Err(Error::Unsupported { problem });
        }
    }
    Ok(())
}

/// The team and the loan of this rank's workspace, or else the reason why no rank has one.
async fn form_team(
    comm: &Communicator,
    gpu: &GpuActor,
    cards: &[Card],
    status: &Status,
    timeout: Duration,
    holdings: &mut Holdings,
) -> Result<Result<(Team, DeviceLoan), String>> {
    let (rank, own, topology) = (comm.rank(), cards[comm.rank()], comm.node().planner().topology());
    if let Some(far) = (1..cards.len()).find(|&other| !topology.share_a_host(0, other)) {
        return Ok(Err(format!("rank 0 and rank {far} share no memory")));
    } else if cards.len() > MAX_TEAM {
        return Ok(Err(format!("there are more than {MAX_TEAM} ranks")));
    }
    let sharers = |card: &Card| cards.iter().filter(|other| other.shares_gpu_with(card)).count();
    let shares = cards.iter().map(|card| WaitingBlocks::fair_share(card.waiting_room, sharers(card)));
    let (blocks, is_direct) = (shares.min().unwrap_or_default(), sharers(&own) == cards.len());
    let is_exported = cards.iter().any(|card| card.process != own.process);
    let reason = |(rank, error)| format!("of an error on rank {rank} ({error})");

    let actor = gpu.clone();
    let offered = blocking(move || {
        let problem = "it has no room for more kernels that wait: drop other stream communicators".into();
        let claim =
            WaitingBlocks::claim(actor.device(), blocks).ok_or(Error::Gpu { ordinal: own.gpu, problem })?;
        let workspace = actor.workspace(Team::workspace_bytes(blocks))?;
        let (counters, loan) = (actor.workspace(Team::COUNTERS_BYTES)?, workspace.lend(true));
        let offer =
            Offer { token: loan.token(), shared: is_exported.then(|| workspace.share()).transpose()? };
        Ok(((claim, counters, loan), offer))
    });
    let ((claim, counters, loan), offers) = match agree(comm, offered.await).await? {
        Ok(agreed) => agreed,
        Err(failure) => return Ok(Err(reason(failure))),
    };

    let (actor, cards) = (gpu.clone(), cards.to_vec());
    let opened = blocking(move || {
        let open = |(peer, (card, offer)): (usize, (&Card, &Offer))| {
            let region = match offer.shared.filter(|_| card.process != own.process) {
                Some(shared) => actor.import(&shared)?,
                None => DeviceRegion::claim(offer.token).ok_or(Error::Cancelled { rank: peer })?,
            };
            Ok((region.address_for_kernels(&actor)?, region))
        };
        Ok((cards.iter().zip(&offers).enumerate().map(open).collect::<Result<(Vec<_>, Vec<_>)>>()?, ()))
    });
    Ok(agree(comm, opened.await).await?.map_err(reason).map(|((workspaces, memory), _)| {
        let status = status.address();
        let team =
            Team { rank, workspaces, status, counters: counters.address(), blocks, is_direct, timeout };
        *holdings = Holdings { memory, counters: Some(counters), blocks: Some(claim), frees_paused: None };
        (team, loan)
    }))
}
