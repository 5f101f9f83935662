//! The actor of a **card**: one port of an RDMA device, which all of a process's links share.
//!
//! It owns the protection domain, the completion queue and every queue pair. Whoever has work takes
//! its [`Turn`] and polls, for all the others too. Its task sleeps on the completion channel, and
//! takes over when nobody does.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicBool, AtomicU8};
use std::sync::{Arc, OnceLock};
use std::task::Waker;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use tokio::io::unix::AsyncFd;
use tokio::runtime::Handle;

use super::nearness::Slot;
use super::queue::{Failure, Queue, Traffic};
use super::survey::{Port, survey};
use super::verbs::sys::IBV_ACCESS_LOCAL_WRITE;
use super::verbs::{Completions, Domain, Pages, Region, is_forked};

/// Room for the links of a small job. The queue doubles when they need more.
const FIRST_COMPLETIONS: usize = 4 << 10;
/// Some cards leave a destroyed queue pair's completions in the queue.
const SPARE_COMPLETIONS: usize = 512;
const POLL_BATCH: usize = 8;
/// While callers poll, the card raises no interrupts, and the task only looks this often whether they
/// have stopped. One that goes to sleep arms the card at once.
const TICK: Duration = Duration::from_millis(2);

static CARDS: OnceLock<Vec<Card>> = OnceLock::new();
static SINK: AtomicU8 = AtomicU8::new(0);

pub struct Card {
    /// Its place among the process's cards.
    pub index: u8,
    pub port: Port,
    pub slot: Option<Slot>,
    pub domain: Arc<Domain>,
    pub completions: Arc<Completions>,
    /// A byte for reads whose data nobody wants, with its address.
    pub sink: (Arc<Region>, u64),
    /// It is or was a rail of a link that is not encrypted.
    pub serves_windows: AtomicBool,
    /// Where its task runs.
    runtime: Handle,
    state: Mutex<State>,
}

/// What a card's task sleeps on.
struct Channels {
    completions: AsyncFd<OwnedFd>,
    device: AsyncFd<OwnedFd>,
}

#[derive(Default)]
struct State {
    queues: FxHashMap<u32, Queue>,
    next_id: u32,
    /// The completions that the queues could have waiting, and those that there is room for.
    reserved: usize,
    capacity: usize,
    is_armed: bool,
    /// A caller that does not mean to sleep has polled since the task last looked.
    is_attended: bool,
    traffic: Traffic,
}

