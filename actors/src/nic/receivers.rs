//! The receives that wait in each lane, in the order they were first polled.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use super::Nic;
use super::frame::LaneId;
use super::sleepers::SleeperId;

/// Stands for the peer of a receive from any rank, and sorts after every rank.
const ANY: usize = usize::MAX;

/// A receive's lane, the peer whose message it waits for or is reading, and its number in order of arrival.
type Place = (LaneId, usize, u64);

#[derive(Debug, Default)]
pub struct Receivers {
    line: BTreeMap<Place, SleeperId>,
    places: FxHashMap<SleeperId, Place>,
    arrivals: u64,
    /// The port at which the next receive from any rank starts looking.
    pub rotation: usize,
    /// The dead peers that a receive from any rank has failed with, so that later ones do not.
    pub reported_deaths: Vec<usize>,
}

impl Receivers {
    /// The receive that gets the next message from `peer`.
    #[inline]
    pub fn next_for(&self, lane: LaneId, peer: usize) -> Option<SleeperId> {
        if self.line.is_empty() { None } else { self.earliest_for(lane, peer) }
    }

    fn earliest_for(&self, lane: LaneId, peer: usize) -> Option<SleeperId> {
        let first = |from| self.line.range((lane, from, 0)..=(lane, from, u64::MAX)).next();
        first(peer).into_iter().chain(first(ANY)).min_by_key(|((.., arrival), _)| arrival).map(|(_, &id)| id)
    }

    /// The lowest peer from `least` on that a receive in the lane waits for.
    fn awaited_peer(&self, lane: LaneId, least: usize) -> Option<usize> {
        self.line.range((lane, least, 0)..=(lane, ANY, u64::MAX)).next().map(|(&(_, from, _), _)| from)
    }
}

impl Nic {
    /// Adds a receive at the back of its lane's line, or changes what it waits for.
    pub fn enlist_receiver(&mut self, lane: LaneId, id: SleeperId, from: Option<usize>) {
        let (Receivers { line, places, arrivals, .. }, from) = (&mut self.receivers, from.unwrap_or(ANY));
        match places.get_mut(&id) {
            None => {
                *arrivals += 1;
                places.insert(id, (lane, from, *arrivals));
                line.insert((lane, from, *arrivals), id);
            }
            Some(place) if place.1 != from => {
                line.remove(place);
                let before = std::mem::replace(&mut place.1, from);
                line.insert(*place, id);
                self.wake_successors(lane, before);
            }
            Some(_) => {}
        }
    }

    pub fn dismiss_receiver(&mut self, lane: LaneId, id: SleeperId) {
        if let Some(place) = self.receivers.places.remove(&id) {
            self.receivers.line.remove(&place);
            self.wake_successors(lane, place.1);
        }
    }

    /// Wakes the receives that one waiting for `from` may have kept from a message.
    fn wake_successors(&mut self, lane: LaneId, from: usize) {
        let mut peer = if from == ANY { self.receivers.awaited_peer(lane, 0) } else { Some(from) };
        while let Some(awaited) = peer {
            self.receivers.next_for(lane, awaited).into_iter().for_each(|id| self.sleepers.wake(id));
            let next = awaited.checked_add(1).filter(|_| from == ANY);
            peer = next.and_then(|least| self.receivers.awaited_peer(lane, least));
        }
    }
}
