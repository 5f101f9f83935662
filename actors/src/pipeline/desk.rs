//! Where the letters of remote calls are sent and awaited.
//!
//! A desk waits as a call does: it spins, yields and then sleeps. Unlike a call it can be handed from one
//! task to another, and it does not keep its node open.

use std::cell::Cell;
use std::task::Waker;
use std::time::Instant;

use fanfold_core::Error;
use fanfold_core::memory::LenderHeap;

use super::manner::{self, Manner, SLICE};
use super::node::Node;
use super::turns::{NICS, Nics, PortId, Turns};
use crate::nic::{ChannelId, LaneId, Nic, Port, Queue, SleeperId, Tray};

/// The effort between looks at the clock.
const EFFORT_PER_LOOK: u32 = 32;
/// So many looks cost about what sleeping and being woken does. On a thread that has many desks, one runs
/// out of time long before it has had them.
const LOOKS_BEFORE_SLEEP: u32 = 32;

thread_local! {
    /// Since when no desk of this thread has had news. Until then the thread has better to do than yield.
    static IDLE_SINCE: Cell<Option<Instant>> = const { Cell::new(None) };
}

/// The way to one peer's tray.
pub struct Letterbox {
    nics: Nics,
    port: PortId,
    tray: Tray,
}

impl Letterbox {
    /// Sends or queues `bytes`. `leases` says that they tell of leases of this process's heap.
    pub fn post(&self, bytes: &[u8], leases: bool) {
        self.with_port(|port| port.post_letters(self.tray, bytes, leases));
    }

    /// Throws away the peer's messages in `lane` that no receive has claimed.
    pub fn discard(&self, lane: LaneId) {
        self.with_port(|port| port.discard_messages(ChannelId { lane, queue: Queue::Incoming }));
    }

    /// Whether the peer maps this process's heap.
    pub fn shares_memory(&self) -> bool {
        self.with_port(|port| port.peer_heap().is_some())
    }

    fn with_port<T>(&self, work: impl FnOnce(&mut Port) -> T) -> T {
        let mut turns = Turns::take(&self.nics);
        let outcome = work(&mut turns[self.port]);
        turns.flush(self.port);
        outcome
    }
}

/// What a desk has had from one peer.
pub struct Correspondent {
    /// Its rank.
    pub peer: usize,
    /// The bytes of its letters, until the desk's owner takes them.
    pub unread: Vec<u8>,
    /// Its heap, once it has leased some.
    pub heap: Option<LenderHeap>,
    /// Why no more will come.
    pub gone: Option<Error>,
    port: PortId,
}

/// Awaits the letters of one tray.
pub struct Desk {
    nics: Nics,
    manner: Manner,
    tray: Tray,
    /// A client's one server, or all that a server has a port to. Entries keep their places.
    pub correspondents: Vec<Correspondent>,
    /// How many ports of each NIC a server has among them.
    known_ports: [usize; NICS],
    sleepers: [Option<SleeperId>; NICS],
    quiet_since: Option<Instant>,
    fruitless_looks: u32,
    has_waited_a_slice: bool,
    is_asleep: bool,
    /// Found on the way to sleep, for the next look to report.
    has_news: bool,
    /// When a sleep ends at the latest.
    pub alarm: Option<Instant>,
    /// Why a server's own node is of no more use.
    pub ended: Option<Error>,
}

impl Desk {
    /// The desk for the replies of `peer`. A node must have only one for each.
    pub fn for_replies(node: &Node, peer: usize) -> Self {
        let (mut turns, mut desk) = (node.turns(), Self::new(node, Tray::Replies));
        let port = node.port(&mut turns, peer);
        let sleeper = Some(turns.nic(port.nic).sleepers.add());
        (desk.sleepers[port.nic as usize], turns[port].letters.client) = (sleeper, sleeper);
        desk.correspondents.push(Correspondent::new(peer, port));
        desk
    }