impl Card {
    /// The usable cards. The first call that finds any starts their tasks on the current runtime, which
    /// must last as long as the process.
    pub fn all() -> Result<&'static [Self], String> {
        static OPENING: Mutex<()> = Mutex::new(());
        if is_forked() {
            return Err("its process was forked from one that had looked for devices".into());
        }
        let _opening = OPENING.lock();
        if let Some(cards) = CARDS.get() {
            return Ok(cards);
        }
        let (mut cards, mut channels, mut problems) = (Vec::new(), Vec::new(), Vec::new());
        for (name, port) in survey()?.into_iter().take(u8::MAX.into()) {
            match port.and_then(|port| Self::open(cards.len() as u8, port).map_err(|cause| cause.to_string()))
            {
                Ok((card, channel)) => (cards.push(card), channels.push(channel)).0,
                Err(why) => problems.push(format!("{name}: {why}")),
            }
        }
        if cards.is_empty() {
            return Err(problems.join("; "));
        }
        problems.iter().for_each(|why| tracing::info!(why, "an RDMA device is left out"));
        let cards = CARDS.get_or_init(|| cards);
        cards.iter().zip(channels).for_each(|(card, channel)| drop(tokio::spawn(card.run(channel))));
        Ok(cards)
    }

    /// Those that [`Self::all`] has opened.
    pub fn opened() -> &'static [Self] {
        CARDS.get().filter(|_| !is_forked()).map_or(&[], Vec::as_slice)
    }

    fn open(index: u8, port: Port) -> io::Result<(Self, Channels)> {
        let capacity = FIRST_COMPLETIONS.min(port.limits.max_cqe as usize);
        let completions = Completions::new(port.device.clone(), capacity)?;
        // SAFETY: the descriptor is owned, and nothing here replaces or closes it.
        let watch =
            |channel| unsafe { AsyncFd::register_with_interest(channel, tokio::io::Interest::READABLE) };
        let channels = Channels {
            completions: watch(completions.as_fd().try_clone_to_owned()?)?,
            device: watch(port.device.events()?)?,
        };
        let (domain, address) = (Domain::new(port.device.clone())?, SINK.as_ptr().expose_provenance() as u64);
        // SAFETY: it gives no remote rights.
        let sink = unsafe { domain.register(Pages::At(address), 1, address, IBV_ACCESS_LOCAL_WRITE) }?;
        let card = Self {
            index,
            slot: Slot::of_card(&port.profile.name),
            domain,
            sink: (Arc::new(sink), address),
            port,
            completions,
            serves_windows: AtomicBool::new(false),
            runtime: Handle::current(),
            state: Mutex::new(State { capacity, reserved: SPARE_COMPLETIONS, ..State::default() }),
        };
        Ok((card, channels))
    }

    pub fn name(&self) -> &str {
        &self.port.profile.name
    }

    /// `None` in a forked child, which must leave its parent's queues alone.
    #[inline]
    pub fn turn(&self) -> Option<Turn<'_>> {
        (!is_forked()).then(|| Turn { card: self, state: self.state.lock(), woken: Vec::new() })
    }

    #[cold]
    fn wake(&self, wakers: Vec<Waker>) {
        self.runtime.spawn(async { wakers.into_iter().for_each(Waker::wake) });
    }

    async fn run(&self, channels: Channels) -> Option<()> {
        let mut is_ticking = false;
        loop {
            let has_fired = tokio::select! {
                ready = channels.completions.readable() => {
                    ready.ok()?.clear_ready();
                    self.completions.take_events()
                }
                ready = channels.device.readable() => {
                    ready.ok()?.clear_ready();
                    self.heed_device();
                    false
                }
                () = tokio::time::sleep(TICK), if is_ticking => false,
            };
            let mut turn = self.turn()?;
            turn.state.is_armed &= !has_fired;
            is_ticking = std::mem::take(&mut turn.state.is_attended) && !turn.state.is_armed;
            if !is_ticking {
                turn.arm();
            }
            turn.poll(false);
        }
    }

    /// A device's ports share its events, so whichever reads a fatal one ends the queues of all.
    fn heed_device(&self) {
        if self.port.device.take_events() {
            let ports =
                Self::opened().iter().filter(|card| Arc::ptr_eq(&card.port.device, &self.port.device));
            for mut turn in ports.filter_map(Self::turn) {
                turn.fail_all(io::Error::other("its device has reported a fatal error"));
            }
        }
    }
}

/// The right to touch a card's queues.
pub struct Turn<'a> {
    card: &'a Card,
    state: MutexGuard<'a, State>,
    woken: Vec<Waker>,
}

