//! The instruction sets: how each is detected, and the only code that differs between them.

#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
#[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
mod arch;

use std::fmt;
use std::sync::LazyLock;

use bytemuck::Pod;

use super::format::Format;
use super::operator::Operator;
use super::table::{Entry, Table};
use super::tile::tile;
use crate::{DataType, ReduceOp};

/// Vector instructions that this CPU has, and that the kernels are compiled for.
#[derive(Clone, Copy)]
pub struct InstructionSet(&'static Compiled);

struct Compiled {
    name: &'static str,
    is_available: fn() -> bool,
    table: Table,
}

impl InstructionSet {
    /// Every one that this CPU has, fastest first.
    pub fn available() -> impl Iterator<Item = Self> {
        arch::ALL.into_iter().filter(|compiled| (compiled.is_available)()).map(Self)
    }

    /// The fastest that this CPU has.
    #[inline]
    pub fn best() -> Self {
        static BEST: LazyLock<InstructionSet> =
            LazyLock::new(|| InstructionSet::available().next().expect("every CPU has its baseline"));
        *BEST
    }

    /// Its usual name, such as "AVX2".
    pub fn name(self) -> &'static str {
        self.0.name
    }

    #[inline]
    pub(super) fn entry(self, dtype: DataType, op: ReduceOp) -> Option<&'static Entry> {
        self.0.table[dtype as usize][op as usize].as_ref()
    }
}

impl fmt::Debug for InstructionSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// Compiles steps for an instruction set.
pub(super) trait Compiler {
    /// # Safety
    /// As for [`Step`](super::step::Step).
    unsafe fn step<
        O: Operator<From::Partial>,
        From: Format,
        To: Format<Partial = From::Partial>,
        const TILE: usize,
        const TAIL: usize,
    >(
        a: *const u8,
        b: *const u8,
        first: *mut u8,
        second: *mut u8,
        count: usize,
        world: u32,
    );
}

/// Proof that the CPU has an instruction set, and the conversions that plain Rust cannot ask it for.
pub(super) trait Isa: Copy {
    fn widen_f16<const N: usize>(self, stored: [u16; N]) -> [f32; N];
    fn round_f16<const N: usize>(self, partial: [f32; N]) -> [u16; N];
}

/// Defines `$type` and compiles every step for it, as `$compiled`.
macro_rules! compile_steps {
    ($type:ident, $compiled:ident, $name:literal, $detected:ident: $($feature:tt),*) => {
        /// Made only inside its steps.
        #[derive(Clone, Copy)]
        struct $type;

        static $compiled: Compiled = Compiled {
            name: $name,
            is_available: || $(std::arch::$detected!($feature))&&*,
            table: crate::reduce::table::table::<$type>(),
        };

        impl super::Compiler for $type {
            $(#[target_feature(enable = $feature)])*
            unsafe fn step<
                O: super::Operator<From::Partial>,
                From: super::Format,
                To: super::Format<Partial = From::Partial>,
                const TILE: usize,
                const TAIL: usize,
            >(
                a: *const u8,
                b: *const u8,
                first: *mut u8,
                second: *mut u8,
                count: usize,
                world: u32,
            ) {
                use crate::reduce::step::run;
                // SAFETY: the conditions are the same.
                unsafe { run::<_, O, From, To, TILE, TAIL>(Self, [a, b], [first, second], count, world) }
            }
        }
    };
}
use compile_steps;

/// Converts a tile with an instruction that takes `REGISTER` values, padding a shorter one with zeros.
#[inline(always)]
fn by_register<A: Pod, B: Pod, const N: usize, const REGISTER: usize>(
    values: [A; N],
    convert: impl Fn([A; REGISTER]) -> [B; REGISTER],
) -> [B; N] {
    let mut results = [B::zeroed(); N];
    for register in 0..N.div_ceil(REGISTER) {
        let start = register * REGISTER;
        let converted = convert(tile!(REGISTER, |i| if i < N { values[start + i] } else { A::zeroed() }));
        #[expect(clippy::manual_memcpy, reason = "a short copy would go through an integer register")]
        for i in 0..N.min(REGISTER) {
            results[start + i] = converted[i];
        }
    }
    results
}
