//! Lists of scattered bytes, and walking along them.

use fanfold_core::{Result, WindowError};
use serde::{Deserialize, Serialize};

/// The longest list of a grant or an access. The control thread takes milliseconds to read one so long.
pub const MOST_RANGES: usize = 1 << 20;

/// Some consecutive bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Run {
    /// Where they start.
    pub offset: usize,
    /// How many there are.
    pub len: usize,
}

impl Run {
    pub(super) fn end(self) -> usize {
        self.offset.saturating_add(self.len)
    }
}

/// Runs that stand end to end for one stream of bytes. None is empty, or goes on from the one before.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Runs(Vec<Run>);

impl Runs {
    /// Fails if a list of `count` ranges is too long.
    pub fn check_count(count: usize) -> Result<()> {
        match count {
            ..=MOST_RANGES => Ok(()),
            _ => Err(WindowError::TooManyRanges { count, most: MOST_RANGES }.into()),
        }
    }

    /// No runs, and room for `count`.
    pub fn with_capacity(count: usize) -> Self {
        Self(Vec::with_capacity(count))
    }

    /// Adds a run at the end.
    #[inline]
    pub fn push(&mut self, run: Run) {
        match self.0.last_mut() {
            _ if run.len == 0 => {}
            Some(last) if last.end() == run.offset => last.len = last.len.saturating_add(run.len),
            _ => self.0.push(run),
        }
    }

    pub(super) fn list(&self) -> &[Run] {
        &self.0
    }

    pub(super) fn bytes(&self) -> usize {
        self.0.iter().fold(0, |bytes, run| bytes.saturating_add(run.len))
    }

    pub(super) fn cursor(&self) -> Cursor<'_> {
        Cursor::new(&self.0)
    }
}

impl From<Run> for Runs {
    fn from(run: Run) -> Self {
        let mut runs = Self::default();
        runs.push(run);
        runs
    }
}

/// The part of some runs that has yet to be moved.
#[derive(Clone, Copy, Debug)]
pub struct Cursor<'a> {
    rest: &'a [Run],
    /// How much of the first is done.
    done: usize,
}

impl<'a> Cursor<'a> {
    pub fn new(rest: &'a [Run]) -> Self {
        Self { rest, done: 0 }
    }

    #[inline]
    pub fn peek(&self) -> Option<Run> {
        self.rest.first().map(|run| Run { offset: run.offset + self.done, len: run.len - self.done })
    }

    /// How many runs are left.
    pub fn count(&self) -> usize {
        self.rest.len()
    }

    pub fn is_last(&self) -> bool {
        self.rest.len() <= 1
    }

    /// Passes the first `bytes` of what [`Self::peek`] showed.
    #[inline]
    pub fn advance(&mut self, bytes: usize) {
        self.done += bytes;
        if self.done == self.rest[0].len {
            *self = Self::new(&self.rest[1..]);
        }
    }

    /// Passes up to `most` bytes, and yields each run of them with how many came before it.
    pub fn take(&mut self, most: usize) -> impl Iterator<Item = (usize, Run)> {
        let mut taken = 0;
        std::iter::from_fn(move || {
            let mut run = self.peek().filter(|_| taken < most)?;
            run.len = run.len.min(most - taken);
            self.advance(run.len);
            taken += run.len;
            Some((taken - run.len, run))
        })
    }

    /// Passes up to `most` bytes of both, and yields the runs that are in one piece on each side.
    pub fn pair(&mut self, other: &mut Cursor<'_>, mut most: usize) -> impl Iterator<Item = (Run, Run)> {
        std::iter::from_fn(move || {
            let (ours, theirs) = self.peek().zip(other.peek()).filter(|_| most > 0)?;
            let len = ours.len.min(theirs.len).min(most);
            self.advance(len);
            other.advance(len);
            most -= len;
            Some((Run { len, ..ours }, Run { len, ..theirs }))
        })
    }
}

/// Where a grant's pages lie in their window. Holders count bytes from 0, through the pages in order.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Pages {
    runs: Runs,
    /// Where each run ends, as holders count.
    ends: Vec<usize>,
}

impl Pages {
    pub fn new(runs: Runs) -> Self {
        let mut end = 0;
        let ends = runs.0.iter().map(|run| {
            end += run.len;
            end
        });
        Self { ends: ends.collect(), runs }
    }

    pub fn runs(&self) -> &Runs {
        &self.runs
    }

    pub fn bytes(&self) -> usize {
        self.ends.last().copied().unwrap_or(0)
    }

    /// The page that holds the holders' byte `at`, and the rest of it from there in the window.
    #[inline(always)]
    pub fn find(&self, at: usize) -> Option<(usize, Run)> {
        let page = if self.ends.len() == 1 { 0 } else { self.ends.partition_point(|&end| end <= at) };
        let len = self.ends.get(page)?.checked_sub(at).filter(|&len| len > 0)?;
        let run = self.runs.0.get(page)?;
        Some((page, Run { offset: run.offset + run.len - len, len }))
    }

    /// Where the holders' `runs` lie in the window, page by page. It stops short at the grant's end.
    pub fn locate(&self, runs: &Runs) -> impl Iterator<Item = (usize, Run)> {
        let mut cursor = runs.cursor();
        std::iter::from_fn(move || {
            let wanted = cursor.peek()?;
            let (page, rest) = self.find(wanted.offset)?;
            let len = rest.len.min(wanted.len);
            cursor.advance(len);
            Some((page, Run { len, ..rest }))
        })
    }

    /// Like [`Self::locate`], whatever the page, for runs that lie inside the grant.
    pub fn translate(&self, mut runs: Runs) -> Runs {
        if let [page] = self.runs.list() {
            runs.0.iter_mut().for_each(|run| run.offset += page.offset);
            return runs;
        }
        let mut found = Runs::with_capacity(runs.0.len());
        self.locate(&runs).for_each(|(_, run)| found.push(run));
        found
    }
}
