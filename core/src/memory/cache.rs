//! Instructions that steer the processor's caches.

use std::arch::asm;

use crate::{View, ViewMut};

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

/// Like [`ViewMut::write`], but leaves the target out of the cache, which spares reading it first.
pub(crate) fn copy_around_cache(source: View<'_>, target: ViewMut<'_>) {
    if target.as_ptr().addr().abs_diff(source.as_ptr().addr()) < source.len() {
        return target.write(source);
    }
    let piece = Piece { source, target: target.part(0, source.len()), next: View::EMPTY };
    // SAFETY: the two lie at least their length apart.
    unsafe { copy_pieces_around_cache([piece].into_iter()) }
}

/// One copy of a list.
#[derive(Clone, Copy, Debug)]
pub struct Piece<'a> {
    /// What is copied.
    pub source: View<'a>,
    /// Its first bytes are overwritten.
    pub target: ViewMut<'a>,
    /// The source of the copy after this one, which the hardware could not have guessed.
    pub next: View<'a>,
}

/// Copies each piece without bringing its target into the cache, and fetches the next source meanwhile.
///
/// # Safety
/// No target may overlap a source, and the iterator must not touch the targets.
pub unsafe fn copy_pieces_around_cache<'a>(pieces: impl Iterator<Item = Piece<'a>>) {
    #[cfg(target_arch = "x86_64")]
    if std::is_x86_feature_detected!("avx") {
        // SAFETY: the caller's conditions, on a processor with AVX. The fence orders the stores before any
        // other access.
        return unsafe {
            pieces.for_each(|piece| stream(piece));
            std::arch::x86_64::_mm_sfence()
        };
    }
    pieces.for_each(|piece| piece.target.write(piece.source));
}

/// # Safety
/// The source and the target must not overlap, and a fence must follow before the target is touched.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx")]
unsafe fn stream(Piece { source, target, next }: Piece<'_>) {
    use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch, _mm256_loadu_si256, _mm256_stream_si256};
    let len = source.len();
    let (source, target) = (source.as_ptr(), target.part(0, len).as_mut_ptr());
    let start = target.align_offset(64).min(len);
    let end = len - (len - start) % 64;
    // SAFETY: all three parts lie within `len`, and the middle one is aligned in the target.
    unsafe {
        target.copy_from_nonoverlapping(source, start);
        for line in (start..end).step_by(64) {
            if line - start < next.len() {
                _mm_prefetch::<_MM_HINT_T0>(next.as_ptr().add(line - start).cast());
            }
            for offset in [line, line + 32] {
                _mm256_stream_si256(target.add(offset).cast(), _mm256_loadu_si256(source.add(offset).cast()));
            }
        }
        if let Some(last) = next.len().min(len).checked_sub(1) {
            _mm_prefetch::<_MM_HINT_T0>(next.as_ptr().add(last).cast());
        }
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
