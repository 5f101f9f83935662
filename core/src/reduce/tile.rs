//! A tile: an array of a few values, which the compiler keeps in vector registers.
//!
//! Everything that works on a tile is `#[inline(always)]`, closures included, because only code that is
//! inlined into a step is compiled for that step's instruction set. It also avoids branches. The bench
//! shows at once when a change stops a step from vectorising.

use bytemuck::Pod;

/// The tile whose value at each index is `value(index)`.
#[inline(always)]
pub(super) fn tile<T: Pod, const N: usize>(value: impl Fn(usize) -> T) -> [T; N] {
    let mut tile = [T::zeroed(); N];
    repeat(
        N,
        #[inline(always)]
        |index| tile[index] = value(index),
    );
    tile
}

/// A loop over `0..count` that is cheaper to compile than an iterator.
#[inline(always)]
pub(super) fn repeat(count: usize, mut body: impl FnMut(usize)) {
    let mut index = 0;
    while index < count {
        body(index);
        index += 1;
    }
}

/// Unlike `read_unaligned`, access through this adds no checks to a debug build's loops.
#[repr(C, packed)]
struct Unaligned<T>(T);

/// # Safety
/// `source` must point to `N` readable values, at any alignment.
#[inline(always)]
pub(super) unsafe fn load<T: Pod, const N: usize>(source: *const u8) -> [T; N] {
    // SAFETY: the caller's condition, and any bits are a valid `T`.
    unsafe { (*source.cast::<Unaligned<[T; N]>>()).0 }
}

/// # Safety
/// `target` must point to `N` writable values, at any alignment.
#[inline(always)]
pub(super) unsafe fn store<T: Pod, const N: usize>(target: *mut u8, tile: [T; N]) {
    // SAFETY: the caller's condition.
    unsafe { (*target.cast::<Unaligned<[T; N]>>()).0 = tile }
}
