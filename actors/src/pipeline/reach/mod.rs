//! Windows: one-sided access to a peer's memory.
//!
//! An **owner** keeps memory in a [`Pool`] and grants pages of it to **holders**, which are ranks of any
//! of its nodes. A holder that shares memory with the owner maps the pages and **visits** them, and one
//! on an RDMA link reaches them with its **cards**. GPUs of one host copy from each other, if they are **near**
//! enough. Any other access is a conversation of its own, a **pipe**, which the owner's control thread serves.

mod cards;
mod flow;
mod granted;
mod held;
mod ledger;
mod near;
mod news;
mod pipe;
mod place;
mod pool;
mod request;
mod runs;
mod serve;
mod staging;
mod there;
mod visit;

use std::os::fd::AsFd;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use fanfold_core::{Error, Result, WindowError, random_id};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::sync::mpsc;

pub use self::granted::Granted;
pub use self::held::{Direction, Held, Local};
pub use self::news::{Ending, Notice};
pub use self::pool::{Guard, Pool};
pub use self::request::{Atomic, Voucher};
pub use self::runs::{Run, Runs};
use self::visit::Visit;
use super::node::Node;
use crate::nic::{LaneId, Port, Realm};

/// The size of an atomic, and of a short answer.
const WORD: usize = size_of::<u64>();

/// The rank at the other end of a grant.
#[derive(Clone)]
pub struct Party {
    /// Its rank in the node.
    pub rank: usize,
    /// How long it may keep this end waiting.
    pub timeout: Duration,
    /// Rewords an error that names its rank, if users know it by another name.
    pub reword: Option<Arc<dyn Fn(Error) -> Error + Send + Sync>>,
}

impl Party {
    fn blame(&self, cause: Error) -> Error {
        match &self.reword {
            Some(reword) => reword(cause),
            None => cause,
        }
    }
}

/// What a node keeps for windows.
struct Reach {
    issuer: u64,
    node: OnceLock<Weak<Node>>,
    accesses: AtomicU64,
    /// For each rank, the open grants that it holds.
    grants: Mutex<FxHashMap<usize, FxHashMap<u64, Arc<Granted>>>>,
    /// The peers' heaps that have been mapped, or could not be.
    visits: Mutex<FxHashMap<usize, Option<Arc<Visit>>>>,
}

impl Default for Reach {
    fn default() -> Self {
        let (node, accesses, grants, visits) = Default::default();
        Self { issuer: random_id(), node, accesses, grants, visits }
    }
}

/// Has a new node answer the accesses that its peers make.
pub(super) fn start(node: &Arc<Node>) {
    let (reach, (knocks, knocked)) = (Reach::of(node), mpsc::unbounded_channel());
    reach.node.get_or_init(|| Arc::downgrade(node));
    node.turns().nics().for_each(|(_, nic)| nic.knocks = Some(knocks.clone()));
    tokio::spawn(serve::run(Arc::downgrade(node), reach, knocked));
}

impl Reach {
    fn of(node: &Node) -> Arc<Self> {
        node.extension()
    }

    fn enlist(&self, holder: usize, granted: &Arc<Granted>) {
        self.grants.lock().entry(holder).or_default().insert(granted.id, granted.clone());
    }

    fn delist(&self, holder: usize, grant: u64) {
        self.grants.lock().get_mut(&holder).and_then(|held| held.remove(&grant));
    }

    fn find(&self, holder: usize, voucher: Voucher) -> Result<Arc<Granted>> {
        let grants = self.grants.lock();
        let held = grants.get(&holder).and_then(|held| held.get(&voucher.grant));
        match held {
            _ if voucher.issuer != self.issuer => Err(WindowError::Foreign.into()),
            Some(granted) => Ok(granted.clone()),
            None if grants.values().any(|held| held.contains_key(&voucher.grant)) => {
                Err(WindowError::Foreign.into())
            }
            None => Err(WindowError::Revoked.into()),
        }
    }

    /// Takes back what a peer that has gone was granted, and stops using what it granted.
    fn part_with(&self, peer: usize, cause: &Error) {
        if let Some(visit) = self.visits.lock().remove(&peer).flatten() {
            visit.gone.get_or_init(|| cause.clone());
        }
        let held = self.grants.lock().remove(&peer);
        for granted in held.into_iter().flat_map(FxHashMap::into_values) {
            _ = granted.dismiss((self.issuer, peer), Some(cause), || ());
        }
    }

    /// A lane that neither end of the link to `peer` has used.
    fn next_lane(&self, node: &Node, peer: usize) -> LaneId {
        let number = 2 * self.accesses.fetch_add(1, Ordering::Relaxed) + u64::from(node.rank < peer);
        LaneId { realm: Realm::Window, number }
    }

    /// The heap of `peer`, if their link is open and shares it.
    fn visit(&self, node: &Node, peer: usize) -> Option<Arc<Visit>> {
        let mut visits = self.visits.lock();
        if let Some(known) = visits.get(&peer) {
            return known.clone();
        }
        let heap = with_port(node, peer, |port| {
            Some(port.peer_heap().filter(|_| port.gone().is_none())?.as_fd().try_clone_to_owned())
        })?;
        let visit = heap.and_then(Visit::new).map(Arc::new).inspect_err(|cause| {
            tracing::warn!(rank = node.rank, peer, %cause, "a peer's windows cannot be mapped, so it will serve them");
        });
        visits.entry(peer).or_insert(visit.ok()).clone()
    }

    fn vigil(&self, peer: usize) -> Option<Vigil> {
        Some(Vigil::new(&self.node.get()?.upgrade()?, peer))
    }
}

/// While this lives, a peer's request is read at once. Otherwise it may wait for a tick of the NIC's task,
/// which spares the node's other calls a wake-up for each of their frames.
struct Vigil {
    node: Weak<Node>,
    nic: u32,
}

impl Vigil {
    fn new(node: &Arc<Node>, peer: usize) -> Self {
        let mut turns = node.turns();
        let nic = node.port(&mut turns, peer).nic;
        turns.nic(nic).sleepers.vigils += 1;
        turns.nic(nic).arm_all();
        Self { node: Arc::downgrade(node), nic }
    }
}

impl Drop for Vigil {
    fn drop(&mut self) {
        if let Some(node) = self.node.upgrade() {
            node.turns().nic(self.nic).sleepers.vigils -= 1;
        }
    }
}

fn with_port<T>(node: &Node, peer: usize, look: impl FnOnce(&Port) -> T) -> T {
    let mut turns = node.turns();
    let port = node.port(&mut turns, peer);
    look(&turns[port])
}
