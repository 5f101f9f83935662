//! A launch of the kernel in `kernels/hold.h`.

use std::time::Duration;

use super::{Kernel, Launch, Status, VECTOR_BYTES, nanoseconds};

/// Holds a stream back until the host has carried some chunks.
#[repr(C)]
pub struct Hold {
    status: u64,
    delivered: u64,
    carried: u64,
    timeout_ns: i64,
    result: u64,
    result_vectors: u64,
}

impl Hold {
    /// Tells the host that `delivered` chunks have reached it, and waits until it has `carried` as many.
    pub fn new(status: &Status, delivered: u64, carried: u64, timeout: Duration) -> Self {
        let (status, timeout_ns) = (status.address(), nanoseconds(timeout));
        Self { status, delivered, carried, timeout_ns, result: 0, result_vectors: 0 }
    }

    /// If it gives up, it fills this memory with ones, in whole vectors of 16 bytes.
    pub fn guarding(self, result: u64, len_bytes: usize) -> Self {
        Self { result, result_vectors: (len_bytes as u64).div_ceil(VECTOR_BYTES), ..self }
    }
}

impl Launch for Hold {
    type Parameter = Self;

    fn kernel(&self) -> Kernel {
        Kernel::Hold
    }

    fn blocks(&self, _: u32) -> u32 {
        1
    }

    fn parameter(&self) -> &Self {
        self
    }
}
