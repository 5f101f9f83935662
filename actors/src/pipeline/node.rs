//! One rank's end of a communicator.

use std::any::{Any, TypeId};
use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use fanfold_core::plan::{MAX_OPERANDS, Planner, Topology, neighbours};
use fanfold_core::{Error, Result};
use fanfold_transports::{Bell, Link, Ringer};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::runtime::Handle;
use tokio::sync::{mpsc, oneshot};

use super::lockstep::Lockstep;
use super::manner::Manner;
use super::program::Programs;
use super::reservation::Order;
use super::run::Runs;
use super::stepper::ScratchPool;
use super::turns::{NICS, Nics, PortId, Turns};
use super::upkeep;
use crate::clock::Clock;
use crate::nic::{Charter, ENDED, LaneId, Nic, Opened};
use crate::observe::{self, Recorder};

const SHARED_MEMORY: u32 = 0;
const NETWORK: u32 = 1;

/// What may be sent unasked to all neighbours together, and to all other ranks together. A peer that
/// sets it aside does so for several ranks, so these also bound a rank's own memory.
const NEIGHBOURS_BUDGET_BYTES: usize = 16 << 20;
const OTHERS_BUDGET_BYTES: usize = 8 << 20;
/// The budget of one link: enough for a small message in any world, and at most what hides a grant's
/// round trip behind the largest chunks.
const LINK_BUDGET_BYTES: (usize, usize) = (32 << 10, 8 << 20);

/// How long closing waits for a peer that has stopped reading.
const LINGER: Duration = Duration::from_secs(10);

/// Where the ranks are, as one of them sees it.
#[derive(Debug)]
struct Placement {
    rank: usize,
    /// Ranks with equal numbers share memory.
    hosts: Vec<u32>,
}

impl Placement {
    fn nic_of(&self, peer: usize) -> u32 {
        let shares_memory = |peer: usize| self.hosts[peer] == self.hosts[self.rank];
        // Messages to itself take a NIC that the rank has anyway.
        let peer = if peer == self.rank { (peer + 1) % self.hosts.len() } else { peer };
        if shares_memory(peer) { SHARED_MEMORY } else { NETWORK }
    }

    fn budget_bytes(&self, peer: usize) -> usize {
        let neighbours = || neighbours(self.rank, self.hosts.len());
        let bytes = match neighbours().any(|neighbour| neighbour == peer) {
            true => NEIGHBOURS_BUDGET_BYTES / neighbours().count(),
            false => OTHERS_BUDGET_BYTES / self.hosts.len(),
        };
        bytes.clamp(LINK_BUDGET_BYTES.0, LINK_BUDGET_BYTES.1)
    }
}

/// One rank's end of a communicator. Dropping it closes its links.
pub struct Node {
    pub(super) rank: usize,
    pub(super) world: usize,
    pub(crate) nics: Nics,
    /// The ports of the rank's neighbours in the fixed graph, in the graph's order. On each NIC they
    /// come before all other ports.
    pub(super) neighbours: Vec<PortId>,
    /// Whether all ranks share memory.
    pub(super) one_host: bool,
    pub(super) planner: Planner,
    pub(super) programs: Programs,
    pub(super) scratch: ScratchPool,
    pub(super) runs: Runs,
    pub(super) lockstep: Lockstep,
    pub(crate) manner: Manner,
    pub(crate) recorder: Recorder,
    placement: Arc<Placement>,
    /// The peers to open links to, each at most once. `None` ends the wiring.
    requests: mpsc::UnboundedSender<Option<usize>>,
    /// The lanes that have handles, and how many.
    pub(super) lanes: Mutex<FxHashMap<LaneId, (usize, Arc<Order>)>>,
    extensions: Mutex<FxHashMap<TypeId, Arc<dyn Any + Send + Sync>>>,
    runtime: Handle,
}

/// The side of a [`Node`] that supplies its links.
pub struct Wiring {
    placement: Arc<Placement>,
    nics: [Option<(Arc<Bell>, mpsc::Sender<Opened>)>; NICS],
}

