//! A rank's input and output, with their element type and kind of memory hidden.

use std::borrow::Cow;
use std::marker::PhantomData;
use std::time::Duration;

use anyhow::Result;
use bytemuck::{cast_slice, cast_slice_mut};
use fanfold::{Data, DataMut, DataType, DeviceBuffer, Element, Gpu, HostBuffer, with_element};

use super::operation::Operation;
use super::options::Memory;
use super::rank::Rank;

/// Where a rank allocates.
pub enum Allocator {
    Slice,
    Host,
    Device(Gpu),
}

#[derive(Clone, Copy)]
pub enum Side {
    Input,
    Output,
}

pub trait Buffers {
    /// Overwrites one side with repeats of `pattern`.
    fn fill(&mut self, side: Side, pattern: &[u8]) -> Result<()>;
    fn read(&self, side: Side) -> Result<Cow<'_, [u8]>>;
    fn time(&mut self, operation: Operation, rank: &Rank, calls: usize) -> fanfold::Result<Duration>;
}

impl Allocator {
    /// The ranks of a host take its GPUs in turn. With none at all, opening the first says why.
    pub fn new(memory: Memory, local_rank: usize) -> Result<Self> {
        Ok(match memory {
            Memory::Slice => Self::Slice,
            Memory::Host => Self::Host,
            Memory::Device => Self::Device(Gpu::open(local_rank % Gpu::count().max(1))?),
        })
    }

    /// An input and an output of these lengths.
    pub fn allocate(&self, dtype: DataType, lengths: [usize; 2]) -> Result<Box<dyn Buffers>> {
        with_element!(dtype, T => match self {
            Self::Slice => Pair::<T, _>::boxed(lengths, zeroed_vec::<T>),
            Self::Host => Pair::<T, _>::boxed(lengths, |len| Ok(HostBuffer::<T>::zeroed(len)?)),
            Self::Device(gpu) => Pair::<T, _>::boxed(lengths, |len| Ok(DeviceBuffer::<T>::zeroed(gpu, len)?)),
        })
    }
}

struct Pair<T, B>([B; 2], PhantomData<T>);

impl<T: Element, B: Buffer<T>> Pair<T, B> {
    fn boxed([input, output]: [usize; 2], zeroed: impl Fn(usize) -> Result<B>) -> Result<Box<dyn Buffers>> {
        Ok(Box::new(Self([zeroed(input)?, zeroed(output)?], PhantomData)))
    }
}

impl<T: Element, B: Buffer<T>> Buffers for Pair<T, B> {
    fn fill(&mut self, side: Side, pattern: &[u8]) -> Result<()> {
        self.0[side as usize].fill_with_repeats(pattern)
    }

    fn read(&self, side: Side) -> Result<Cow<'_, [u8]>> {
        self.0[side as usize].to_bytes()
    }

    fn time(&mut self, operation: Operation, rank: &Rank, calls: usize) -> fanfold::Result<Duration> {
        let [input, output] = &mut self.0;
        operation.time(rank, calls, input, output)
    }
}

trait Buffer<T: Element>: Data<T> + DataMut<T> + 'static {
    fn fill_with_repeats(&mut self, pattern: &[u8]) -> Result<()>;
    fn to_bytes(&self) -> Result<Cow<'_, [u8]>>;
}

macro_rules! in_host_memory {
    ($($buffer:ident),*) => {$(
        impl<T: Element> Buffer<T> for $buffer<T> {
            fn fill_with_repeats(&mut self, pattern: &[u8]) -> Result<()> {
                repeat(pattern, cast_slice_mut(&mut self[..]));
                Ok(())
            }

            fn to_bytes(&self) -> Result<Cow<'_, [u8]>> {
                Ok(cast_slice(&self[..]).into())
            }
        }
    )*};
}

in_host_memory!(Vec, HostBuffer);

impl<T: Element> Buffer<T> for DeviceBuffer<T> {
    fn fill_with_repeats(&mut self, pattern: &[u8]) -> Result<()> {
        let mut staged = zeroed_vec::<T>(self.len())?;
        staged.fill_with_repeats(pattern)?;
        Ok(self.copy_from_slice(&staged)?)
    }

    fn to_bytes(&self) -> Result<Cow<'_, [u8]>> {
        Ok(cast_slice(&self.to_vec()?).to_vec().into())
    }
}

fn zeroed_vec<T: Element>(len: usize) -> Result<Vec<T>> {
    bytemuck::try_zeroed_vec(len).map_err(|()| anyhow::anyhow!("out of memory for {len} elements"))
}

fn repeat(pattern: &[u8], bytes: &mut [u8]) {
    for piece in bytes.chunks_mut(pattern.len()) {
        piece.copy_from_slice(&pattern[..piece.len()]);
    }
}
