//! A tile: an array of a few values, which the compiler keeps in vector registers.
//!
//! Everything that works on a tile is `#[inline(always)]`, closures too, because only code that is
//! inlined into a step is compiled for that step's instruction set. It also avoids branches. The bench
//! shows at once when a change stops a step from vectorising.

use bytemuck::Pod;

/// Like `array::from_fn`, but with no call that might not be inlined.
macro_rules! tile {
    ($len:expr, |$index:ident| $value:expr) => {{
        let mut tile = [bytemuck::Zeroable::zeroed(); $len];
        let mut $index = 0;
        while $index < $len {
            tile[$index] = $value;
            $index += 1;
        }
        tile
    }};
}
pub(super) use tile;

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