/// What a [`Node`] needs to know about its world.
#[derive(Clone, Debug)]
pub struct Setup {
    /// The node's rank.
    pub rank: usize,
    /// A number for each rank. Those with equal numbers share memory.
    pub hosts: Vec<u32>,
    /// Whether ranks outnumber cores on this rank's host.
    pub crowded_here: bool,
    /// Whether they do on any host. Every rank must say the same.
    pub crowded_anywhere: bool,
    /// Real or simulated time.
    pub clock: Clock,
}

impl Node {
    /// Starts a rank's NIC actors on the current runtime, and returns the requests for their links.
    pub fn start(setup: Setup) -> Result<(Arc<Self>, Wiring, mpsc::UnboundedReceiver<Option<usize>>)> {
        let Setup { rank, hosts, crowded_here, crowded_anywhere, clock } = setup;
        let (runtime, world) = (Handle::current(), hosts.len());
        let planner = Planner::new(Topology::new(hosts.clone()).crowded(crowded_anywhere));
        let one_host = hosts.iter().all(|&host| host == hosts[0]);
        let placement = Arc::new(Placement { rank, hosts });
        let mut wiring = Wiring { placement: placement.clone(), nics: Default::default() };
        let (mut nics, (obituaries, reported)) = (Nics::default(), mpsc::unbounded_channel());
        for (number, name) in [(SHARED_MEMORY, "shared-memory"), (NETWORK, "network")] {
            if (0..world).any(|peer| placement.nic_of(peer) == number) {
                let bell = Bell::new().map_err(|cause| Error::system("make an epoll set", cause))?;
                let (can_be_cut, obituaries) = (number == NETWORK, obituaries.clone());
                let nic =
                    Nic::spawn(&runtime, Charter { name, rank, clock, can_be_cut, obituaries }, bell.clone());
                wiring.nics[number as usize] = Some((bell, nic.mailbox().clone()));
                nics[number as usize] = Some(nic);
            }
        }
        let (requests, requested) = mpsc::unbounded_channel();
        let mut node = Self {
            rank,
            world,
            manner: Manner::new(clock, crowded_here, nics[NETWORK as usize].is_some()),
            nics,
            neighbours: Vec::new(),
            one_host,
            planner,
            programs: Programs::default(),
            scratch: ScratchPool::default(),
            runs: Runs::default(),
            lockstep: Lockstep::default(),
            recorder: Recorder::default(),
            placement,
            requests,
            lanes: Mutex::default(),
            extensions: Mutex::default(),
            runtime,
        };
        node.neighbours = neighbours(rank, world).map(|peer| node.port(&mut node.turns(), peer)).collect();
        let node = Arc::new(node);
        observe::start(&node);
        node.runtime.spawn(upkeep::run(Arc::downgrade(&node), reported));
        super::reach::start(&node);
        Ok((node, wiring, requested))
    }

    /// This rank.
    #[inline]
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks.
    #[inline]
    pub fn world(&self) -> usize {
        self.world
    }

    /// Fails if `rank` is outside the world.
    #[inline]
    pub fn check_rank(&self, rank: usize) -> Result<()> {
        if rank < self.world { Ok(()) } else { Err(Error::RankOutsideWorld { rank, world: self.world }) }
    }

    /// Whether some ranks are not neighbours in the fixed graph.
    #[inline]
    pub fn graph_is_sparse(&self) -> bool {
        self.world > MAX_OPERANDS
    }

    /// The planner of the node's world.
    #[inline]
    pub fn planner(&self) -> &Planner {
        &self.planner
    }

    /// The runtime of the node's actors.
    pub fn runtime(&self) -> &Handle {
        &self.runtime
    }

