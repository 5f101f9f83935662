//! Which transport joins two ranks, and why no faster one does.

use std::collections::HashMap;
use std::fmt;
use std::sync::OnceLock;

use fanfold_core::{Error, Result};
use fanfold_transports::rdma::RailWatch;
pub use fanfold_transports::rdma::{RdmaDevice, RdmaRail, rdma_devices};
use tokio::sync::{mpsc, watch};

use crate::peer::reword;
use crate::{Communicator, Peer, Steps};

/// A way of moving bytes between two ranks, fastest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Transport {
    /// Shared memory.
    Shm,
    /// InfiniBand or RoCE v2.
    Rdma,
    /// TCP.
    Tcp,
}

impl fmt::Display for Transport {
    /// Its name in `FANFOLD_TRANSPORTS`.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Shm => "shm",
            Self::Rdma => "rdma",
            Self::Tcp => "tcp",
        })
    }
}

/// How a rank reaches a peer. It displays as one line.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Path {
    /// What carries the traffic now.
    pub transport: Transport,
    /// Whether that is encrypted.
    pub is_encrypted: bool,
    /// The RDMA rails, best first, with those that have failed.
    pub rails: Vec<RdmaRail>,
    /// Each faster transport, and why it is not used.
    pub passed_over: Vec<(Transport, String)>,
}

impl Path {
    pub(crate) const SHARED_MEMORY: Self =
        Self { transport: Transport::Shm, is_encrypted: false, rails: Vec::new(), passed_over: Vec::new() };
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.transport, if self.is_encrypted { ", encrypted" } else { "" })?;
        for RdmaRail { local, remote, failure, .. } in &self.rails {
            write!(f, ", {local} to {remote}")?;
            failure.iter().try_for_each(|why| write!(f, " (failed: {why})"))?;
        }
        self.passed_over.iter().try_for_each(|(faster, why)| write!(f, "; not {faster}: {why}"))
    }
}

/// A path as it was when its link opened, and what has become of its rails.
pub(crate) type Record = (Path, Option<RailWatch>);

/// The paths of a node's links.
#[derive(Default)]
pub(crate) struct Paths {
    pub known: watch::Sender<HashMap<usize, Result<Record>>>,
    /// Where to ask for a link to be opened. It closes with the node.
    pub wanted: OnceLock<mpsc::UnboundedSender<usize>>,
}

impl Communicator {
    /// How this rank reaches `rank`. It opens their link if no call has, which `rank` need not take part in.
    ///
    /// # Cancel safety
    ///
    /// It changes nothing, and the link goes on opening if it is dropped.
    pub fn path(&self, rank: usize) -> Steps<'_, Path> {
        Steps::new(async move {
            self.node().check_rank(rank)?;
            if rank == self.rank() {
                return Ok(Path::SHARED_MEMORY);
            }
            let paths = self.node().extension::<Paths>();
            let problem = || Error::Unsupported { problem: "a simulated network has no transports".into() };
            let (wanted, mut known) = (paths.wanted.get().ok_or_else(problem)?, paths.known.subscribe());
            wanted.send(rank).map_err(|_| Error::Closed)?;
            let (mut path, rails) = tokio::select! {
                biased;
                known = known.wait_for(|known| known.contains_key(&rank)) => {
                    known.map_err(|_| Error::Closed)?[&rank].clone()?
                }
                () = wanted.closed() => return Err(Error::Closed),
            };
            path.rails = rails.map_or(path.rails, |rails| rails.lock().clone());
            if path.transport == Transport::Rdma && path.rails.iter().all(|rail| rail.failure.is_some()) {
                path.transport = Transport::Tcp;
                path.passed_over.push((Transport::Rdma, "every rail has failed".into()));
            }
            Ok(path)
        })
    }
}

impl Peer {
    /// How this process reaches the peer.
    ///
    /// # Cancel safety
    ///
    /// It changes nothing.
    pub fn path(&self) -> Steps<'_, Path> {
        Steps::new(async {
            let mut path = self.comm.path(self.other()).await.map_err(|error| self.blame(error))?;
            path.passed_over.iter_mut().for_each(|(_, why)| *why = reword(why, self.comm.rank(), &self.name));
            Ok(path)
        })
    }
}
