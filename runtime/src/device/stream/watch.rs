//! The task that notices a rank's failures, tells its peers, and frees its memory.

use std::sync::Arc;
use std::time::Duration;

use fanfold_actors::gpu::{DeviceLoan, DeviceRegion};
use fanfold_actors::pipeline::{LaneId, Realm, Reservation};
use fanfold_core::{Error, Result};
use fanfold_gpu::kernel::WaitingBlocks;
use fanfold_gpu::{Device, Event, FreesPaused};
use futures::future::join_all;
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;
use tokio::task::spawn_blocking;

use super::farewell::{Farewell, Remains};
use super::health::Health;
use super::setup::blocking;
use crate::note;

/// A kernel can wake nobody, and the host does not see a graph being replayed, so it has to look.
const LOOK_EVERY: Duration = Duration::from_millis(100);

/// Not one of the application's lanes, whose messages are in its traces and metrics.
const NOTICES: LaneId = LaneId { realm: Realm::Private, number: u64::MAX };

/// What a rank's own kernels need.
#[derive(Default)]
pub(super) struct Holdings {
    pub memory: Vec<DeviceRegion>,
    pub counters: Option<DeviceRegion>,
    pub blocks: Option<WaitingBlocks>,
    pub frees_paused: Option<FreesPaused>,
}

pub(super) struct Watcher {
    pub health: Arc<Health>,
    pub device: &'static Device,
    pub holdings: Holdings,
    /// In a team, the loan of the workspace that the peers' kernels write to.
    pub workspace: Option<DeviceLoan>,
    pub farewell: oneshot::Receiver<Farewell>,
}

/// What the ranks of a team tell each other.
#[derive(Serialize, Deserialize)]
enum Notice {
    Failed(Error),
    Dropped { kernels_have_ended: bool },
}

impl Watcher {
    pub async fn run(self) {
        let Self { health, device, holdings, workspace, farewell } = self;
        let (comm, is_team) = (&health.comm, workspace.is_some());
        let peers: Vec<_> = (0..comm.world_size()).filter(|&peer| is_team && peer != comm.rank()).collect();
        let own = async {
            let spread = async |error: Error| match is_team {
                true => tell(&health, &peers, Notice::Failed(health.for_peers(&error))).await,
                false => drop(Reservation::new(&comm.lane, false).abandon(health.for_peers(&error))),
            };
            let look = async {
                let error = tokio::select! {
                    error = health.failure() => error,
                    error = look_for_failure(&health) => error,
                    Err(error) = look_at_gpu(device) => health.fail(error),
                };
                tracing::debug!(rank = comm.rank(), %error, "a stream communicator is closed");
                spread(error).await;
                std::future::pending().await
            };
            let kernels_have_ended = tokio::select! {
                have_ended = release(health.clone(), holdings, farewell) => have_ended,
                never = look => never,
            };
            // Saying it twice does no harm, and the last call may have failed since the last look.
            if let Err(error) = health.check() {
                spread(error).await;
            }
            tell(&health, &peers, Notice::Dropped { kernels_have_ended }).await;
        };
        let listeners = join_all(peers.iter().map(|&peer| listen(&health, peer)));
        let (have_ended, ()) = futures::future::join(listeners, own).await;
        // Memory that a lost peer's kernel may yet write to is never used again.
        let is_unused = have_ended.iter().all(|&has_ended| has_ended);
        drop(spawn_blocking(move || workspace.filter(|_| is_unused).map(DeviceLoan::settle)));
        drop(comm.close().await);
    }
}

async fn look_for_failure(health: &Health) -> Error {
    loop {
        tokio::time::sleep(LOOK_EVERY).await;
        // A carried rank that is in no collective has no other way to hear of a peer's failure.
        if let Some(cause) = health.check().err().or_else(|| health.comm.lane.closure()) {
            return health.fail(cause);
        }
    }
}

/// After a fault every call to the driver fails. Even a query can block, while another thread frees memory.
async fn look_at_gpu(device: &'static Device) -> Result<()> {
    let event = Arc::new(blocking(move || Event::new(device)).await?);
    loop {
        tokio::time::sleep(LOOK_EVERY).await;
        let event = event.clone();
        blocking(move || event.has_passed()).await?;
    }
}

/// Lets go of the holdings once the handles are gone and the kernels have ended, if that can be known.
async fn release(health: Arc<Health>, holdings: Holdings, farewell: oneshot::Receiver<Farewell>) -> bool {
    // With no farewell, no handle was ever made.
    let Ok(farewell) = farewell.await else { return true };
    let released = spawn_blocking(move || {
        let Holdings { memory, counters, blocks: _blocks, frees_paused: _paused } = holdings;
        let waited = farewell.wait(counters.as_ref(), health.comm.timeout);
        let remains = waited.map_err(|error| health.fail(error)).unwrap_or(Remains::Everything);
        match remains {
            Remains::Nothing => {}
            Remains::Counters => std::mem::forget(counters),
            Remains::Everything => std::mem::forget((memory, counters, health)),
        }
        remains != Remains::Everything
    });
    released.await.unwrap_or(false)
}

async fn tell(health: &Health, peers: &[usize], notice: Notice) {
    let Ok(bytes) = note::encode(&notice) else { return };
    let lane = health.comm.in_lane(NOTICES);
    // A peer that cannot be told is gone.
    join_all(peers.iter().map(|&peer| lane.send(&bytes, peer))).await;
}

/// Passes on what becomes of `peer`, and returns whether its kernels are known to have ended.
async fn listen(health: &Health, peer: usize) -> bool {
    let lane = health.comm.in_lane(NOTICES);
    loop {
        let (cause, has_ended) = match note::hear(&lane, peer).await {
            Ok(Notice::Failed(failure)) => (failure, None),
            Ok(Notice::Dropped { kernels_have_ended }) => {
                (Error::peer_gone(peer, "it dropped its stream communicator"), Some(kernels_have_ended))
            }
            Err(lost) => (lost, Some(false)),
        };
        health.note_absence(peer, cause);
        if let Some(has_ended) = has_ended {
            return has_ended;
        }
    }
}
