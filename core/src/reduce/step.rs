//! The one loop that every kernel is made of.

use std::sync::atomic::{Ordering, compiler_fence};

use super::format::Format;
use super::isa::Isa;
use super::operator::Operator;
use super::tile::{load, store};

/// Combines `count` values at `a` and `b`, and stores the results at `first` and, unless it is null,
/// at `second`. Each tile is loaded before it is stored, so a target may be a source.
///
/// # Safety
/// The CPU must have the instructions that the step was compiled for, and each pointer must cover
/// `count` values of the format it was compiled for, at any alignment.
pub(super) type Step =
    unsafe fn(a: *const u8, b: *const u8, first: *mut u8, second: *mut u8, count: usize, world: u32);

/// The body of a [`Step`], with tiles of `TILE` values. What is left over goes in tiles of `TAIL`, and
/// then singly.
///
/// # Safety
/// As for [`Step`].
#[inline(always)]
pub(super) unsafe fn run<
    I: Isa,
    O: Operator<From::Partial>,
    From: Format,
    To: Format<Partial = From::Partial>,
    const TILE: usize,
    const TAIL: usize,
>(
    isa: I,
    sources: [*const u8; 2],
    targets: [*mut u8; 2],
    count: usize,
    world: u32,
) {
    // SAFETY: each call starts where the last ended, inside `count`.
    unsafe {
        let mut done = 0;
        if count >= TAIL {
            done = tiles::<I, O, From, To, TILE>(isa, sources, targets, done, count, world);
            if TAIL < TILE {
                done = tiles::<I, O, From, To, TAIL>(isa, sources, targets, done, count, world);
            }
        }
        tiles::<I, O, From, To, 1>(isa, sources, targets, done, count, world);
    }
}

/// Handles every whole tile between `done` and `count`, and returns where they end.
///
/// # Safety
/// As for [`Step`], and `done` must not exceed `count`.
#[inline(always)]
unsafe fn tiles<
    I: Isa,
    O: Operator<From::Partial>,
    From: Format,
    To: Format<Partial = From::Partial>,
    const N: usize,
>(
    isa: I,
    [a, b]: [*const u8; 2],
    [first, second]: [*mut u8; 2],
    mut done: usize,
    count: usize,
    world: u32,
) -> usize {
    while count.wrapping_sub(done) >= N {
        let from = done.wrapping_mul(size_of::<From::Stored>());
        let to = done.wrapping_mul(size_of::<To::Stored>());
        // SAFETY: the tile lies inside `count`.
        let (a, b) = unsafe { (load(a.wrapping_add(from)), load(b.wrapping_add(from))) };
        let result = To::round(isa, O::apply::<N>(From::widen(isa, a), From::widen(isa, b), world));
        // SAFETY: the tile lies inside `count`.
        unsafe {
            store(first.wrapping_add(to), result);
            if !second.is_null() {
                store(second.wrapping_add(to), result);
            }
        }
        done = done.wrapping_add(N);
        // Emits nothing. It stops the compiler from vectorising across tiles instead of within one.
        compiler_fence(Ordering::SeqCst);
    }
    done
}
