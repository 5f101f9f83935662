//! Leases: bytes of one process's heap that another reads in place for as long as it likes.
//!
//! A lease must outlast the link that told of it, so its state is a word in the lender's heap:
//!
//! ```text
//! offered (a random number) ──tenant──► held (its process id) ──tenant──► ended (0)
//!            └──────────────────────────lender──────────────────────────────┘
//! ```
//!
//! Both ways out of "offered" are a compare-and-swap, so a tenant that comes after the lender has withdrawn
//! finds another value there and touches nothing. The lender keeps the bytes unchanged until the lease has
//! ended or its tenant has died. If the lender dies, the tenant's mapping keeps them.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock};

use parking_lot::Mutex;
use rustix::process::{Pid, test_kill_process};
use serde::{Deserialize, Serialize};

use super::allocation::{Allocation, Loan};
use super::{Borrowed, HostBytes, MappedFile};
use crate::{Error, Result};

const ENDED: u64 = 0;
/// Set in every offer, and in no process id.
const OFFERED: u64 = 1 << 63;
/// Stands for a tenant whose process id means nothing to the lender. It only copies the bytes.
const PASSER_BY: u64 = 1 << 62;

/// Processes with the same one know each other by their ids.
static PID_NAMESPACE: LazyLock<Option<u64>> =
    LazyLock::new(|| Some(std::fs::metadata("/proc/self/ns/pid").ok()?.ino()));

/// The bytes of a [`HostBytes`] at one moment, which stay as they are while this lives.
#[derive(Debug)]
pub struct Snapshot {
    pub(super) loan: Loan,
    pub(super) len: usize,
}

impl Snapshot {
    /// The number of bytes.
    pub fn len_bytes(&self) -> usize {
        self.len
    }

    /// Borrows the bytes for a call.
    pub fn borrow(&self) -> Borrowed<'_> {
        // SAFETY: the allocation holds `len` bytes, and its owner moves away rather than write under a loan.
        unsafe { Borrowed::in_heap(&self.loan.allocation, 0..self.len) }
    }

    /// Offers the bytes to one process that maps this one's heap. `None` if they are not in it.
    pub fn lease(&self) -> Option<(Lease, Deed)> {
        let bytes = &self.loan.allocation;
        let state = Allocation::zeroed(size_of::<u64>() as u128).ok().filter(|_| !bytes.is_inherited())?;
        let offer = crate::random_bits() | OFFERED;
        let deed =
            Deed { bytes: bytes.offset(), state: state.offset(), offer, pid_namespace: *PID_NAMESPACE };
        let lease = Lease { held: Some((self.loan.clone(), state)), offer, len: self.len };
        lease.state()?.store(offer, Ordering::Release);
        Some((lease, deed))
    }
}

/// The lender's side. Dropping it withdraws the offer, and leaks the bytes if a tenant still reads them.
#[derive(Debug)]
pub struct Lease {
    held: Option<(Loan, Arc<Allocation>)>,
    offer: u64,
    len: usize,
}

impl Lease {
    /// The number of bytes.
    pub fn len_bytes(&self) -> usize {
        self.len
    }

    /// Whether the tenant has let go, or the offer has been withdrawn.
    pub fn has_ended(&self) -> bool {
        self.state().is_none_or(|state| state.load(Ordering::Acquire) == ENDED)
    }

    /// Ends the lease if nobody has claimed it.
    pub fn withdraw(&self) {
        self.end_if(|state| state == self.offer);
    }

    /// Ends the lease if its tenant has died. An id that has been reused only delays that.
    pub fn end_if_deserted(&self) {
        let tenant = |state| Pid::from_raw(i32::try_from(state).ok()?);
        self.end_if(|state| {
            tenant(state).is_some_and(|pid| test_kill_process(pid) == Err(rustix::io::Errno::SRCH))
        });
    }

    fn end_if(&self, is_over: impl Fn(u64) -> bool) {
        let end = |state| is_over(state).then_some(ENDED);
        _ = self.state().map(|state| state.fetch_update(Ordering::AcqRel, Ordering::Acquire, end));
    }

    /// `None` in a forked child, whose parent the lease belongs to.
    fn state(&self) -> Option<&AtomicU64> {
        let (_, state) = self.held.as_ref().filter(|(_, state)| !state.is_inherited())?;
        // SAFETY: the allocation is aligned, lasts as long as `self`, and is only ever accessed atomically.
        Some(unsafe { state.start().cast().as_ref() })
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.withdraw();
        if !self.has_ended() {
            std::mem::forget(self.held.take());
        }
    }
}

/// What a tenant claims a lease by.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Deed {
    bytes: u64,
    state: u64,
    offer: u64,
    pid_namespace: Option<u64>,
}

