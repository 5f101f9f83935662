//! When bytes get where: the queue of events, and the NICs that pipes compete for.
//!
//! A **pipe** is one direction of a link. It is a stream of bytes of which only the counts travel here.
//! Times are nanoseconds since the start.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Notify, oneshot};
use tokio::time::Instant;

use super::link::Stream;
use super::{Layout, Path};
use crate::{Interest, Ringer};

const MILLISECOND: u64 = 1_000_000;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Health {
    Running,
    Stalled,
    Dead,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Fault {
    Cut { at: u64 },
    Reset,
}

/// Each but the last names a pipe.
pub enum Event {
    /// The sender has paid for the stream up to here.
    Paid(usize, u64),
    /// A packet has left, so the next may queue for the NIC.
    Left(usize),
    /// The start of a packet of this size has reached the receiver's NIC.
    Reached(usize, u64),
    /// All of it is in.
    Arrived(usize, u64),
    /// The sender learns that the stream has been read up to here.
    Room(usize, u64),
    Wake(oneshot::Sender<()>),
}

/// Something that serves one request at a time, in the order they are made.
#[derive(Clone, Copy, Default)]
struct Server {
    free_at: u64,
}

impl Server {
    /// Returns when the request ends.
    fn serve(&mut self, now: u64, nanos: u64) -> u64 {
        self.free_at = self.free_at.max(now) + nanos;
        self.free_at
    }
}

/// A host's NIC, or a rank's share of its host's memory.
#[derive(Clone, Copy, Default)]
struct Nic {
    outward: Server,
    inward: Server,
    sent_bytes: u64,
}

pub struct Rank {
    pub health: Health,
    pub changed: Arc<Notify>,
    /// The pipes that it writes, of the links that it has taken.
    pub outgoing: Vec<usize>,
    core: Server,
    host_nic: usize,
}

/// The other direction of pipe N is pipe N ^ 1.
pub struct Pipe {
    pub from: usize,
    pub path: Path,
    pub fault: Option<Fault>,
    pub stream: Stream,
    /// The reader's, while it holds the link.
    pub ringer: Option<Ringer>,
    pub armed: Option<Interest>,
    nics: [usize; 2],
    paid: u64,
    launched: u64,
    launching: bool,
    last_reached_at: u64,
}

pub struct Fabric {
    pub layout: Layout,
    pub ranks: Vec<Rank>,
    pub pipes: Vec<Pipe>,
    pub refusals: u64,
    /// Notified of each new event.
    pub scheduled: Arc<Notify>,
    by_ends: BTreeMap<(usize, usize), usize>,
    /// One for each rank, then one for each host.
    nics: Vec<Nic>,
    /// By time, and then in the order they were made.
    events: BTreeMap<(u64, u64), Event>,
    events_made: u64,
    started: Instant,
    last_event_at: u64,
    random: fastrand::Rng,
}

impl Fabric {
    pub fn new(layout: Layout) -> Self {
        let (world, mut host_nics) = (layout.hosts.len(), BTreeMap::new());
        let ranks = layout.hosts.iter().map(|&host| {
            let next = world + host_nics.len();
            let (host_nic, core) = (*host_nics.entry(host).or_insert(next), Server::default());
            Rank { health: Health::Running, changed: Arc::default(), outgoing: Vec::new(), core, host_nic }
        });
        Self {
            ranks: ranks.collect(),
            pipes: Vec::new(),
            refusals: 0,
            scheduled: Arc::default(),
            by_ends: BTreeMap::new(),
            nics: vec![Nic::default(); world + host_nics.len()],
            events: BTreeMap::new(),
            events_made: 0,
            started: Instant::now(),
            last_event_at: 0,
            random: fastrand::Rng::with_seed(layout.seed),
            layout,
        }
    }

    pub fn now(&self) -> u64 {
        // Links are also dropped after the runtime, when tokio tells the real time. Nothing runs then.
        self.last_event_at.max(self.started.elapsed().as_nanos() as u64)
    }

    pub fn after(&mut self, nanos: u64, event: Event) {
        self.at(self.now() + nanos, event);
    }

    fn at(&mut self, time: u64, event: Event) {
        self.events_made += 1;
        self.events.insert((time, self.events_made), event);
        self.scheduled.notify_one();
    }

    /// Handles the events of the next moment. If that is in a later millisecond than the runtime's,
    /// fails with the start of that, or with nothing if there is no event.
    pub fn step(&mut self) -> Result<(), Option<Instant>> {
        let &(now, _) = self.events.keys().next().ok_or(None)?;
        let millisecond = self.started + Duration::from_millis(now / MILLISECOND);
        if millisecond > Instant::now() {
            return Err(Some(millisecond));
        }
        self.last_event_at = now;
        while let Some(event) = self.events.first_entry().filter(|event| event.key().0 == now) {
            let event = event.remove();
            self.handle(now, event);
        }
        Ok(())
    }

    fn handle(&mut self, now: u64, event: Event) {
        match event {
            Event::Wake(wake) => _ = wake.send(()),
            Event::Paid(pipe, offset) => {
                self.pipes[pipe].paid = offset;
                self.launch(now, pipe);
            }
            Event::Left(pipe) => {
                self.pipes[pipe].launching = false;
                self.launch(now, pipe);
            }
            Event::Reached(pipe, bytes) => {
                let Pipe { nics: [_, nic], path, .. } = self.pipes[pipe];
                let arrival = self.nics[nic].inward.serve(now, nanos_for(bytes, path));
                self.at(arrival, Event::Arrived(pipe, bytes));
            }
            Event::Arrived(pipe, _) | Event::Room(pipe, _) if self.pipes[pipe].fault.is_some() => {}
            Event::Arrived(index, bytes) => {
                let pipe = &mut self.pipes[index];
                pipe.stream.arrived += bytes;
                if pipe.armed.is_some() || pipe.stream.has_ended() {
                    self.ring(index);
                }
            }
            Event::Room(pipe, offset) => {
                self.pipes[pipe].stream.known_read = offset;
                if self.pipes[pipe ^ 1].armed == Some(Interest::FramesAndRoom) {
                    self.ring(pipe ^ 1);
                }
            }
        }
    }

    fn launch(&mut self, now: u64, index: usize) {
        let Pipe { paid, launched, launching, nics: [nic, _], path, .. } = self.pipes[index];
        let bytes = (paid - launched).min(path.packet_bytes as u64);
        if launching || bytes == 0 {
            return;
        }
        let (nanos, delay) = (nanos_for(bytes, path), self.delay(path));
        let left = self.nics[nic].outward.serve(now, nanos);
        self.nics[nic].sent_bytes += bytes;
        let pipe = &mut self.pipes[index];
        let reached = pipe.last_reached_at.max(left - nanos + delay);
        (pipe.launched, pipe.launching, pipe.last_reached_at) = (launched + bytes, true, reached);
        self.at(left, Event::Left(index));
        self.at(reached, Event::Reached(index, bytes));
    }

    /// Sends a pipe's stream up to `offset`, once its rank has paid for a message.
    pub fn hand_over(&mut self, pipe: usize, offset: u64) {
        let (Pipe { from, path, .. }, now) = (&self.pipes[pipe], self.now());
        let paid = self.ranks[*from].core.serve(now, path.per_message.as_nanos() as u64);
        self.at(paid, Event::Paid(pipe, offset));
    }

    pub fn hang_up(&mut self, pipe: usize) {
        if let Some(offset) = self.pipes[pipe].stream.end() {
            self.hand_over(pipe, offset);
        }
    }

    /// Rings the bell of a pipe's reader.
    pub fn ring(&mut self, pipe: usize) {
        let pipe = &mut self.pipes[pipe];
        pipe.armed = None;
        pipe.ringer.iter().for_each(Ringer::ring);
    }

    pub fn path(&self, rank: usize, peer: usize) -> Path {
        if self.share_host(rank, peer) { self.layout.inside } else { self.layout.between }
    }

    pub fn share_host(&self, rank: usize, peer: usize) -> bool {
        self.layout.hosts[rank] == self.layout.hosts[peer]
    }

    pub fn delay(&mut self, path: Path) -> u64 {
        path.latency.as_nanos() as u64 + self.random.u64(..=path.jitter.as_nanos() as u64)
    }

    /// Finds or makes the pipe from `rank` to `peer`.
    pub fn pipe(&mut self, rank: usize, peer: usize) -> usize {
        assert_ne!(rank, peer, "a rank reaches itself over a `LoopLink`");
        if !self.by_ends.contains_key(&(rank, peer)) {
            for (from, to) in [(rank, peer), (peer, rank)] {
                let nic = |end: usize| if self.share_host(from, to) { end } else { self.ranks[end].host_nic };
                let nics = [from, to].map(nic);
                self.by_ends.insert((from, to), self.pipes.len());
                self.pipes.push(Pipe {
                    from,
                    path: self.path(from, to),
                    fault: None,
                    stream: Stream::default(),
                    ringer: None,
                    armed: None,
                    nics,
                    paid: 0,
                    launched: 0,
                    launching: false,
                    last_reached_at: 0,
                });
            }
        }
        self.by_ends[&(rank, peer)]
    }

    pub fn set_health(&mut self, rank: usize, health: Health) {
        if self.ranks[rank].health == Health::Dead {
            return;
        }
        self.ranks[rank].health = health;
        self.ranks[rank].changed.notify_waiters();
        for pipe in self.ranks[rank].outgoing.clone() {
            if health == Health::Dead {
                self.hang_up(pipe);
            }
            self.ring(pipe ^ 1);
        }
    }

    pub fn set_fault(&mut self, rank: usize, peer: usize, fault: Fault) {
        let first = self.pipe(rank, peer);
        for pipe in [first, first ^ 1] {
            if *self.pipes[pipe].fault.get_or_insert(fault) == Fault::Reset {
                self.ring(pipe);
            }
        }
    }

    pub fn most_bytes_from_a_host(&self) -> u64 {
        self.nics[self.ranks.len()..].iter().map(|nic| nic.sent_bytes).max().unwrap_or(0)
    }
}

fn nanos_for(bytes: u64, path: Path) -> u64 {
    (bytes * 1_000_000_000).div_ceil(path.bytes_per_second)
}
