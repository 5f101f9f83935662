//! A rank's listeners, which all the communicators that derive from one join share.
//!
//! Each communicator has a [`Line`], whose number means something on its own rank only. A rank reserves
//! the line before it tells anyone the number, so a call that comes early waits in the line's queue, and
//! a call to a number that has no line is for a communicator that has closed.

use std::collections::HashMap;
use std::io;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use parking_lot::Mutex;
use tokio::io::AsyncReadExt;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::{oneshot, watch};
use tokio::task::AbortHandle;

use super::door::{Arrival, Door};
use super::handshake::{ANY_RANK, Identity};
use super::roster::{Roster, Transport};
use super::secret::Key;
use super::settings::Settings;
use super::socket::{Connection, Listeners};

/// The line of the communicator that a join returns, on every rank.
pub(super) const FIRST_LINE: u64 = 0;

/// The caller's rank in the line's communicator, and its connection.
type Call = (usize, Connection);

/// What a rank keeps of its join. It lives, and listens, until its last line is dropped.
pub(crate) struct Endpoint {
    /// The id of its member.
    pub(super) id: u128,
    pub(super) key: Key,
    pub(super) settings: Settings,
    /// The launcher's local rank, or else this rank's position among those on its kernel.
    pub local_rank: usize,
    /// Whether the whole job's ranks outnumber the cores on this host.
    pub crowded_here: bool,
    /// Whether they do on any host.
    pub crowded_anywhere: bool,
    // A line's queue holds at most one call from each peer.
    lines: Mutex<HashMap<u64, UnboundedSender<Call>>>,
    next_line: AtomicU64,
    answering: AbortHandle,
    /// Sent again and again while no call can be accepted, with the reason.
    pub(super) jams: watch::Sender<String>,
}

impl Endpoint {
    /// Starts to answer calls, and returns the first line.
    pub(super) fn open(settings: Settings, key: &Key, roster: &Roster, mut listeners: Listeners) -> Line {
        let (rank, world) = (settings.rank, roster.world());
        listeners
            .shm
            .take_if(|_| !(0..world).any(|p| p != rank && roster.transport(rank, p) == Transport::Shm));
        let id = roster.member(rank).id;
        let door = Door::new(listeners, Identity::new(key.for_member(id), ANY_RANK).into(), world);
        // No call may be answered before the first line exists.
        let (introduce, introduced) = oneshot::channel();
        let answering = tokio::spawn(async move {
            if let Ok(endpoint) = introduced.await {
                answer(door, endpoint).await;
            }
        });
        let endpoint = Arc::new(Self {
            id,
            key: key.clone(),
            local_rank: settings.local_rank.unwrap_or_else(|| roster.local_rank(rank)),
            settings,
            crowded_here: roster.is_crowded(rank),
            crowded_anywhere: roster.any_host_is_crowded(),
            lines: Mutex::default(),
            next_line: AtomicU64::new(FIRST_LINE),
            answering: answering.abort_handle(),
            jams: watch::Sender::default(),
        });
        let line = endpoint.reserve();
        let _ = introduce.send(Arc::downgrade(&endpoint));
        line
    }

    /// A line for a new communicator. Its number is never used again.
    pub fn reserve(self: &Arc<Self>) -> Line {
        let number = self.next_line.fetch_add(1, Ordering::Relaxed);
        let (queue, calls) = unbounded_channel();
        self.lines.lock().insert(number, queue);
        Line { endpoint: self.clone(), number, calls }
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        self.answering.abort();
    }
}

/// Where the calls for one communicator arrive. Dropping it hangs up on them, and on later ones.
pub(crate) struct Line {
    pub(super) endpoint: Arc<Endpoint>,
    number: u64,
    pub(super) calls: UnboundedReceiver<Call>,
}

impl Line {
    /// What the other ranks need to call this line.
    pub fn number(&self) -> u64 {
        self.number
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        self.endpoint.lines.lock().remove(&self.number);
    }
}

async fn answer(mut door: Door, endpoint: Weak<Endpoint>) {
    let mut admitted = FuturesUnordered::new();
    loop {
        tokio::select! {
            arrival = door.next() => match arrival {
                Arrival::Admitted { rank, mut connection } => admitted.push(async move {
                    io::Result::Ok((connection.stream().read_u64_le().await?, (rank, connection)))
                }),
                Arrival::Refused { .. } => {}
                Arrival::Jammed(cause) => {
                    tracing::warn!(%cause, "cannot accept a link");
                    endpoint.upgrade().inspect(|endpoint| drop(endpoint.jams.send_replace(cause.to_string())));
                }
            },
            Some(asked) = admitted.next() => {
                if let (Ok((number, call)), Some(endpoint)) = (asked, endpoint.upgrade())
                    && let Some(queue) = endpoint.lines.lock().get(&number)
                {
                    let _ = queue.send(call);
                }
            }
        }
    }
}
