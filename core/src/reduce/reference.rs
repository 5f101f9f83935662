//! The definition of a reduction, one value at a time. Every kernel is tested against it.

use std::ops::{Add, Div, Mul};

use bytemuck::cast;

use crate::{DataType, Element, F8E4M3, F8E5M2, ReduceOp, bf16, f16};

/// The result of `op` on one value from each rank.
///
/// # Panics
/// If there are no values, or `op` is bitwise and `T` is a float.
pub fn reduce<T: Element>(op: ReduceOp, values_in_rank_order: &[T]) -> T {
    let values = values_in_rank_order;
    assert!(!values.is_empty(), "a reduction needs at least one value");
    if let Err(error) = op.check(T::TYPE) {
        panic!("{error}");
    }
    // Arithmetic that wraps at 128 bits also wraps at every narrower size.
    macro_rules! integer {
        ($type:ty) => {{
            let wrapped = tree(values, &|v| cast::<T, $type>(v) as i128, &|a, b| integers(op, a, b)) as $type;
            let divisor = if op == ReduceOp::Avg { values.len() as i128 } else { 1 };
            cast((wrapped as i128 / divisor) as $type)
        }};
    }
    match T::TYPE {
        DataType::I8 => integer!(i8),
        DataType::I16 => integer!(i16),
        DataType::I32 => integer!(i32),
        DataType::I64 => integer!(i64),
        DataType::U8 => integer!(u8),
        DataType::U16 => integer!(u16),
        DataType::U32 => integer!(u32),
        DataType::U64 => integer!(u64),
        DataType::F32 => cast(float(op, values, cast::<T, f32>)),
        DataType::F64 => cast(float(op, values, cast::<T, f64>)),
        DataType::F16 => cast(f16::from_f32(float(op, values, |v| cast::<T, f16>(v).to_f32()))),
        DataType::Bf16 => cast(bf16::from_f32(float(op, values, |v| cast::<T, bf16>(v).to_f32()))),
        DataType::F8E4M3 => cast(F8E4M3::from_f32(float(op, values, |v| cast::<T, F8E4M3>(v).to_f32()))),
        DataType::F8E5M2 => cast(F8E5M2::from_f32(float(op, values, |v| cast::<T, F8E5M2>(v).to_f32()))),
    }
}

/// Whether two results agree: they have the same bits, or both are NaN, whose sign and payload are
/// unspecified.
pub fn same_bits<T: Element>(a: T, b: T) -> bool {
    bytemuck::bytes_of(&a) == bytemuck::bytes_of(&b) || (is_nan(a) && is_nan(b))
}

fn is_nan<T: Element>(value: T) -> bool {
    match T::TYPE {
        DataType::F32 => cast::<T, f32>(value).is_nan(),
        DataType::F64 => cast::<T, f64>(value).is_nan(),
        DataType::F16 => cast::<T, f16>(value).is_nan(),
        DataType::Bf16 => cast::<T, bf16>(value).is_nan(),
        DataType::F8E4M3 => cast::<T, F8E4M3>(value).to_f32().is_nan(),
        DataType::F8E5M2 => cast::<T, F8E5M2>(value).to_f32().is_nan(),
        _ => false,
    }
}

/// Combines the values as a tree, split at the largest power of two below their number.
fn tree<T: Copy, P>(values: &[T], widen: &impl Fn(T) -> P, combine: &impl Fn(P, P) -> P) -> P {
    if let [value] = values {
        return widen(*value);
    }
    let (left, right) = values.split_at(values.len().next_power_of_two() / 2);
    combine(tree(left, widen, combine), tree(right, widen, combine))
}

fn integers(op: ReduceOp, a: i128, b: i128) -> i128 {
    match op {
        ReduceOp::Sum | ReduceOp::Avg => a.wrapping_add(b),
        ReduceOp::Prod => a.wrapping_mul(b),
        ReduceOp::Min => a.min(b),
        ReduceOp::Max => a.max(b),
        ReduceOp::BitAnd => a & b,
        ReduceOp::BitOr => a | b,
        ReduceOp::BitXor => a ^ b,
    }
}

trait Float: Copy + Into<f64> + From<f32> + Add<Output = Self> + Mul<Output = Self> + Div<Output = Self> {}
impl Float for f32 {}
impl Float for f64 {}

/// The result before it is rounded to the element type.
fn float<T: Copy, P: Float>(op: ReduceOp, values: &[T], widen: impl Fn(T) -> P) -> P {
    let result = tree(values, &widen, &|a, b| floats(op, a, b));
    if op == ReduceOp::Avg { result / P::from(values.len() as f32) } else { result }
}

fn floats<P: Float>(op: ReduceOp, a: P, b: P) -> P {
    let (x, y): (f64, f64) = (a.into(), b.into());
    match op {
        ReduceOp::Sum | ReduceOp::Avg => a + b,
        ReduceOp::Prod => a * b,
        ReduceOp::Min | ReduceOp::Max if x.is_nan() || y.is_nan() => P::from(f32::NAN),
        ReduceOp::Min if x.total_cmp(&y).is_le() => a,
        ReduceOp::Max if x.total_cmp(&y).is_ge() => a,
        ReduceOp::Min | ReduceOp::Max => b,
        ReduceOp::BitAnd | ReduceOp::BitOr | ReduceOp::BitXor => unreachable!("refused by `reduce`"),
    }
}