    /// The desk for the requests of all ranks, unless the node has one.
    pub fn for_requests(node: &Node) -> Option<Self> {
        let mut turns = node.turns();
        if turns.first_nic().server.is_some() {
            return None;
        }
        let mut desk = Self::new(node, Tray::Requests);
        for (number, nic) in turns.nics() {
            nic.server = Some(nic.sleepers.add());
            desk.sleepers[number] = nic.server;
        }
        Some(desk)
    }

    fn new(node: &Node, tray: Tray) -> Self {
        Self {
            nics: node.nics.clone(),
            manner: node.manner.fresh(),
            tray,
            correspondents: Vec::new(),
            known_ports: [0; NICS],
            sleepers: [None; NICS],
            quiet_since: None,
            fruitless_looks: 0,
            has_waited_a_slice: false,
            is_asleep: false,
            has_news: false,
            alarm: None,
            ended: None,
        }
    }

    /// The way to the correspondent at `index`.
    pub fn letterbox(&self, index: usize) -> Letterbox {
        let tray = if self.tray == Tray::Requests { Tray::Replies } else { Tray::Requests };
        Letterbox { nics: self.nics.clone(), port: self.correspondents[index].port, tray }
    }

    /// Whether a letter would wake the waker that was last given to sleep with.
    pub fn is_asleep(&self) -> bool {
        self.is_asleep
    }

    /// Notes that a letter is likely to come soon, so that the desk stays awake for it.
    pub fn expect(&mut self) {
        (self.quiet_since, self.fruitless_looks, self.has_waited_a_slice) = (None, 0, false);
        IDLE_SINCE.set(None);
    }

    /// Looks once, and returns whether any correspondent has news.
    pub fn glance(&mut self) -> bool {
        self.look(|_| false)
    }

    /// Like [`Self::glance`], but spins for a slice if the thread is its own, or until it `is_wanted`.
    pub fn watch(&mut self, is_wanted: impl Fn() -> bool) -> bool {
        manner::note_poll(self.identity());
        let (mut effort, mut started) = (0, None);
        let has_news = self.look(|manner| {
            if !manner.may_spin() || is_wanted() {
                return false;
            }
            effort += manner.relax();
            effort < EFFORT_PER_LOOK || {
                let now = manner.clock.now();
                effort = 0;
                now - *started.get_or_insert(now) < SLICE
            }
        });
        if !has_news {
            manner::note_pending(self.identity());
            self.fruitless_looks = self.fruitless_looks.max(started.map_or(0, |_| LOOKS_BEFORE_SLEEP));
        }
        has_news
    }

    fn look(&mut self, mut again: impl FnMut(&Manner) -> bool) -> bool {
        self.with_turns(|desk, turns, nics| {
            let was_asleep = std::mem::take(&mut desk.is_asleep);
            if was_asleep {
                desk.each_sleeper(turns, |nic, id| drop(nic.sleepers.rise(id)));
            }
            while !(std::mem::take(&mut desk.has_news) || desk.collect(turns)) {
                if is_wanted(nics) || turns.have_woken() || !again(&desk.manner) {
                    return false;
                }
            }
            if let Some(since) = desk.quiet_since.filter(|_| was_asleep) {
                desk.manner.learn(desk.manner.clock.now() - since);
            }
            desk.expect();
            true
        })
    }

    /// Called after a look that found nothing. Returns true if the desk has run out of patience and sleeps
    /// until `waker` is woken. Otherwise the caller should yield, and look again.
    pub fn rest(&mut self, waker: &Waker) -> bool {
        let now = self.manner.clock.now();
        let quiet = now - *self.quiet_since.get_or_insert(now);
        self.fruitless_looks += 1;
        if quiet >= self.manner.patience() && self.fruitless_looks > LOOKS_BEFORE_SLEEP {
            return self.sleep(waker);
        }
        self.has_waited_a_slice = quiet >= SLICE;
        let idle_since = IDLE_SINCE.get().unwrap_or(now);
        IDLE_SINCE.set(Some(idle_since));
        self.manner.give_way(quiet.min(now - idle_since));
        false
    }

