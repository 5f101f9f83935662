//! Ranges of a buffer's elements.

use std::ops::{Bound, Range, RangeBounds};

use fanfold_core::{Error, Result};

pub(crate) fn bytes<T>(elements: &Range<usize>) -> Range<usize> {
    elements.start * size_of::<T>()..elements.end * size_of::<T>()
}

/// Where `range`, which counts from the start of `outer`, lies in the buffer.
pub(crate) fn within(outer: &Range<usize>, range: impl RangeBounds<usize>) -> Result<Range<usize>> {
    let len = outer.len();
    let start = match range.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(start) => start.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(end) => end.saturating_add(1),
        Bound::Excluded(&end) => end,
        Bound::Unbounded => len,
    };
    if start > end || end > len {
        return Err(Error::Range { start, end, len });
    }
    Ok(outer.start + start..outer.start + end)
}
