//! How each element type converts to and from the type it accumulates in.

use std::hint::select_unpredictable as select;

use bytemuck::{Pod, must_cast_slice, must_cast_slice_mut};

use super::isa::Isa;
use super::operator::Number;
use super::tile::tile;
use crate::{F8E4M3, F8E5M2, bf16, f16};

/// A way to store values.
pub(super) trait Format {
    type Stored: Pod;
    type Partial: Number;

    /// Converts exactly.
    fn widen<const N: usize>(isa: impl Isa, stored: [Self::Stored; N]) -> [Self::Partial; N];

    /// Rounds to the nearest value, and ties to the even one.
    fn round<const N: usize>(isa: impl Isa, partial: [Self::Partial; N]) -> [Self::Stored; N];
}

impl<T: Number> Format for T {
    type Stored = T;
    type Partial = T;

    #[inline(always)]
    fn widen<const N: usize>(_: impl Isa, stored: [T; N]) -> [T; N] {
        stored
    }

    #[inline(always)]
    fn round<const N: usize>(_: impl Isa, partial: [T; N]) -> [T; N] {
        partial
    }
}

impl Format for f16 {
    type Stored = u16;
    type Partial = f32;

    #[inline(always)]
    fn widen<const N: usize>(isa: impl Isa, stored: [u16; N]) -> [f32; N] {
        isa.widen_f16(stored)
    }

    #[inline(always)]
    fn round<const N: usize>(isa: impl Isa, partial: [f32; N]) -> [u16; N] {
        isa.round_f16(partial)
    }
}

/// The upper half of an `f32`. AVX-512's own conversion is of no use, because it flushes denormals.
impl Format for bf16 {
    type Stored = u16;
    type Partial = f32;

    #[inline(always)]
    fn widen<const N: usize>(_: impl Isa, stored: [u16; N]) -> [f32; N] {
        tile!(N, |i| f32::from_bits(u32::from(stored[i]) << 16))
    }

    #[inline(always)]
    fn round<const N: usize>(_: impl Isa, partial: [f32; N]) -> [u16; N] {
        tile!(N, |i| {
            let bits = select(partial[i].is_nan(), u32::MAX, round_upper_half(partial[i]));
            (bits >> 16) as u16
        })
    }
}

/// [`bf16`] for a step that both reads and writes it. A widened tile holds the even elements and then
/// the odd ones, which takes a shift and a mask where keeping them in order takes shuffles.
///
/// Rounding needs no test for NaN, as a NaN that comes from `bf16` operands has an empty lower half.
pub(super) struct Bf16Pairs;

impl Format for Bf16Pairs {
    type Stored = u16;
    type Partial = f32;

    #[inline(always)]
    fn widen<const N: usize>(isa: impl Isa, stored: [u16; N]) -> [f32; N] {
        if N == 1 {
            return bf16::widen(isa, stored);
        }
        let (pairs, _) = must_cast_slice::<u16, u8>(&stored).as_chunks();
        let mut partial = [0.0; N];
        for i in 0..N / 2 {
            let pair = u32::from_le_bytes(pairs[i]);
            partial[i] = f32::from_bits(pair << 16);
            partial[N / 2 + i] = f32::from_bits(pair & UPPER_HALF);
        }
        partial
    }

    #[inline(always)]
    fn round<const N: usize>(isa: impl Isa, partial: [f32; N]) -> [u16; N] {
        if N == 1 {
            return bf16::round(isa, partial);
        }
        let mut stored = [0; N];
        let (pairs, _) = must_cast_slice_mut::<u16, u8>(&mut stored).as_chunks_mut();
        for i in 0..N / 2 {
            let (even, odd) = (round_upper_half(partial[i]), round_upper_half(partial[N / 2 + i]));
            pairs[i] = ((even >> 16) | (odd & UPPER_HALF)).to_le_bytes();
        }
        stored
    }
}

const UPPER_HALF: u32 = 0xffff_0000;

#[inline(always)]
fn round_upper_half(value: f32) -> u32 {
    let bits = value.to_bits();
    bits.wrapping_add(0x7fff).wrapping_add(bits >> 16 & 1)
}

/// The upper half of an [`f16`](struct@f16).
impl Format for F8E5M2 {
    type Stored = u8;
    type Partial = f32;

    #[inline(always)]
    fn widen<const N: usize>(isa: impl Isa, stored: [u8; N]) -> [f32; N] {
        isa.widen_f16(tile!(N, |i| u16::from(stored[i]) << 8))
    }

    #[inline(always)]
    fn round<const N: usize>(isa: impl Isa, partial: [f32; N]) -> [u8; N] {
        round_through_f16::<N, 8, 0x7b>(isa, partial)
    }
}

impl Format for F8E4M3 {
    type Stored = u8;
    type Partial = f32;

    #[inline(always)]
    fn widen<const N: usize>(isa: impl Isa, stored: [u8; N]) -> [f32; N] {
        // With a zero above its exponent, it is an f16 of 1/256 the value, even when denormal. Only
        // NaN, which is all ones, carries into that bit when incremented, and must have it set.
        let scaled: [f32; N] = isa.widen_f16(tile!(N, |i| {
            let bits = (stored[i] as i8 as u16) << 7;
            bits ^ (bits.wrapping_add(0x80) & 0x4000)
        }));
        tile!(N, |i| scaled[i] * 256.0)
    }

    #[inline(always)]
    fn round<const N: usize>(isa: impl Isa, partial: [f32; N]) -> [u8; N] {
        round_through_f16::<N, 7, 0x7e>(isa, tile!(N, |i| partial[i] * (1.0 / 256.0)))
    }
}

/// Rounds to an `f16` without its `DROPPED` lowest bits, whose magnitude saturates at `LIMIT`. In 16 bits a
/// register holds twice as many.
#[inline(always)]
fn round_through_f16<const N: usize, const DROPPED: u32, const LIMIT: u16>(
    isa: impl Isa,
    partial: [f32; N],
) -> [u8; N] {
    // Rounding twice could err. So the last of six bits stands for all below it, and the conversion is then
    // exact for anything that does not end as zero.
    const BELOW: u32 = (1 << (23 - 6)) - 1;
    let halves: [u16; N] = isa.round_f16(tile!(N, |i| {
        let bits = partial[i].to_bits();
        f32::from_bits((bits | (bits & BELOW).wrapping_add(BELOW)) & !BELOW)
    }));
    tile!(N, |i| {
        let magnitude = halves[i] & 0x7fff;
        let under_half = (1 << (DROPPED - 1)) - 1;
        let rounded = magnitude.wrapping_add(under_half).wrapping_add(magnitude >> DROPPED & 1) >> DROPPED;
        let saturated = select(magnitude > 0x7c00, 0x7f, select(rounded < LIMIT, rounded, LIMIT));
        (saturated | halves[i] >> 8 & 0x80) as u8
    })
}
