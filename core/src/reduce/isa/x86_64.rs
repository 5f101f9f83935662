//! The instruction sets of x86-64.

use std::arch::x86_64::*;
use std::hint::select_unpredictable as select;

use bytemuck::must_cast as cast;

use super::{Compiled, Isa, by_register, compile_steps};
use crate::reduce::tile::tile;

pub(super) const ALL: [&Compiled; 3] = [&AVX512, &AVX2, &SSE2];

compile_steps!(
    Avx512, AVX512, "AVX-512", is_x86_feature_detected: "avx512f", "avx512bw", "avx512dq", "avx512vl"
);
compile_steps!(Avx2, AVX2, "AVX2", is_x86_feature_detected: "avx2", "f16c");
compile_steps!(Sse2, SSE2, "SSE2", is_x86_feature_detected: "sse2");

// AVX-512 includes AVX2 and F16C, which suit short tiles better.
impl Isa for Avx512 {
    #[inline(always)]
    fn widen_f16<const N: usize>(self, stored: [u16; N]) -> [f32; N] {
        if N < 16 {
            return Avx2.widen_f16(stored);
        }
        // SAFETY: `self` proves that the CPU has the instruction.
        by_register::<_, _, N, 16>(
            stored,
            #[inline(always)]
            |v| cast(unsafe { _mm512_cvtph_ps(cast(v)) }),
        )
    }

    #[inline(always)]
    fn round_f16<const N: usize>(self, partial: [f32; N]) -> [u16; N] {
        if N < 16 {
            return Avx2.round_f16(partial);
        }
        // SAFETY: `self` proves that the CPU has the instruction.
        by_register::<_, _, N, 16>(
            partial,
            #[inline(always)]
            |v| cast(unsafe { _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(cast(v)) }),
        )
    }
}

impl Isa for Avx2 {
    #[inline(always)]
    fn widen_f16<const N: usize>(self, stored: [u16; N]) -> [f32; N] {
        // SAFETY: `self` proves that the CPU has the instruction.
        by_register::<_, _, N, 8>(
            stored,
            #[inline(always)]
            |v| cast(unsafe { _mm256_cvtph_ps(cast(v)) }),
        )
    }

    #[inline(always)]
    fn round_f16<const N: usize>(self, partial: [f32; N]) -> [u16; N] {
        // SAFETY: `self` proves that the CPU has the instruction.
        by_register::<_, _, N, 8>(
            partial,
            #[inline(always)]
            |v| cast(unsafe { _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(cast(v)) }),
        )
    }
}

impl Isa for Sse2 {
    #[inline(always)]
    fn widen_f16<const N: usize>(self, stored: [u16; N]) -> [f32; N] {
        tile!(N, |i| {
            let bits = u32::from(stored[i]) << 16;
            let shifted = (bits & 0x7fff_0000) >> 3;
            // A denormal is read as the least normal number plus itself, since arithmetic on
            // denormals is slow on older CPUs.
            let normal = shifted.wrapping_add(112 << 23);
            let denormal = f32::from_bits(normal.wrapping_add(1 << 23)) - f32::from_bits(113 << 23);
            let finite = select((shifted as i32) < 1 << 23, denormal.to_bits(), normal);
            let special = select(shifted as i32 >= 31 << 23, 0xff << 23, 0);
            f32::from_bits(finite | special | bits & 1 << 31)
        })
    }

    #[inline(always)]
    fn round_f16<const N: usize>(self, partial: [f32; N]) -> [u16; N] {
        tile!(N, |i| round_to_f16(partial[i]))
    }
}

#[inline(always)]
fn round_to_f16(value: f32) -> u16 {
    const DROPPED: u32 = 23 - 10;
    const LEAST_NORMAL: f32 = f32::from_bits(113 << 23);
    // The first power of two out of range has the bits of infinity.
    const LIMIT: f32 = 65536.0;

    let magnitude = select(value.abs() < LIMIT, value.abs(), LIMIT);
    let power = f32::from_bits(magnitude.to_bits() & 0x7f80_0000);
    let exponent = select(power > LEAST_NORMAL, power, LEAST_NORMAL).to_bits();
    // Adding a power of two whose last place is the result's makes the hardware round, denormals
    // included, and leaves the significand in the low bits. Its leading one carries into the exponent.
    let significand = (magnitude + f32::from_bits(exponent.wrapping_add(DROPPED << 23))).to_bits();
    let rounded = significand.wrapping_add(exponent.wrapping_sub(LEAST_NORMAL.to_bits()) >> DROPPED);
    let sign = (value.to_bits() >> 16) & 0x8000;
    (sign | (select(value.is_nan(), u32::MAX, rounded) & 0x7fff)) as u16
}
