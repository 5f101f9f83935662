//! The operators, without branches, so that they vectorise.

use std::ops;

use bytemuck::Pod;

use super::tile::tile;

/// A type that reductions accumulate in.
pub(super) trait Number: Pod {
    fn sum(self, other: Self) -> Self;
    fn product(self, other: Self) -> Self;
    fn least(self, other: Self) -> Self;
    fn greatest(self, other: Self) -> Self;
    fn divide<const N: usize>(values: [Self; N], world: u32) -> [Self; N];
}

macro_rules! integers {
    ($($($type:ty)|* => |$value:ident, $world:ident| $quotient:expr;)*) => {$($(
        impl Number for $type {
            #[inline(always)]
            fn sum(self, other: Self) -> Self {
                self.wrapping_add(other)
            }
            #[inline(always)]
            fn product(self, other: Self) -> Self {
                self.wrapping_mul(other)
            }
            #[inline(always)]
            fn least(self, other: Self) -> Self {
                if self < other { self } else { other }
            }
            #[inline(always)]
            fn greatest(self, other: Self) -> Self {
                if self > other { self } else { other }
            }
            #[inline(always)]
            fn divide<const N: usize>(values: [Self; N], world: u32) -> [Self; N] {
                let shift = world.trailing_zeros();
                if world.is_power_of_two() && shift < Self::BITS - 1 {
                    // Unlike a shift, division rounds negative values up.
                    let bias = |value: Self| if value < Self::default() { (1 << shift) - 1 } else { 0 };
                    return tile!(N, |i| values[i].wrapping_add(bias(values[i])) >> shift);
                }
                let $world = world.max(1);
                tile!(N, |i| {
                    let $value = values[i];
                    let quotient = $quotient;
                    quotient as Self
                })
            }
        }
    )*)*};
}

// Vector units divide only floats. With this many spare bits, a quotient never rounds up to the next
// whole number.
integers! {
    // SAFETY: the divisor is at least 1, so the quotient is finite and no larger than the value.
    i8 | i16 | u8 | u16 => |value, world| unsafe { (value as f32 / world as f32).to_int_unchecked::<i32>() };
    // SAFETY: the same holds here.
    i32 | u32 => |value, world| unsafe { (value as f64 / world as f64).to_int_unchecked::<Self>() };
    i64 | u64 => |value, world| value / world as Self;
}

macro_rules! floats {
    ($($type:ident)*) => {$(
        impl Number for $type {
            #[inline(always)]
            fn sum(self, other: Self) -> Self {
                self + other
            }
            #[inline(always)]
            fn product(self, other: Self) -> Self {
                self * other
            }
            #[inline(always)]
            fn least(self, other: Self) -> Self {
                // The two choices differ only for a NaN or for zeros. Merging their bits then keeps
                // the NaN, or the minus sign.
                let one = if self < other { self } else { other };
                let another = if other < self { other } else { self };
                $type::from_bits(one.to_bits() | another.to_bits())
            }
            #[inline(always)]
            fn greatest(self, other: Self) -> Self {
                // Likewise, except that the sign survives only if both have it.
                let one = if self > other { self } else { other }.to_bits();
                let another = if other > self { other } else { self }.to_bits();
                $type::from_bits((one | another) ^ ((one ^ another) & (-0.0 as $type).to_bits()))
            }
            #[inline(always)]
            fn divide<const N: usize>(values: [Self; N], world: u32) -> [Self; N] {
                if world.is_power_of_two() {
                    // The reciprocal is exact, so this gives the same bits several times faster.
                    let reciprocal = 1.0 / world as $type;
                    tile!(N, |i| values[i] * reciprocal)
                } else {
                    tile!(N, |i| values[i] / world as $type)
                }
            }
        }
    )*};
}

floats!(f32 f64);

/// What a step computes from two tiles.
pub(super) trait Operator<T> {
    fn apply<const N: usize>(a: [T; N], b: [T; N], world: u32) -> [T; N];
}

macro_rules! operators {
    ($($(#[$doc:meta])* $name:ident: $bound:path = $combine:expr;)*) => {$(
        $(#[$doc])*
        pub(super) struct $name;

        impl<T: Pod + $bound> Operator<T> for $name {
            #[inline(always)]
            fn apply<const N: usize>(a: [T; N], b: [T; N], _: u32) -> [T; N] {
                tile!(N, |i| $combine(a[i], b[i]))
            }
        }
    )*};
}

operators! {
    Sum: Number = T::sum;
    Prod: Number = T::product;
    Min: Number = T::least;
    Max: Number = T::greatest;
    BitAnd: ops::BitAnd<Output = T> = T::bitand;
    BitOr: ops::BitOr<Output = T> = T::bitor;
    BitXor: ops::BitXor<Output = T> = T::bitxor;
}

/// The first source alone, for steps that only convert.
pub(super) struct First;

impl<T> Operator<T> for First {
    #[inline(always)]
    fn apply<const N: usize>(a: [T; N], _: [T; N], _: u32) -> [T; N] {
        a
    }
}

/// The result of `O`, divided by the world.
pub(super) struct Divided<O>(O);

impl<T: Number, O: Operator<T>> Operator<T> for Divided<O> {
    #[inline(always)]
    fn apply<const N: usize>(a: [T; N], b: [T; N], world: u32) -> [T; N] {
        T::divide(O::apply(a, b, world), world)
    }
}
