//! A rank's part in a trace, from its join until its last communicator has gone or its process exits.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::pin::Pin;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, OnceLock, Weak};
use std::time::Duration;

use fanfold_actors::control;
use fanfold_actors::observe::{Tape, at_exit, gpu, now};
use fanfold_actors::pipeline::Node;
use fanfold_core::{Error, MAX_WORLD, Result};
use futures::future::{OptionFuture, join_all};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::watch;

use super::clock::{self, Alignment};
use super::page::Page;
use super::{file, relay};
use crate::Communicator;
use crate::futures::block_on;
use crate::join::Membership;
use crate::wiring::{self, Opening};

const TRACE: &str = "FANFOLD_TRACE";

/// How long closing or exiting waits for a trace that is getting nowhere, as when its writer is stopped.
pub(super) const PATIENCE: Duration = Duration::from_secs(10);
/// A trace's time starts this long before its file, since other ranks may have joined first.
const HEAD_START_NANOS: u64 = 10_000_000_000;
/// Pages above the first ranks' are for newcomers, whose ranks may have been those of others.
const NEWCOMERS_PAGES: u32 = Tape::NUMBERS - MAX_WORLD as u32 - 1;

/// What this process knows of the trace at a path. All the jobs that it is in share that.
#[derive(Default)]
pub(super) struct Trace {
    pub path: PathBuf,
    /// Tells its file from an older one. It is 0 until this process has begun the trace or heard of it.
    pub id: AtomicU64,
    /// That of this host's clock.
    pub alignment: Mutex<Alignment>,
    pages: Mutex<HashMap<u32, Arc<Page>>>,
}

impl Trace {
    /// Opens the file to write, and begins the trace if nobody has.
    pub fn adopt(&self) -> std::io::Result<std::fs::File> {
        if self.id.compare_exchange(0, clock::random(), Relaxed, Relaxed).is_ok() {
            *self.alignment.lock() = Alignment { offset: HEAD_START_NANOS.wrapping_sub(now()), error: 0 };
        }
        file::adopt(&self.path, self.id.load(Relaxed))
    }
}

/// How far the application has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Life {
    Running,
    /// It has no communicator left.
    Left,
    Exiting,
}

/// How far the session has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Progress {
    Recording,
    /// The file has all of this rank's events.
    Flushed,
    Ended,
}

pub(super) struct Session {
    pub trace: Arc<Trace>,
    pub page: Arc<Page>,
    pub life: watch::Sender<Life>,
    /// It is also sent again at each step of flushing or ending.
    pub progress: watch::Sender<Progress>,
    member: u128,
    stay: Weak<Stay>,
    nodes: Mutex<Vec<Weak<Node>>>,
    /// The control thread's, which keeps time even while the file blocks the trace's thread.
    clock: Handle,
}

/// Held by each open communicator of a session.
struct Stay(Arc<Session>);

impl Drop for Stay {
    fn drop(&mut self) {
        self.0.life.send_modify(|life| *life = Life::Left.max(*life));
    }
}

#[derive(Default)]
struct Presence(Mutex<Option<Arc<Stay>>>);

/// Those that have not ended, oldest first.
static SESSIONS: Mutex<Vec<Arc<Session>>> = Mutex::new(Vec::new());
/// The process that has the thread of the sessions. A forked child has not.
static OWNER: AtomicU32 = AtomicU32::new(0);

/// Starts a communicator's node, and records it if its rank records a trace. Runs on the control thread.
pub(crate) fn start(mut membership: Membership) -> Result<(Arc<Node>, Opening)> {
    let member = membership.roster.member(membership.rank).id;
    let stay = match path().filter(|_| membership.fresh_ranks().next().is_some()) {
        Some(path) => begin(&path, member, &mut membership)?,
        None => SESSIONS
            .lock()
            .iter()
            .rfind(|session| session.member == member)
            .and_then(|session| session.stay.upgrade()),
    };
    let (node, opening) = wiring::start(membership)?;
    if let Some(stay) = stay {
        node.record_on(Some(stay.0.page.tape.clone()));
        let mut nodes = stay.0.nodes.lock();
        nodes.retain(|node| node.strong_count() > 0);
        nodes.push(Arc::downgrade(&node));
        drop(nodes);
        *node.extension::<Presence>().0.lock() = Some(stay);
    }
    Ok((node, opening))
}

/// Notes that a communicator has closed. If it was the rank's last, the file has its events when this resolves.
pub(crate) fn leave(node: &Node) -> impl Future<Output = ()> + Send + 'static {
    let stay = node.extension::<Presence>().0.lock().take();
    let session = stay.and_then(Arc::into_inner).map(|stay| stay.0.clone());
    let flushed = OptionFuture::from(session.map(|session| session.reaches(Progress::Flushed)));
    async { drop(flushed.await) }
}

