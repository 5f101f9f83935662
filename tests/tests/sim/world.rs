//! Worlds whose ranks run the real pipeline on a simulated network.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fanfold::Communicator;
use fanfold_actors::pipeline::{Clock, Node, Setup, Wiring};
use fanfold_transports::sim::{Layout, Network};
use fanfold_transports::{Link, LoopLink};
use futures::StreamExt;
use futures::stream::FuturesOrdered;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// Far longer than any call takes, in virtual time.
pub const TIMEOUT: Duration = Duration::from_secs(60);

pub struct World {
    pub network: Network,
    /// In rank order. A rank's links stay open until the world ends, unless the test closes them.
    pub comms: Vec<Communicator>,
}

impl World {
    /// Starts every rank, and runs `main` in virtual time. Links may still be opening when it starts.
    pub fn run<T>(layout: Layout, main: impl AsyncFnOnce(&Self) -> T) -> T {
        // Each rank has two epoll sets, which in a large world is more than the usual soft limit.
        let limit = getrlimit(Resource::Nofile);
        setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).unwrap();
        let hosts = layout.hosts.clone();
        Network::run(layout, async |network| main(&Self::start(network, hosts)).await)
    }

    fn start(network: Network, hosts: Vec<u32>) -> Self {
        let (mut comms, mut wirings, mut requests) = (Vec::new(), Vec::new(), Vec::new());
        for rank in 0..hosts.len() {
            let (hosts, clock) = (hosts.clone(), Clock::Virtual);
            let setup = Setup { rank, hosts, crowded_here: false, crowded_anywhere: false, clock };
            let (node, wiring, requested) = Node::start(setup).unwrap();
            comms.push(Communicator::on(node, TIMEOUT));
            wirings.push(wiring);
            requests.push(requested);
        }
        let switchboard =
            Arc::new(Switchboard { network: network.clone(), wirings, opened: Mutex::default() });
        for (rank, mut requested) in requests.into_iter().enumerate() {
            let switchboard = switchboard.clone();
            tokio::spawn(async move {
                while let Some(Some(peer)) = requested.recv().await {
                    switchboard.open(rank, peer);
                    switchboard.open(peer, rank);
                }
            });
        }
        Self { network, comms }
    }

    /// Runs `program` on every rank at once. A rank that is killed gives `None`.
    pub async fn each<T>(&self, program: impl AsyncFn(&Communicator) -> T) -> Vec<Option<T>> {
        let ranks = self.comms.iter().map(|comm| self.network.as_rank(comm.rank(), program(comm)));
        ranks.collect::<FuturesOrdered<_>>().collect().await
    }
}

/// Opens each link when either of its ranks first asks for it.
struct Switchboard {
    network: Network,
    wirings: Vec<Wiring>,
    opened: Mutex<BTreeSet<(usize, usize)>>,
}

impl Switchboard {
    fn open(self: &Arc<Self>, rank: usize, peer: usize) {
        if !self.opened.lock().unwrap().insert((rank, peer)) {
            return;
        }
        let this = self.clone();
        tokio::spawn(async move {
            let (network, ringer) = (&this.network, this.wirings[rank].ringer(peer));
            let link: Box<dyn Link> = if rank == peer {
                Box::new(LoopLink::new(ringer))
            } else {
                network.sleep(network.handshake(rank, peer)).await;
                Box::new(network.link(rank, peer, ringer))
            };
            this.wirings[rank].connect(peer, Ok(link)).await;
        });
    }
}
