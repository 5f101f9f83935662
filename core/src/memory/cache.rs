//! Instructions that steer the processor's caches.

use std::arch::asm;

/// Starts to fetch the cache line at `address` for writing, so that a later store need not wait.
#[inline(always)]
pub fn prefetch_to_write<T>(address: *const T) {
    // SAFETY: a prefetch changes no memory and never faults, and every such processor decodes this one.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("prefetchw [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        asm!("prfm pstl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
}

/// Copies without bringing the target into the cache, which spares reading it first.
///
/// # Safety
/// `source` must be readable and `target` writable for `len` bytes, and they must not overlap.
pub unsafe fn copy_around_cache(source: *const u8, target: *mut u8, len: usize) {
    #[cfg(target_arch = "x86_64")]
    if std::is_x86_feature_detected!("avx") {
        // SAFETY: the caller's conditions, on a processor with AVX.
        return unsafe { stream(source, target, len) };
    }
    // SAFETY: the caller's conditions.
    unsafe { target.copy_from_nonoverlapping(source, len) }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx")]
unsafe fn stream(source: *const u8, target: *mut u8, len: usize) {
    use std::arch::x86_64::{_mm_sfence, _mm256_loadu_si256, _mm256_stream_si256};
    let start = target.align_offset(64).min(len);
    let end = len - (len - start) % 64;
    // SAFETY: all three parts lie within `len`, the middle one is aligned in the target, and the fence
    // orders its stores before any other access.
    unsafe {
        target.copy_from_nonoverlapping(source, start);
        for offset in (start..end).step_by(32) {
            _mm256_stream_si256(target.add(offset).cast(), _mm256_loadu_si256(source.add(offset).cast()));
        }
        _mm_sfence();
        target.add(end).copy_from_nonoverlapping(source.add(end), len - end);
    }
}

#[cfg(test)]
mod tests {
    use crate::ViewMut;

    #[test]
    fn a_copy_around_the_cache_writes_just_its_bytes() {
        let source: Vec<u8> = (1..=255).cycle().take(400).collect();
        for (offset, len) in (0..70).flat_map(|offset| [0, 1, 63, 64, 65, 200, 330].map(|len| (offset, len)))
        {
            let mut target = [0u8; 400];
            ViewMut::from(&mut target[..]).skip(offset).write_part_of(usize::MAX, source[..len].into());
            assert_eq!(target[..], [&vec![0; offset], &source[..len], &vec![0; 400 - offset - len]].concat());
        }
    }
}
