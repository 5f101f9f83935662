//! The bytes of a file that a transfer covers, and how they are cut into pieces.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::{BLOCK_BYTES, CHUNK_BYTES};

/// A disk reads this much in about the time that another request costs.
const READ_THROUGH_BYTES: u64 = 64 << 10;

/// Equal runs of a file's bytes, equally spaced. In memory they lie end to end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Runs {
    offset: u64,
    len: usize,
    /// Never zero, and never below `len`.
    stride: u64,
    count: usize,
}

impl Runs {
    /// A single run.
    pub fn one(offset: u64, len: usize) -> Self {
        Self { offset, len, stride: len.max(1) as u64, count: 1 }
    }

    /// `count` runs of `len` bytes, whose starts lie `stride` apart. They must not overlap.
    pub fn strided(offset: u64, len: usize, stride: u64, count: usize) -> Self {
        if count <= 1 || len == 0 || stride == len as u64 {
            return Self::one(offset, len * count);
        }
        assert!(stride > len as u64, "runs must not overlap");
        Self { offset, len, stride, count }
    }

    /// The same runs, `bytes` further on.
    pub fn shifted(self, bytes: u64) -> Self {
        Self { offset: self.offset + bytes, ..self }
    }

    /// Their size in memory.
    pub fn len_bytes(&self) -> usize {
        self.len * self.count
    }

    /// The bytes between one run and the next.
    pub fn gap(&self) -> u64 {
        if self.count == 1 { 0 } else { self.stride - self.len as u64 }
    }

    /// From the first byte to the last, gaps included.
    pub fn extent(&self) -> Range<u64> {
        self.offset..self.offset.saturating_add(self.stride * (self.count as u64 - 1) + self.len as u64)
    }

    /// Whether each run of `next` starts where one of these ends.
    pub fn is_beside(&self, next: &Self) -> bool {
        let is_in_step = self.count == next.count && (self.count == 1 || self.stride == next.stride);
        is_in_step && self.offset + self.len as u64 == next.offset
    }

    /// Where in memory the bytes lie that come from `part` of the file.
    pub fn in_memory(&self, part: &Range<u64>) -> Range<usize> {
        let before = |position: u64| {
            let passed = position.saturating_sub(self.offset).min(self.stride * self.count as u64);
            (passed / self.stride) as usize * self.len + self.len.min((passed % self.stride) as usize)
        };
        before(part.start)..before(part.end)
    }

    /// Where `memory` comes from, as offsets from the position `origin` in the file.
    pub fn in_file(self, mut memory: Range<usize>, origin: u64) -> impl Iterator<Item = Range<usize>> {
        let (mut start, mut rest) = (self.position(memory.start), self.rest_of_run(memory.start));
        std::iter::from_fn(move || {
            if memory.is_empty() {
                return None;
            }
            let run = (start - origin) as usize..(start - origin) as usize + rest.min(memory.len());
            memory.start += run.len();
            (start, rest) = (start + rest as u64 + self.gap(), self.len);
            Some(run)
        })
    }

    /// The piece that starts `at` bytes into memory. With the blocks around it, it fits a chunk.
    pub(super) fn piece(&self, at: usize) -> Self {
        let (offset, room) = (self.position(at), CHUNK_BYTES - 2 * BLOCK_BYTES);
        if (1..=READ_THROUGH_BYTES).contains(&self.gap()) && self.len <= room {
            let fitting = (room - self.len) / self.stride as usize + 1;
            return Self::strided(offset, self.len, self.stride, fitting.min(self.count - at / self.len));
        }
        Self::one(offset, self.rest_of_run(at).min(CHUNK_BYTES - offset as usize % CHUNK_BYTES))
    }

    /// Copies the runs out of `bytes`, which holds the file from `origin` on.
    pub(super) fn gather(self, bytes: &[u8], origin: u64, into: &mut [u8]) {
        for (run, into) in self.each(origin).zip(into.chunks_exact_mut(self.len)) {
            into.copy_from_slice(&bytes[run]);
        }
    }

    /// Moves the runs up to the first, in `bytes`, which holds the file from `origin` on.
    pub(super) fn close_gaps(self, bytes: &mut [u8], origin: u64) {
        let places = ((self.offset - origin) as usize..).step_by(self.len);
        self.each(origin).zip(places).for_each(|(run, to)| bytes.copy_within(run, to));
    }

    /// Whether a call for each run costs less than copying the gaps.
    pub(super) fn is_read_by_run(&self) -> bool {
        !(1..BLOCK_BYTES as u64).contains(&self.gap())
    }

    /// Reads them by calling `read` with each run's place in `into` and in the file.
    pub(super) fn by_run<E>(
        self,
        into: &mut [u8],
        read: impl Fn(&mut [u8], u64) -> Result<(), E>,
    ) -> Result<(), E> {
        self.each(0)
            .zip(into.chunks_exact_mut(self.len))
            .try_for_each(|(run, into)| read(into, run.start as u64))
    }

    /// Every run, as offsets from `origin`.
    fn each(self, origin: u64) -> impl Iterator<Item = Range<usize>> {
        let starts =
            (0..self.count as u64).map(move |run| (self.offset + run * self.stride - origin) as usize);
        starts.map(move |start| start..start + self.len)
    }

    fn position(&self, at: usize) -> u64 {
        self.offset + (at / self.len) as u64 * self.stride + (at % self.len) as u64
    }

    fn rest_of_run(&self, at: usize) -> usize {
        self.len - at % self.len
    }
}
