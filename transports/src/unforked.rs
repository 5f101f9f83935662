//! Descriptors that a forked child does not keep open.
//!
//! Peers learn of a rank's death when its sockets close. A child that was forked and never called
//! `exec`, such as a data loader's worker, would hold them open after its parent had died.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

/// The standard mutex, because it is a single word that stays usable in the child.
static DESCRIPTORS: Mutex<BTreeSet<RawFd>> = Mutex::new(BTreeSet::new());

thread_local! {
    /// Held by the forking thread, so that the child sees the set in one piece.
    static FORKING: RefCell<Option<MutexGuard<'static, BTreeSet<RawFd>>>> = const { RefCell::new(None) };
}

fn descriptors() -> MutexGuard<'static, BTreeSet<RawFd>> {
    DESCRIPTORS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Whether `test` holds for any [`Unforked`] descriptor.
pub(crate) fn any(test: impl Fn(BorrowedFd<'_>) -> bool) -> bool {
    let descriptors = descriptors();
    // SAFETY: the set is held, and a descriptor is removed from it before it is closed.
    descriptors.iter().any(|&descriptor| test(unsafe { BorrowedFd::borrow_raw(descriptor) }))
}

extern "C" fn before_fork() {
    let _ = FORKING.try_with(|forking| forking.replace(Some(descriptors())));
}

extern "C" fn in_parent() {
    let _ = FORKING.try_with(RefCell::take);
}

extern "C" fn in_child() {
    let Ok(Some(descriptors)) = FORKING.try_with(RefCell::take) else { return };
    let Ok(inert) = rustix::event::eventfd(0, rustix::event::EventfdFlags::CLOEXEC) else { return };
    for &descriptor in descriptors.iter() {
        // SAFETY: the number stays open and its owner's, so nothing is closed twice or mistaken for it.
        unsafe { libc::dup3(inert.as_raw_fd(), descriptor, libc::O_CLOEXEC) };
    }
}

/// A descriptor that a forked child does not keep open.
#[derive(Debug)]
pub struct Unforked<T: AsFd>(T);

impl<T: AsFd> Unforked<T> {
    /// Keeps `owner`'s descriptor from children forked from now on.
    pub fn new(owner: T) -> Self {
        static HANDLERS: Once = Once::new();
        HANDLERS.call_once(|| {
            // SAFETY: the handlers do not unwind, and the child's makes only async-signal-safe calls.
            _ = unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) }
        });
        descriptors().insert(owner.as_fd().as_raw_fd());
        Self(owner)
    }
}

impl<T: AsFd> Deref for Unforked<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: AsFd> AsFd for Unforked<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl<T: AsFd> Drop for Unforked<T> {
    fn drop(&mut self) {
        descriptors().remove(&self.0.as_fd().as_raw_fd());
    }
}