impl Turn<'_> {
    /// Adds a queue that may have so many `completions` waiting. Overrunning them would end every link.
    pub fn add(
        &mut self,
        completions: usize,
        make: impl FnOnce(u32) -> io::Result<Queue>,
    ) -> io::Result<u32> {
        let (state, most) = (&mut *self.state, self.card.port.limits.max_cqe as usize);
        let needed = state.reserved + completions;
        if needed > most {
            return Err(io::Error::other(format!("its completion queue is at its limit of {most} entries")));
        } else if needed > state.capacity {
            self.card.completions.resize(most.min(2 * needed))?;
            state.capacity = most.min(2 * needed);
        }
        let id = state.next_id;
        state.queues.insert(id, make(id)?);
        (state.next_id, state.reserved) = (id.wrapping_add(1), needed);
        Ok(id)
    }

    pub fn remove(&mut self, id: u32, completions: usize) {
        self.queue(id).alarm = None;
        self.close(id, io::Error::other("it was dropped").into());
        self.state.queues.remove(&id);
        self.state.reserved -= completions;
    }

    #[inline]
    pub fn queue(&mut self, id: u32) -> &mut Queue {
        self.state.queues.get_mut(&id).expect("a queue stays until its pair is dropped")
    }

    #[inline]
    pub fn post(&mut self, id: u32) {
        let State { queues, traffic, .. } = &mut *self.state;
        queues.get_mut(&id).into_iter().for_each(|queue| queue.post(traffic));
        self.close_if_failed(id);
    }

    /// Hands every completion to its queue. A caller that `attends` will do so again soon.
    #[inline]
    pub fn poll(&mut self, attends: bool) {
        self.state.is_attended |= attends;
        for id in self.drain() {
            self.post(id);
        }
    }

    /// Returns the queues that had completions.
    #[inline]
    fn drain(&mut self) -> SmallVec<[u32; 8]> {
        let (mut room, mut touched) = ([MaybeUninit::uninit(); POLL_BATCH], SmallVec::new());
        loop {
            let completions = match self.card.completions.poll(&mut room) {
                Ok(completions) => completions,
                Err(cause) => return self.fail_all(cause),
            };
            for completion in completions {
                let id = Queue::id_in(completion);
                if let Some(queue) = self.state.queues.get_mut(&id).filter(|queue| queue.pair.is_some()) {
                    queue.complete(completion, &mut self.woken);
                    touched.extend((touched.last() != Some(&id)).then_some(id));
                }
            }
            if completions.len() < POLL_BATCH {
                return touched;
            }
        }
    }

    #[cold]
    fn fail_all(&mut self, cause: io::Error) -> SmallVec<[u32; 8]> {
        let failure = Failure::from(cause);
        for queue in self.state.queues.values_mut().filter(|queue| queue.pair.is_some()) {
            queue.failure.get_or_insert_with(|| failure.clone());
            queue.destroy(&mut self.woken);
        }
        SmallVec::new()
    }

    /// Has the task poll at the next completion. What came before needs a [`Self::poll`].
    pub fn arm(&mut self) {
        self.state.is_attended = false;
        if !std::mem::replace(&mut self.state.is_armed, true)
            && let Err(cause) = self.card.completions.arm()
        {
            self.fail_all(cause);
        }
    }

    /// Ends a queue pair. Afterwards its queue shows exactly what arrived, and nothing more can.
    pub fn close(&mut self, id: u32, failure: Failure) {
        self.queue(id).failure.get_or_insert(failure);
        self.close_if_failed(id);
    }

    #[inline]
    fn close_if_failed(&mut self, id: u32) {
        let queue = self.queue(id);
        let Some(pair) = queue.pair.as_ref().filter(|_| queue.failure.is_some()) else { return };
        // If the card is beyond that, destroying the pair still stops it.
        let _ = pair.stop();
        let others = self.drain();
        self.state.queues.get_mut(&id).into_iter().for_each(|queue| queue.destroy(&mut self.woken));
        others.into_iter().for_each(|other| self.post(other));
    }

    pub fn traffic(&self) -> Traffic {
        self.state.traffic
    }

    /// Whether any frames are not known to have arrived. A completion will say when they have.
    fn has_unconfirmed_frames(&mut self) -> bool {
        self.poll(true);
        let queues = self.state.queues.iter().filter(|(_, queue)| queue.has_unconfirmed_frames());
        let ids: Vec<u32> = queues.map(|(&id, _)| id).collect();
        for &id in &ids {
            self.queue(id).await_last();
            self.post(id);
        }
        !ids.is_empty()
    }
}

impl Drop for Turn<'_> {
    /// A link polls the card within its own actor's turn, and a waker may run code that wants either.
    #[inline]
    fn drop(&mut self) {
        if !self.woken.is_empty() {
            self.card.wake(std::mem::take(&mut self.woken));
        }
    }
}

/// Whether a process that ended now could lose frames that it has sent.
pub fn is_sending() -> bool {
    let look = || {
        let turns = Card::opened().iter().filter_map(Card::turn);
        turns.fold(false, |any, mut turn| turn.has_unconfirmed_frames() | any)
    };
    // During one look, a failed rail's frames may move to a card that it has passed.
    look() || look()
}
