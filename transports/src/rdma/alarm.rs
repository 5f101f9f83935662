//! How a card rings the bell of a link that is armed.

use std::sync::atomic::{AtomicU8, Ordering};

use crate::{Interest, Ringer};

const UNARMED: u8 = 0;
const FRAMES: u8 = 1;
const FRAMES_AND_ROOM: u8 = 2;

/// A link arms it and then looks at its cards, whose locks order that with their ringing.
pub struct Alarm {
    state: AtomicU8,
    ringer: Ringer,
}

impl Alarm {
    pub fn new(ringer: Ringer) -> Self {
        Self { state: AtomicU8::new(UNARMED), ringer }
    }

    pub fn set(&self, interest: Option<Interest>) {
        let state = match interest {
            None => UNARMED,
            Some(Interest::Frames) => FRAMES,
            Some(Interest::FramesAndRoom) => FRAMES_AND_ROOM,
        };
        self.state.store(state, Ordering::Relaxed);
    }

    pub fn is_armed(&self) -> bool {
        self.state.load(Ordering::Relaxed) != UNARMED
    }

    pub fn ring(&self) {
        if self.is_armed() && self.state.swap(UNARMED, Ordering::Relaxed) != UNARMED {
            self.ringer.ring();
        }
    }

    pub fn ring_for_room(&self) {
        if self.state.load(Ordering::Relaxed) == FRAMES_AND_ROOM {
            self.ring();
        }
    }
}
