//! CUPTI's activity records. Each version adds fields at the end, and these are older than CUDA 11.

use std::collections::BTreeSet;
use std::ffi::{CStr, c_char};

use parking_lot::Mutex;

use super::Work;

const MEMCPY: u32 = 1;
const MEMSET: u32 = 2;
/// Never `KERNEL`, which runs kernels one at a time, and so deadlocks those that wait for each other.
const CONCURRENT_KERNEL: u32 = 10;
const MEMCPY_BETWEEN_GPUS: u32 = 22;

pub(super) const KINDS: [u32; 4] = [CONCURRENT_KERNEL, MEMCPY, MEMSET, MEMCPY_BETWEEN_GPUS];

/// Far more than a framework has. Later ones share a name, which bounds the memory.
const MOST_NAMES: usize = 1 << 14;

/// The start of `CUpti_ActivityKernel4` and its successors.
#[repr(C)]
struct Kernel {
    _configuration: [u32; 4],
    start: u64,
    end: u64,
    _completed: u64,
    device: u32,
    _context: u32,
    stream: u32,
    _sizes: [u32; 10],
    correlation: u32,
    _grid: u64,
    name: *const c_char,
}

/// The start of `CUpti_ActivityMemcpy`, `CUpti_ActivityMemset` and their successors.
#[repr(C)]
struct Transfer {
    _kind: u32,
    direction: u8,
    bytes: u64,
    start: u64,
    end: u64,
    device: u32,
    _context: u32,
    stream: u32,
    correlation: u32,
}

/// In `CUpti_ActivityMemcpyPtoP`, two devices and two contexts come before the correlation id.
const CORRELATION_BETWEEN_GPUS: usize = std::mem::offset_of!(Transfer, correlation) + 16;

/// The work of a record, on CUPTI's clock, and its correlation id. Work that has not ended is left out.
///
/// # Safety
///
/// `record` points to a whole record, which CUPTI aligns to 8 bytes.
pub(super) unsafe fn read(record: *const u8) -> Option<(Work, u32)> {
    // SAFETY: a record starts with its kind, which says what follows. A kernel's name is static or null.
    let (work, correlation) = unsafe {
        match record.cast::<u32>().read() {
            CONCURRENT_KERNEL => {
                let Kernel { start, end, device, stream, correlation, name, .. } =
                    record.cast::<Kernel>().read();
                let name = if name.is_null() { "kernel" } else { intern(CStr::from_ptr(name)) };
                (Work { name, device, stream, start, end, bytes: 0, launcher: 0 }, correlation)
            }
            kind @ (MEMCPY | MEMSET | MEMCPY_BETWEEN_GPUS) => {
                let Transfer { direction, bytes, start, end, device, stream, mut correlation, .. } =
                    record.cast::<Transfer>().read();
                if kind == MEMCPY_BETWEEN_GPUS {
                    correlation = record.add(CORRELATION_BETWEEN_GPUS).cast::<u32>().read();
                }
                let name = match direction {
                    _ if kind == MEMSET => "fill",
                    1 => "copy to GPU",
                    2 => "copy from GPU",
                    10 => "copy between GPUs",
                    _ => "copy",
                };
                (Work { name, device, stream, start, end, bytes, launcher: 0 }, correlation)
            }
            _ => return None,
        }
    };
    (work.start != 0 && work.start <= work.end).then_some((work, correlation))
}

fn intern(name: &CStr) -> &'static str {
    static NAMES: Mutex<BTreeSet<&'static str>> = Mutex::new(BTreeSet::new());
    let (name, mut names) = (name.to_string_lossy(), NAMES.lock());
    if !names.contains(&*name) && names.len() < MOST_NAMES {
        names.insert(name.to_string().leak());
    }
    names.get(&*name).copied().unwrap_or("kernel")
}
