//! Puts every host's clock on the trace's.
//!
//! A rank asks the writer the time. The answer is from some moment of the round trip, which bounds the
//! offset on both sides. The writer keeps the tightest bounds for each clock, whichever rank found them.

use std::collections::HashMap;
use std::sync::LazyLock;

use serde::{Deserialize, Serialize};

/// A reading is taken to lose a nanosecond in so many: ordinary crystals differ by about that.
const DRIFT: u64 = 50_000;

/// Equal for processes whose monotonic clocks are the same one.
pub static IDENTITY: LazyLock<String> = LazyLock::new(|| {
    let read = std::fs::read_to_string;
    let boot = read("/proc/sys/kernel/random/boot_id").unwrap_or_else(|_| random().to_string());
    boot + &read("/proc/self/timens_offsets").unwrap_or_default()
});

/// Never 0.
pub fn random() -> u64 {
    fanfold_core::random_id() | 1
}

/// How a clock maps to the trace's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Alignment {
    /// What to add, wrapping.
    pub offset: u64,
    /// By how much that may have been wrong when it was found.
    pub error: u64,
}

impl Alignment {
    /// The trace's time, at `time` on the clock.
    pub fn apply(self, time: u64) -> u64 {
        (time.wrapping_add(self.offset) as i64).max(0) as u64
    }
}

/// The least and the most that a clock's offset can be.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Reading {
    least: i64,
    most: i64,
}

impl Reading {
    /// From a question that left at `asked`, and whose `answer` came at `answered`.
    pub fn new(asked: u64, answer: u64, answered: u64) -> Self {
        Self { least: answer.wrapping_sub(answered) as i64, most: answer.wrapping_sub(asked) as i64 }
    }

    /// Allows for an error of `nanos` more, either way.
    pub fn widen(self, nanos: u64) -> Self {
        Self {
            least: self.least.saturating_sub_unsigned(nanos),
            most: self.most.saturating_add_unsigned(nanos),
        }
    }

    fn align(self, offset: i64) -> Alignment {
        Alignment {
            offset: offset as u64,
            error: offset.abs_diff(self.least).max(offset.abs_diff(self.most)),
        }
    }
}

struct Estimate {
    bounds: Reading,
    made: u64,
    alignment: Alignment,
}

/// What is known of each clock.
#[derive(Default)]
pub struct Clocks(HashMap<String, Estimate>);

impl Clocks {
    pub fn alignment(&self, clock: &str) -> Option<Alignment> {
        self.0.get(clock).map(|estimate| estimate.alignment)
    }

    /// Takes a reading of `clock`, at `now` on the writer's.
    pub fn adopt(&mut self, clock: &str, reading: Reading, now: u64) {
        let known = self.0.get(clock);
        let narrow = |known: &Estimate| {
            let aged = known.bounds.widen((now - known.made) / DRIFT);
            Reading { least: aged.least.max(reading.least), most: aged.most.min(reading.most) }
        };
        // A clock that drifts faster than that leaves its old bounds.
        let bounds = known.map(narrow).filter(|bounds| bounds.least <= bounds.most).unwrap_or(reading);
        let best = bounds.align(bounds.least.midpoint(bounds.most));
        // The ranks of a host learn of a change at different times, so a small gain is not worth one.
        let kept = known.map(|known| bounds.align(known.alignment.offset as i64));
        let alignment = kept.filter(|kept| kept.error - best.error <= best.error / 2).unwrap_or(best);
        self.0.insert(clock.into(), Estimate { bounds, made: now, alignment });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Asks at `now` on the trace's clock, for one that is `ahead`. The question and the answer take `delays`.
    fn ask(clocks: &mut Clocks, now: u64, ahead: u64, [out, back]: [u64; 2]) -> (i64, u64) {
        clocks.adopt("host", Reading::new(now + ahead, now + out, now + ahead + out + back), now);
        let alignment = clocks.alignment("host").unwrap();
        (alignment.offset.wrapping_add(ahead) as i64, alignment.error)
    }

    #[test]
    fn the_quickest_question_and_the_quickest_answer_need_not_be_a_pair() {
        let clocks = &mut Clocks::default();
        assert_eq!(ask(clocks, 0, 1 << 50, [4000, 10]), (1995, 2005));
        assert_eq!(ask(clocks, 0, 1 << 50, [10, 4000]), (0, 10));
    }

    #[test]
    fn an_offset_stays_until_its_clock_has_drifted() {
        let clocks = &mut Clocks::default();
        assert_eq!(ask(clocks, 0, 0, [1000, 1000]), (0, 1000));
        assert_eq!(ask(clocks, 2_000_000_000, 0, [1200, 900]), (0, 1200));
        assert_eq!(ask(clocks, 4_000_000_000, 5000, [1000, 1000]), (0, 1000));
        assert_eq!(ask(clocks, 4_000_000_000, 900_000, [3000, 3000]), (0, 3000));
    }
}