fn path() -> Option<PathBuf> {
    let value = std::env::var_os(TRACE)?;
    let path = value.to_str().map_or(Path::new(&value), |text| Path::new(text.trim()));
    // It fails for an empty path, and the application may change its folder later.
    std::path::absolute(path).ok()
}

fn begin(path: &Path, member: u128, membership: &mut Membership) -> Result<Option<Arc<Stay>>> {
    static TRACES: LazyLock<Mutex<HashMap<PathBuf, Arc<Trace>>>> = LazyLock::new(Mutex::default);
    let new = || Arc::new(Trace { path: path.into(), ..Trace::default() });
    let (trace, rank) = (TRACES.lock().entry(path.into()).or_insert_with(new).clone(), membership.rank);
    let is_join = membership.fresh_ranks().count() == membership.roster.world();
    if is_join && rank == 0 {
        let problem =
            |cause| format!("cannot write {path:?}: {cause}: name a file in a folder of rank 0's host");
        trace.adopt().map_err(|cause| Error::Setting { name: TRACE.into(), problem: problem(cause) })?;
    }
    let earlier =
        SESSIONS.lock().iter().find(|session| session.member == member).map(|session| session.page.clone());
    let page = earlier.unwrap_or_else(|| {
        let (number, title) = match is_join {
            true => (rank, format!("rank {rank}")),
            false => (
                MAX_WORLD + (member % u128::from(NEWCOMERS_PAGES)) as usize,
                format!("newcomer, rank {rank}"),
            ),
        };
        let number = number as u32 + 1;
        trace.pages.lock().entry(number).or_insert_with(|| Arc::new(Page::new(number, title))).clone()
    });

    let (runtime, Some(shadow)) = (runtime()?, membership.take_shadow()) else { return Ok(None) };
    let (clock, (node, _)) = (control::runtime()?.clone(), wiring::start(shadow)?);
    node.record_on(None);
    page.tape.start();
    gpu::start();
    let stay = Arc::new_cyclic(|stay| {
        let (life, progress) = (watch::Sender::new(Life::Running), watch::Sender::new(Progress::Recording));
        let (stay, nodes) = (stay.clone(), Mutex::default());
        Stay(Arc::new(Session { trace, page, life, progress, member, stay, nodes, clock }))
    });
    let session = stay.0.clone();
    SESSIONS.lock().push(session.clone());
    runtime.spawn(async move {
        let comm = Communicator::on(node, Duration::MAX);
        relay::run(&session, &comm).await;
        session.reach(Progress::Flushed);
        let _ = comm.close().await;
        SESSIONS.lock().retain(|other| !Arc::ptr_eq(other, &session));
        session.reach(Progress::Ended);
    });
    Ok(Some(stay))
}

/// A thread of its own, since a file can block and the control thread must not.
fn runtime() -> Result<&'static Handle> {
    static RUNTIME: OnceLock<Handle> = OnceLock::new();
    if let Some(runtime) = RUNTIME.get() {
        return Ok(runtime);
    }
    let runtime =
        control::start("fanfold-trace").map_err(|cause| Error::system("start the trace's thread", cause))?;
    OWNER.store(std::process::id(), Relaxed);
    // Handlers run in reverse order, so CUPTI's own must be there first.
    gpu::start();
    at_exit(end_sessions);
    Ok(RUNTIME.get_or_init(|| runtime))
}

/// Other threads still run while a process exits.
extern "C" fn end_sessions() {
    if OWNER.load(Relaxed) != std::process::id() {
        return;
    }
    let sessions = SESSIONS.lock().clone();
    for session in &sessions {
        session.nodes().iter().for_each(|node| node.record_unfinished());
        session.life.send_replace(Life::Exiting);
    }
    let mut ended = join_all(sessions.into_iter().map(|session| session.reaches(Progress::Ended)));
    block_on(&mut |cx| Pin::new(&mut ended).poll(cx));
}

/// Whether some rank of this process has a communicator that it records.
pub(super) fn any_is_running() -> bool {
    SESSIONS.lock().iter().any(|session| *session.life.borrow() == Life::Running)
}

impl Session {
    /// The application's nodes that are left.
    pub fn nodes(&self) -> Vec<Arc<Node>> {
        self.nodes.lock().iter().filter_map(Weak::upgrade).collect()
    }

    pub fn reach(&self, reached: Progress) {
        self.progress.send_modify(|progress| {
            if *progress == Progress::Recording && reached > Progress::Recording {
                self.page.tape.stop();
            }
            *progress = reached.max(*progress);
        });
    }

    /// Resolves when it has come so far, or has been getting nowhere for too long.
    fn reaches(self: Arc<Self>, goal: Progress) -> impl Future<Output: Send> + Send + Unpin {
        let mut progress = self.progress.subscribe();
        self.clock.clone().spawn(async move {
            while *progress.borrow_and_update() < goal {
                if tokio::time::timeout(PATIENCE, progress.changed()).await.is_err() {
                    return tracing::warn!(path = ?self.trace.path, "gave up waiting for the trace's writer");
                }
            }
        })
    }
}
