//! The process's control thread, where actors' own tasks and joining run.
//!
//! It has its own runtime, so calls work under any executor or none, and a rank whose executor is
//! blocked still answers its peers.

use std::sync::OnceLock;
use std::time::Duration;

use fanfold_core::{Error, Result};
use parking_lot::Mutex;
use tokio::runtime::{Builder, Handle};

/// The control thread's runtime, started on first use.
pub fn runtime() -> Result<&'static Handle> {
    static HANDLE: OnceLock<Handle> = OnceLock::new();
    static STARTING: Mutex<()> = Mutex::new(());

    let _starting = STARTING.lock();
    match HANDLE.get() {
        Some(handle) => Ok(handle),
        None => {
            let handle =
                start("fanfold").map_err(|cause| Error::system("start the control thread", cause))?;
            Ok(HANDLE.get_or_init(|| handle))
        }
    }
}

/// Starts a thread that runs a runtime for as long as the process lives.
pub fn start(name: &str) -> std::io::Result<Handle> {
    // The runtime is built on its own thread: dropping it after a failure would panic in async code.
    let (started, outcome) = std::sync::mpsc::sync_channel(1);
    std::thread::Builder::new().name(name.into()).spawn(move || {
        match Builder::new_current_thread().enable_all().build() {
            Ok(runtime) => {
                let _ = started.send(Ok(runtime.handle().clone()));
                runtime.block_on(std::future::pending())
            }
            Err(cause) => drop(started.send(Err(cause))),
        }
    })?;
    outcome.recv().map_err(std::io::Error::other)?
}

/// A timer of `runtime`, which any executor can poll.
pub fn sleep(runtime: &Handle, duration: Duration) -> tokio::time::Sleep {
    let _entered = runtime.enter();
    tokio::time::sleep(duration)
}
