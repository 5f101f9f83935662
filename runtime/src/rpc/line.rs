//! How calls and the actor's task take their turns at an [`Exchange`].

use std::convert::Infallible;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Instant;

use fanfold_actors::actor::Actor;
use fanfold_actors::pipeline::{Desk, Letterbox, Node};
use fanfold_core::Result;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::sync::{Notify, mpsc};

use super::exchange::{Exchange, Slot};
use super::lender::Lender;

/// What all of a node's clients of one server share.
pub struct Line {
    exchange: Arc<Actor<Exchange>>,
    pub letterbox: Arc<Letterbox>,
    pub lender: Lender,
    /// The calls that exist, polled or not. A call that is alone has nobody to wait for or make way for.
    pub calls: AtomicUsize,
}

#[derive(Default)]
struct Lines(Mutex<FxHashMap<usize, Arc<Line>>>);

/// Wakes the actor's task.
#[derive(Default)]
struct Nudge(Notify);

impl Wake for Nudge {
    fn wake(self: Arc<Self>) {
        self.0.notify_one();
    }
}

impl Line {
    /// The node's line to `server`, which is a rank of its world.
    pub fn to(node: &Node, server: usize) -> Arc<Self> {
        let lines = node.extension::<Lines>();
        let mut lines = lines.0.lock();
        lines.entry(server).or_insert_with(|| Self::open(node, server).into()).clone()
    }

    fn open(node: &Node, server: usize) -> Self {
        let (desk, nudge) = (Desk::for_replies(node, server), Arc::<Nudge>::default());
        let letterbox = Arc::new(desk.letterbox(0));
        let exchange = Exchange::new(desk, letterbox.clone(), nudge.clone().into());
        let exchange = Actor::spawn(node.runtime(), exchange, |actor, mail| run(actor, mail, nudge));
        Self { exchange, letterbox, lender: Lender::new(node.runtime()), calls: AtomicUsize::new(0) }
    }

    pub fn with<T>(&self, work: impl FnOnce(&mut Exchange) -> T) -> T {
        in_turn(&self.exchange, work)
    }

    /// Polls for `check` to find what call `id` waits for, or for the link to end. A call that is
    /// `moving` messages must not spin.
    pub fn poll<T>(
        &self,
        id: u64,
        moving: bool,
        cx: &mut Context<'_>,
        mut check: impl FnMut(&mut Slot) -> Option<T>,
    ) -> Poll<Result<T>> {
        let is_alone = self.calls.load(Ordering::Relaxed) == 1;
        self.with(|exchange| {
            let mut looks = 0;
            loop {
                if let Some(found) = check(exchange.slot(id)) {
                    exchange.stand_down(id);
                    return Poll::Ready(Ok(found));
                } else if let Some(gone) = &exchange.gone {
                    let gone = gone.clone();
                    exchange.slot(id).waker = Some(cx.waker().clone());
                    return Poll::Ready(Err(gone));
                } else if looks > 0 {
                    // The news was for others.
                    exchange.woken.push(cx.waker().clone());
                    break;
                }
                looks += 1;
                let is_wanted = || self.exchange.is_wanted();
                if !exchange.drive(id, is_alone, (is_alone && !moving).then_some(&is_wanted), cx.waker()) {
                    break;
                }
            }
            exchange.slot(id).waker = Some(cx.waker().clone());
            Poll::Pending
        })
    }
}

fn in_turn<T>(actor: &Actor<Exchange>, work: impl FnOnce(&mut Exchange) -> T) -> T {
    let mut exchange = actor.turn();
    let outcome = work(&mut exchange);
    let woken = std::mem::take(&mut exchange.woken);
    if actor.is_wanted() {
        exchange.hand_over()
    } else {
        drop(exchange)
    }
    woken.into_iter().for_each(Waker::wake);
    outcome
}

async fn run(actor: Weak<Actor<Exchange>>, mut mail: mpsc::Receiver<Infallible>, nudge: Arc<Nudge>) {
    while let Some(next_look) = actor.upgrade().map(|actor| in_turn(&actor, Exchange::attend)) {
        let pause = next_look.map(|look| look.saturating_duration_since(Instant::now()));
        tokio::select! {
            biased;
            None = mail.recv() => return,
            () = nudge.0.notified() => {}
            () = tokio::time::sleep(pause.unwrap_or_default()), if pause.is_some() => {}
        }
    }
}
