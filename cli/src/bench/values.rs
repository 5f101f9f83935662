//! The ranks' inputs and their sums, worked out without the library's reductions.
//!
//! The inputs are small whole numbers, so every float sum is exact until it is rounded once, in
//! whatever order it is taken.

use bytemuck::{bytes_of, pod_read_unaligned};
use fanfold::{DataType, F8E4M3, F8E5M2, bf16, f16, with_element};

/// The inputs repeat after this many elements. It is prime, so a misplaced chunk shows.
const PERIOD: usize = 61;

trait Whole: bytemuck::Pod {
    /// Integers wrap and floats round, as their sums do.
    fn from_whole(number: u32) -> Self;
    fn to_whole(self) -> u32;
}

macro_rules! whole {
    ($($primitive:ty),*; $($narrow:ty),*) => {
        $(impl Whole for $primitive {
            fn from_whole(number: u32) -> Self { number as _ }
            fn to_whole(self) -> u32 { self as _ }
        })*
        $(impl Whole for $narrow {
            fn from_whole(number: u32) -> Self { Self::from_f32(number as f32) }
            fn to_whole(self) -> u32 { self.to_f32() as u32 }
        })*
    };
}

whole!(i8, i16, i32, i64, u8, u16, u32, u64, f32, f64; f16, bf16, F8E4M3, F8E5M2);

/// One period of inputs and of sums, each element as its bytes.
pub struct Values {
    inputs: Vec<Vec<u8>>,
    sums: Vec<Vec<u8>>,
}

fn position(rank: usize, index: usize) -> usize {
    (index * 7 + rank * 13) % PERIOD
}

impl Values {
    pub fn new(dtype: DataType, world: usize) -> Self {
        let encode = |number| with_element!(dtype, T => bytes_of(&T::from_whole(number)).to_vec());
        let decode = |bytes: &[u8]| with_element!(dtype, T => pod_read_unaligned::<T>(bytes).to_whole());
        let inputs: Vec<_> = (1..=PERIOD as u32).map(encode).collect();
        let sum = |index| (0..world).map(|rank| decode(&inputs[position(rank, index)])).sum();
        Self { sums: (0..PERIOD).map(sum).map(encode).collect(), inputs }
    }

    pub fn input(&self, rank: usize, index: usize) -> &[u8] {
        &self.inputs[position(rank, index)]
    }

    pub fn sum(&self, index: usize) -> &[u8] {
        &self.sums[index % PERIOD]
    }

    /// The bytes that `rank`'s input repeats.
    pub fn pattern(&self, rank: usize) -> Vec<u8> {
        (0..PERIOD).flat_map(|index| self.input(rank, index)).copied().collect()
    }
}
