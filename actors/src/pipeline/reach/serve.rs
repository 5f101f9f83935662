//! The owner's side of an access. Each is a task on the control thread, so the application need not poll.

use std::pin::pin;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use fanfold_core::{DataType, Error, Result, View, ViewMut, WindowError};
use futures::FutureExt;
use futures::future::maybe_done;
use tokio::sync::mpsc;

use super::granted::{Granted, HolderId};
use super::near::Location;
use super::pipe::Pipe;
use super::place::{Place, copy};
use super::pool::Claim;
use super::request::{Atomic, LONGEST_REQUEST_BYTES, Means, Opened, Request, UNASKED_BYTES, Verb, Way};
use super::runs::{Run, Runs};
use super::staging::{OnDevice, copy_between};
use super::{Reach, WORD};
use crate::clock::Clock;
use crate::control;
use crate::nic::Knock;
use crate::pipeline::Node;
use crate::pipeline::device::{Fallback, PROCESS, log_fallback};

/// About what it costs to wake the control thread.
const LINGER: Duration = Duration::from_micros(50);

/// Ends when the node's NICs have.
pub async fn run(node: Weak<Node>, reach: Arc<Reach>, mut knocks: mpsc::UnboundedReceiver<Knock>) {
    let (served, mut recently_served) = mpsc::channel(1);
    loop {
        let knock = tokio::select! {
            biased;
            knock = knocks.recv() => knock,
            Some(peer) = recently_served.recv() => match linger(&node, peer, &mut knocks).await {
                None => continue,
                knock => knock,
            },
        };
        let Some(knock) = knock else { return };
        match knock {
            Knock::Gone { peer, cause } => reach.part_with(peer, &cause),
            Knock::Access { peer, lane } => {
                let Some(node) = node.upgrade() else { continue };
                let ((mut pipe, request_bytes), reach) =
                    (Pipe::new(&node, peer, lane, None, None), reach.clone());
                let served = served.clone();
                tokio::spawn(async move {
                    let outcome = Access { pipe: &pipe, peer, request_bytes }.serve(&reach).await;
                    pipe.end(outcome.as_ref().err());
                    _ = served.try_send(peer);
                });
            }
        }
    }
}

/// Keeps reading a holder's link for a moment, since its next access is likely to follow at once.
async fn linger(
    node: &Weak<Node>,
    peer: usize,
    knocks: &mut mpsc::UnboundedReceiver<Knock>,
) -> Option<Knock> {
    let started = Instant::now();
    while started.elapsed() < LINGER {
        {
            let node = node.upgrade().filter(|node| node.manner.clock == Clock::Real)?;
            node.manner.relax();
            let mut turns = node.turns();
            let port = node.port(&mut turns, peer);
            turns[port].drain(true);
            turns.flush(port);
        }
        match knocks.try_recv() {
            Ok(knock) => return Some(knock),
            Err(_) => tokio::task::yield_now().await,
        }
    }
    None
}

struct Access<'a> {
    pipe: &'a Pipe,
    peer: usize,
    request_bytes: usize,
}

impl Access<'_> {
    async fn serve(&self, reach: &Reach) -> Result<()> {
        let Request { voucher, verb } = self.read_request().await?;
        let (granted, holder) = (reach.find(self.peer, voucher)?, (reach.issuer, self.peer));
        let answer = match verb {
            Verb::Open(dtype, means) => {
                let opened = open(&granted, holder, dtype, means).await?;
                let opened = postcard::to_stdvec(&opened).map_err(|cause| self.garbled(cause))?;
                let answer = [&(opened.len() as u64).to_le_bytes()[..], &opened].concat();
                self.expect(answer.len(), 0);
                return self.pipe.write_all(&answer).await;
            }
            Verb::Get(runs) => {
                let (claim, runs) = locate(&granted, Some(holder), runs, false)?;
                self.expect(runs.bytes().max(1), 0);
                return match runs.bytes() {
                    0 => self.pipe.write_all(&[0]).await,
                    _ => unless_ended(&granted, self.pipe.write(&claim.place(), &runs)).await,
                };
            }
            Verb::Put(runs) => {
                let (claim, runs) = locate(&granted, Some(holder), runs, true)?;
                let is_asked_for = runs.bytes() > UNASKED_BYTES;
                self.expect(WORD * (1 + usize::from(is_asked_for)), runs.bytes());
                let put = async {
                    if is_asked_for {
                        self.pipe.write_word(0).await?;
                    }
                    self.pipe.read(&claim.place(), &runs).await
                };
                unless_ended(&granted, put).await?;
                drop(claim);
                return self.pipe.write_word(0).await;
            }
            Verb::Fetch { data, from, to } => {
                let (claim, to) = locate(&granted, Some(holder), to, true)?;
                let window = claim.on_device().ok_or_else(|| self.garbled("the window is on no GPU"))?;
                match data.0.open(window.gpu()) {
                    Ok(data) => {
                        let data = OnDevice::new(data, None);
                        unless_ended(&granted, copy_between((&data, from.cursor()), (&window, to.cursor())))
                            .await?;
                        1
                    }
                    Err(cause) => {
                        let node = reach.node.get().and_then(Weak::upgrade).ok_or(Error::Closed)?;
                        log_fallback(&node, self.peer, Fallback::Unreachable, cause);
                        0
                    }
                }
            }
            Verb::Atomic(at, atomic) => change(&granted, Some(holder), at, atomic).await?,
            Verb::Notify(value) => return self.tell(|answer| granted.notify(holder, value, answer)).await,
            Verb::Finish => return self.tell(|answer| granted.dismiss(holder, None, answer)).await,
        };
        self.expect(WORD, 0);
        self.pipe.write_word(answer).await
    }

    /// Has `news` send the answer before the owner hears of it, since the owner may then close or exit.
    async fn tell(&self, news: impl FnOnce(&mut dyn FnMut()) -> Result<()>) -> Result<()> {
        self.expect(WORD, 0);
        let mut answer = pin!(maybe_done(self.pipe.write_word(0)));
        news(&mut || _ = answer.as_mut().now_or_never())?;
        answer.as_mut().await;
        answer.take_output().unwrap_or(Ok(()))
    }

    async fn read_request(&self) -> Result<Request> {
        if self.request_bytes > LONGEST_REQUEST_BYTES {
            return Err(self.garbled("it is too long"));
        }
        let mut request = vec![0; self.request_bytes];
        self.expect(0, 0);
        self.pipe.read_all(&mut request).await?;
        postcard::from_bytes(&request).map_err(|cause| self.garbled(cause))
    }

    fn expect(&self, answer_bytes: usize, data_bytes: usize) {
        self.pipe.expect(answer_bytes, self.request_bytes + data_bytes);
    }

    fn garbled(&self, cause: impl std::fmt::Display) -> Error {
        Error::system(format_args!("read rank {}'s access to a window", self.peer), cause)
    }
}

