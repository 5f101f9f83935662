//! Host or device memory at one end of an access, and copies between two such places.

use std::marker::PhantomData;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;
use std::task::Poll;

use fanfold_core::memory::{Piece, copy_pieces_around_cache};
use fanfold_core::{Error, Result, View, ViewMut};

use super::runs::{Cursor, Run};
use super::staging::{Download, OnDevice, Upload};
use crate::pipeline::stepper::QUOTA_BYTES;

/// Host bytes that other threads and processes may be using too, so no reference to them is made.
#[derive(Clone, Copy, Debug)]
pub struct Bytes<'a> {
    start: *mut u8,
    len: usize,
    is_writable: bool,
    borrow: PhantomData<&'a [u8]>,
}

// SAFETY: the bytes are only ever copied by raw pointer. If two accesses to them race, as two holders'
// puts can, the elements are unspecified, and every bit pattern is a valid element.
unsafe impl Send for Bytes<'_> {}
// SAFETY: as for `Send`.
unsafe impl Sync for Bytes<'_> {}

impl<'a> Bytes<'a> {
    /// # Safety
    /// Each byte must be writable, with no reference to it in use, whenever it is touched through this.
    pub unsafe fn from_raw(start: NonNull<u8>, len: usize) -> Self {
        Self { start: start.as_ptr(), len, is_writable: true, borrow: PhantomData }
    }

    #[inline(always)]
    pub fn view(self) -> View<'a> {
        // SAFETY: the conditions under which this was made.
        unsafe { View::from_raw(self.start, self.len) }
    }

    #[inline(always)]
    pub fn view_mut(self) -> ViewMut<'a> {
        assert!(self.is_writable, "only a target is written");
        // SAFETY: the conditions under which this was made.
        unsafe { ViewMut::from_raw(self.start, self.len) }
    }

    /// The word at `offset`, if one starts there.
    #[inline]
    pub fn word(self, offset: usize) -> Option<&'a AtomicU64> {
        let word = self.view_mut().part(offset, size_of::<u64>()).as_mut_ptr().cast::<u64>();
        // SAFETY: it is aligned, inside, and writable.
        word.is_aligned().then(|| unsafe { AtomicU64::from_ptr(word) })
    }
}

impl<'a> From<View<'a>> for Bytes<'a> {
    fn from(view: View<'a>) -> Self {
        Self { start: view.as_ptr().cast_mut(), len: view.len(), is_writable: false, borrow: PhantomData }
    }
}

impl<'a> From<ViewMut<'a>> for Bytes<'a> {
    fn from(view: ViewMut<'a>) -> Self {
        Self { is_writable: true, ..(*view).into() }
    }
}

/// The memory at one end of an access.
#[derive(Clone)]
pub enum Place<'a> {
    Host(Bytes<'a>),
    Device(OnDevice),
}

/// From this size, writing around the cache is no slower for one block, and up to twice as fast for a list.
const STREAMED_BYTES: usize = 8 << 20;
/// Unless its runs are on average shorter than this, and so mostly parts of cache lines.
const STREAMED_RUN_BYTES: usize = 512;
/// A long run is streamed in pieces of about this size, two of which fit in the first level of the cache.
const PIECE_BYTES: usize = 16 << 10;

fn copy_a_quota(
    (source, from): (View<'_>, &mut Cursor<'_>),
    (target, to): (ViewMut<'_>, &mut Cursor<'_>),
    is_streamed: bool,
) {
    let part = |run: Run| source.part(run.offset, run.len);
    if !is_streamed {
        return from.pair(to, QUOTA_BYTES).for_each(|(from, to)| target.skip(to.offset).write(part(from)));
    }
    let mut moved = 0;
    let pieces = std::iter::from_fn(|| {
        let whole = from.peek()?.len.min(to.peek()?.len);
        // A short remainder would leave no time to fetch the run after it.
        let len = if whole < PIECE_BYTES * 3 / 2 { whole } else { PIECE_BYTES };
        let (ours, theirs) = (moved < QUOTA_BYTES).then(|| from.pair(to, len).next())??;
        moved += len;
        let next = from.peek().map_or(View::EMPTY, part);
        Some(Piece { source: part(ours), target: target.skip(theirs.offset), next })
    });
    // SAFETY: the caller's data and a grant's pages overlap only where both are read.
    unsafe { copy_pieces_around_cache(pieces) }
}

/// Copies the runs of one place to those of another. `enter` is held around each touch of host memory,
/// and never across a yield.
pub async fn copy<Pass>(
    (source, mut from): (&Place<'_>, Cursor<'_>),
    (target, mut to): (&Place<'_>, Cursor<'_>),
    total: usize,
    enter: impl Fn() -> Result<Pass, Error>,
) -> Result<()> {
    match (source, target) {
        (Place::Host(source), Place::Host(target)) => {
            let is_streamed = total >= STREAMED_BYTES.max(STREAMED_RUN_BYTES * from.count().max(to.count()));
            std::future::poll_fn(|cx| {
                let _pass = enter()?;
                copy_a_quota((source.view(), &mut from), (target.view_mut(), &mut to), is_streamed);
                if from.peek().is_none() {
                    return Poll::Ready(Ok(()));
                }
                cx.waker().wake_by_ref();
                Poll::Pending
            })
            .await
        }
        (Place::Device(source), Place::Host(target)) => {
            let mut download = Download::new(source, from, total);
            while let Some(chunk) = download.next().await? {
                let _pass = enter()?;
                for (at, run) in to.take(chunk.len()) {
                    target.view_mut().skip(run.offset).write(chunk[at..][..run.len].into());
                }
            }
            Ok(())
        }
        (Place::Host(source), Place::Device(target)) => {
            let mut upload = Upload::new(target, to, total);
            while let Some(chunk) = upload.next().await? {
                let _pass = enter()?;
                for (at, run) in from.take(chunk.len()) {
                    ViewMut::from(&mut chunk[at..]).write(source.view().part(run.offset, run.len));
                }
            }
            Ok(())
        }
        (Place::Device(source), Place::Device(target)) => {
            super::staging::copy_between((source, from), (target, to)).await
        }
    }
}
