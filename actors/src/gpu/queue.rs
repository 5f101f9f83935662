//! The actor that owns one stream.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;

use fanfold_core::{Error, Result};
use fanfold_gpu::{Device, Priority, Stream};
use tokio::sync::mpsc::error::TrySendError;
use tokio::sync::{mpsc, oneshot};

use super::completion::Launch;
use crate::actor::{Actor, Behaviour};
use crate::control;

/// A kernel on this much takes about as long as its launch.
const SMALL_BYTES: usize = 1 << 20;

/// Kinds of work that should not wait for each other.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Traffic {
    Small,
    Bulk,
    /// A GPU has a copy engine for each direction.
    Upload,
    Download,
}

impl Traffic {
    pub fn of(bytes: usize) -> Self {
        if bytes <= SMALL_BYTES { Self::Small } else { Self::Bulk }
    }
}

pub(super) struct Queue {
    actor: Arc<Actor<Launcher>>,
    pub stream: Stream,
}

/// The actor's state.
struct Launcher {
    ordinal: usize,
    /// Those that nobody else holds are free to use again.
    launches: Vec<Arc<Launch>>,
    /// Set once the actor's task has died.
    failure: Option<Error>,
}

impl Queue {
    pub fn start(device: &'static Device, traffic: Traffic) -> Result<Self> {
        let priority = if traffic == Traffic::Small { Priority::Urgent } else { Priority::Normal };
        let (stream, ordinal) = (Stream::new(device, priority)?, device.ordinal());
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
        Ok(Self { actor, stream })
    }

    /// A launch that nobody else is using.
    pub fn free_launch(&self) -> Result<Arc<Launch>> {
        let mut turn = self.actor.turn();
        if let Some(error) = &turn.failure {
            return Err(error.clone());
        }
        let free = turn.launches.iter().find(|launch| Arc::strong_count(launch) == 1).cloned();
        let launch = match free {
            Some(launch) => launch,
            None => {
                let launch = Arc::new(Launch::new(self.stream.device())?);
                turn.launches.push(launch.clone());
                launch
            }
        };
        launch.reset();
        Ok(launch)
    }

    /// Has the actor's task see `launch` to its end.
    pub fn watch(&self, launch: &Arc<Launch>) {
        let mailbox = self.actor.mailbox();
        // A closed mailbox means that the task has died, and then its supervisor ends every launch.
        if let Err(TrySendError::Full(launch)) = mailbox.try_send(Arc::clone(launch)) {
            let mailbox = mailbox.clone();
            match control::runtime() {
                Ok(runtime) => drop(runtime.spawn(async move { mailbox.send(launch).await })),
                Err(error) => launch.end(Err(error)),
            }
        }
    }
}

/// What is in the mailbox when it closes is still delivered.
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
