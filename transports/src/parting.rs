//! Lets TCP and RDMA finish when the process exits without closing its communicators.
//!
//! A kernel that gets a frame for a socket whose process has ended resets the connection, and discards
//! the data it had yet to send. That data belongs to calls that returned `Ok`.

use std::sync::Once;
use std::time::{Duration, Instant};

use crate::{rdma, reachability, unforked};

/// A running peer reads within milliseconds, so this is spent only on one that is stopped.
const LONGEST_WAIT: Duration = Duration::from_secs(5);

/// Has `exit` wait until the peers' kernels and cards have all that was sent on any link.
pub fn wait_at_exit() {
    static HANDLER: Once = Once::new();
    HANDLER.call_once(|| {
        // SAFETY: the handler does not unwind, and uses nothing that exiting has destroyed.
        unsafe { libc::atexit(wait) };
    });
}

extern "C" fn wait() {
    let start = Instant::now();
    while start.elapsed() < LONGEST_WAIT
        && (rdma::is_sending() || unforked::any(reachability::has_unacknowledged_data))
    {
        std::thread::sleep(Duration::from_millis(1));
    }
}
