//! How ranks ask each other what they are doing. It all runs on the control thread.
//!
//! No receive waits for questions, since a sleeping call makes every frame ring a bell. The NIC actor
//! reports each message of the [`LANE`] instead, and only then is it received.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use fanfold_core::{DataType, Error, Result, ViewMut};
use futures::future::{BoxFuture, Shared};
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::runtime::Handle;
use tokio::sync::oneshot;

use super::report::{Awaited, RankReport, Report};
use crate::pipeline::{Clock, Destination, Lane, LaneId, Node, Realm, Receive, Transmit};

pub(crate) const LANE: LaneId = LaneId { realm: Realm::Inquiry, number: 0 };

/// A control thread answers in milliseconds. The rest is for opening a link on a loaded host.
const PATIENCE: Duration = Duration::from_secs(2);
/// A timeout is asked about on every rank at once, so each asks few: the chain of waiting, in a large world.
const MOST_ASKED_AT_A_TIMEOUT: usize = 16;
/// The timeouts within this of one that was looked into share its report.
const INVESTIGATION_INTERVAL: Duration = Duration::from_secs(1);
/// Far above the most calls, with the most peers and the longest errors.
const LONGEST_NOTE_BYTES: usize = 64 << 20;

#[derive(Serialize, Deserialize)]
enum Note {
    Question(u64),
    Answer(u64, RankReport),
}

/// A node's open questions, and its report on the last timeout.
#[derive(Debug, Default)]
pub(super) struct Desk {
    /// Unset in a simulation, where a timeout starts no inquiry.
    node: OnceLock<(Weak<Node>, Handle)>,
    questions: Mutex<(u64, HashMap<u64, oneshot::Sender<RankReport>>)>,
    investigation: Mutex<Option<(Instant, Shared<BoxFuture<'static, Report>>)>>,
}

struct Bytes(Vec<u8>);

impl Destination for Bytes {
    fn prepare(&mut self, rank: usize, count: usize) -> Result<()> {
        if count > LONGEST_NOTE_BYTES {
            return Err(Error::MessageTooLong { from: rank, count, capacity: LONGEST_NOTE_BYTES });
        }
        self.0.resize(count, 0);
        Ok(())
    }

    fn view(&mut self) -> ViewMut<'_> {
        (&mut self.0[..]).into()
    }
}

async fn say(lane: &Lane, to: usize, note: &Note, patience: Duration) -> Result<()> {
    let bytes = postcard::to_stdvec(note).map_err(|cause| Error::system("encode a report", cause))?;
    Transmit::new(lane, to, DataType::U8, Ok(bytes[..].into()), patience).await
}

/// Receives one message that has begun to arrive from `peer`, and acts on it.
pub(crate) async fn hear(node: Arc<Node>, peer: usize) -> Option<()> {
    let lane = Lane::new(node, LANE);
    let mut receive = Receive::new(&lane, Some(peer), DataType::U8, Bytes(Vec::new()), Some(PATIENCE));
    (&mut receive).await.ok()?;
    match postcard::from_bytes(&receive.destination().0).ok()? {
        Note::Question(id) => {
            say(&lane, peer, &Note::Answer(id, lane.node().flight_report()), PATIENCE).await.ok()
        }
        Note::Answer(id, report) => {
            lane.node().recorder.desk.questions.lock().1.remove(&id)?.send(report).ok()
        }
    }
}

/// It holds the node only while it sends, so that a silent peer does not keep a dropped communicator open.
async fn ask(node: &Weak<Node>, peer: usize, patience: Duration) -> Result<RankReport, String> {
    let lane = Lane::new(node.upgrade().ok_or_else(|| Error::Closed.to_string())?, LANE);
    let (answerer, answer) = oneshot::channel();
    let id = {
        let (asked, open) = &mut *lane.node().recorder.desk.questions.lock();
        *asked += 1;
        open.insert(*asked, answerer);
        *asked
    };
    let exchange = async move {
        say(&lane, peer, &Note::Question(id), Duration::MAX).await?;
        drop(lane);
        answer.await.map_err(|_| Error::Closed)
    };
    let outcome = tokio::time::timeout(patience, exchange).await;
    node.upgrade().map(|node| node.recorder.desk.questions.lock().1.remove(&id));
    match outcome {
        Ok(outcome) => outcome.map_err(|cause| cause.to_string()),
        Err(_) => {
            Err(format!("nothing came within {patience:?}, so its process is stopped, gone or cut off"))
        }
    }
}

