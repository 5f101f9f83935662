//! Lends regions to the other ranks of this process, by tokens that can cross a link.

use std::sync::atomic::Ordering;
use std::sync::{Arc, LazyLock};

use fanfold_gpu::Access;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::DeviceRegion;
use super::region::{Allocation, access};

struct Ledger {
    /// Starts at random among 2^64, so a token means nothing in another process, and never repeats.
    last_token: u64,
    lent: FxHashMap<u64, DeviceRegion>,
}

static LEDGER: LazyLock<Mutex<Ledger>> = LazyLock::new(|| {
    let last_token = fanfold_core::random_id();
    Mutex::new(Ledger { last_token, lent: FxHashMap::default() })
});

/// While this lives, its region can be [claimed](DeviceRegion::claim) within this process.
///
/// If it is dropped or leaked without being [settled](Self::settle), a peer's kernel may still use
/// the memory, so the buffer moves before it is next touched. If that peer could be in another
/// process, the memory is never handed out again.
pub struct DeviceLoan {
    token: u64,
    allocation: Arc<Allocation>,
    access: Access,
    is_settled: bool,
}

/// A loan that is settled when it is dropped, for a holder that outlives every use of the region.
pub struct SettlingLoan(Option<DeviceLoan>);

impl DeviceRegion {
    /// Lends this region. Borrowers may write to it if both it and the loan are `writable`.
    pub fn lend(&self, writable: bool) -> DeviceLoan {
        let mut region = self.clone();
        region.access = access(writable && self.is_writable());
        let (allocation, access) = (Arc::clone(&self.allocation), region.access);
        allocation.loans(access).fetch_add(1, Ordering::Relaxed);

        let mut ledger = LEDGER.lock();
        let token = ledger.last_token.wrapping_add(1);
        ledger.last_token = token;
        ledger.lent.insert(token, region);
        DeviceLoan { token, allocation, access, is_settled: false }
    }

    /// The region lent under `token`, unless its loan has ended or is another process's.
    pub fn claim(token: u64) -> Option<Self> {
        LEDGER.lock().lent.get(&token).cloned()
    }
}

impl DeviceLoan {
    /// What a peer claims the region by.
    pub fn token(&self) -> u64 {
        self.token
    }

    /// Ends the loan of a call that has finished: nobody touches the region any more.
    pub fn settle(mut self) {
        self.is_settled = true;
        self.allocation.loans(self.access).fetch_sub(1, Ordering::Release);
    }

    /// Makes dropping it settle it.
    pub fn settling(self) -> SettlingLoan {
        SettlingLoan(Some(self))
    }
}

impl Drop for SettlingLoan {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(DeviceLoan::settle);
    }
}

impl Drop for DeviceLoan {
    fn drop(&mut self) {
        let region = LEDGER.lock().lent.remove(&self.token);
        // Outside the lock, since this may be the last handle to an actor.
        drop(region);
        if let Some(segment) = self.allocation.memory().map(|memory| memory.segment())
            && segment.is_exported()
            && !self.is_settled
        {
            segment.retire();
        }
    }
}
