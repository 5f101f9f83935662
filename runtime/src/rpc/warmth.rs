//! Keeps freed buffers' pages while large calls come and go.
//!
//! Each such call has buffers of its own, and faulting their pages in takes several times as long as TCP
//! takes to fill them.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use fanfold_core::memory::Warmth;

use super::party::Party;

/// Dozens of smaller buffers fit in what the heap keeps anyway.
const LEAST_BYTES: u64 = 256 << 10;
/// The pages go between once and twice this after the last large call.
const LINGER: Duration = Duration::from_secs(2);

static IS_WANTED: AtomicBool = AtomicBool::new(false);
static IS_KEPT: AtomicBool = AtomicBool::new(false);

/// Notes that a value of so many bytes goes to or comes from `party`.
pub fn note(bytes: u64, party: &Party) {
    if bytes < LEAST_BYTES {
        return;
    }
    IS_WANTED.store(true, Ordering::Relaxed);
    if !IS_KEPT.swap(true, Ordering::Relaxed) {
        let warmth = Warmth::keep();
        party.comm.node().runtime().spawn(async {
            while IS_WANTED.swap(false, Ordering::Relaxed) {
                tokio::time::sleep(LINGER).await;
            }
            IS_KEPT.store(false, Ordering::Relaxed);
            // Releasing a GiB would hold up the control thread.
            tokio::task::spawn_blocking(|| drop(warmth));
        });
    }
}
