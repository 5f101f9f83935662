//! Collectives of your own, composed of send and receive stages and proved before they run.
//!
//! ```
//! use fanfold::Communicator;
//! use fanfold::custom::{Cut, Expected, Goal, Span};
//!
//! # let comm = Communicator::from_env().wait()?;
//! let world = comm.world_size();
//! let previous = |rank| (rank + world - 1) % world;
//! let goal = Goal::new(|rank, block| Expected::Copy { rank: previous(rank), block });
//! let shift = comm.compose(Cut::Even(1), &goal, |plan| match plan.rank() {
//!     _ if world == 1 => plan.copy(0, Span::input(0), Span::output(0)),
//!     rank => {
//!         plan.send(0, (rank + 1) % world, Span::input(0));
//!         plan.receive(0, previous(rank), Span::output(0));
//!     }
//! })?;
//! let mut received = [0u64];
//! shift.run(&comm, &[comm.rank() as u64], &mut received).wait()?;
//! assert_eq!(received, [previous(comm.rank()) as u64]);
//! # Ok::<(), fanfold::Error>(())
//! ```

use std::sync::Arc;

use fanfold_actors::pipeline::{Call, Job, Node, Program, Recipe, Reservation, Shape};
pub use fanfold_core::Width;
use fanfold_core::plan::check;
pub use fanfold_core::plan::{Cut, Expected, Goal, Operand, Place, PlanBuilder, Span};
use fanfold_core::{Collective, Element, Error, Result};

use super::describe;
use crate::data::{apart, locate_both};
use crate::{Communicator, Data, DataMut, Reduction};

/// A collective whose plans have passed the checker.
pub struct Custom {
    node: Arc<Node>,
    program: Program,
    cut: Cut,
    digest: u32,
}

impl Communicator {
    /// Builds the plan of every rank with `build`, and checks that together they reach `goal`, combine
    /// values in rank order and cannot deadlock. It involves no other rank, but all must do the same.
    pub fn compose(
        &self,
        cut: Cut,
        goal: &Goal<'_>,
        mut build: impl FnMut(&mut PlanBuilder),
    ) -> Result<Custom> {
        let plan_of = |rank| {
            let mut plan = PlanBuilder::new(rank, self.world_size(), cut);
            build(&mut plan);
            plan.finish()
        };
        let mut plans: Vec<_> = (0..self.world_size()).map(plan_of).collect();
        check(&plans, goal).map_err(|flaw| Error::Plan { flaw: flaw.to_string() })?;
        let digest = (super::digest(&plans) >> 32) as u32;
        let program = Program::custom(self.node(), plans.swap_remove(self.rank()));
        Ok(Custom { node: self.lane.node().clone(), program, cut, digest })
    }
}

impl Custom {
    /// Runs it in the lane of `comm`, which must be of the world it was composed for.
    ///
    /// `input` and `output` have the same length, and both hold all the blocks. An average divides
    /// by the world size, however many ranks a block combines.
    pub fn run<'a, T: Element>(
        &'a self,
        comm: &'a Communicator,
        input: &'a (impl Data<T> + ?Sized),
        output: &'a mut (impl DataMut<T> + ?Sized),
    ) -> Reduction<'a, T> {
        let ((len, input), (room, output)) = locate_both(input, output);
        let job = (|| {
            if !Arc::ptr_eq(&self.node, comm.lane.node()) {
                return Err(Error::Unsupported {
                    problem: "this collective was composed for another communicator".into(),
                });
            }
            comm.expect_length("the output of a custom collective", room, len)?;
            let count = if self.cut == Cut::Parts {
                comm.part_of("the input of a custom collective", len)?
            } else {
                len
            };
            let description = describe::<T>(Collective::Custom, self.digest as usize, count);
            let (recipe, shape) = (Recipe::Program(&self.program), Shape::whole(count));
            Ok(Job {
                description,
                dtype: T::TYPE,
                factor: None,
                recipe,
                shape,
                memory: apart(input, output)?,
            })
        })();
        Reduction::new(match job {
            Ok(job) => {
                Call::new(Reservation::new(&comm.lane, job.leaves_graph(comm.node())), job, &comm.timeout)
            }
            Err(cause) => Call::refused(&comm.lane, cause),
        })
    }
}
