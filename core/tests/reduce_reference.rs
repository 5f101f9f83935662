//! The reference reduction against results worked out by hand.

use fanfold_core::ReduceOp::{Avg, BitAnd, BitOr, BitXor, Max, Min, Prod, Sum};
use fanfold_core::reduce::reference::{reduce, same_bits};
use fanfold_core::{F8E4M3, F8E5M2, ReduceOp, bf16, f16};

macro_rules! on_bits {
    ($($name:ident: $type:ty, $bits:ty;)*) => {$(
        fn $name(op: ReduceOp, values: &[$bits]) -> $bits {
            reduce::<$type>(op, bytemuck::cast_slice(values)).to_bits()
        }
    )*};
}

on_bits! { halves: f16, u16; brains: bf16, u16; e4m3: F8E4M3, u8; e5m2: F8E5M2, u8; }

#[test]
fn ranks_combine_as_a_tree_split_at_a_power_of_two() {
    // Adding 1 to this is lost in rounding, but adding 2 is not.
    const BIG: f32 = 16_777_216.0;
    assert_eq!(reduce(Sum, &[BIG, 1.0, 1.0]), BIG);
    assert_eq!(reduce(Sum, &[1.0, 1.0, BIG]), BIG + 2.0);
    assert_eq!(reduce(Sum, &[BIG, 0.0, 1.0, 1.0]), BIG + 2.0);
    assert_eq!(reduce(Sum, &[BIG, 0.0, 0.0, 1.0, 1.0]), BIG);
    assert_eq!(reduce(Sum, &[BIG, 0.0, 0.0, 0.0, 1.0, 1.0]), BIG + 2.0);
    assert_eq!(reduce(Sum, &[BIG, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 1.0, 1.0]), BIG);
}

#[test]
fn integers_wrap_and_their_average_truncates() {
    assert_eq!(reduce(Sum, &[100_i8, 100]), -56);
    assert_eq!(reduce(Prod, &[16_u8, 17]), 16);
    assert_eq!(reduce(Prod, &[u64::MAX; 3]), u64::MAX);
    assert_eq!(reduce(Avg, &[100_i8, 100]), -28);
    assert_eq!(reduce(Avg, &[-3_i32, -4]), -3);
    assert_eq!(reduce(Avg, &[u64::MAX, 0]), u64::MAX / 2);
    // A world of 128 is not an i8, and 256 is not a u8.
    assert_eq!(reduce(Avg, &[1_i8; 128]), -1);
    assert_eq!(reduce(Avg, &[1_u8; 256]), 0);
}

#[test]
fn integers_compare_by_sign_and_combine_by_bit() {
    assert_eq!(reduce(Min, &[-1_i16, 1]), -1);
    assert_eq!(reduce(Max, &[u16::MAX, 1]), u16::MAX);
    assert_eq!([BitAnd, BitOr, BitXor].map(|op| reduce(op, &[0b1100_u32, 0b1010])), [0b1000, 0b1110, 0b0110]);
}

#[test]
fn min_and_max_keep_nan_and_order_zeros() {
    for values in [[0.0_f64, -0.0], [-0.0, 0.0]] {
        assert_eq!(reduce(Min, &values).to_bits(), 1 << 63);
        assert_eq!(reduce(Max, &values).to_bits(), 0);
    }
    for values in [[f32::NAN, 1.0], [1.0, f32::NAN], [-f32::NAN, f32::INFINITY]] {
        assert!(reduce(Min, &values).is_nan() && reduce(Max, &values).is_nan());
    }
}

#[test]
fn narrow_floats_round_once_to_even() {
    const ONE: u16 = 0x3f80;
    // 256 + 1 and 258 + 1 are ties, and 256 + 1 + 1 is 258 only if nothing rounds on the way.
    assert_eq!(brains(Sum, &[0x4380, ONE]), 0x4380);
    assert_eq!(brains(Sum, &[0x4381, ONE]), 0x4382);
    assert_eq!(brains(Sum, &[0x4380, ONE, ONE]), 0x4381);
    // Twice the largest f16 overflows, but not before an average has divided it.
    assert_eq!(halves(Sum, &[0x7bff, 0x7bff]), 0x7c00);
    assert_eq!(halves(Avg, &[0x7bff, 0x7bff]), 0x7bff);
}

#[test]
fn an_average_is_a_true_division() {
    // Multiplying 5 by the nearest f32 to a third gives 0x3fd55556.
    assert_eq!(reduce(Avg, &[5.0_f32, 0.0, 0.0]).to_bits(), 0x3fd5_5555);
}

#[test]
fn denormals_are_kept() {
    assert_eq!(reduce(Sum, &[f32::from_bits(1), f32::from_bits(2)]).to_bits(), 3);
    assert_eq!((halves(Sum, &[1, 2]), brains(Sum, &[1, 2])), (3, 3));
    assert_eq!((e4m3(Sum, &[1, 2]), e5m2(Sum, &[1, 2])), (3, 3));
    assert_eq!((brains(Avg, &[1, 2]), brains(Avg, &[1, 0])), (2, 0));
}

#[test]
fn fp8_saturates_even_from_infinity() {
    assert_eq!((e4m3(Sum, &[0x7e, 0x7e]), e4m3(Prod, &[0x7e, 0xfe])), (0x7e, 0xfe));
    assert_eq!((e5m2(Sum, &[0x7b, 0x7b]), e5m2(Max, &[0x7c, 0]), e5m2(Sum, &[0xfc])), (0x7b, 0x7b, 0xfb));
    assert!(e5m2(Sum, &[0x7c, 0xfc]) & 0x7f > 0x7c, "opposite infinities make NaN");
    assert_eq!(e4m3(Max, &[0x7f, 0]) & 0x7f, 0x7f);
}

#[test]
fn only_nans_agree_without_having_the_same_bits() {
    assert!(same_bits(f32::NAN, -f32::NAN));
    assert!(same_bits(F8E5M2::from_bits(0x7d), F8E5M2::from_bits(0xff)));
    assert!(!same_bits(F8E5M2::from_bits(0x7c), F8E5M2::from_bits(0x7d)));
    assert!(!same_bits(0.0_f32, -0.0));
    assert!(!same_bits(0x7fc0_0000_u32, 0x7fc0_0001));
}
