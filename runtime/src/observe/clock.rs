//! Puts every host's clock on the trace's.
//!
//! A rank asks the writer the time, and takes the answer to be from the middle of the round trip. The
//! writer keeps the best such reading for each clock, so ranks that share a clock share an offset.

use std::collections::HashMap;
use std::sync::LazyLock;

use fanfold_actors::observe::now;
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

/// What to add, wrapping, to a clock to get the trace's time, and by how much that may be wrong.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Reading {
    offset: u64,
    error: u64,
}

impl Reading {
    /// From a question that left at `asked`, and whose `answer` has just come.
    pub fn new(asked: u64, answer: u64) -> Self {
        let error = (now() - asked) / 2;
        Self { offset: answer.wrapping_sub(asked + error), error }
    }
}

/// The best reading of each clock, and when it was made.
#[derive(Default)]
pub struct Clocks(HashMap<String, (Reading, u64)>);

impl Clocks {
    /// Takes a reading of `clock`, and returns the offset to use.
    pub fn adopt(&mut self, clock: String, reading: Reading) -> u64 {
        let now = now();
        let (best, made) = self.0.entry(clock).or_insert((reading, now));
        if reading.error <= best.error.saturating_add((now - *made) / DRIFT) {
            (*best, *made) = (reading, now);
        }
        best.offset
    }
}