/// A mapping of a lender's heap, which stays while any of its leases is held.
#[derive(Clone, Debug)]
pub struct LenderHeap(Arc<Mutex<MappedFile>>);

impl LenderHeap {
    /// Maps the same file as a link's mapping, so that it can outlast the link.
    pub fn new(heap: &MappedFile) -> io::Result<Self> {
        Ok(Self(Arc::new(Mutex::new(MappedFile::new(heap.as_fd().try_clone_to_owned()?)?))))
    }

    /// The `len` bytes of a lease. They are read in place, and move to this process's heap when first written.
    pub fn claim(&self, deed: Deed, len: usize) -> Result<HostBytes> {
        let refused = |cause: &dyn std::fmt::Display| Error::system("map a leased buffer", cause);
        if !deed.bytes.is_multiple_of(8) {
            return Err(refused(&"it is not aligned"));
        }
        let start = self.0.lock().address(deed.bytes, len).map_err(|cause| refused(&cause))?;
        let state = self.word(deed.state).map_err(|cause| refused(&cause))?;
        // A lender that could not see this process die would keep the bytes for ever.
        let is_known = deed.pid_namespace.is_some() && deed.pid_namespace == *PID_NAMESPACE;
        let pid = rustix::process::getpid();
        let tenant = if is_known { pid.as_raw_pid() as u64 } else { PASSER_BY };
        state
            .compare_exchange(deed.offer, tenant, Ordering::AcqRel, Ordering::Relaxed)
            .map_err(|_| refused(&"its sender has withdrawn it"))?;
        let tenancy = Tenancy { heap: self.clone(), state: deed.state, pid };
        let leased = HostBytes::in_allocation(Allocation::leased(start, tenancy), len);
        if is_known {
            return Ok(leased);
        }
        let mut copy = HostBytes::unspecified(len)?;
        copy.as_mut_slice().copy_from_slice(leased.as_slice());
        Ok(copy)
    }

    fn word(&self, offset: u64) -> io::Result<&AtomicU64> {
        let word = self.0.lock().address(offset, size_of::<u64>())?.cast::<AtomicU64>();
        if !word.is_aligned() {
            return Err(io::Error::other("it is not aligned"));
        }
        // SAFETY: it is aligned, and mapped for as long as `self`. This process accesses it only atomically.
        Ok(unsafe { word.as_ref() })
    }
}

/// The tenant's side. Dropping it ends the lease.
#[derive(Debug)]
pub(super) struct Tenancy {
    heap: LenderHeap,
    /// The offset of the lease's state, which the lender keeps until the lease has ended.
    state: u64,
    /// A forked child's copy ends nothing.
    pid: Pid,
}

impl Drop for Tenancy {
    fn drop(&mut self) {
        if rustix::process::getpid() == self.pid
            && let Ok(state) = self.heap.word(self.state)
        {
            state.store(ENDED, Ordering::Release);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::heap_file;

    fn offered() -> (HostBytes, Lease, Deed, LenderHeap) {
        let mut bytes = HostBytes::zeroed(5000, 1).unwrap();
        bytes.as_mut_slice().fill(7);
        let (lease, deed) = bytes.snapshot().lease().unwrap();
        (bytes, lease, deed, LenderHeap::new(&MappedFile::new(heap_file().unwrap()).unwrap()).unwrap())
    }

    #[test]
    fn neither_side_sees_the_other_write() {
        let (mut lent, lease, deed, heap) = offered();
        let mut held = heap.claim(deed, 5000).unwrap();
        lease.withdraw();
        lease.end_if_deserted();
        lent.as_mut_slice().fill(8);
        assert!(held.as_slice() == [7; 5000] && !lease.has_ended());
        held.as_mut_slice().fill(9);
        assert!(lent.as_slice() == [8; 5000] && lease.has_ended());
    }

    #[test]
    fn a_lease_is_claimed_once_and_not_after_it_is_withdrawn() {
        let (_lent, lease, deed, heap) = offered();
        let held = heap.claim(deed, 5000).unwrap();
        assert!(heap.claim(deed, 5000).is_err());
        drop((held, lease));
        let (_lent, lease, deed, heap) = offered();
        assert!(heap.claim(Deed { bytes: u64::MAX - 7, ..deed }, 5000).is_err());
        assert!(heap.claim(Deed { state: deed.state + 1, ..deed }, 5000).is_err());
        lease.withdraw();
        assert!(lease.has_ended() && heap.claim(deed, 5000).is_err());
    }

    #[test]
    fn a_tenant_that_the_lender_cannot_watch_takes_a_copy() {
        let (_lent, lease, deed, heap) = offered();
        let held = heap.claim(Deed { pid_namespace: None, ..deed }, 5000).unwrap();
        assert!(held.as_slice() == [7; 5000] && lease.has_ended());
    }
}
