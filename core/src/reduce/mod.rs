//! Reduction of several ranks' values into one.

pub mod reference;

use bytemuck::cast;

use crate::plan::MAX_OPERANDS;
use crate::{
    DataType, Element, Error, F8E4M3, F8E5M2, MAX_WORLD, ReduceOp, Result, View, ViewMut, Width, bf16, f16,
};

/// An input of [`Kernel::reduce`].
#[derive(Clone, Copy, Debug)]
pub struct Source<'a> {
    /// The values, at any alignment.
    pub bytes: View<'a>,
    /// How they are stored.
    pub width: Width,
}

/// The code that applies one operator to one element type.
#[derive(Clone, Copy, Debug)]
pub struct Kernel {
    dtype: DataType,
    op: ReduceOp,
    world: u32,
}

impl Kernel {
    /// The kernel for a reduction over `world` ranks. Fails if `op` is not defined on `dtype`.
    #[inline]
    pub fn new(dtype: DataType, op: ReduceOp, world: usize) -> Result<Self> {
        op.check(dtype)?;
        if !(1..=MAX_WORLD).contains(&world) {
            return Err(Error::Unsupported {
                problem: format!("a world has 1 to {MAX_WORLD} ranks, not {world}"),
            });
        }
        Ok(Self { dtype, op, world: world as u32 })
    }

    /// Combines `count` values of each source as a tree and stores the result in every target.
    ///
    /// At [`Width::Element`] the result is finished: divided if an average, then rounded.
    ///
    /// # Panics
    /// Unless there are 1 to [`MAX_OPERANDS`] sources and targets, each holding `count` values.
    #[inline]
    pub fn reduce(&self, count: usize, sources: &[Source<'_>], targets: &[ViewMut<'_>], width: Width) {
        assert!((1..=MAX_OPERANDS).contains(&sources.len()) && (1..=MAX_OPERANDS).contains(&targets.len()));
        macro_rules! integer {
            ($type:ty) => {
                self.each::<$type, $type>(
                    count,
                    sources,
                    targets,
                    width,
                    |v| v,
                    |v, n| (v as i128 / n as i128) as $type,
                )
            };
        }
        macro_rules! narrow {
            ($type:ty) => {
                self.each::<$type, f32>(
                    count,
                    sources,
                    targets,
                    width,
                    |v| v.to_f32(),
                    |v, n| <$type>::from_f32(v / n as f32),
                )
            };
        }
        match self.dtype {
            DataType::I8 => integer!(i8),
            DataType::I16 => integer!(i16),
            DataType::I32 => integer!(i32),
            DataType::I64 => integer!(i64),
            DataType::U8 => integer!(u8),
            DataType::U16 => integer!(u16),
            DataType::U32 => integer!(u32),
            DataType::U64 => integer!(u64),
            DataType::F32 => self.each::<f32, f32>(count, sources, targets, width, cast, |v, n| v / n as f32),
            DataType::F64 => self.each::<f64, f64>(count, sources, targets, width, cast, |v, n| v / n as f64),
            DataType::F16 => narrow!(f16),
            DataType::Bf16 => narrow!(bf16),
            DataType::F8E4M3 => narrow!(F8E4M3),
            DataType::F8E5M2 => narrow!(F8E5M2),
        }
    }

    fn each<T: Element, P: Element>(
        &self,
        count: usize,
        sources: &[Source<'_>],
        targets: &[ViewMut<'_>],
        width: Width,
        widen: impl Fn(T) -> P,
        finish: impl Fn(P, u32) -> T,
    ) {
        fn get<V: Element>(bytes: View<'_>, index: usize) -> V {
            let mut value = [V::zeroed()];
            ViewMut::from(&mut value[..]).write(bytes.part(index * size_of::<V>(), size_of::<V>()));
            value[0]
        }
        let (op, divisor) = if self.op == ReduceOp::Avg { (ReduceOp::Sum, self.world) } else { (self.op, 1) };
        for index in 0..count {
            let mut values = [P::zeroed(); MAX_OPERANDS];
            for (value, source) in values.iter_mut().zip(sources) {
                *value = match source.width {
                    Width::Element => widen(get(source.bytes, index)),
                    Width::Partial => get(source.bytes, index),
                };
            }
            let partial = [reference::reduce(op, &values[..sources.len()])];
            let element = [finish(partial[0], divisor)];
            let result =
                if width == Width::Element { View::from(&element[..]) } else { View::from(&partial[..]) };
            for target in targets {
                target.skip(index * result.len()).write(result);
            }
        }
    }
}
