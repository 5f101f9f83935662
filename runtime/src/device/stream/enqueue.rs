//! What every call on a stream does around its launches.

use std::fmt::Display;

use fanfold_actors::observe::{Activity, Span};
use fanfold_core::{Description, Element, Result};
use fanfold_gpu::kernel::Flow;

use super::StreamCommunicator;
use super::carrier::carry;
use super::data::Target;

impl StreamCommunicator {
    /// Has `enqueue` make a collective.
    pub(super) fn with_all<'a>(&'a self, enqueue: impl FnOnce(&'a Target) -> Result<()>) -> Result<()> {
        self.0.call(0..self.world_size(), |is_captured| enqueue(self.target(is_captured)?))
    }

    /// Has `enqueue` make a call that needs no ranks but `peers`.
    pub(super) fn with_peers(
        &self,
        peers: &[usize],
        enqueue: impl FnOnce(&Target) -> Result<()>,
    ) -> Result<()> {
        self.0.call(peers.iter().copied(), |is_captured| {
            peers.iter().try_for_each(|&peer| self.0.health.comm.node().check_rank(peer))?;
            enqueue(self.target(is_captured)?)
        })
    }

    fn target(&self, is_captured: bool) -> Result<&Target> {
        if is_captured {
            self.capturable()?;
        }
        Ok(&self.0.target)
    }

    /// Enqueues a collective from the first address into the second.
    ///
    /// # Safety
    /// As for [`Rank::enqueue`](super::rank::Rank::enqueue).
    pub(super) unsafe fn launch<T: Element>(&self, call: Description, ends: [u64; 2]) -> Result<()> {
        // SAFETY: the caller answers for the addresses.
        self.traced(call, Flow::of(&call).count * size_of::<T>(), || unsafe {
            self.0.enqueue(call, ends, carry::<T>)
        })
    }

    pub(super) fn traced(
        &self,
        detail: impl Display,
        bytes: usize,
        launch: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let node = self.0.health.comm.node();
        let mut span = Span::begin(|| Activity::call("enqueue").on(node).detail(detail).bytes(bytes));
        let outcome = span.within(launch);
        span.end(outcome.as_ref().err());
        outcome
    }
}
