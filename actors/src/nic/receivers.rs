//! The receives that wait in each lane, in the order they were first polled.

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::Nic;
use super::frame::LaneId;
use super::sleepers::SleeperId;

#[derive(Clone, Copy, Debug)]
struct Receiver {
    id: SleeperId,
    /// The peer whose message it waits for or is reading. None stands for any.
    from: Option<usize>,
}

#[derive(Debug, Default)]
pub struct Receivers {
    by_lane: FxHashMap<LaneId, SmallVec<[Receiver; 2]>>,
    /// The port at which the next receive from any rank starts looking.
    pub rotation: usize,
    /// The dead peers that a receive from any rank has failed with, so that later ones do not.
    pub reported_deaths: Vec<usize>,
}

impl Receivers {
    /// The receive that gets the next message from `peer`.
    #[inline]
    pub fn next_for(&self, lane: LaneId, peer: usize) -> Option<SleeperId> {
        let queue = self.by_lane.get(&lane)?;
        queue
            .iter()
            .find(|receiver| receiver.from.is_none_or(|from| from == peer))
            .map(|receiver| receiver.id)
    }
}

impl Nic {
    /// Adds a receive at the back of its lane's line, or changes what it waits for.
    pub fn enlist_receiver(&mut self, lane: LaneId, id: SleeperId, from: Option<usize>) {
        let queue = self.receivers.by_lane.entry(lane).or_default();
        let Some(receiver) = queue.iter_mut().find(|receiver| receiver.id == id) else {
            return queue.push(Receiver { id, from });
        };
        let before = std::mem::replace(&mut receiver.from, from);
        if before != from {
            self.wake_successors(lane, before);
        }
    }

    pub fn dismiss_receiver(&mut self, lane: LaneId, id: SleeperId) {
        let Some(queue) = self.receivers.by_lane.get_mut(&lane) else { return };
        let Some(index) = queue.iter().position(|receiver| receiver.id == id) else { return };
        let from = queue.remove(index).from;
        if queue.is_empty() {
            self.receivers.by_lane.remove(&lane);
        }
        self.wake_successors(lane, from);
    }

    /// Wakes the receives that one waiting for `from` may have kept from a message.
    fn wake_successors(&mut self, lane: LaneId, from: Option<usize>) {
        match from {
            Some(peer) => {
                self.receivers.next_for(lane, peer).into_iter().for_each(|id| self.sleepers.wake(id))
            }
            None => {
                // Nobody behind the first receive from any rank is next for anything.
                for receiver in self.receivers.by_lane.get(&lane).into_iter().flatten() {
                    self.sleepers.wake(receiver.id);
                    if receiver.from.is_none() {
                        break;
                    }
                }
            }
        }
    }
}