    /// The node's one `T`, for state that a layer above keeps per node. It must not hold the node.
    pub fn extension<T: Default + Send + Sync + 'static>(&self) -> Arc<T> {
        let mut extensions = self.extensions.lock();
        let extension = extensions.entry(TypeId::of::<T>()).or_insert_with(|| Arc::new(T::default()));
        extension.clone().downcast().expect("an extension is kept under its own type")
    }

    /// Has the link to `peer` opened, unless that has begun.
    pub fn open_link(&self, peer: usize) {
        self.port(&mut self.turns(), peer);
    }

    /// Resolves to why the link to `peer` has ended. Waiting does not slow the link's calls.
    pub async fn parting(&self, peer: usize) -> Error {
        struct Watcher<'a>(&'a Node, PortId, Option<usize>);

        impl Drop for Watcher<'_> {
            fn drop(&mut self) {
                self.2.inspect(|&key| self.0.turns().nic(self.1.nic).sleepers.unwatch(key));
            }
        }

        let port = self.port(&mut self.turns(), peer);
        let mut watcher = Watcher(self, port, None);
        poll_fn(|cx| {
            let mut turns = self.turns();
            turns.nic(port.nic).sleepers.watch(&mut watcher.2, cx.waker());
            turns[port].gone().cloned().map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }

    /// An error as the other ranks should hear it: one that names no rank is about this one.
    pub fn for_peers(&self, cause: &Error) -> Error {
        match cause {
            Error::Mismatch { .. }
            | Error::Cancelled { .. }
            | Error::Failed { .. }
            | Error::Timeout { .. }
            | Error::PeerGone { .. }
            | Error::Unreachable { .. } => cause.clone(),
            local => Error::Failed { rank: self.rank, cause: local.to_string() },
        }
    }

    #[inline(always)]
    pub(crate) fn turns(&self) -> Turns<'_> {
        Turns::take(&self.nics)
    }

    /// The port of a rank of the world. Its link opens on first use.
    #[inline(always)]
    pub(super) fn port(&self, turns: &mut Turns<'_>, peer: usize) -> PortId {
        // The graph lists a full group by the bits in which its ranks differ from this one.
        let guess = self.neighbours.get((peer ^ self.rank).wrapping_sub(1));
        guess
            .copied()
            .filter(|&port| turns[port].peer == peer)
            .unwrap_or_else(|| self.look_up_port(turns, peer))
    }

    fn look_up_port(&self, turns: &mut Turns<'_>, peer: usize) -> PortId {
        let number = self.placement.nic_of(peer);
        let nic = turns.nic(number);
        let index = nic.find_port(peer).unwrap_or_else(|| {
            // The wiring ends only after the NICs have closed, and then the port is born closed.
            let _ = self.requests.send(Some(peer));
            nic.add_port(peer, self.placement.budget_bytes(peer))
        });
        PortId { nic: number, index: index as u32 }
    }

    /// Notes that a rank has died, unless a link to it will show that after its last frame.
    pub(super) fn bury(&self, turns: &mut Turns<'_>, dead: usize) {
        let nic = turns.nic(self.placement.nic_of(dead));
        if nic.find_port(dead).is_none() {
            nic.connect(dead, 0, Err(Error::peer_gone(dead, ENDED)));
        }
    }

    /// Fails every call and drops the links at once, with whatever they have yet to send.
    pub fn abort(&self) {
        drop(self.close());
        self.turns().nics().for_each(|(_, nic)| nic.drop_links());
    }

    /// Fails every call and says goodbye to the peers. The future ends when they have heard it, and
    /// with it all that was sent. Closing goes on without it.
    pub fn close(&self) -> impl Future<Output = ()> + Send + 'static {
        let closed: Vec<_> = self.turns().nics().map(|(_, nic)| nic.close()).collect();
        let _ = self.requests.send(None);
        let nics = self.nics.clone();
        let lingering = self.runtime.spawn(async move {
            let _ = tokio::time::timeout(LINGER, futures::future::join_all(closed)).await;
            Turns::take(&nics).nics().for_each(|(_, nic)| nic.drop_links());
        });
        async { drop(lingering.await) }
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        drop(self.close());
    }
}

impl Wiring {
    /// What the link to `peer` wakes its actor with.
    pub fn ringer(&self, peer: usize) -> Ringer {
        self.nic_of(peer).0.ringer(peer)
    }

    /// Hands over the link to `peer`, or the reason why there will be none.
    pub async fn connect(&self, peer: usize, link: Result<Box<dyn Link>>) {
        let (taken, is_taken) = oneshot::channel();
        let opened = Opened { peer, budget_bytes: self.placement.budget_bytes(peer), link, taken };
        // An actor that has ended needs no link.
        let _ = self.nic_of(peer).1.send(opened).await;
        // Closing says goodbye only on the links that the ports have.
        let _ = is_taken.await;
    }

    fn nic_of(&self, peer: usize) -> &(Arc<Bell>, mpsc::Sender<Opened>) {
        let nic = &self.nics[self.placement.nic_of(peer) as usize];
        nic.as_ref().expect("a node has the NICs that its peers are on")
    }
}
