//! Collectives and messages in the order of the caller's own stream.
//!
//! Ranks of one host that all reach each other form a **team**, and a call is one kernel that waits for
//! the others' kernels. For any other ranks a thread **carries** each call through host memory, while a
//! kernel holds the stream back.
//!
//! The caller's thread queues all GPU work. A task on the control thread [watches](watch) for failures,
//! and frees the rank's memory once no kernel of any rank can touch it.

mod calls;
mod carrier;
mod courier;
mod data;
mod enqueue;
mod farewell;
mod health;
mod messages;
mod rank;
mod setup;
mod varied;
mod watch;

use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;

use cudarc::driver::CudaStream;
use fanfold_actors::gpu::Completion;
use fanfold_core::{Error, Result};
use fanfold_gpu::{Device, Stream};

use self::carrier::Carrier;
use self::data::Target;
pub use self::data::{StreamData, StreamDataMut};
use self::rank::{Rank, Route};
use crate::wiring::on_control_thread;
use crate::{Communicator, Gpu, Steps};

/// One rank's calls on a stream of its own. A call only enqueues, so it suits synchronous model
/// code, and it can be captured in a graph.
///
/// Calls match in the order in which the streams run them. Clones share that order. The first failure
/// closes it on every rank: later calls return the error, and unfinished ones and graphs fill their
/// outputs with one bits, which are NaN in a float. Only a message between two other ranks may go on.
///
/// Dropping the last clone lets the calls already enqueued finish. During a capture, it takes effect once
/// that has ended. A raw or per-thread stream cannot be followed that far: then the communicator's memory
/// is never freed, and its unfinished calls may fail.
///
/// ```no_run
/// use cudarc::driver::CudaContext;
/// use fanfold::{Communicator, ReduceOp};
///
/// let comm = Communicator::from_env().wait()?;
/// let stream = CudaContext::new(comm.local_rank())?.new_stream()?;
/// let ordered = comm.on_stream(&stream).wait()?;
///
/// let mut x = stream.clone_htod(&[1.0f32; 1024])?;
/// ordered.all_reduce(&mut x, ReduceOp::Sum)?;
/// ordered.close().wait()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct StreamCommunicator(Arc<Rank>);

impl Communicator {
    /// Gives each rank a communicator whose calls are enqueued on its `stream`. It is a collective on
    /// this lane, and each rank needs a different stream.
    ///
    /// The result has its own links, and this handle's timeout. The two can be closed in either order.
    ///
    /// # Cancel safety
    ///
    /// As for [`Self::split`].
    pub fn on_stream(&self, stream: &Arc<CudaStream>) -> Steps<'_, StreamCommunicator> {
        let stream = stream.clone();
        self.on_target(move || {
            // SAFETY: it is in that GPU's primary context, and the target keeps it alive.
            let borrowed = unsafe { Stream::borrow(Device::of_stream(&stream)?, stream.cu_stream().cast()) };
            Ok(Target { stream: borrowed, cudarc: Some(stream) })
        })
    }

    /// Like [`Self::on_stream`], for a `hipStream_t` or a `CUstream`. Its calls take device buffers only.
    ///
    /// # Cancel safety
    ///
    /// As for [`Self::split`].
    ///
    /// # Safety
    /// `stream` must be a stream of `gpu`, in its primary context, and outlive the result and its clones.
    pub unsafe fn on_raw_stream(&self, gpu: &Gpu, stream: *mut c_void) -> Steps<'_, StreamCommunicator> {
        // SAFETY: the caller answers for it.
        let stream = unsafe { Stream::borrow(gpu.actor().device(), stream) };
        self.on_target(|| Ok(Target { stream, cudarc: None }))
    }

    fn on_target(
        &self,
        open: impl FnOnce() -> Result<Target> + Send + 'static,
    ) -> Steps<'_, StreamCommunicator> {
        let split = self.split(0, self.rank());
        Steps::new(async {
            let connecting = setup::connect(split.await?, self.timeout, open);
            let (target, health, route, farewell) = on_control_thread(connecting).await?;
            let rank = Rank::new(target, health, route, farewell);
            Ok(StreamCommunicator(Arc::new(rank)))
        })
    }
}

impl StreamCommunicator {
    /// This rank, counted from 0.
    pub fn rank(&self) -> usize {
        self.0.health.comm.rank()
    }

    /// The number of ranks.
    pub fn world_size(&self) -> usize {
        self.0.health.comm.world_size()
    }

    /// `Ok` if its calls can be captured in a graph, and otherwise why not. All ranks get the same answer.
    pub fn capturable(&self) -> Result<()> {
        match &self.0.route {
            Route::Team(_) => Ok(()),
            Route::Carried(Carrier { reason, .. }) => {
                let problem = format!(
                    "these calls cannot be captured in a graph, because {reason}: make them outside it"
                );
                Err(Error::Unsupported { problem })
            }
        }
    }

    /// The first failure, if there has been one. It waits for nothing.
    ///
    /// If this is `Ok` once the stream has passed a call or a graph, then their results are right.
    pub fn check(&self) -> Result<()> {
        self.0.health.check()
    }

    /// Resolves once the stream has passed all that is enqueued on it now, to the result of [`Self::check`].
    ///
    /// # Cancel safety
    ///
    /// Dropping it changes nothing.
    pub fn synchronize(&self) -> Steps<'static, ()> {
        let (end, health) = (self.0.mark(), self.0.health.clone());
        Steps::new(async move {
            let passed = Completion::of(vec![Arc::new(end?)]).await;
            passed.map_err(|error| health.fail(error)).and_then(|()| health.check())
        })
    }

    /// Resolves to the first failure of a call, within a tenth of a second of it.
    ///
    /// # Cancel safety
    ///
    /// Dropping it changes nothing. If all clones are dropped and no call fails, it is [`Error::Closed`].
    pub fn failure(&self) -> impl Future<Output = Error> + Send + use<> {
        self.0.health.failure()
    }

    /// Closes it once the stream has passed all that is enqueued, and resolves when the other ranks have
    /// what they need of this one, to the result of [`Self::check`]. Call it before the process exits.
    ///
    /// # Cancel safety
    ///
    /// Dropping it may leave it open.
    pub fn close(&self) -> Steps<'_, ()> {
        let (passed, health) = (self.synchronize(), &self.0.health);
        Steps::new(async move {
            let outcome = passed.await;
            // A team's links carry no data, and must outlast every rank's kernels.
            if let Route::Carried(_) = self.0.route {
                health.comm.close().await?;
            }
            health.fail(Error::Closed);
            outcome
        })
    }

    /// Fails the unfinished calls and all later ones, on every rank, and so frees the stream. Messages
    /// between other ranks may go on. Any thread may call it.
    pub fn abort(&self) {
        self.0.health.fail(Error::Closed);
        match self.0.route {
            Route::Team(_) => self.0.health.status.stop_waiting(),
            Route::Carried(_) => self.0.health.comm.abort(),
        }
    }
}

impl fmt::Debug for StreamCommunicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut debug = f.debug_struct("StreamCommunicator");
        debug.field("rank", &self.rank()).field("world_size", &self.world_size()).finish_non_exhaustive()
    }
}
