//! The instruction set of AArch64.

use std::arch::aarch64::{float32x4_t, uint16x4_t};
use std::arch::asm;

use bytemuck::must_cast as cast;

use super::{Compiled, Isa, by_register, compile_steps};

pub(super) const ALL: [&Compiled; 1] = [&NEON];

compile_steps!(Neon, NEON, "NEON", is_aarch64_feature_detected: "neon");

// The intrinsics for these instructions are newer than the oldest supported Rust.
impl Isa for Neon {
    #[inline(always)]
    fn widen_f16<const N: usize>(self, stored: [u16; N]) -> [f32; N] {
        by_register::<_, _, N, 4>(
            stored,
            #[inline(always)]
            |v| {
                let (narrow, wide): (uint16x4_t, float32x4_t);
                narrow = cast(v);
                // SAFETY: the instruction is part of NEON, and touches only its two registers.
                unsafe {
                    asm!(
                        "fcvtl {:v}.4s, {:v}.4h",
                        lateout(vreg) wide,
                        in(vreg) narrow,
                        options(pure, nomem, nostack),
                    )
                };
                cast(wide)
            },
        )
    }

    #[inline(always)]
    fn round_f16<const N: usize>(self, partial: [f32; N]) -> [u16; N] {
        by_register::<_, _, N, 4>(
            partial,
            #[inline(always)]
            |v| {
                let (narrow, wide): (uint16x4_t, float32x4_t);
                wide = cast(v);
                // SAFETY: the instruction is part of NEON, and touches only its two registers.
                unsafe {
                    asm!(
                        "fcvtn {:v}.4h, {:v}.4s",
                        lateout(vreg) narrow,
                        in(vreg) wide,
                        options(pure, nomem, nostack),
                    )
                };
                cast(narrow)
            },
        )
    }
}
