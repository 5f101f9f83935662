//! Takes a rank's events to the writer, and finds the next writer when one goes.

use std::os::unix::fs::FileExt;
use std::pin::pin;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use fanfold_actors::observe::{gpu, now};
use fanfold_core::{Error, Result};
use futures::future::{Either, select};
use serde::{Deserialize, Serialize};

use super::clock::{self, Alignment, Reading};
use super::session::{Life, Progress, Session, any_is_running};
use super::{file, writer};
use crate::Communicator;
use crate::note::{hear, say};

/// The lane on which a writer leaves its file to a rank that cannot see it. An empty message ends it.
pub(super) const BEQUEST: u64 = 0;

/// A rank that is killed loses the events of about this long.
const TICK: Duration = Duration::from_millis(100);
/// What a tick takes, which is under a hundredth of a core. A burst waits on the tape for later ticks.
const BATCH_EVENTS: usize = 2048;
/// The time is asked so often in a row, since the first questions find the writer asleep.
const QUESTIONS: usize = 12;
const READING_INTERVAL: Duration = Duration::from_secs(2);

/// What a rank says to the writer.
#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    /// It is answered with a [`Time`], and brings the reading that the last one gave.
    Time { clock: String, reading: Option<Reading> },
    /// The next message has the events. It is answered with `()` once they are in the file.
    Events { sees_file: bool, is_last: bool },
}

#[derive(Serialize, Deserialize)]
pub(super) struct Time {
    pub trace: u64,
    pub now: u64,
    /// The one to use, once the writer has a reading of the clock.
    pub alignment: Option<Alignment>,
    pub is_writers_clock: bool,
}

/// The rank's own events, a batch at a time.
pub(super) struct Source<'a> {
    session: &'a Session,
    /// The batch that no writer has taken yet, and whether it is the last.
    held: Option<(Vec<u8>, bool)>,
    /// How many more to take, once the rank is leaving. Other threads could go on making events for ever.
    left: Option<usize>,
    dropped: u64,
}

impl Source<'_> {
    /// Waits for the next tick, unless the rank is leaving. Cancel-safe.
    pub async fn next(&mut self) -> &(Vec<u8>, bool) {
        let Session { page, trace, life, .. } = self.session;
        if self.held.is_none() {
            let mut life = life.subscribe();
            let is_leaving =
                tokio::time::timeout(TICK, life.wait_for(|&life| life > Life::Running)).await.is_ok();
            if self.left.is_none() {
                gpu::flush(is_leaving && !any_is_running());
                self.left = is_leaving.then(|| page.tape.waiting());
            }
            self.left = self.left.map(|left| left.saturating_sub(BATCH_EVENTS));
            let alignment = *trace.alignment.lock();
            let batch = page.take(BATCH_EVENTS, alignment);
            if batch.dropped > 0 {
                self.dropped += batch.dropped;
                metrics::counter!("fanfold_trace_dropped_total").increment(batch.dropped);
            }
            self.held = Some((batch.json, self.left == Some(0)));
        }
        self.held.get_or_insert_default()
    }

    /// Lets go of the batch, and returns whether it was the last.
    pub fn taken(&mut self) -> bool {
        let is_last = self.held.take().is_some_and(|(_, is_last)| is_last);
        if is_last && self.dropped > 0 {
            tracing::warn!(dropped = self.dropped, "events came faster than the trace could be written");
        }
        self.session.reach(if is_last { Progress::Flushed } else { Progress::Recording });
        is_last
    }
}

/// Returns once the file has all of the rank's events, and no other rank needs this one to write.
pub(super) async fn run(session: &Session, comm: &Communicator) {
    let mut source = Source { session, held: None, left: None, dropped: 0 };
    for writer in 0..comm.rank() {
        // Only sending knows whether the last batch was taken, so it runs to its end.
        let (sending, bequest) = (send_to(&mut source, comm, writer), inherit(session, comm, writer));
        match select(pin!(sending), pin!(bequest)).await {
            Either::Left((Ok(()), _)) => return,
            Either::Left((Err(_), bequest)) => drop(bequest.await),
            Either::Right((_, sending)) => {
                if sending.await.is_ok() {
                    return;
                }
            }
        }
        session.page.retitle();
    }
    writer::run(session, source, comm).await;
}

async fn send_to(source: &mut Source<'_>, comm: &Communicator, writer: usize) -> Result<()> {
    let (session, trace) = (source.session, &source.session.trace);
    let (mut has_writers_clock, mut read_at, mut sees_file) = (false, None::<Instant>, false);
    loop {
        if !has_writers_clock {
            // One question makes no reading, but learns what the host's other ranks have found.
            let is_due = read_at.is_none_or(|time| time.elapsed() >= READING_INTERVAL);
            has_writers_clock = set_clock(session, comm, writer, if is_due { QUESTIONS } else { 1 }).await?;
            if is_due {
                read_at = Some(Instant::now());
                sees_file = sees_file || file::is_here(&trace.path, trace.id.load(Relaxed));
            }
        }
        let (json, is_last) = source.next().await;
        say(comm, writer, &Request::Events { sees_file, is_last: *is_last }).await?;
        comm.send(json, writer).await?;
        hear::<()>(comm, writer).await?;
        if source.taken() {
            return Ok(());
        }
    }
}

/// Returns whether the writer has the same clock, so that there is no need to ask again.
async fn set_clock(session: &Session, comm: &Communicator, writer: usize, questions: usize) -> Result<bool> {
    let mut reading = None;
    for _ in 0..questions {
        let (question, asked) = (Request::Time { clock: clock::IDENTITY.clone(), reading }, now());
        say(comm, writer, &question).await?;
        let time: Time = hear(comm, writer).await?;
        reading = Some(Reading::new(asked, time.now, now()));
        if let Some(alignment) = time.alignment {
            *session.trace.alignment.lock() = alignment;
            session.trace.id.store(time.trace, Relaxed);
        }
        if time.is_writers_clock {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Resolves when the writer has gone, or has left its file to this rank.
async fn inherit(session: &Session, comm: &Communicator, writer: usize) -> Result<()> {
    let (lane, path) = (comm.lane(BEQUEST), &session.trace.path);
    let mut piece = lane.recv_vec::<u8>(writer).await?.data;
    let failed = |cause| Error::system("take over the trace", cause);
    let (file, mut offset) = (file::open(path).map_err(failed)?, 0);
    while !piece.is_empty() {
        file.write_all_at(&piece, offset).map_err(failed)?;
        offset += piece.len() as u64;
        session.reach(Progress::Recording);
        piece = lane.recv_vec(writer).await?.data;
    }
    file.set_len(offset).map_err(failed)
}
