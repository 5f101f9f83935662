//! What a tensor is, and which of its bytes a shard covers.

use std::ops::Range;
use std::path::Path;

use fanfold_actors::storage::Runs;
use fanfold_core::{DataType, Error};
use safetensors::Dtype;
use serde::{Deserialize, Serialize};

/// The name, type and shape of a tensor in a checkpoint.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Unchecked")]
pub struct Tensor {
    name: String,
    dtype: Dtype,
    shape: Vec<usize>,
}

#[derive(Deserialize)]
#[serde(rename = "Tensor")]
struct Unchecked {
    name: String,
    dtype: Dtype,
    shape: Vec<usize>,
}

impl TryFrom<Unchecked> for Tensor {
    type Error = String;

    fn try_from(Unchecked { name, dtype, shape }: Unchecked) -> Result<Self, String> {
        Self::new(name.clone(), dtype, shape).map_err(|problem| format!("tensor {name:?} {problem}"))
    }
}

/// A range along one dimension of a tensor, and all of the others. In memory it is row-major.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shard(Cut);

#[derive(Clone, Debug, PartialEq, Eq)]
enum Cut {
    Whole,
    Even { dim: usize, rank: usize, world: usize },
    Range { dim: usize, range: Range<usize> },
}

impl Shard {
    /// The whole tensor.
    pub const WHOLE: Self = Self(Cut::Whole);

    /// Part `rank` of `world` along `dim`. If that does not divide, the first parts are one longer, as
    /// with `torch.tensor_split`.
    pub fn even(dim: usize, rank: usize, world: usize) -> Self {
        Self(Cut::Even { dim, rank, world })
    }

    /// The indices `range` along `dim`.
    pub fn range(dim: usize, range: Range<usize>) -> Self {
        Self(Cut::Range { dim, range })
    }

    /// The indices that it covers in each dimension of `shape`, or `None` if it does not fit that.
    pub fn ranges(&self, shape: &[usize]) -> Option<Vec<Range<usize>>> {
        let mut ranges: Vec<_> = shape.iter().map(|&len| 0..len).collect();
        if let Some((dim, range)) = self.along(shape).ok()? {
            ranges[dim] = range;
        }
        Some(ranges)
    }

    fn along(&self, shape: &[usize]) -> Result<Option<(usize, Range<usize>)>, String> {
        let len = |dim: usize| {
            shape.get(dim).ok_or_else(|| format!("has the shape {shape:?}, so no dimension {dim}"))
        };
        match self.0.clone() {
            Cut::Whole => Ok(None),
            Cut::Even { rank, world, .. } if rank >= world => Err(format!("has no shard {rank} of {world}")),
            Cut::Even { dim, rank, world } => {
                let len = len(dim)?;
                let start = |rank: usize| rank * (len / world) + rank.min(len % world);
                Ok(Some((dim, start(rank)..start(rank + 1))))
            }
            Cut::Range { dim, range } if range.start <= range.end && range.end <= *len(dim)? => {
                Ok(Some((dim, range)))
            }
            Cut::Range { dim, range } => {
                Err(format!("has the shape {shape:?}, so no {range:?} in dimension {dim}"))
            }
        }
    }
}

impl Tensor {
    /// Fails, with words that follow the tensor's name, if it has no size in bytes.
    pub(super) fn new(name: String, dtype: Dtype, shape: Vec<usize>) -> Result<Self, String> {
        // Zeros count as ones, so that no product of some of the dimensions overflows either.
        if shape.iter().try_fold(dtype.bitsize(), |bits, &len| bits.checked_mul(len.max(1))).is_none() {
            return Err(format!("has the shape {shape:?}, which is too large to address"));
        }
        let tensor = Self { name, dtype, shape };
        if !(tensor.len() * dtype.bitsize()).is_multiple_of(8) {
            return Err(format!("is {dtype} {:?}, which is not a whole number of bytes", tensor.shape));
        }
        Ok(tensor)
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its type, as safetensors names it.
    pub fn dtype(&self) -> Dtype {
        self.dtype
    }

    /// The element type that it loads as. Any tensor, such as one of bools, also loads as `u8` bytes.
    pub fn element(&self) -> Option<DataType> {
        DataType::ALL.iter().copied().find(|&element| dtype_of(element) == self.dtype)
    }

    /// Its shape, which is empty for a scalar.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The number of its values.
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// Whether it has no values.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Its size.
    pub fn len_bytes(&self) -> usize {
        self.len() * self.dtype.bitsize() / 8
    }

    /// The bytes of `shard`, counted from the tensor's first, if they suit `len_bytes` of `element`s.
    pub(super) fn select(&self, shard: &Shard, element: DataType, len_bytes: usize) -> Result<Runs, String> {
        if element != DataType::U8 && dtype_of(element) != self.dtype {
            let own = self.element().map_or(String::new(), |own| format!("{own}, or "));
            return Err(format!(
                "is {}, but the buffer holds {element}: pass {own}its bytes as u8",
                self.dtype
            ));
        }
        let runs = self.runs(shard)?;
        if runs.len_bytes() != len_bytes {
            let what = if *shard == Shard::WHOLE { "which" } else { "and the shard" };
            let [needed, passed] = [runs.len_bytes(), len_bytes].map(|bytes| bytes / element.size());
            return Err(format!(
                "has the shape {:?}, {what} takes {needed} elements of {element}, but the buffer holds {passed}",
                self.shape
            ));
        }
        Ok(runs)
    }

    fn runs(&self, shard: &Shard) -> Result<Runs, String> {
        let Some((dim, range)) =
            shard.along(&self.shape)?.filter(|(dim, range)| range.len() < self.shape[*dim])
        else {
            return Ok(Runs::one(0, self.len_bytes()));
        };
        let step_bits = self.shape[dim + 1..].iter().product::<usize>() * self.dtype.bitsize();
        let bits = [range.start, range.len(), self.shape[dim]].map(|steps| steps * step_bits);
        if bits.iter().any(|bits| !bits.is_multiple_of(8)) {
            return Err(format!(
                "is {}, and the shard {range:?} of dimension {dim} splits a byte",
                self.dtype
            ));
        }
        let [start, len, stride] = bits.map(|bits| bits / 8);
        Ok(Runs::strided(start as u64, len, stride as u64, self.shape[..dim].iter().product()))
    }
}

pub(super) fn dtype_of(element: DataType) -> Dtype {
    match element {
        DataType::I8 => Dtype::I8,
        DataType::I16 => Dtype::I16,
        DataType::I32 => Dtype::I32,
        DataType::I64 => Dtype::I64,
        DataType::U8 => Dtype::U8,
        DataType::U16 => Dtype::U16,
        DataType::U32 => Dtype::U32,
        DataType::U64 => Dtype::U64,
        DataType::F32 => Dtype::F32,
        DataType::F64 => Dtype::F64,
        DataType::F16 => Dtype::F16,
        DataType::Bf16 => Dtype::BF16,
        DataType::F8E4M3 => Dtype::F8_E4M3,
        DataType::F8E5M2 => Dtype::F8_E5M2,
    }
}

/// An [`Error::Tensor`]. `problem` follows the tensor's name.
pub(super) fn tensor_error(path: &Path, tensor: &str, problem: impl ToString) -> Error {
    Error::Tensor { path: path.display().to_string(), tensor: tensor.into(), problem: problem.to_string() }
}
