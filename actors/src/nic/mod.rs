//! The NIC actor: it owns a rank's links of one transport, and matches their frames to calls.
//!
//! Callers do nearly all the work, in turns of their own. The actor's task steps in only for links
//! that nobody attends to: it sets their frames aside, and wakes the calls they are for.
//!
//! A link that callers are polling stays unarmed, so that frames cost no system call, and the task looks
//! at it once a tick. While any call sleeps, every link is armed, has rung, or is **served**: a call
//! that is under way on it reads it after each slice of its work, and wakes the sleepers itself. On a
//! busy host that takes microseconds, where the control thread could wait milliseconds for a core.

mod budget;
mod channel;
mod conversation;
mod frame;
mod port;
mod receivers;
mod sleepers;
mod task;

use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use fanfold_core::{Error, Result};
use fanfold_transports::Link;
use rustc_hash::FxHashMap;
use tokio::runtime::Handle;
use tokio::sync::{Notify, mpsc, oneshot};

pub(crate) use self::channel::Seat;
pub(crate) use self::conversation::Holder;
pub(crate) use self::frame::{Address, ChannelId, Kind, Label, Queue};
pub use self::frame::{LaneId, Realm};
use self::port::Alert;
pub(crate) use self::port::{ENDED, Payload, Port, Tray};
use self::receivers::Receivers;
use self::sleepers::Sleepers;
pub(crate) use self::sleepers::{SleeperId, Woken};
pub(crate) use self::task::Charter;
use crate::actor::Behaviour;
use crate::clock::Clock;

/// A call may stop being polled, so its service lapses. The task's first look may come at once.
const SERVED_LOOKS: u8 = 2;

/// What a NIC tells its node.
#[derive(Clone, Copy, Debug)]
pub enum News {
    /// This rank has died.
    Death(usize),
    /// This rank has begun a message in the lane of inquiries, where no receive waits.
    Inquiry(usize),
}

/// A link that has opened, or the reason why it will not.
pub(crate) struct Opened {
    pub peer: usize,
    pub budget_bytes: usize,
    pub link: Result<Box<dyn Link>>,
    /// Dropped once the port has the link.
    pub taken: oneshot::Sender<()>,
}

/// What the node's windows must see to, although no call waits for it.
pub(crate) enum Knock {
    /// The peer has begun an access in this lane.
    Access { peer: usize, lane: LaneId },
    /// The peer's port is out of use.
    Gone { peer: usize, cause: Error },
}

pub(crate) struct Nic {
    name: &'static str,
    rank: usize,
    clock: Clock,
    pub ports: Vec<Port>,
    by_peer: FxHashMap<usize, usize>,
    /// The ports for which [`Port::armed`] is `None`.
    unarmed: Vec<usize>,
    pub sleepers: Sleepers,
    pub receivers: Receivers,
    /// Who reads the letters that request remote calls.
    pub server: Option<SleeperId>,
    /// Where to report what the links show or tell of.
    obituaries: mpsc::UnboundedSender<News>,
    pub knocks: Option<mpsc::UnboundedSender<Knock>>,
    /// The ranks that have died, in a world so large that not every rank sees it for itself.
    /// Only the node's first NIC keeps them.
    pub deaths: Vec<usize>,
    /// When to check next that the peers' hosts answer, on a NIC whose links can be cut.
    next_check: Option<Instant>,
    /// The task will look at the unarmed ports without being nudged.
    ticking: bool,
    nudge: Arc<Notify>,
    runtime: Handle,
    /// Why no new port can be used.
    ended: Option<Error>,
    /// Dropped when the last link has ended.
    closers: Vec<oneshot::Sender<()>>,
}

impl Nic {
    pub fn find_port(&self, peer: usize) -> Option<usize> {
        self.by_peer.get(&peer).copied()
    }

    pub fn add_port(&mut self, peer: usize, budget_bytes: usize) -> usize {
        let (index, mut port) = (self.ports.len(), Port::new(self.rank, peer, budget_bytes));
        if let Some(cause) = &self.ended {
            port.fail(cause.clone());
        }
        self.ports.push(port);
        self.by_peer.insert(peer, index);
        self.unarmed.push(index);
        index
    }

    pub fn connect(&mut self, peer: usize, budget_bytes: usize, link: Result<Box<dyn Link>>) {
        let index = self.find_port(peer).unwrap_or_else(|| self.add_port(peer, budget_bytes));
        self.ports[index].connect(link);
        self.disarm(index);
        self.tick_soon();
    }

    fn disarm(&mut self, index: usize) {
        if self.ports[index].armed.take().is_some() {
            self.unarmed.push(index);
        }
    }

    fn tick_soon(&mut self) {
        if !std::mem::replace(&mut self.ticking, true) {
            self.nudge.notify_one();
        }
    }

    /// Completes a use of a port: pushes out its frames, and passes on its alerts.
    #[inline(always)]
    pub fn flush(&mut self, index: usize) {
        let port = &mut self.ports[index];
        port.flush();
        if !port.alerts.is_empty() || port.armed.is_some() && !port.is_armed() {
            self.follow_up(index);
        }
    }

