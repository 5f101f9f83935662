//! A GPU: its context, its kernels, and the peers it can reach.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::c_char;
use std::fmt::Display;
use std::sync::atomic::AtomicU32;

use fanfold_core::{Error, Result};
use parking_lot::Mutex;

use crate::driver::{self, Backend, Driver, Handle, Status, returned};
use crate::interop::Cudarc;
use crate::kernel::{Kernel, waiting_room};

/// A GPU. Once opened it stays open, since making a context and compiling the kernels are slow.
///
/// It uses the primary context, which it shares with the vendor's runtime and the libraries on it.
pub struct Device {
    ordinal: usize,
    name: String,
    pci_bus_id: String,
    total_bytes: usize,
    pub(crate) multiprocessors: u32,
    pub(crate) driver: &'static dyn Driver,
    context: Handle,
    /// By [`Kernel::index`].
    pub(crate) kernels: Vec<Handle>,
    /// How many more thread blocks may wait for other ranks: see [`WaitingBlocks`](crate::kernel::WaitingBlocks).
    pub(crate) waiting_room: AtomicU32,
    pub(crate) cudarc: Option<Cudarc>,
    /// The ordinals of the GPUs whose memory this one has been given access to.
    peers: Mutex<BTreeSet<usize>>,
}

impl Device {
    /// How many GPUs this process can use: none, if there is no working driver.
    pub fn count() -> usize {
        driver::find().map_or(0, |(_, count)| count)
    }

    /// The GPU numbered `ordinal`.
    pub fn open(ordinal: usize) -> Result<&'static Self> {
        static OPENED: Mutex<BTreeMap<usize, &Device>> = Mutex::new(BTreeMap::new());

        let (driver, count) =
            driver::find().map_err(|problem| Error::Gpu { ordinal, problem: problem.into() })?;
        if ordinal >= count {
            let problem = format!(
                "there is no such GPU: this process sees {count}, numbered from 0 (see {}_VISIBLE_DEVICES)",
                driver.backend()
            );
            return Err(Error::Gpu { ordinal, problem });
        }
        let mut opened = OPENED.lock();
        if let Some(device) = opened.get(&ordinal) {
            return Ok(device);
        }
        let mut device =
            Self::identify(driver, ordinal).map_err(|status| failure(driver, ordinal, "open it", status))?;
        device.kernels = device.attempt("load the kernels", load_kernels)?;
        if driver.backend() == Backend::Cuda {
            device.cudarc = Some(device.attempt("open it", |_| Cudarc::new(ordinal))?);
        }
        Ok(opened.entry(ordinal).or_insert(Box::leak(Box::new(device))))
    }

    fn identify(driver: &'static dyn Driver, ordinal: usize) -> Result<Self, Status> {
        // SAFETY: every pointer is valid for the room given, and the handle comes from the driver.
        unsafe {
            let handle = returned(|handle| driver.device(handle, ordinal as i32))?;
            let multiprocessors = returned(|count| driver.multiprocessors(count, handle))? as u32;
            Ok(Self {
                ordinal,
                name: text(|text, room| driver.name(text, room, handle))?,
                pci_bus_id: text(|text, room| driver.pci_bus_id(text, room, handle))?.to_lowercase(),
                total_bytes: returned(|bytes| driver.total_bytes(bytes, handle))?,
                multiprocessors,
                driver,
                context: driver.context(handle)?,
                kernels: Vec::new(),
                waiting_room: waiting_room(multiprocessors).into(),
                cudarc: None,
                peers: Mutex::default(),
            })
        }
    }

    /// Its number among the GPUs that this process sees.
    pub fn ordinal(&self) -> usize {
        self.ordinal
    }

    /// Its model.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its address, as in `/sys/bus/pci/devices`.
    pub fn pci_bus_id(&self) -> &str {
        &self.pci_bus_id
    }

    /// The size of its memory.
    pub fn total_bytes(&self) -> usize {
        self.total_bytes
    }

    /// Lets kernels on this GPU use all of `peer`'s memory, present and future, or says why they cannot.
    pub fn reach(&self, peer: &Self) -> Result<()> {
        if peer.ordinal == self.ordinal || self.peers.lock().contains(&peer.ordinal) {
            return Ok(());
        }
        // SAFETY: the peer's context is never released.
        match self.enter(|driver| unsafe { driver.enable_peer(peer.context) }.result()) {
            // The contexts are shared, so another library may have been first.
            Ok(()) | Err(Status::PEER_ACCESS_ALREADY_ENABLED) => {
                self.peers.lock().insert(peer.ordinal);
                Ok(())
            }
            Err(status) => {
                Err(self.failure(format_args!("reach the memory of GPU {}", peer.ordinal), status))
            }
        }
    }

    /// Runs `calls`, to another of the vendor's libraries, with this GPU current on the thread.
    pub(crate) fn with_context<T>(&self, calls: impl FnOnce() -> T) -> Result<T> {
        self.attempt("make it current", |_| Ok(calls()))
    }

    /// Makes driver calls in this GPU's context. The thread is the caller's, so it is left as it was.
    pub(crate) fn enter<T>(&self, calls: impl FnOnce(&dyn Driver) -> Result<T, Status>) -> Result<T, Status> {
        struct Entered(&'static dyn Driver, Handle, u32);

        impl Drop for Entered {
            fn drop(&mut self) {
                // SAFETY: the pointer is valid.
                let _ = unsafe { self.0.swap_capture_mode(&mut self.2) };
                self.0.leave(self.1);
            }
        }

        // In any other mode, allocating or asking about an event would ruin a graph that the
        // application is capturing, even on another thread.
        const RELAXED: u32 = 2;
        let mut entered = Entered(self.driver, self.driver.enter(self.context)?, RELAXED);
        // SAFETY: the pointer is valid.
        unsafe { self.driver.swap_capture_mode(&mut entered.2) }.result()?;
        calls(self.driver)
    }

    /// The same, with an error in which `action` completes "could not ...".
    pub(crate) fn attempt<T>(
        &self,
        action: &str,
        calls: impl FnOnce(&dyn Driver) -> Result<T, Status>,
    ) -> Result<T> {
        self.enter(calls).map_err(|status| self.failure(action, status))
    }

    pub(crate) fn failure(&self, action: impl Display, status: Status) -> Error {
        failure(self.driver, self.ordinal, action, status)
    }
}

#[cold]
fn failure(driver: &dyn Driver, ordinal: usize, action: impl Display, status: Status) -> Error {
    Error::Gpu { ordinal, problem: format!("could not {action}: {}", driver.describe(status)) }
}

fn text(read: impl FnOnce(*mut c_char, i32) -> Status) -> Result<String, Status> {
    let bytes = returned(|bytes: *mut [u8; 256]| read(bytes.cast(), 256))?;
    Ok(String::from_utf8_lossy(bytes.split(|&byte| byte == 0).next().unwrap_or_default()).into_owned())
}

/// Loads them all now: loading one later would wait for kernels that may be waiting for it.
fn load_kernels(driver: &dyn Driver) -> Result<Vec<Handle>, Status> {
    // SAFETY: the image is the driver's own kind, the names end in NUL, and the module is never unloaded.
    unsafe {
        let module = returned(|module| driver.load_module(module, driver.image().as_ptr()))?;
        Kernel::all()
            .map(|kernel| returned(|at| driver.find_kernel(at, module, kernel.name().as_ptr())))
            .collect()
    }
}
