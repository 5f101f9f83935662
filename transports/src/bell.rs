//! How links wake the actor that owns them.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use tokio::io::unix::AsyncFd;
use tokio::sync::Notify;

/// What a NIC actor sleeps on.
///
/// It is an epoll set of its own, because the runtime's would wake the control thread for every
/// frame, also while a caller is polling for it.
#[derive(Debug)]
pub struct Bell {
    epoll: AsyncFd<OwnedFd>,
    /// The peers of links without a descriptor that have rung.
    rung: Mutex<Vec<usize>>,
    ringing: Notify,
}

/// A link's way to ring its actor's [`Bell`].
#[derive(Clone, Debug)]
pub struct Ringer {
    bell: Arc<Bell>,
    peer: usize,
}

impl Bell {
    /// Makes a bell on the current runtime.
    pub fn new() -> io::Result<Arc<Self>> {
        let epoll = epoll::create(CreateFlags::CLOEXEC)?;
        // SAFETY: the descriptor is owned, and nothing here replaces or closes it.
        let epoll = unsafe { AsyncFd::register_with_interest(epoll, tokio::io::Interest::READABLE) }?;
        Ok(Arc::new(Self { epoll, rung: Mutex::default(), ringing: Notify::new() }))
    }

    /// The ringer for the link to `peer`.
    pub fn ringer(self: &Arc<Self>, peer: usize) -> Ringer {
        Ringer { bell: self.clone(), peer }
    }

    /// Waits until links ring, and adds their peers to `rung`. It may return with none.
    ///
    /// # Cancel safety
    ///
    /// Dropping it loses no ring.
    pub async fn wait(&self, rung: &mut Vec<usize>) -> io::Result<()> {
        tokio::select! {
            biased;
            outcome = self.wait_for_descriptors(rung) => outcome?,
            () = self.ringing.notified() => {}
        }
        rung.append(&mut self.rung.lock());
        Ok(())
    }

    async fn wait_for_descriptors(&self, rung: &mut Vec<usize>) -> io::Result<()> {
        loop {
            let mut ready = self.epoll.readable().await?;
            let mut space = [const { MaybeUninit::uninit() }; 64];
            let (events, unused) = epoll::wait(self.epoll.get_ref(), &mut space, Some(&Timespec::default()))?;
            if !unused.is_empty() {
                ready.clear_ready();
            }
            if !events.is_empty() {
                rung.extend(events.iter().map(|event| event.data.u64() as usize));
                return Ok(());
            }
        }
    }
}

impl Ringer {
    pub(crate) fn ring(&self) {
        self.bell.rung.lock().push(self.peer);
        self.bell.ringing.notify_one();
    }

    pub(crate) fn add(&self, socket: impl AsFd, events: EventFlags) -> io::Result<()> {
        Ok(epoll::add(self.bell.epoll.get_ref(), socket, EventData::new_u64(self.peer as u64), events)?)
    }

    pub(crate) fn change(&self, socket: impl AsFd, events: EventFlags) -> io::Result<()> {
        Ok(epoll::modify(self.bell.epoll.get_ref(), socket, EventData::new_u64(self.peer as u64), events)?)
    }
}