    /// Sleeps until `waker` is woken, and returns true, unless there is news already.
    pub fn sleep(&mut self, waker: &Waker) -> bool {
        manner::note_end(self.identity());
        self.with_turns(|desk, turns, _| {
            desk.each_sleeper(turns, |nic, id| nic.sleep(id, waker, desk.alarm));
            // What happened before the links were armed rings no bell.
            desk.has_news = desk.collect(turns);
            desk.is_asleep = !desk.has_news;
            if desk.has_news {
                desk.each_sleeper(turns, |nic, id| drop(nic.sleepers.rise(id)));
            }
            desk.is_asleep
        })
    }

    /// Moves what has arrived to the correspondents, and returns whether any has news.
    fn collect(&mut self, turns: &mut Turns<'_>) -> bool {
        let mut has_news = self.tray == Tray::Requests && self.meet_newcomers(turns);
        for from in self.correspondents.iter_mut().filter(|from| from.gone.is_none()) {
            let (port, tray) = (&mut turns[from.port], self.tray as usize);
            while let Some(in_the_way) = port.read_notices()
                && self.has_waited_a_slice
                && port.letters.unread[tray].is_empty()
                && !port.is_claimed(in_the_way)
                && port.skip_frame(in_the_way)
            {}
            has_news |= from.take_from(port, tray);
            turns.flush(from.port);
        }
        has_news
    }

    /// Returns whether the node has ended.
    fn meet_newcomers(&mut self, turns: &mut Turns<'_>) -> bool {
        for (number, nic) in turns.nics() {
            let known = std::mem::replace(&mut self.known_ports[number], nic.ports.len());
            for (index, port) in nic.ports.iter().enumerate().skip(known) {
                let id = PortId { nic: number as u32, index: index as u32 };
                self.correspondents.push(Correspondent::new(port.peer, id));
            }
            if self.ended.is_none() {
                self.ended = nic.ended().cloned();
            }
        }
        self.ended.is_some()
    }

    fn with_turns<T>(&mut self, work: impl FnOnce(&mut Self, &mut Turns<'_>, &Nics) -> T) -> T {
        let nics = std::mem::take(&mut self.nics);
        let mut turns = Turns::take(&nics);
        let outcome = work(self, &mut turns, &nics);
        turns.hand_over = is_wanted(&nics);
        drop(turns);
        self.nics = nics;
        outcome
    }

    fn each_sleeper(&self, turns: &mut Turns<'_>, mut each: impl FnMut(&mut Nic, SleeperId)) {
        for (nic, id) in (0..).zip(self.sleepers) {
            id.into_iter().for_each(|id| each(turns.nic(nic), id));
        }
    }

    fn identity(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }
}

fn is_wanted(nics: &Nics) -> bool {
    nics.iter().flatten().any(|nic| nic.is_wanted())
}

impl Drop for Desk {
    fn drop(&mut self) {
        manner::note_end(self.identity());
        let mut turns = Turns::take(&self.nics);
        self.each_sleeper(&mut turns, |nic, id| {
            nic.server.take_if(|server| *server == id);
            nic.sleepers.remove(id);
        });
        // The next server must find the start of a letter that has not arrived whole.
        for from in &mut self.correspondents {
            let unread = &mut turns[from.port].letters.unread[self.tray as usize];
            from.unread.append(unread);
            std::mem::swap(unread, &mut from.unread);
        }
    }
}

impl Correspondent {
    fn new(peer: usize, port: PortId) -> Self {
        Self { peer, unread: Vec::new(), heap: None, gone: None, port }
    }

    /// Returns whether there was anything new.
    fn take_from(&mut self, port: &mut Port, tray: usize) -> bool {
        self.gone = port.gone().cloned();
        let arrived = &mut port.letters.unread[tray];
        if arrived.is_empty() {
            return self.gone.is_some();
        } else if self.unread.is_empty() {
            std::mem::swap(arrived, &mut self.unread);
        } else {
            self.unread.append(arrived);
        }
        if self.heap.is_none() {
            self.heap.clone_from(&port.letters.heap);
        }
        true
    }
}
