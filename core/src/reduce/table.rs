//! Which steps serve each type and operator. Only the steps that end up in a table are compiled.

use super::format::{Bf16Pairs, Format};
use super::isa::Compiler;
use super::operator::{BitAnd, BitOr, BitXor, Divided, First, Max, Min, Number, Operator, Prod, Sum};
use super::step::Step;
use crate::{DataType, F8E4M3, F8E5M2, ReduceOp, Width, bf16, f16};

/// The steps of one type and operator. For types that accumulate in themselves, most are the same.
#[derive(Clone, Copy)]
pub(super) struct Steps {
    /// Two elements to a finished element.
    pub whole: Step,
    /// Two elements to a partial result.
    pub leaves: Step,
    /// Two partial results to another.
    pub branches: Step,
    /// Two partial results to a finished element.
    pub root: Step,
    /// One element to a partial result.
    pub widen: Step,
    /// One partial result to another.
    pub copy: Step,
    /// One partial result to a finished element.
    pub finish: Step,
}

impl Steps {
    /// The step that combines two sources stored at `from` into a result stored at `to`.
    #[inline]
    pub fn pair(&self, from: Width, to: Width) -> Step {
        match (from, to) {
            (Width::Element, Width::Element) => self.whole,
            (Width::Element, Width::Partial) => self.leaves,
            (Width::Partial, Width::Partial) => self.branches,
            (Width::Partial, Width::Element) => self.root,
        }
    }

    /// These steps of an integer type, with another operator.
    const fn combining(self, step: Step) -> Self {
        Self { whole: step, leaves: step, branches: step, root: step, ..self }
    }
}

/// All that a kernel needs besides its world.
#[derive(Clone, Copy)]
pub(super) struct Entry {
    pub steps: Steps,
    pub dtype: DataType,
    pub op: ReduceOp,
    pub element_bytes: u8,
    pub partial_bytes: u8,
}

/// Indexed by type and operator. Bitwise operators on floats have no entry.
pub(super) type Table = [[Option<Entry>; ReduceOp::ALL.len()]; DataType::ALL.len()];
type Row = [Option<Steps>; ReduceOp::ALL.len()];

pub(super) const fn table<C: Compiler>() -> Table {
    let mut table = [[None; _]; _];
    let mut index = 0;
    while index < DataType::ALL.len() * ReduceOp::ALL.len() {
        let dtype = DataType::ALL[index / ReduceOp::ALL.len()];
        let op = ReduceOp::ALL[index % ReduceOp::ALL.len()];
        if let Some(steps) = row::<C>(dtype)[op as usize] {
            let (element_bytes, partial_bytes) = (dtype.size() as u8, dtype.size_at(Width::Partial) as u8);
            table[dtype as usize][op as usize] =
                Some(Entry { steps, dtype, op, element_bytes, partial_bytes });
        }
        index += 1;
    }
    table
}

const fn row<C: Compiler>(dtype: DataType) -> Row {
    match dtype {
        DataType::I8 => integer::<C, i8, u8>(),
        DataType::I16 => integer::<C, i16, u16>(),
        DataType::I32 => integer::<C, i32, u32>(),
        DataType::I64 => integer::<C, i64, u64>(),
        DataType::U8 => integer::<C, u8, u8>(),
        DataType::U16 => integer::<C, u16, u16>(),
        DataType::U32 => integer::<C, u32, u32>(),
        DataType::U64 => integer::<C, u64, u64>(),
        DataType::F32 => arithmetic::<C, f32, f32>(),
        DataType::F64 => arithmetic::<C, f64, f64>(),
        DataType::F16 => arithmetic::<C, f16, f16>(),
        DataType::Bf16 => arithmetic::<C, bf16, Bf16Pairs>(),
        DataType::F8E4M3 => arithmetic::<C, F8E4M3, F8E4M3>(),
        DataType::F8E5M2 => arithmetic::<C, F8E5M2, F8E5M2>(),
    }
}

/// `Whole` stands in for `F` in the step that both reads and writes elements.
const fn arithmetic<C: Compiler, F: Format, Whole: Format<Stored = F::Stored, Partial = F::Partial>>() -> Row
{
    let sum = steps::<C, Sum, F, Whole>();
    let mut row = [None; _];
    row[ReduceOp::Sum as usize] = Some(sum);
    row[ReduceOp::Prod as usize] = Some(steps::<C, Prod, F, Whole>());
    row[ReduceOp::Min as usize] = Some(steps::<C, Min, F, Whole>());
    row[ReduceOp::Max as usize] = Some(steps::<C, Max, F, Whole>());
    row[ReduceOp::Avg as usize] = Some(Steps {
        whole: step::<C, Divided<Sum>, Whole, Whole>(),
        root: step::<C, Divided<Sum>, F::Partial, F>(),
        finish: step::<C, Divided<First>, F::Partial, F>(),
        ..sum
    });
    row
}

const fn integer<C: Compiler, T: Number, Unsigned: Number>() -> Row
where
    BitAnd: Operator<Unsigned>,
    BitOr: Operator<Unsigned>,
    BitXor: Operator<Unsigned>,
{
    // Only comparing and dividing depend on the sign.
    let mut row = arithmetic::<C, Unsigned, Unsigned>();
    let signed = arithmetic::<C, T, T>();
    let sum = row[ReduceOp::Sum as usize].unwrap();
    let Steps { whole, root, finish, .. } = signed[ReduceOp::Avg as usize].unwrap();
    row[ReduceOp::Avg as usize] = Some(Steps { whole, root, finish, ..sum });
    row[ReduceOp::Min as usize] = Some(sum.combining(step::<C, Min, T, T>()));
    row[ReduceOp::Max as usize] = Some(sum.combining(step::<C, Max, T, T>()));
    row[ReduceOp::BitAnd as usize] = Some(sum.combining(step::<C, BitAnd, Unsigned, Unsigned>()));
    row[ReduceOp::BitOr as usize] = Some(sum.combining(step::<C, BitOr, Unsigned, Unsigned>()));
    row[ReduceOp::BitXor as usize] = Some(sum.combining(step::<C, BitXor, Unsigned, Unsigned>()));
    row
}

const fn steps<
    C: Compiler,
    O: Operator<F::Partial>,
    F: Format,
    Whole: Format<Stored = F::Stored, Partial = F::Partial>,
>() -> Steps {
    Steps {
        whole: step::<C, O, Whole, Whole>(),
        leaves: step::<C, O, F, F::Partial>(),
        branches: step::<C, O, F::Partial, F::Partial>(),
        root: step::<C, O, F::Partial, F>(),
        widen: step::<C, First, F, F::Partial>(),
        copy: step::<C, First, F::Partial, F::Partial>(),
        finish: step::<C, First, F::Partial, F>(),
    }
}

/// A tile fills an AVX-512 register, and a tail tile about an SSE one.
const fn step<C: Compiler, O: Operator<From::Partial>, From: Format, To: Format<Partial = From::Partial>>()
-> Step {
    match (size_of::<From::Stored>(), size_of::<From::Partial>(), size_of::<To::Stored>()) {
        (_, 1, _) => C::step::<O, From, To, 64, 8>,
        // The compiler turns four fp8 values into one integer, which is slower than taking them singly.
        (1, _, _) | (_, _, 1) => C::step::<O, From, To, 32, 16>,
        (2, _, 2) => C::step::<O, From, To, 32, 8>,
        (_, 4, _) => C::step::<O, From, To, 16, 4>,
        _ => C::step::<O, From, To, 8, 2>,
    }
}
