//! A rank's listeners, which all the communicators that derive from one join share.
//!
//! Each communicator has a [`Line`], whose number means something on its own rank only. A rank reserves
//! the line before it tells anyone the number, so a call that comes early waits in the line's queue, and
//! a call to a number that has no line is for a communicator that has closed.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use fanfold_core::Result;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use parking_lot::Mutex;
use tokio::io::AsyncReadExt;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::contact::{Callers, Contact};
use super::door::{Arrival, Door};
use super::frame::write_frame;
use super::handshake::{ANY_RANK, Identity};
use super::roster::Roster;
use super::secret::Key;
use super::settings::Settings;
use super::socket::{Connection, Listeners};
use crate::membership::{Fate, Survivors};

/// The line of the communicator that a join returns, on every rank.
pub(super) const FIRST_LINE: u64 = 0;

/// Added to a line's number by a caller that only asks what became of it.
pub(super) const INQUIRY: u64 = 1 << 63;

/// Added to a line's number for its shadow: a second line, on which the same ranks can gather a trace.
pub(super) const SHADOW: u64 = 1 << 62;

/// A line is dropped a moment after its links have said goodbye, so an inquiry waits for that.
const CLOSING: Duration = Duration::from_secs(1);

/// The caller's rank in the line's communicator, and its connection.
type Call = (usize, Connection);

/// What a rank keeps of its join. It lives, and listens, until its last line is dropped.
pub(crate) struct Station {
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
    /// Who went on from each communicator that was shrunk or grown, by its line.
    decisions: Mutex<HashMap<u64, Survivors>>,
    /// Its latest TCP port.
    contact: Mutex<Option<Contact>>,
    /// Dropping it ends the tasks, which closes the listeners.
    answering: Mutex<JoinSet<()>>,
    /// Sent again and again while no call can be accepted, with the reason.
    pub(super) jams: watch::Sender<String>,
}

impl Station {
    /// Starts to answer calls, and returns the first line.
    pub(super) fn open(settings: Settings, key: &Key, roster: &Roster, listeners: Listeners) -> Line {
        let (rank, member) = (settings.rank, roster.member(settings.rank));
        let station = Arc::new(Self {
            id: member.id,
            key: key.clone(),
            local_rank: settings.local_rank.unwrap_or_else(|| roster.local_rank(rank)),
            crowded_here: roster.is_crowded(rank),
            crowded_anywhere: settings.crowded_anywhere.unwrap_or_else(|| roster.any_host_is_crowded()),
            settings,
            lines: Mutex::default(),
            next_line: AtomicU64::new(FIRST_LINE),
            decisions: Mutex::default(),
            contact: Mutex::new(member.contact.clone()),
            answering: Mutex::default(),
            jams: watch::Sender::default(),
        });
        // No call may be answered before the first line exists.
        let line = station.reserve();
        station.answer_on(listeners, roster.world());
        line
    }

    fn answer_on(self: &Arc<Self>, listeners: Listeners, world: usize) {
        let door = Door::new(listeners, Identity::new(self.key.for_member(self.id), ANY_RANK), world);
        self.answering.lock().spawn(answer(door, Arc::downgrade(self)));
    }

    /// Opens a TCP port, unless it has one that `callers` can reach. An earlier one stays open.
    pub(super) fn listen(self: &Arc<Self>, callers: Callers, world: usize) -> Result<()> {
        let serves = |contact: Contact| matches!(callers, Callers::Local) || !contact.addresses.is_empty();
        if !self.contact().is_some_and(serves) {
            let (listener, contact) = Contact::open(&self.settings, callers)?;
            self.answer_on(Listeners { shm: None, tcp: Some(listener) }, world);
            *self.contact.lock() = Some(contact);
        }
        Ok(())
    }

    pub(super) fn contact(&self) -> Option<Contact> {
        self.contact.lock().clone()
    }

    /// Notes who went on from the communicator of a line. Call it before that line is dropped.
    pub(super) fn record(&self, line: u64, survivors: Survivors) {
        self.decisions.lock().insert(line, survivors);
    }

    /// A line for a new communicator. Its number is never used again.
    pub fn reserve(self: &Arc<Self>) -> Line {
        let number = self.next_line.fetch_add(1, Ordering::Relaxed);
        let mut line = self.line(number);
        line.shadow = Some(Box::new(self.line(number | SHADOW)));
        line
    }

    fn line(self: &Arc<Self>, number: u64) -> Line {
        let (queue, calls) = unbounded_channel();
        self.lines.lock().insert(number, queue);
        Line { station: self.clone(), number, calls, shadow: None }
    }
}

/// Where the calls for one communicator arrive. Dropping it hangs up on them, and on later ones.
pub(crate) struct Line {
    pub(super) station: Arc<Station>,
    number: u64,
    pub(super) calls: UnboundedReceiver<Call>,
    pub(super) shadow: Option<Box<Line>>,
}

impl Line {
    /// What the other ranks need to call this line.
    pub fn number(&self) -> u64 {
        self.number
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        self.station.lines.lock().remove(&self.number);
    }
}

async fn answer(mut door: Door, station: Weak<Station>) {
    let mut admitted = FuturesUnordered::new();
    loop {
        tokio::select! {
            arrival = door.next() => match arrival {
                Arrival::Admitted { rank, connection } => admitted.push(route((rank, connection), &station)),
                Arrival::Refused { .. } => {}
                Arrival::Jammed(cause) => {
                    tracing::warn!(%cause, "cannot accept a link");
                    station.upgrade().inspect(|station| drop(station.jams.send_replace(cause.to_string())));
                }
            },
            Some(_) = admitted.next() => {}
        }
    }
}

/// Passes a call on to the line that it names, or tells the caller what became of that line.
async fn route(mut call: Call, station: &Weak<Station>) -> Option<()> {
    let asked = call.1.stream().read_u64_le().await.ok()?;
    let line = asked & !INQUIRY;
    let queue = station.upgrade()?.lines.lock().get(&line).cloned();
    if asked == line {
        return queue?.send(call).ok();
    }
    let is_open = match queue {
        Some(queue) => timeout(CLOSING, queue.closed()).await.is_err(),
        None => false,
    };
    let decided = station.upgrade()?.decisions.lock().get(&line).cloned().map(Fate::Decided);
    write_frame(call.1.stream(), &decided.unwrap_or(if is_open { Fate::Unknown } else { Fate::Dead }))
        .await
        .ok()
}
