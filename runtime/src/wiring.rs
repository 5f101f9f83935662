//! Starts a rank's actors, and turns the switchboard's connections into their links.

use std::sync::Arc;
use std::time::Duration;

use fanfold_actors::pipeline::{Clock, Node, Setup, Wiring};
use fanfold_core::plan::neighbours;
use fanfold_core::{Error, Result};
use fanfold_transports::LoopLink;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use rustix::io::Errno;
use tokio::sync::{mpsc, oneshot};

use crate::join::{Connection, LinkEnd, Membership, Roster, Switchboard};
use crate::path::Paths;

/// How long the link between two peers may take to open. Trying rails that lead nowhere takes seconds.
const PAIRING_TIMEOUT: Duration = Duration::from_secs(60);

/// Runs on the control thread.
pub(crate) fn start(membership: Membership) -> Result<(Arc<Node>, Opening)> {
    let Membership { rank, roster, station, switchboard, .. } = membership;
    let crowded = [station.crowded_here, station.crowded_anywhere];
    wire(rank, station.local_rank, roster, crowded, switchboard)
}

/// Starts a world of two on the one connection between them. Runs on the control thread.
pub(crate) async fn pair(rank: usize, roster: Roster, connection: Connection) -> Result<Arc<Node>> {
    let (node, opening) =
        wire(rank, 0, Arc::new(roster), [false; 2], Switchboard::of_pair(1 - rank, connection))?;
    opening.finish(PAIRING_TIMEOUT).await.map(|()| node)
}

fn wire(
    rank: usize,
    local_rank: usize,
    roster: Arc<Roster>,
    [crowded_here, crowded_anywhere]: [bool; 2],
    switchboard: Switchboard,
) -> Result<(Arc<Node>, Opening)> {
    let (node, wiring, requests) = Node::start(Setup {
        rank,
        hosts: roster.memory_domains(),
        // A job that has grown may be crowded though it was not at first.
        crowded_here: crowded_here || roster.is_crowded(rank),
        crowded_anywhere: crowded_anywhere || roster.any_host_is_crowded(),
        clock: Clock::Real,
    })?;
    let (opened, outcomes) = mpsc::unbounded_channel();
    let opening = Opening { missing: neighbours(rank, roster.world()).collect(), outcomes };
    let (paths, (wants, wanted)) = (node.extension::<Paths>(), mpsc::unbounded_channel());
    paths.wanted.get_or_init(|| wants);
    tokio::spawn(async move {
        let end = LinkEnd { rank, local_rank, roster: &roster };
        supply_links(end, wiring, (requests, wanted), switchboard, &paths, opened).await;
    });
    Ok((node, opening))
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
    end: LinkEnd<'_>,
    wiring: Wiring,
    (mut requests, mut wanted): (mpsc::UnboundedReceiver<Option<usize>>, mpsc::UnboundedReceiver<usize>),
    mut switchboard: Switchboard,
    paths: &Paths,
    opened: mpsc::UnboundedSender<(usize, Result<()>)>,
) {
    let (rank, mut opening) = (end.rank, FuturesUnordered::new());
    loop {
        tokio::select! {
            request = requests.recv() => match request.flatten() {
                None => return,
                Some(peer) if peer == rank => wiring.connect(rank, Ok(Box::new(LoopLink::new(wiring.ringer(rank))))).await,
                Some(peer) => switchboard.want(peer),
            },
            Some(peer) = wanted.recv() => switchboard.want(peer),
            (peer, connection) = switchboard.next() => {
                let ringer = wiring.ringer(peer);
                let open = async move { end.open(peer, connection?, ringer).await };
                opening.push(async move { (peer, open.await.map_err(name_limit)) });
            }
            Some((peer, outcome)) = opening.next() => {
                let record = outcome.as_ref().map(|(_, record)| record.clone()).map_err(Error::clone);
                wiring.connect(peer, outcome.map(|(link, _)| link)).await;
                // Nobody listens once the neighbours' links are open.
                let _ = opened.send((peer, record.as_ref().map(drop).map_err(Error::clone)));
                paths.known.send_modify(|known| drop(known.insert(peer, record)));
            }
        }
    }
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