/// Asks `first`, and then the ranks that any is waiting for, until `most` have been asked. Half of those
/// are kept for ranks that have not entered a call, since the fault is likelier to lie with them.
async fn gather(
    node: Weak<Node>,
    own: RankReport,
    first: Vec<Awaited>,
    most: usize,
    patience: Duration,
) -> Report {
    let (node, mut asked, mut answers) = (&node, BTreeSet::from([own.rank]), FuturesUnordered::new());
    let (mut wanted, mut report) = (first, Report { ranks: vec![own], unanswered: Vec::new() });
    loop {
        for Awaited { rank: peer, entered } in wanted.drain(..) {
            if asked.len() <= (if entered { most / 2 } else { most }) && asked.insert(peer) {
                answers.push(async move { (peer, ask(node, peer, patience).await) });
            }
        }
        match answers.next().await {
            Some((_, Ok(answer))) => {
                wanted.extend(answer.awaited());
                report.ranks.push(answer);
            }
            Some((peer, Err(why))) => report.unanswered.push((peer, why)),
            None => break,
        }
    }
    report.ranks.sort_by_key(|answer| answer.rank);
    report.unanswered.sort();
    report
}

fn everyone(world: usize) -> Vec<Awaited> {
    (0..world).map(|rank| Awaited { rank, entered: false }).collect()
}

/// Asks every rank, and gives each at most `timeout`. It needs a tokio runtime.
/// Dropping it has no effect on any call.
pub fn survey(node: &Arc<Node>, timeout: Duration) -> impl Future<Output = Report> + Send + 'static {
    let everyone = everyone(node.world());
    gather(Arc::downgrade(node), node.flight_report(), everyone, usize::MAX, timeout.min(PATIENCE))
}

/// The report on the node's last timeout, if it has had one. Dropping the future does not stop the report.
pub fn timeout_report(node: &Node) -> Option<impl Future<Output = Report> + Send + 'static> {
    node.recorder.desk.investigation.lock().as_ref().map(|(_, report)| report.clone())
}

/// Has a new node look into its timeouts, on the current runtime.
pub(crate) fn start(node: &Arc<Node>) {
    if node.manner.clock == Clock::Real {
        let _ = node.recorder.desk.node.set((Arc::downgrade(node), Handle::current()));
    }
}

/// Starts a report on a call that is overdue. It takes no turn, so the caller may hold them.
#[cold]
pub(crate) fn investigate(node: &Node, is_expected: bool) {
    let Some((weak, runtime)) = node.recorder.desk.node.get() else { return };
    let mut investigation = node.recorder.desk.investigation.lock();
    if investigation.as_ref().is_some_and(|(began, _)| began.elapsed() < INVESTIGATION_INTERVAL) {
        return;
    }
    let (weak, rank, world) = (weak.clone(), node.rank(), node.world());
    let task = runtime.spawn(async move {
        let Some(own) = weak.upgrade().map(|node| node.flight_report()) else { return Report::default() };
        let first = if world <= MOST_ASKED_AT_A_TIMEOUT { everyone(world) } else { own.awaited().collect() };
        let report = gather(weak, own, first, MOST_ASKED_AT_A_TIMEOUT, PATIENCE).await;
        match is_expected {
            true => tracing::debug!(target: "fanfold", rank, "a receive timed out: {report}"),
            false => tracing::warn!(target: "fanfold", rank, "a call timed out: {report}"),
        }
        report
    });
    *investigation = Some((Instant::now(), task.map(Result::unwrap_or_default).boxed().shared()));
}