    #[inline(never)]
    fn follow_up(&mut self, index: usize) {
        self.pass_on_alerts(index);
        if self.ports[index].armed.is_some() && !self.ports[index].is_armed() {
            self.disarm(index);
            self.tick_soon();
            if self.sleepers.any_asleep() {
                self.nudge.notify_one();
            }
        }
    }

    fn pass_on_alerts(&mut self, index: usize) {
        let port = &mut self.ports[index];
        let (peer, knock) =
            (port.peer, |knock| self.knocks.as_ref().map(|knocks| knocks.send(knock).is_ok()));
        if let Some(cause) =
            port.gone().filter(|_| port.alerts.iter().any(|alert| matches!(alert, Alert::Everyone)))
        {
            knock(Knock::Gone { peer, cause: cause.clone() });
        }
        for alert in port.alerts.drain(..) {
            match alert {
                Alert::Access(lane) => _ = knock(Knock::Access { peer, lane }),
                Alert::Death(rank) => _ = self.obituaries.send(News::Death(rank)),
                Alert::Inquiry => _ = self.obituaries.send(News::Inquiry(peer)),
                Alert::Everyone => self.sleepers.wake_all(),
                _ if !self.sleepers.any_asleep() => {}
                Alert::Sleeper(id) => self.sleepers.wake(id),
                Alert::Server => self.server.into_iter().for_each(|id| self.sleepers.wake(id)),
                Alert::Receiver(lane) => {
                    if let Some(id) = self.receivers.next_for(lane, port.peer) {
                        self.sleepers.wake(id);
                    }
                }
            }
        }
    }

    /// Puts a call to sleep, and empties and arms every link, so that no peer waits for this rank to
    /// read. The call must look once more afterwards.
    pub fn sleep(&mut self, id: SleeperId, waker: &Waker, alarm: Option<Instant>) {
        self.arm_all();
        if self.sleepers.sleep(id, waker, alarm) {
            self.nudge.notify_one();
        }
    }

    /// Empties and arms every link that is not served, as a new sleeper or vigil needs.
    pub fn arm_all(&mut self) {
        self.arm_all_but(|nic, index| nic.ports[index].is_served());
        if !self.unarmed.is_empty() {
            self.tick_soon();
        }
    }

    /// Called after each slice by a call that is under way in `seat`, and will be polled again at once.
    pub fn serve(&mut self, index: usize, seat: Seat) {
        let port = &mut self.ports[index];
        (port.served, port.attended) = (SERVED_LOOKS, true);
        if self.sleepers.any_asleep() {
            port.readable(seat);
            self.flush(index);
        }
    }

    /// Called when that call ends or goes to sleep.
    pub fn stop_serving(&mut self, index: usize) {
        self.ports[index].served = 0;
        if self.sleepers.any_asleep() {
            self.arm_all_but(|nic, index| nic.ports[index].is_served());
        }
    }

    fn arm_all_but(&mut self, mut is_left: impl FnMut(&mut Self, usize) -> bool) {
        let mut position = 0;
        while let Some(&index) = self.unarmed.get(position) {
            if is_left(self, index) {
                position += 1;
            } else {
                self.unarmed.swap_remove(position);
                self.drain_and_arm(index);
            }
        }
    }

    fn drain_and_arm(&mut self, index: usize) {
        let port = &mut self.ports[index];
        loop {
            port.drain(false);
            port.flush();
            if port.is_armed() {
                return self.pass_on_alerts(index);
            }
            port.arm();
        }
    }

    /// Fails every call, and says goodbye on every link. The result resolves when all have ended.
    pub fn close(&mut self) -> oneshot::Receiver<()> {
        if self.ended.is_none() {
            self.ended = Some(Error::Closed);
            for index in 0..self.ports.len() {
                self.ports[index].say_goodbye();
                self.flush(index);
            }
            self.sleepers.wake_all();
        }
        let (closer, closed) = oneshot::channel();
        self.closers.push(closer);
        self.nudge.notify_one();
        closed
    }

    pub fn drop_links(&mut self) {
        self.ports.iter_mut().for_each(Port::drop_link);
        self.sleepers.wake_all();
        self.closers.clear();
    }

    pub fn ended(&self) -> Option<&Error> {
        self.ended.as_ref()
    }
}

impl Behaviour for Nic {
    type Message = Opened;

    fn name(&self) -> String {
        format!("rank {}'s {}", self.rank, self.name)
    }

    fn title(&self) -> &'static str {
        self.name
    }

    fn fail(&mut self, cause: Error) {
        self.ports.iter_mut().for_each(|port| port.fail(cause.clone()));
        self.drop_links();
        self.ended = Some(cause);
        // This runs in a turn, and a waker may want one of its own.
        let woken = std::mem::take(&mut self.sleepers.woken);
        self.runtime.spawn(async { woken.into_iter().for_each(Waker::wake) });
    }
}
