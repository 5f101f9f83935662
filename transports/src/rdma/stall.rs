//! Notices a card that is paused or wedged, which neither finishes its requests nor fails them.

/// A card that retries gives up within 7.5 s.
pub const MOST_STALLED_SECONDS: u8 = 10;

#[derive(Default)]
pub struct Stall {
    finished: u64,
    seconds: u8,
}

impl Stall {
    /// Called once a second with the count of finished requests, and returns how long that has stood still
    /// with some posted. It counts calls, so a process that was stopped meanwhile blames no card.
    pub fn check(&mut self, finished: u64, has_posted: bool) -> u8 {
        let is_stalled = std::mem::replace(&mut self.finished, finished) == finished && has_posted;
        self.seconds = if is_stalled { self.seconds.saturating_add(1) } else { 0 };
        self.seconds
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_posted_requests_that_stand_still_count() {
        let mut stall = Stall::default();
        let checks = [(0, false), (0, true), (0, true), (1, true), (1, true), (1, false), (1, true)];
        assert_eq!(checks.map(|(finished, posted)| stall.check(finished, posted)), [0, 1, 2, 0, 1, 0, 1]);
    }
}
