//! The collectives. Each checks its arguments, and describes a job for the pipeline.
//!
//! They are inlined, so that a future is built where it stays: copying it is a tenth of a small call.

pub mod custom;
mod parts;
mod values;
mod varied;
mod whole;

use std::fmt::Display;
use std::hash::{BuildHasher, Hash};

use fanfold_actors::pipeline::{Call, Job, Memory, Reservation, Shape};
use fanfold_core::plan::Algorithm;
use fanfold_core::{Collective, Description, Element, Error, Result};
use rustc_hash::FxBuildHasher;

use crate::{Communicator, Steps};

impl Communicator {
    /// Takes the next place in the lane for a collective. `arguments` gives its shape and memory.
    #[inline(always)]
    fn call<'a, T: Element>(
        &'a self,
        kind: Collective,
        root: usize,
        arguments: impl FnOnce() -> Result<(Shape<'a>, Memory<'a>)>,
    ) -> Call<'a> {
        let node = self.node();
        match node.check_rank(root).and_then(|()| arguments()) {
            Ok((shape, memory)) => {
                let job = Job::new(node, describe::<T>(kind, root, shape.count), shape, memory);
                Call::new(Reservation::new(&self.lane, job.leaves_graph(node)), job, &self.timeout)
            }
            Err(cause) => Call::refused(&self.lane, cause),
        }
    }

    /// One of a call's several steps: a collective of `kind` on `T`, which the ranks compare as `call`.
    fn step<'a, T: Element>(
        &'a self,
        place: Reservation<'a>,
        (call, kind): (Description, Collective),
        shape: Shape<'a>,
        memory: Memory<'a>,
    ) -> Call<'a> {
        let job = Job::new(self.node(), describe::<T>(kind, call.root as usize, shape.count), shape, memory);
        Call::new(place, Job { description: call, ..job }, &self.timeout)
    }

    /// Answers for a call of several steps whose arguments are invalid.
    fn refused<T>(&self, cause: Error) -> Steps<'_, T> {
        let cause = *Reservation::refuse_next(&self.lane, cause);
        Steps::new(async { Err(cause) })
    }

    /// The next place in the lane, for a collective whose size is not known yet.
    pub(crate) fn reserve(&self, kind: Collective) -> Reservation<'_> {
        let leaves_graph = |algorithm: &Algorithm| algorithm.leaves_graph(self.world_size());
        Reservation::new(&self.lane, Algorithm::serving(kind).iter().any(leaves_graph))
    }

    #[inline(always)]
    pub(crate) fn expect_length(&self, what: impl Display, passed: usize, expected: usize) -> Result<()> {
        if passed == expected {
            return Ok(());
        }
        Err(self.wrong_length(what, passed, expected))
    }

    #[cold]
    fn wrong_length(&self, what: impl Display, passed: usize, expected: usize) -> Error {
        Error::Length { rank: self.rank(), what: what.to_string(), passed, expected }
    }

    /// The length of one rank's part of a buffer.
    #[inline(always)]
    fn part_of(&self, what: &str, passed: usize) -> Result<usize> {
        let world = self.world_size();
        if passed.is_multiple_of(world) {
            return Ok(passed / world);
        }
        Err(Error::Indivisible { rank: self.rank(), what: what.into(), passed, world })
    }
}

/// A hash that every rank computes alike, for what is too long for a description.
pub(crate) fn digest(value: &(impl Hash + ?Sized)) -> u64 {
    FxBuildHasher.hash_one(value)
}

#[inline(always)]
fn describe<T: Element>(kind: Collective, root: usize, count: usize) -> Description {
    let mut description = Description::new(kind, T::TYPE, count);
    description.root = root as u32;
    description
}
