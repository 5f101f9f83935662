//! The NIC actor's own task, for when nobody is polling.

use std::sync::{Arc, Weak};
use std::task::Waker;
use std::time::Duration;

use fanfold_core::Error;
use fanfold_transports::Bell;
use tokio::runtime::Handle;
use tokio::sync::{Notify, mpsc};

use super::{News, Nic, Opened, Port};
use crate::actor::{Actor, Behaviour};
use crate::clock::Clock;

/// How long frames can lie unread after callers stop polling. Each tick takes a busy rank's core for
/// some microseconds.
const TICK: Duration = Duration::from_millis(10);

/// How often the network's links are checked for a cut.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// What a NIC actor is started with.
pub struct Charter {
    pub name: &'static str,
    pub rank: usize,
    pub clock: Clock,
    pub can_be_cut: bool,
    pub obituaries: mpsc::UnboundedSender<News>,
}

impl Nic {
    /// Starts the actor for the links that ring `bell`.
    pub fn spawn(runtime: &Handle, charter: Charter, bell: Arc<Bell>) -> Arc<Actor<Self>> {
        let Charter { name, rank, clock, can_be_cut, obituaries } = charter;
        let nudge = Arc::new(Notify::new());
        let nic = Self {
            name,
            rank,
            clock,
            ports: Vec::new(),
            by_peer: Default::default(),
            unarmed: Vec::new(),
            sleepers: Default::default(),
            receivers: Default::default(),
            server: None,
            obituaries,
            knocks: None,
            deaths: Vec::new(),
            next_check: can_be_cut.then(|| clock.now()),
            ticking: false,
            nudge: nudge.clone(),
            runtime: runtime.clone(),
            ended: None,
            closers: Vec::new(),
        };
        Actor::spawn(runtime, nic, |actor, mail| run(actor, mail, bell, nudge))
    }

    fn answer(&mut self, peer: usize) {
        // A link can ring before it arrives in the mail. It is looked at when it does.
        let Some(index) = self.find_port(peer) else { return };
        self.disarm(index);
        if self.ports[index].answer() {
            self.ports[index].drain(false);
        }
    }

    /// Looks after the unarmed ports, and returns how long the task may sleep.
    fn tend(&mut self) -> Option<Duration> {
        let now = self.clock.now();
        if self.next_check.is_some_and(|check| check <= now) {
            self.next_check = Some(now + CHECK_INTERVAL);
            for index in 0..self.ports.len() {
                self.ports[index].check_reachable();
                self.flush(index);
            }
        }
        self.arm_all_but(Self::leave_to_callers);
        if !self.closers.is_empty() && !self.ports.iter().any(Port::has_link) {
            self.closers.clear();
        }
        self.ticking = !self.unarmed.is_empty();
        let alarms = self.sleepers.ring_alarms(now).into_iter().chain(self.next_check);
        alarms.map(|alarm| alarm - now).chain(self.ticking.then_some(TICK)).min()
    }

    fn leave_to_callers(&mut self, index: usize) -> bool {
        let port = &mut self.ports[index];
        let mut attended = std::mem::take(&mut port.attended);
        port.served = port.served.saturating_sub(1);
        if port.is_served() {
            self.flush(index);
            return true;
        }
        if self.sleepers.any_asleep() {
            // A caller that this wakes reads its frames in place, which spares a copy.
            self.ports[index].drain(true);
            attended = true;
        }
        self.flush(index);
        attended && !self.sleepers.any_asleep()
    }
}

async fn run(actor: Weak<Actor<Nic>>, mut mail: mpsc::Receiver<Opened>, bell: Arc<Bell>, nudge: Arc<Notify>) {
    let (mut rung, mut pause) = (Vec::with_capacity(64), None);
    loop {
        let (mut opened, mut heard) = (None, Ok(()));
        tokio::select! {
            biased;
            message = mail.recv() => opened = message,
            outcome = bell.wait(&mut rung) => heard = outcome,
            () = nudge.notified() => {}
            () = tokio::time::sleep(pause.unwrap_or_default()), if pause.is_some() => {}
        }
        let Some(actor) = actor.upgrade() else { return };
        let mut nic = actor.turn();
        if let Err(cause) = heard {
            return nic.fail(Error::system("wait for the links", cause));
        }
        if let Some(Opened { peer, budget_bytes, link, taken }) = opened {
            rung.push(peer);
            nic.connect(peer, budget_bytes, link);
            drop(taken);
        }
        rung.drain(..).for_each(|peer| nic.answer(peer));
        pause = nic.tend();
        let woken = std::mem::take(&mut nic.sleepers.woken);
        drop(nic);
        woken.into_iter().for_each(Waker::wake);
    }
}
