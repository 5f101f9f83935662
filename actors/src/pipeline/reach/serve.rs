//! The owner's side of an access. Each is a task on the control thread, so the application need not poll.

use std::pin::pin;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use fanfold_core::{DataType, Error, Result, WindowError};
use futures::FutureExt;
use futures::future::maybe_done;
use tokio::sync::mpsc;

use super::granted::{Granted, HolderId};
use super::near::Location;
use super::pipe::Pipe;
use super::request::{LONGEST_REQUEST_BYTES, Means, Opened, Request, UNASKED_BYTES, Verb, Way};
use super::staging::{OnDevice, copy_between};
use super::{Reach, WORD};
use crate::clock::Clock;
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
                let (claim, runs) = granted.locate(Some(holder), runs, false)?;
                self.expect(runs.bytes().max(1), 0);
                return match runs.bytes() {
                    0 => self.pipe.write_all(&[0]).await,
                    _ => unless_ended(&granted, self.pipe.write(&claim.place(), &runs)).await,
                };
            }
            Verb::Put(runs) => {
                let (claim, runs) = granted.locate(Some(holder), runs, true)?;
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
                let (claim, to) = granted.locate(Some(holder), to, true)?;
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
            Verb::Atomic(at, atomic) => granted.change(Some(holder), at, atomic).await?,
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
        unless_ended(granted, window.region.ready()).await?;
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
