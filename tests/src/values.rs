//! Values that make arithmetic go wrong, and how to compare results.

use bytemuck::{cast_slice, pod_read_unaligned};
use fanfold_core::reduce::reference;
use fanfold_core::{DataType, Element, ReduceOp, bf16};
use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};

/// Long data repeats after this many elements, so the scalar reference has little to do. It is a prime,
/// so a chunk or block in the wrong place shows.
pub const PERIOD: usize = 251;

/// The element with the low bits of `bits`.
pub fn from_bits<T: Element>(bits: u64) -> T {
    pod_read_unaligned(&bits.to_le_bytes()[..size_of::<T>()])
}

/// Each rank's values. At one position all ranks draw from one family, so that they interact.
pub fn draw<T: Element>(world: usize, count: usize) -> Vec<Vec<T>> {
    let mut random = TestRng::deterministic_rng(RngAlgorithm::ChaCha);
    let sign = 1u64 << (8 * size_of::<T>() - 1);
    let infinity = match T::TYPE {
        DataType::F64 => f64::INFINITY.to_bits(),
        DataType::F32 => f32::INFINITY.to_bits().into(),
        DataType::Bf16 => bf16::INFINITY.to_bits().into(),
        _ => sign - (sign >> 5),
    };
    let edges = [0, 0, 1, sign - 1, infinity - 1, infinity, infinity + 1, sign >> 1];
    let mut value = |position: usize| {
        let bits = random.next_u64();
        let signed = |magnitude| magnitude | bits & sign;
        from_bits(match position % 5 {
            0 => bits,
            // Floats near 2, whose sums round at every step.
            1 | 2 => signed((sign >> 1) + bits % (sign >> (size_of::<T>().ilog2() * 2 + 3))),
            // Denormals and the least normals.
            3 => signed(bits % (2 * (sign - infinity))),
            _ => signed(edges[(bits >> 8) as usize % edges.len()]),
        })
    };
    (0..world).map(|_| (0..count).map(&mut value).collect()).collect()
}

/// The operators that are defined on `dtype`.
pub fn operators(dtype: DataType) -> impl Iterator<Item = ReduceOp> {
    ReduceOp::ALL.iter().copied().filter(move |op| op.check(dtype).is_ok())
}

/// The first `len` elements of `pattern` repeated.
pub fn cycle<T: Copy>(pattern: &[T], len: usize) -> Vec<T> {
    let mut values = pattern.repeat(len.div_ceil(pattern.len()));
    values.truncate(len);
    values
}

/// `len` numbers that differ for each `seed`.
pub fn numbers(seed: usize, len: usize) -> Vec<u32> {
    let pattern: Vec<_> =
        (0..len.clamp(1, PERIOD)).map(|position| (seed * PERIOD + position) as u32).collect();
    cycle(&pattern, len)
}

/// The sum of [`numbers`] over `seeds`.
pub fn sum_of_numbers(seeds: std::ops::Range<usize>, len: usize) -> Vec<u32> {
    let sum = |position| seeds.clone().map(|seed| seed * PERIOD + position).sum::<usize>() as u32;
    cycle(&(0..len.clamp(1, PERIOD)).map(sum).collect::<Vec<_>>(), len)
}

/// Where two results first differ, if they do. All NaNs are alike.
pub fn difference<T: Element>(got: &[T], expected: &[T]) -> Option<String> {
    if got.len() != expected.len() {
        return Some(format!("{} elements, not {}", got.len(), expected.len()));
    }
    let mut alike: [&[u8]; 2] = [&[], &[]];
    for (period, (got, expected)) in got.chunks(PERIOD).zip(expected.chunks(PERIOD)).enumerate() {
        let pair = [cast_slice(got), cast_slice(expected)];
        if pair[0] == pair[1] || pair == alike {
            continue;
        }
        if let Some(at) = (0..got.len()).find(|&at| !reference::same_bits(got[at], expected[at])) {
            return Some(format!(
                "element {} is {:?}, not {:?}",
                period * PERIOD + at,
                got[at],
                expected[at]
            ));
        }
        alike = pair;
    }
    None
}

/// Panics at the first [`difference`].
#[track_caller]
pub fn assert_same<T: Element>(got: &[T], expected: &[T]) {
    assert_eq!(difference(got, expected), None);
}
