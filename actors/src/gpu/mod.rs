//! The actor that owns a stream of a GPU, and the memory that its kernels work on.
//!
//! A caller takes the actor's turn, launches in place and gets a [`Completion`], which asks the
//! kernel's event directly. Only a completion that goes to sleep or is dropped early mails its
//! launch to the actor's task, which sleeps in the driver until the kernel ends.

mod completion;
mod launch;
mod loan;
mod region;

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;

use fanfold_core::{Error, Result};
pub use fanfold_gpu::kernel::MAX_RANKS;
use fanfold_gpu::{Device, Stream};
use tokio::sync::{mpsc, oneshot};

pub use self::completion::Completion;
use self::completion::Launch;
pub use self::launch::reduce;
pub use self::loan::DeviceLoan;
pub use self::region::{DeviceRegion, DeviceStorage};
use crate::actor::{Actor, Behaviour};
use crate::control;

/// A handle to a GPU actor.
#[derive(Clone)]
pub struct GpuActor(Arc<Shared>);

struct Shared {
    actor: Arc<Actor<Launcher>>,
    /// Kernels are queued only in a turn. Copies take none: they block, and turns must be short.
    stream: Stream,
}

/// The actor's state.
struct Launcher {
    ordinal: usize,
    /// Those that nobody else holds are free to use again.
    launches: Vec<Arc<Launch>>,
    /// Set once the actor's task has died.
    failure: Option<Error>,
}

impl GpuActor {
    /// How many GPUs this process can use.
    pub fn count() -> usize {
        Device::count()
    }

    /// Starts an actor with a new stream on the GPU numbered `ordinal`.
    pub fn open(ordinal: usize) -> Result<Self> {
        let stream = Stream::new(Device::open(ordinal)?)?;
        let state = Launcher { ordinal, launches: Vec::new(), failure: None };
        let mut started = Ok(());
        let actor = Actor::spawn(control::runtime()?, state, |_, mail| {
            // The driver has no descriptor to wait on, and the control thread must never block.
            let (ended, outcome) = oneshot::channel();
            let watcher = move || drop(ended.send(catch_unwind(AssertUnwindSafe(|| watch(mail)))));
            started =
                std::thread::Builder::new().name(format!("fanfold-gpu{ordinal}")).spawn(watcher).map(drop);
            async {
                if let Ok(Err(panic)) = outcome.await {
                    resume_unwind(panic);
                }
            }
        });
        started.map_err(|cause| Error::system("start a GPU's thread", cause))?;
        Ok(Self(Arc::new(Shared { actor, stream })))
    }

    /// The GPU.
    pub fn device(&self) -> &'static Device {
        self.0.stream.device()
    }
}

/// Sees each launch to its end. What is in the mailbox when it closes is still delivered.
fn watch(mut mail: mpsc::Receiver<Arc<Launch>>) {
    while let Some(launch) = mail.blocking_recv() {
        launch.wait();
    }
}

impl Behaviour for Launcher {
    type Message = Arc<Launch>;

    fn name(&self) -> String {
        format!("GPU {}", self.ordinal)
    }

    fn fail(&mut self, cause: Error) {
        self.failure = Some(cause.clone());
        for launch in &self.launches {
            launch.end(Err(cause.clone()));
        }
    }
}
