//! The rank that writes the file: its own events, and those of every rank above it.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use fanfold_actors::observe::now;
use fanfold_core::{Error, Result};
use futures::future::{join, join_all};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::timeout;

use super::clock::{self, Clocks, Reading};
use super::file;
use super::relay::{BEQUEST, Request, Source, Time};
use super::session::{Life, PATIENCE, Progress, Session};
use crate::Communicator;
use crate::note::{hear, say};

/// Ranks that end together do so within this, and waiting spares each a turn as the writer. It is short
/// enough for peers still to learn of an exit within a second.
const GRACE: Duration = Duration::from_millis(250);
/// How long an exiting writer waits for ranks that cannot see its file, to keep the trace on its host.
const LINGER: Duration = Duration::from_secs(5);
const PIECE_BYTES: usize = 4 << 20;

struct Writer<'a> {
    session: &'a Session,
    comm: &'a Communicator,
    file: File,
    has_failed: AtomicBool,
    clocks: Mutex<Clocks>,
    /// The ranks that have more to send, and whether each is known to see the file.
    others: watch::Sender<BTreeMap<usize, bool>>,
}

/// Returns when every rank has finished, or when this one's process exits and the next can go on.
pub(super) async fn run(session: &Session, mut source: Source<'_>, comm: &Communicator) {
    let file = match session.trace.adopt() {
        Ok(file) => file,
        Err(cause) => return tracing::warn!(path = ?session.trace.path, %cause, "cannot take over the trace"),
    };
    let above = comm.rank() + 1..comm.world_size();
    let others = watch::Sender::new(above.clone().map(|rank| (rank, false)).collect());
    let writer = &Writer { session, comm, file, has_failed: false.into(), clocks: Mutex::default(), others };
    let serving = join_all(above.map(async |rank| {
        let _ = writer.serve(rank).await;
        writer.others.send_modify(|others| _ = others.remove(&rank));
    }));
    let own = async {
        loop {
            writer.append(&source.next().await.0);
            if source.taken() {
                break writer.await_end().await;
            }
            tokio::task::yield_now().await;
        }
    };
    tokio::select! {
        biased;
        _ = join(serving, std::future::pending::<()>()) => {}
        () = own => {}
    }
    let heir = writer.others.borrow().first_key_value().map(|(&rank, &sees_file)| (rank, sees_file));
    if let Some((heir, false)) = heir {
        tracing::info!(heir, path = ?session.trace.path, "the whole trace will be on the host of a later rank");
        let _ = writer.bequeath(heir).await;
    }
}

impl Writer<'_> {
    fn append(&self, events: &[u8]) {
        if !events.is_empty()
            && let Err(cause) = file::append(&self.file, events)
            && !self.has_failed.swap(true, Relaxed)
        {
            tracing::warn!(path = ?self.session.trace.path, %cause, "the trace is dropping events");
        }
    }

    async fn serve(&self, rank: usize) -> Result<()> {
        let comm = self.comm;
        loop {
            match hear(comm, rank).await? {
                Request::Time { clock, reading } => say(comm, rank, &self.tell_time(&clock, reading)).await?,
                Request::Events { sees_file, is_last } => {
                    self.append(&comm.recv_vec(rank).await?.data);
                    self.others.send_modify(|others| _ = others.insert(rank, sees_file));
                    say(comm, rank, &()).await?;
                    if is_last {
                        return Ok(());
                    }
                }
            }
        }
    }

    fn tell_time(&self, clock: &str, reading: Option<Reading>) -> Time {
        let (trace, mut clocks) = (&self.session.trace, self.clocks.lock());
        let (own, is_writers_clock, now) = (*trace.alignment.lock(), clock == *clock::IDENTITY, now());
        if let Some(reading) = reading {
            // A writer that took over is itself only aligned to the first one's clock.
            clocks.adopt(clock, reading.widen(own.error), now);
        }
        let alignment = if is_writers_clock { Some(own) } else { clocks.alignment(clock) };
        Time { trace: trace.id.load(Relaxed), now: own.apply(now), alignment, is_writers_clock }
    }

    /// Resolves when no rank is left, or the process is exiting and has waited enough.
    async fn await_end(&self) {
        let until = async |is_met: fn(&BTreeMap<usize, bool>) -> bool| {
            drop(self.others.subscribe().wait_for(is_met).await)
        };
        let exiting = async {
            drop(self.session.life.subscribe().wait_for(|&life| life == Life::Exiting).await);
            tokio::time::sleep(GRACE).await;
            let next_sees_file = |others: &BTreeMap<usize, bool>| others.values().next() != Some(&false);
            if !next_sees_file(&self.others.borrow()) {
                // The others may be waiting for this rank, and would end only once it had gone.
                self.session.nodes().iter().for_each(|node| drop(node.close()));
                let _ = timeout(LINGER, until(next_sees_file)).await;
            }
        };
        tokio::select! {
            () = until(BTreeMap::is_empty) => {}
            () = exiting => {}
        }
    }

    async fn bequeath(&self, heir: usize) -> Result<()> {
        let lane = self.comm.lane(BEQUEST).with_timeout(PATIENCE);
        let (mut piece, mut offset) = (vec![0; PIECE_BYTES], 0);
        loop {
            self.session.reach(Progress::Flushed);
            let len = self
                .file
                .read_at(&mut piece, offset)
                .map_err(|cause| Error::system("read the trace", cause))?;
            lane.send(&piece[..len], heir).await?;
            offset += len as u64;
            if len == 0 {
                return Ok(());
            }
        }
    }
}