/// A holder that has stalled must not keep the pages, so its access is broken off when the grant ends.
async fn unless_ended(granted: &Granted, access: impl Future<Output = Result<()>>) -> Result<()> {
    tokio::select! {
        biased;
        () = granted.ended() => Err(WindowError::Revoked.into()),
        outcome = access => outcome,
    }
}

async fn open(granted: &Granted, holder: HolderId, dtype: DataType, means: Means) -> Result<Opened> {
    let (claim, pages) = (granted.claim(Some(holder))?, || granted.pages.clone());
    claim.pool.check_type(dtype)?;
    if let Some(window) = claim.on_device().filter(|_| means != Means::Frames) {
        // Cards and other processes cannot wait for the application's work on the pages by themselves.
        unless_ended(granted, async { window.region.ready()?.await }).await?;
    }
    let admit = |token| granted.admit(Some(holder), Some(token), |entrance| entrance.offset);
    let way = match (means, claim.pool.in_heap(), claim.on_device()) {
        (Means::Visit { token, .. }, Some(window), _) => {
            Way::Mapped { window, gate: admit(token)?, pages: pages() }
        }
        (Means::Visit { token, process }, _, Some(device)) => {
            let window = Location(granted.lend(holder, device.region, process != *PROCESS)?).into();
            Way::Lent { window, gate: admit(token)?, pages: pages() }
        }
        (Means::Cards, ..) => match granted.expose(holder).await? {
            Some(keys) => Way::Exposed { keys, pages: pages() },
            None => Way::Served,
        },
        _ => Way::Served,
    };
    Ok(Opened { len_bytes: granted.len_bytes(), is_writable: granted.is_writable, way })
}

/// Checks an access, and returns the claim to make it under and where its runs are in the window.
pub fn locate(
    granted: &Granted,
    holder: Option<HolderId>,
    runs: Runs,
    writes: bool,
) -> Result<(Arc<Claim>, Runs)> {
    let claim = granted.claim(holder)?;
    if writes && !granted.is_writable {
        return Err(WindowError::ReadOnly.into());
    }
    let (size, len) = (claim.pool.dtype().size(), granted.len_bytes());
    if let Some(run) = runs.list().iter().find(|run| run.end() > len) {
        return Err(WindowError::OutOfRange {
            start: run.offset / size,
            end: run.end() / size,
            len: len / size,
        }
        .into());
    }
    Ok((claim, granted.pages.translate(runs)))
}

/// Applies an atomic. On the host it is the processor's own, as a holder that maps the window uses.
pub async fn change(granted: &Granted, holder: Option<HolderId>, at: usize, atomic: Atomic) -> Result<u64> {
    let (claim, runs) = locate(granted, holder, Run { offset: at, len: WORD }.into(), true)?;
    let &[run] = runs.list() else { return Err(super::misaligned()) };
    if let Place::Host(window) = claim.place() {
        return window.word(run.offset).map(|word| atomic.apply(word)).ok_or_else(super::misaligned);
    }
    // As a task, it cannot be abandoned between its read and its write.
    let task = control::runtime()?.spawn(change_on_device(claim, runs, atomic));
    task.await.map_err(|cause| Error::system("change a word on a GPU", cause))?
}

async fn change_on_device(claim: Arc<Claim>, runs: Runs, atomic: Atomic) -> Result<u64> {
    let _alone = claim.pool.atomics.lock().await;
    let (window, whole) = (claim.place(), Runs::from(Run { offset: 0, len: WORD }));
    let mut held = [0u64];
    let host = Place::Host(ViewMut::from(&mut held[..]).into());
    copy((&window, runs.cursor()), (&host, whole.cursor()), WORD, || Ok(())).await?;
    let word = AtomicU64::new(held[0]);
    atomic.apply(&word);
    let changed = [word.into_inner()];
    if changed != held {
        let host = Place::Host(View::from(&changed[..]).into());
        copy((&host, whole.cursor()), (&window, runs.cursor()), WORD, || Ok(())).await?;
    }
    Ok(held[0])
}
