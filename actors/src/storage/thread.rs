//! The actor's thread. Its ring belongs to that thread, so callers mail it work and take no turns.
//!
//! The mailbox is bounded by its senders, each of which has a window. A bound of its own would keep
//! places for leaked futures, and so hold up other calls.

use std::io;
use std::pin::Pin;
use std::sync::LazyLock;
use std::task::{Context, Poll};
use std::time::Duration;

use fanfold_core::{Error, Result};
use futures::future::LocalBoxFuture;
use tokio::sync::{Semaphore, mpsc, oneshot};

use super::staging;
use crate::observe;

/// Enough to keep a network file system or a host's memory channels busy.
static HELPERS: Semaphore = Semaphore::const_new(16);
/// Staging is given back once no work has come for this long.
const IDLE: Duration = Duration::from_secs(2);

type Job = Box<dyn FnOnce() -> LocalBoxFuture<'static, ()> + Send>;

struct StorageActor {
    mailbox: mpsc::UnboundedSender<Job>,
    uring_refusal: Option<String>,
}

static ACTOR: LazyLock<Result<StorageActor>> =
    LazyLock::new(|| start().map_err(|cause| Error::system("start the storage thread", cause)));

fn start() -> io::Result<StorageActor> {
    let (mailbox, mail) = mpsc::unbounded_channel();
    let (started, outcome) = std::sync::mpsc::sync_channel(1);
    std::thread::Builder::new().name("fanfold-storage".into()).spawn(move || {
        report_file_size_limit_as_error();
        let refusal = match ring() {
            Ok(runtime) => {
                let _ = started.send(Ok(None));
                return runtime.block_on(serve(mail));
            }
            Err(cause) => format!("io_uring is refused: {cause}"),
        };
        match tokio::runtime::Builder::new_current_thread().enable_time().build() {
            Ok(runtime) => {
                let _ = started.send(Ok(Some(refusal)));
                tokio::task::LocalSet::new().block_on(&runtime, serve(mail));
            }
            Err(cause) => drop(started.send(Err(cause))),
        }
    })?;
    Ok(StorageActor { mailbox, uring_refusal: outcome.recv().map_err(io::Error::other)?? })
}

fn ring() -> io::Result<tokio_uring::Runtime> {
    // tokio-uring ignores a failure to submit, so a filter on this call alone would hang every read.
    // SAFETY: there is no such descriptor, and no pointer is passed.
    unsafe { libc::syscall(libc::SYS_io_uring_enter, -1, 0, 0, 0, 0usize, 0usize) };
    match io::Error::last_os_error() {
        cause if cause.raw_os_error() == Some(libc::EBADF) => {
            tokio_uring::Runtime::new(&tokio_uring::builder())
        }
        cause => Err(cause),
    }
}

/// Passing `ulimit -f` signals the writing thread, which ends the process. Helpers inherit this mask.
fn report_file_size_limit_as_error() {
    // SAFETY: a zeroed set is empty, and the pointers are valid.
    unsafe {
        let mut signals = std::mem::zeroed();
        libc::sigaddset(&mut signals, libc::SIGXFSZ);
        libc::pthread_sigmask(libc::SIG_BLOCK, &signals, std::ptr::null_mut());
    }
}

async fn serve(mut mail: mpsc::UnboundedReceiver<Job>) {
    loop {
        let job = match tokio::time::timeout(IDLE, mail.recv()).await {
            Ok(job) => job,
            Err(_) if staging::release() => mail.recv().await,
            Err(_) => continue,
        };
        let Some(job) = job else { return };
        // A task of its own, so a panic fails only the call that sent it.
        tokio::task::spawn_local(job());
    }
}

/// Why this process cannot use io_uring, if it cannot.
pub fn uring_refusal() -> Option<String> {
    ACTOR.as_ref().map_or_else(|cause| Some(cause.to_string()), |actor| actor.uring_refusal.clone())
}

/// The outcome of work that the actor has been sent. Dropping it does not stop the work.
pub struct Reply<T>(oneshot::Receiver<Result<T>>);

impl<T> Future for Reply<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<T>> {
        Pin::new(&mut self.0).poll(cx).map(|reply| reply.unwrap_or_else(|_| Err(panicked())))
    }
}

fn panicked() -> Error {
    Error::ActorFailed { actor: "storage".into(), cause: "it panicked".into() }
}

/// Starts `work` on the actor's thread. Whatever it owns is dropped before the reply is sent.
pub(super) fn run<T: Send + 'static, F: Future<Output = Result<T>> + 'static>(
    work: impl FnOnce() -> F + Send + 'static,
) -> Reply<T> {
    let (reply, replied) = oneshot::channel();
    match &*ACTOR {
        Ok(actor) => {
            let caller = observe::current();
            let job: Job = Box::new(move || {
                Box::pin(async move {
                    let outcome = observe::serve("storage", caller, work()).await;
                    drop(reply.send(outcome));
                })
            });
            drop(actor.mailbox.send(job));
        }
        Err(cause) => drop(reply.send(Err(cause.clone()))),
    }
    Reply(replied)
}

/// From the actor's thread, runs `work` on one that may block.
pub(super) async fn on_helper<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let (_helper, caller) = (HELPERS.acquire().await, observe::current());
    let work = move || {
        let _entered = observe::on_behalf_of(caller);
        work()
    };
    tokio::task::spawn_blocking(work).await.unwrap_or_else(|_| Err(panicked()))
}

/// Starts `work` on a thread that may block. It may take long, so it does not count among the helpers.
pub fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Reply<T> {
    run(async || tokio::task::spawn_blocking(work).await.unwrap_or_else(|_| Err(panicked())))
}
