//! A GPU: its primary context, its kernels, and the peers it can reach.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;

use cudarc::driver::sys::{self, CUdevice_attribute, CUresult};
use cudarc::driver::{DriverError, result};
use fanfold_core::{DataType, Error, Result};
use parking_lot::Mutex;

use super::driver;
use crate::kernel;

/// A GPU. Once opened it stays open, since making a context and compiling the kernels are slow.
///
/// It uses the primary context, which it shares with the CUDA runtime and the libraries on it.
pub struct Device {
    ordinal: usize,
    name: String,
    pub(super) multiprocessors: u32,
    context: Context,
    /// By [`DataType`].
    pub(super) kernels: Vec<sys::CUfunction>,
    /// The ordinals of the GPUs whose memory this one has been given access to.
    peers: Mutex<BTreeSet<usize>>,
}

// SAFETY: the driver's handles may be used from any thread, and from several at once.
unsafe impl Send for Device {}
// SAFETY: as above.
unsafe impl Sync for Device {}

impl Device {
    /// How many GPUs this process can use: none, if there is no working driver.
    pub fn count() -> usize {
        driver::device_count().unwrap_or(0)
    }

    /// The GPU numbered `ordinal`.
    pub fn open(ordinal: usize) -> Result<&'static Self> {
        static OPENED: Mutex<BTreeMap<usize, &Device>> = Mutex::new(BTreeMap::new());

        let count =
            driver::device_count().map_err(|problem| Error::Gpu { ordinal, problem: problem.into() })?;
        if ordinal >= count {
            let problem = format!(
                "there is no such GPU: this process sees {count}, numbered from 0 (see CUDA_VISIBLE_DEVICES)"
            );
            return Err(Error::Gpu { ordinal, problem });
        }
        let mut opened = OPENED.lock();
        if let Some(device) = opened.get(&ordinal) {
            return Ok(device);
        }
        let device = Box::leak(Box::new(Self::start(ordinal)?));
        opened.insert(ordinal, device);
        Ok(device)
    }

    fn start(ordinal: usize) -> Result<Self> {
        let opening = |error| failure(ordinal, "open it", error);
        let handle = result::device::get(ordinal as i32).map_err(opening)?;
        let name = result::device::get_name(handle).map_err(opening)?;
        let attribute = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT;
        // SAFETY: the handle came from the driver.
        let multiprocessors =
            unsafe { result::device::get_attribute(handle, attribute) }.map_err(opening)? as u32;
        // SAFETY: as above.
        let raw = unsafe { result::primary_ctx::retain(handle) }.map_err(opening)?;
        let context = Context { handle, raw };

        let kernels = context.enter(|| {
            // SAFETY: the text is PTX and ends in NUL.
            let module = unsafe { result::module::load_data(kernel::PTX.as_ptr().cast()) }?;
            // SAFETY: the module is never unloaded.
            let find = |&dtype| unsafe { result::module::get_function(module, kernel::name(dtype)) };
            DataType::ALL.iter().map(find).collect()
        });
        let kernels = kernels.map_err(|error| failure(ordinal, "load the kernels", error))?;
        Ok(Self { ordinal, name, multiprocessors, context, kernels, peers: Mutex::default() })
    }

    /// Its number among the GPUs that this process sees.
    pub fn ordinal(&self) -> usize {
        self.ordinal
    }

    /// Its model.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Lets kernels on this GPU use all of `peer`'s memory, present and future.
    pub fn reach(&self, peer: &Self) -> Result<()> {
        if peer.ordinal == self.ordinal || self.peers.lock().contains(&peer.ordinal) {
            return Ok(());
        }
        // SAFETY: the peer's context is never released.
        match self.enter(|| unsafe { sys::cuCtxEnablePeerAccess(peer.context.raw, 0) }.result()) {
            // The contexts are shared, so another library may have been first.
            Ok(()) | Err(DriverError(CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED)) => {
                self.peers.lock().insert(peer.ordinal);
                Ok(())
            }
            Err(error) => {
                let (peer, cause) = (peer.ordinal, driver::describe(error));
                let problem = format!(
                    "could not reach the memory of GPU {peer}: {cause}: use GPUs with peer access \
                     (see `nvidia-smi topo -p2p r`), or host memory"
                );
                Err(Error::Gpu { ordinal: self.ordinal, problem })
            }
        }
    }

    /// Makes driver calls in this GPU's context.
    pub(super) fn enter<T>(&self, calls: impl FnOnce() -> Result<T, DriverError>) -> Result<T, DriverError> {
        self.context.enter(calls)
    }

    /// The same, with an error in which `action` completes "could not ...".
    pub(super) fn attempt<T>(
        &self,
        action: &str,
        calls: impl FnOnce() -> Result<T, DriverError>,
    ) -> Result<T> {
        self.enter(calls).map_err(|error| failure(self.ordinal, action, error))
    }
}

#[cold]
pub(super) fn failure(ordinal: usize, action: impl Display, error: DriverError) -> Error {
    Error::Gpu { ordinal, problem: format!("could not {action}: {}", driver::describe(error)) }
}

/// A reference to a primary context.
struct Context {
    handle: sys::CUdevice,
    raw: sys::CUcontext,
}

impl Context {
    /// The thread is the caller's, so whichever context was current on it is current afterwards.
    fn enter<T>(&self, calls: impl FnOnce() -> Result<T, DriverError>) -> Result<T, DriverError> {
        // SAFETY: the context is retained.
        unsafe { sys::cuCtxPushCurrent_v2(self.raw) }.result()?;
        let outcome = calls();
        // SAFETY: the pointer is valid. Popping what was just pushed fails only if the driver has.
        unsafe { sys::cuCtxPopCurrent_v2(&mut std::ptr::null_mut()) };
        outcome
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: this balances the one retain.
        let _ = unsafe { result::primary_ctx::release(self.handle) };
    }
}
