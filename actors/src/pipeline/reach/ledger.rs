//! Which bytes of a window are in use: the borrow checker's rule, kept at run time.

use std::collections::BTreeMap;

use super::runs::Run;

/// What a use for writing counts, where one for reading counts 1.
const WRITER: i64 = 1 << 62;

/// Each entry has the count of the bytes from there to the next, and differs from the one before.
#[derive(Debug, Default)]
pub struct Ledger(BTreeMap<usize, i64>);

impl Ledger {
    /// Enters all the runs, or none and returns the first that conflicts with a use or an earlier run.
    pub fn enter(&mut self, runs: &[Run], writable: bool) -> Result<(), Run> {
        let (weight, most) = if writable { (WRITER, 0) } else { (1, WRITER - 1) };
        for (index, &run) in runs.iter().enumerate() {
            let mut counts = self.0.range(run.offset..run.end()).map(|(_, &count)| count);
            if self.count_at(run.offset) > most || counts.any(|count| count > most) {
                self.leave(&runs[..index], writable);
                return Err(run);
            }
            self.add(run, weight);
        }
        Ok(())
    }

    /// Undoes [`Self::enter`].
    pub fn leave(&mut self, runs: &[Run], writable: bool) {
        runs.iter().for_each(|&run| self.add(run, if writable { -WRITER } else { -1 }));
    }

    fn count_at(&self, byte: usize) -> i64 {
        self.0.range(..=byte).next_back().map_or(0, |(_, &count)| count)
    }

    fn add(&mut self, run: Run, weight: i64) {
        let edges = [run.offset, run.end()];
        edges.into_iter().for_each(|edge| _ = self.0.insert(edge, self.count_at(edge)));
        self.0.range_mut(run.offset..run.end()).for_each(|(_, count)| *count += weight);
        for edge in edges {
            if self.count_at(edge) == edge.checked_sub(1).map_or(0, |before| self.count_at(before)) {
                self.0.remove(&edge);
            }
        }
    }
}
