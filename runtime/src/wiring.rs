//! Starts a rank's actors, and turns the switchboard's connections into their links.

use std::sync::Arc;
use std::time::Duration;

use fanfold_actors::pipeline::{Clock, Node, Setup, Wiring};
use fanfold_core::plan::neighbours;
use fanfold_core::{Error, Result};
use fanfold_transports::{Link, LoopLink, ShmLink, TcpLink};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use rustix::io::Errno;
use tokio::sync::{mpsc, oneshot};

use crate::join::{Connection, Membership, Roster, Switchboard};

/// Runs on the control thread.
pub(crate) fn start(membership: Membership) -> Result<(Arc<Node>, Opening)> {
    let Membership { rank, roster, endpoint, switchboard, .. } = membership;
    let (node, wiring, requests) = Node::start(Setup {
        rank,
        hosts: roster.memory_domains(),
        // A job that has grown may be crowded though it was not at first.
        crowded_here: endpoint.crowded_here || roster.is_crowded(rank),
        crowded_anywhere: endpoint.crowded_anywhere || roster.any_host_is_crowded(),
        clock: Clock::Real,
    })?;
    let (opened, outcomes) = mpsc::unbounded_channel();
    tokio::spawn(supply_links(rank, wiring, requests, switchboard, opened));
    Ok((node, Opening { missing: neighbours(rank, roster.world()).collect(), outcomes }))
}

/// Starts one end of a world of two, whose only link is made from `connection`.
pub(crate) async fn pair(rank: usize, roster: Roster, connection: Connection) -> Result<Arc<Node>> {
    let (node, wiring, _) = Node::start(Setup {
        rank,
        hosts: roster.memory_domains(),
        crowded_here: roster.is_crowded(rank),
        crowded_anywhere: false,
        clock: Clock::Real,
    })?;
    let link = open(rank, 1 - rank, Ok(connection), &wiring).await?;
    wiring.connect(1 - rank, Ok(link)).await;
    Ok(node)
}

/// The links to a rank's neighbours, which go on opening if this is dropped.
pub(crate) struct Opening {
    missing: Vec<usize>,
    outcomes: mpsc::UnboundedReceiver<(usize, Result<()>)>,
}

impl Opening {
    pub async fn finish(self, timeout: Duration) -> Result<()> {
        let Self { mut missing, mut outcomes } = self;
        let all_open = async {
            while !missing.is_empty() {
                let (peer, outcome) = outcomes.recv().await.ok_or(Error::Closed)?;
                if let Some(position) = missing.iter().position(|&neighbour| neighbour == peer) {
                    missing.swap_remove(position);
                    outcome?;
                }
            }
            Ok(())
        };
        let outcome = tokio::time::timeout(timeout, all_open).await;
        outcome.unwrap_or_else(|_| Err(Error::Timeout { rank: missing[0], entered: true, after: timeout }))
    }
}

async fn supply_links(
    rank: usize,
    wiring: Wiring,
    mut requests: mpsc::UnboundedReceiver<Option<usize>>,
    mut switchboard: Switchboard,
    opened: mpsc::UnboundedSender<(usize, Result<()>)>,
) {
    let mut opening = FuturesUnordered::new();
    loop {
        tokio::select! {
            request = requests.recv() => match request.flatten() {
                None => return,
                Some(peer) if peer == rank => wiring.connect(rank, Ok(Box::new(LoopLink::new(wiring.ringer(rank))))).await,
                Some(peer) => switchboard.want(peer),
            },
            (peer, connection) = switchboard.next() => {
                let wiring = &wiring;
                opening.push(async move { (peer, open(rank, peer, connection, wiring).await.map_err(name_limit)) });
            }
            Some((peer, link)) = opening.next() => {
                let outcome = link.as_ref().map(|_| ()).map_err(Error::clone);
                wiring.connect(peer, link).await;
                // Nobody listens once the neighbours' links are open.
                let _ = opened.send((peer, outcome));
            }
        }
    }
}

async fn open(
    rank: usize,
    peer: usize,
    connection: Result<Connection>,
    wiring: &Wiring,
) -> Result<Box<dyn Link>> {
    let ringer = wiring.ringer(peer);
    let link: std::io::Result<Box<dyn Link>> = match connection? {
        Connection::Shm(socket) => {
            ShmLink::open(socket, rank < peer, ringer).await.map(|link| Box::new(link) as _)
        }
        Connection::Tcp(socket) => {
            socket.into_std().and_then(|socket| TcpLink::new(socket, ringer)).map(|link| Box::new(link) as _)
        }
        Connection::Tls(stream) => TcpLink::encrypted(*stream, ringer).map(|link| Box::new(link) as _),
        Connection::LocalTls(_) => {
            Err(std::io::Error::other("a call over the network came by the local socket"))
        }
    };
    link.map_err(|cause| match cause.kind() {
        std::io::ErrorKind::UnexpectedEof
        | std::io::ErrorKind::BrokenPipe
        | std::io::ErrorKind::ConnectionReset => {
            Error::peer_gone(peer, "it hung up while its link was opening")
        }
        _ => Error::system(format!("open the link to rank {peer}"), cause),
    })
}

/// Runs `work` on the control thread, and stops it if this future is dropped.
pub(crate) async fn on_control_thread<T: Send + 'static>(
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    let (mut done, outcome) = oneshot::channel();
    fanfold_actors::control::runtime().map_err(name_limit)?.spawn(async move {
        tokio::select! {
            outcome = work => drop(done.send(outcome)),
            () = done.closed() => {}
        }
    });
    let panicked = |_| Err(Error::ActorFailed { actor: "joining".into(), cause: "it panicked".into() });
    outcome.await.unwrap_or_else(panicked).map_err(name_limit)
}

/// Almost any step can be the one that runs out of descriptors, and the system's words name no limit.
fn name_limit(error: Error) -> Error {
    let exhausted = std::io::Error::from(Errno::MFILE).to_string();
    match error {
        Error::System { action, cause } if cause.contains(&exhausted) => {
            Error::system(action, format!("{cause}: raise `ulimit -n`"))
        }
        other => other,
    }
}
