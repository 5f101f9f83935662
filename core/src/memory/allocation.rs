//! Who holds a run of the heap: its buffer, and the loans to peers that may outlast that.

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::heap::Extent;
use super::lease::Tenancy;
use crate::{Error, Result};

/// Bytes of the heap, which return to it when the buffer and all its loans are gone.
#[derive(Debug)]
pub(super) struct Allocation {
    extent: Extent,
    /// Loans for reading, plus [`WRITER`] for each loan for writing.
    loans: AtomicU64,
    /// Set if the bytes are another process's, which count as inherited but may be read in place.
    tenancy: Option<Box<Tenancy>>,
}

const WRITER: u64 = 1 << 32;

impl Allocation {
    pub fn zeroed(bytes: u128) -> Result<Arc<Self>> {
        Self::new(bytes, bytes as usize)
    }

    /// Past the first `zeroed` bytes it holds whatever this process last kept there.
    pub fn new(bytes: u128, zeroed: usize) -> Result<Arc<Self>> {
        let extent = Extent::take(bytes, zeroed)
            .map_err(|cause| Error::OutOfMemory { bytes, cause: cause.to_string() })?;
        Ok(Arc::new(Self { extent, loans: AtomicU64::new(0), tenancy: None }))
    }

    /// The bytes at `start`, which `tenancy` keeps mapped and unchanged.
    pub fn leased(start: NonNull<u8>, tenancy: Tenancy) -> Arc<Self> {
        let extent = Extent::foreign(start);
        Arc::new(Self { extent, loans: AtomicU64::new(0), tenancy: Some(tenancy.into()) })
    }

    #[inline]
    pub fn start(&self) -> NonNull<u8> {
        self.extent.start
    }

    #[inline]
    pub fn offset(&self) -> u64 {
        self.extent.offset
    }

    /// Whether it is outside this process's own heap. It then counts as lent.
    #[inline]
    pub fn is_inherited(&self) -> bool {
        self.extent.is_inherited()
    }

    #[inline]
    pub fn is_lent(&self) -> bool {
        self.loans.load(Ordering::Acquire) != 0 || self.is_inherited()
    }

    #[inline]
    pub fn is_lent_for_writing(&self) -> bool {
        self.loans.load(Ordering::Acquire) >= WRITER || self.is_inherited() && self.tenancy.is_none()
    }

    pub fn lend(self: &Arc<Self>, writable: bool) -> Loan {
        let weight = if writable { WRITER } else { 1 };
        self.loans.fetch_add(weight, Ordering::Relaxed);
        Loan { allocation: self.clone(), weight }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        self.extent.give_back(*self.loans.get_mut() != 0);
    }
}

/// Keeps an allocation for peers that may touch it. Its buffer moves away rather than disturb them.
#[derive(Debug)]
pub struct Loan {
    pub(super) allocation: Arc<Allocation>,
    weight: u64,
}

impl Loan {
    /// Ends a loan whose pages the kernel may read for ever. Their buffer moves before it is written, and the
    /// heap leaves them to the kernel instead of reusing them.
    pub fn forfeit(self) {
        self.allocation.loans.fetch_add(1, Ordering::Relaxed);
    }
}

impl Clone for Loan {
    fn clone(&self) -> Self {
        self.allocation.lend(self.weight == WRITER)
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        self.allocation.loans.fetch_sub(self.weight, Ordering::Release);
    }
}
