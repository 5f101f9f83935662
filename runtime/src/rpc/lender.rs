//! The host buffers that one peer on this host has been leased.

use std::sync::Arc;
use std::time::Duration;

use fanfold_core::memory::{Deed, Lease, Snapshot};
use parking_lot::Mutex;
use tokio::runtime::Handle;

/// A peer that holds this much gets copies, which wait for it to read. So one that hoards or has stopped
/// pins little of this process's memory.
const MOST_LEASED_BYTES: usize = 64 << 20;
/// Keeps a sweep short.
const MOST_LEASES: usize = 256;

/// How often leases are swept when no call does it.
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);
/// For how many sweeps an offer stands once its connection is over: its letter may still be read.
const SWEEPS_OF_GRACE: u32 = 10;

pub struct Lender {
    ledger: Arc<Mutex<Ledger>>,
    runtime: Handle,
}

#[derive(Default)]
struct Ledger {
    leases: Vec<Lease>,
    has_sweeper: bool,
}

impl Lender {
    pub fn new(runtime: &Handle) -> Self {
        Self { ledger: Arc::default(), runtime: runtime.clone() }
    }

    /// Takes back what the peer has let go of, so that its buffers can be written in place or reused.
    pub fn sweep(&self) {
        self.ledger.lock().sweep();
    }

    /// Whether the buffers of another parcel may be leased.
    pub fn has_room(&self) -> bool {
        let mut ledger = self.ledger.lock();
        ledger.sweep();
        ledger.leases.iter().map(Lease::len_bytes).sum::<usize>() < MOST_LEASED_BYTES
    }

    pub fn lease(&self, bytes: &Snapshot) -> Option<Deed> {
        let mut ledger = self.ledger.lock();
        let (lease, deed) = (ledger.leases.len() < MOST_LEASES).then(|| bytes.lease())??;
        ledger.leases.push(lease);
        if !std::mem::replace(&mut ledger.has_sweeper, true) {
            self.runtime.spawn(sweep_until_empty(self.ledger.clone()));
        }
        Some(deed)
    }
}

impl Ledger {
    fn sweep(&mut self) {
        self.leases.retain(|lease| !lease.has_ended());
    }
}

/// Outlives the lender, as its leases may.
async fn sweep_until_empty(shared: Arc<Mutex<Ledger>>) {
    let mut sweeps_alone = 0;
    loop {
        tokio::time::sleep(SWEEP_INTERVAL).await;
        sweeps_alone += u32::from(Arc::strong_count(&shared) == 1);
        let mut ledger = shared.lock();
        ledger.leases.iter().for_each(Lease::end_if_deserted);
        if sweeps_alone > SWEEPS_OF_GRACE {
            ledger.leases.iter().for_each(Lease::withdraw);
        }
        ledger.sweep();
        if ledger.leases.is_empty() {
            return ledger.has_sweeper = false;
        }
    }
}
