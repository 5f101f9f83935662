//! The actors that own a GPU's streams, and the memory that their work is on.
//!
//! A caller takes a queue's turn, launches in place and gets a [`Completion`], which asks the work's
//! event directly. Only a completion that goes to sleep or is dropped early mails its launch to the
//! queue's task, which sleeps in the driver until the work ends.

mod batch;
mod completion;
mod host;
mod loan;
mod queue;
mod region;
mod shared;
mod storage;

use std::sync::{Arc, OnceLock};

use fanfold_core::{Error, Result};
use fanfold_gpu::{Device, Priority, Stream};

pub use self::batch::{Operand, Reduce};
pub use self::completion::Completion;
pub use self::host::PinnedChunk;
pub use self::loan::{DeviceLoan, SettlingLoan};
use self::queue::{Queue, Traffic};
pub use self::region::DeviceRegion;
pub use self::shared::SharedRegion;
pub use self::storage::DeviceStorage;

/// A handle to a set of streams on one GPU.
#[derive(Clone)]
pub struct GpuActor(Arc<Streams>);

/// Each starts when first used, since a GPU has few hardware queues to share among its streams.
struct Streams {
    device: &'static Device,
    /// By [`Traffic`].
    queues: [OnceLock<Arc<Queue>>; 4],
    /// For copies that block their caller.
    blocking: OnceLock<Stream>,
}

impl GpuActor {
    /// New streams on the GPU numbered `ordinal`.
    pub fn open(ordinal: usize) -> Result<Self> {
        let (queues, blocking) = Default::default();
        Ok(Self(Arc::new(Streams { device: Device::open(ordinal)?, queues, blocking })))
    }

    /// The GPU.
    pub fn device(&self) -> &'static Device {
        self.0.device
    }

    fn queue(&self, traffic: Traffic) -> Result<&Arc<Queue>> {
        started(&self.0.queues[traffic as usize], || Queue::start(self.device(), traffic).map(Arc::new))
    }

    /// Queues work and blocks until it has ended. The driver's "synchronous" calls may return earlier.
    fn complete(&self, queue: impl FnOnce(&Stream) -> Result<()>) -> Result<()> {
        let stream = started(&self.0.blocking, || Stream::new(self.device(), Priority::Normal))?;
        queue(stream).and_then(|()| stream.synchronize())
    }
}

pub(crate) fn unsupported(problem: &str) -> Error {
    Error::Unsupported { problem: problem.into() }
}

/// If two threads race to start it, one's is dropped.
fn started<T>(cell: &OnceLock<T>, start: impl FnOnce() -> Result<T>) -> Result<&T> {
    cell.get().map_or_else(|| start().map(|value| cell.get_or_init(|| value)), Ok)
}
