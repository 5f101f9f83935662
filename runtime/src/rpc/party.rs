//! The other end of a call, which is a rank or a peer.

use std::time::Duration;

use fanfold_actors::observe::Activity;
use fanfold_actors::pipeline::LaneId;
use fanfold_core::{Error, RpcError};

use crate::{Communicator, Peer};

#[derive(Clone)]
pub struct Party {
    pub comm: Communicator,
    pub rank: usize,
    /// Set if the communicator is the private world of a connection.
    pub peer: Option<Peer>,
}

impl Party {
    pub fn of(peer: &Peer) -> Self {
        Self { comm: peer.comm.clone(), rank: peer.other(), peer: Some(peer.clone()) }
    }

    pub fn name(&self) -> String {
        self.peer.as_ref().map_or_else(|| format!("rank {}", self.rank), Peer::to_string)
    }

    /// Puts a span on this end's track. The ranks of a private world mean nothing there.
    pub fn activity(&self, activity: Activity) -> Activity {
        if self.peer.is_some() { activity } else { activity.on(self.comm.node()).peer(self.rank) }
    }

    /// An error of the link to it, as the user should see it.
    pub fn blame(&self, error: Error) -> Error {
        match &self.peer {
            Some(peer) => peer.blame(error),
            None => error,
        }
    }

    pub fn failure(&self, method: &str, cause: RpcError) -> Error {
        Error::Rpc { method: method.into(), peer: self.name(), cause }
    }

    /// A lane for a call's messages, which wait for as long as the call does.
    pub fn lane(&self, id: LaneId) -> Communicator {
        let mut lane = self.comm.in_lane(id);
        (lane.timeout, lane.recv_timeout) = (Duration::MAX, None);
        lane
    }
}
