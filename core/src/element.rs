//! The element types and the operators that combine them.

use std::fmt;

pub use float8::{F8E4M3, F8E5M2};
pub use half::{bf16, f16};
use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// A type that collectives carry: `i8` to `i64`, `u8` to `u64`, `f32`, `f64`, [`f16`](struct@f16),
/// [`bf16`], [`F8E4M3`] or [`F8E5M2`].
pub trait Element: bytemuck::Pod + Send + Sync + fmt::Debug + sealed::Sealed {
    /// This type as a value.
    const TYPE: DataType;
}

mod sealed {
    pub trait Sealed {}
}

macro_rules! elements {
    ($($variant:ident $type:ident $name:literal,)*) => {
        /// An [`Element`] type as a value.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[repr(u8)]
        pub enum DataType {
            $(#[doc = concat!("`", stringify!($type), "`")] $variant,)*
        }

        impl DataType {
            /// Every type, in the order of its discriminant.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The size of one element in bytes.
            #[inline]
            pub const fn size(self) -> usize {
                match self { $(Self::$variant => size_of::<$type>(),)* }
            }

            /// The name used in messages and on the command line.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }
        }

        $(
            impl sealed::Sealed for $type {}
            impl Element for $type {
                const TYPE: DataType = DataType::$variant;
            }
        )*
    };
}

elements! {
    I8 i8 "i8", I16 i16 "i16", I32 i32 "i32", I64 i64 "i64",
    U8 u8 "u8", U16 u16 "u16", U32 u32 "u32", U64 u64 "u64",
    F32 f32 "f32", F64 f64 "f64", F16 f16 "f16", Bf16 bf16 "bf16",
    F8E4M3 F8E4M3 "f8e4m3", F8E5M2 F8E5M2 "f8e5m2",
}

/// Evaluates `$body` with `$T` naming the [`Element`] type that a [`DataType`] stands for.
#[macro_export]
macro_rules! with_element {
    ($dtype:expr, $T:ident => $body:expr) => {
        $crate::with_element!(@match $dtype, $T, $body,
            I8 i8, I16 i16, I32 i32, I64 i64, U8 u8, U16 u16, U32 u32, U64 u64, F32 f32, F64 f64,
            F16 $crate::f16, Bf16 $crate::bf16, F8E4M3 $crate::F8E4M3, F8E5M2 $crate::F8E5M2)
    };
    (@match $dtype:expr, $T:ident, $body:expr, $($variant:ident $type:ty),*) => {
        match $dtype {
            $($crate::DataType::$variant => {
                type $T = $type;
                $body
            })*
        }
    };
}

/// Whether values are stored as elements or as the partial results of a reduction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Width {
    /// The element type itself: an input or a finished result.
    Element,
    /// The type it accumulates in: `f32` for narrower floats, otherwise the element type.
    Partial,
}

impl DataType {
    /// Whether this is a floating-point type.
    #[inline]
    pub const fn is_float(self) -> bool {
        self as u8 >= Self::F32 as u8
    }

    /// The size in bytes of one value stored at `width`.
    #[inline]
    pub const fn size_at(self, width: Width) -> usize {
        match width {
            Width::Partial if self.is_float() && self.size() < 4 => 4,
            _ => self.size(),
        }
    }
}

impl fmt::Display for DataType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// How a reduction combines the ranks' values.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[repr(u8)]
pub enum ReduceOp {
    /// The sum. Integers wrap.
    #[default]
    Sum,
    /// The product. Integers wrap.
    Prod,
    /// The least value. NaN wins, and -0 is below +0.
    Min,
    /// The greatest value. NaN wins, and +0 is above -0.
    Max,
    /// The sum divided by the number of ranks. Integers wrap, then truncate.
    Avg,
    /// Bitwise and. Integers only.
    BitAnd,
    /// Bitwise or. Integers only.
    BitOr,
    /// Bitwise exclusive or. Integers only.
    BitXor,
}

impl ReduceOp {
    /// Every operator, in the order of its discriminant.
    pub const ALL: &[Self] =
        &[Self::Sum, Self::Prod, Self::Min, Self::Max, Self::Avg, Self::BitAnd, Self::BitOr, Self::BitXor];

    /// Fails if this operator is not defined on `dtype`.
    #[inline]
    pub fn check(self, dtype: DataType) -> Result<()> {
        if matches!(self, Self::BitAnd | Self::BitOr | Self::BitXor) && dtype.is_float() {
            return Err(Error::BitwiseOnFloats { op: self, dtype });
        }
        Ok(())
    }
}
