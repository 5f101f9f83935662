//! Connects pairs of ranks on demand, for as long as the communicator lives.
//!
//! Whichever rank wants a connection dials. After the handshake it names the peer's line, the peer sends
//! one byte to take the call, and the connection is the pair's only one. When two calls cross, the higher rank's wins:
//! the higher rank leaves the other call unanswered until its own has been taken. So a call that ends
//! without that byte, while the pair has no connection, always means that the peer is gone.

use std::collections::HashMap;
use std::sync::Arc;

use fanfold_core::{Error, Result};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::io::AsyncReadExt;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::dial::{Refusals, call_any, call_local};
use super::encryption::Route;
use super::frame::say;
use super::handshake::{ANY_RANK, Identity};
use super::roster::Roster;
use super::socket::Connection;
use super::station::{Line, Station};

const TAKEN: u8 = 1;

type Outcome = (usize, Result<Connection>);

/// Dropping it ends its task, which drops its line and the calls in progress.
pub(crate) struct Switchboard {
    // Each channel carries at most one item per peer.
    wants: UnboundedSender<usize>,
    outcomes: UnboundedReceiver<Outcome>,
    wanted: Vec<bool>,
}

impl Switchboard {
    /// `lines` has each rank's line number.
    pub(super) fn start(rank: usize, line: Line, roster: Arc<Roster>, lines: Vec<u64>) -> Self {
        let world = roster.world();
        let dialler = Dialler { rank, station: line.station.clone(), roster: roster.clone(), lines };
        let (wants, wants_received) = unbounded_channel();
        let (outcomes_sent, outcomes) = unbounded_channel();
        let pairs = Pairs { rank, roster, states: HashMap::new(), outcomes: outcomes_sent };
        tokio::spawn(operate(pairs, line, wants_received, dialler));
        Self { wants, outcomes, wanted: (0..world).map(|peer| peer == rank).collect() }
    }

    /// For a world of two whose one connection is made already.
    pub fn of_pair(peer: usize, connection: Connection) -> Self {
        let (outcomes_sent, outcomes) = unbounded_channel();
        let _ = outcomes_sent.send((peer, Ok(connection)));
        Self { wants: unbounded_channel().0, outcomes, wanted: vec![true; 2] }
    }

    /// Asks for a connection to another rank of the world. Either rank may ask, or both, and again.
    pub fn want(&mut self, peer: usize) {
        if !std::mem::replace(&mut self.wanted[peer], true) {
            // The task ends only when `self` is dropped.
            let _ = self.wants.send(peer);
        }
    }

    /// The next connection that either end asked for, or why one that this end asked for cannot be
    /// made. Each peer appears at most once. Cancel-safe.
    pub async fn next(&mut self) -> (usize, Result<Connection>) {
        match self.outcomes.recv().await {
            Some(outcome) => outcome,
            None => std::future::pending().await,
        }
    }
}

async fn operate(mut pairs: Pairs, mut line: Line, mut wants: UnboundedReceiver<usize>, dialler: Dialler) {
    let mut calls = FuturesUnordered::new();
    loop {
        tokio::select! {
            want = wants.recv() => {
                let Some(peer) = want else { return };
                if pairs.start_dialling(peer) {
                    calls.push(dialler.call(peer));
                }
            }
            Some((peer, outcome)) = calls.next() => pairs.settle(peer, outcome),
            Some((peer, connection)) = line.calls.recv() => pairs.take_call(peer, connection).await,
        }
    }
}

enum State {
    Dialling { crossed_call: Option<Connection> },
    Settled,
}

/// How far this rank has come with each peer.
struct Pairs {
    rank: usize,
    roster: Arc<Roster>,
    states: HashMap<usize, State>,
    outcomes: UnboundedSender<Outcome>,
}

impl Pairs {
    fn start_dialling(&mut self, peer: usize) -> bool {
        let is_new = !self.states.contains_key(&peer);
        self.states.entry(peer).or_insert(State::Dialling { crossed_call: None });
        is_new
    }

    async fn take_call(&mut self, peer: usize, mut connection: Connection) {
        match self.states.get_mut(&peer) {
            _ if peer == self.rank || peer >= self.roster.world() => {}
            Some(State::Settled) => {}
            Some(State::Dialling { crossed_call }) if self.rank > peer => *crossed_call = Some(connection),
            _ => {
                // The send buffer is all but empty, so this never waits for the peer.
                let sent = say(connection.stream(), &[TAKEN]).await;
                self.settle(peer, sent.map(|()| connection).map_err(|_| hung_up(peer)));
            }
        }
    }

    fn settle(&mut self, peer: usize, outcome: Result<Connection>) {
        if let Some(State::Settled) = self.states.insert(peer, State::Settled) {
            return;
        }
        if let Err(error) = &outcome {
            tracing::debug!(rank = self.rank, peer, %error, "could not connect");
        }
        let _ = self.outcomes.send((peer, outcome));
    }
}

struct Dialler {
    rank: usize,
    station: Arc<Station>,
    roster: Arc<Roster>,
    lines: Vec<u64>,
}

impl Dialler {
    async fn call(&self, peer: usize) -> Outcome {
        let timeout = self.station.settings.timeout;
        let mut jams = self.station.jams.subscribe();
        let outcome = tokio::select! {
            biased;
            outcome = self.dial(peer) => outcome,
            // The peer may be holding this call until its own is taken.
            _ = jams.changed() => {
                Err(Error::system(format!("accept the link from rank {peer}"), &*jams.borrow()))
            }
            () = tokio::time::sleep(timeout) => {
                let cause = format!("it did not answer within {timeout:?}");
                Err(Error::Unreachable { rank: peer, from: self.rank, cause })
            }
        };
        (peer, outcome)
    }

    async fn dial(&self, peer: usize) -> Result<Connection> {
        let called = call_member(&self.station, &self.roster, self.rank, peer).await;
        let mut connection = called.map_err(|refusals| match refusals.shortage() {
            Some(cause) => Error::system(format!("connect to rank {peer}"), cause),
            None if refusals.show_absence() => {
                Error::peer_gone(peer, format!("rank {} could not connect to it: {refusals}", self.rank))
            }
            None => Error::Unreachable { rank: peer, from: self.rank, cause: refusals.to_string() },
        })?;
        let stream = connection.stream();
        say(stream, &self.lines[peer].to_le_bytes()).await.map_err(|_| hung_up(peer))?;
        stream.read_u8().await.map_err(|_| hung_up(peer))?;
        Ok(connection)
    }
}

/// Calls the station of `peer`, by the transport that a link to it takes.
pub(super) async fn call_member(
    station: &Station,
    roster: &Roster,
    rank: usize,
    peer: usize,
) -> Result<Connection, Refusals> {
    let member = roster.member(peer);
    let by = |route| Identity { route, ..Identity::new(station.key.for_member(member.id), rank) };
    match member.contact.as_ref().filter(|_| !roster.shares_memory(rank, peer)) {
        Some(contact) if roster.shares_network(rank, peer) => {
            call_any(&[contact.loopback().into()], &by(Route::Loopback), ANY_RANK).await
        }
        Some(contact) => call_any(&contact.addresses, &by(Route::Exposed), ANY_RANK).await,
        None => call_local(member.id, &by(Route::Memory), ANY_RANK).await,
    }
}

fn hung_up(peer: usize) -> Error {
    Error::peer_gone(peer, "it hung up")
}
