//! NVIDIA's driver, through cudarc's `sys` layer.
//!
//! cudarc's safe layer does not fit: it leaves its context current on the caller's thread, and
//! allocates from the stream-ordered pool, which neither peer access nor IPC covers.

use std::ffi::{CStr, c_char};
use std::ptr::null_mut;

use cudarc::driver::sys;

use super::calls::CUDA_SYMBOLS;
use super::{Backend, Driver, Handle, IpcHandle, Status, returned};
use crate::kernel;
use crate::library::Library;

/// CUDA 11.2, the first to answer cudarc's question about memory pools.
const OLDEST_VERSION: i32 = 11_020;

/// What this file and `interop` need of cudarc, besides the shared calls.
const OWN_SYMBOLS: &[&str] = &[
    "cuCtxGetCurrent",
    "cuCtxPopCurrent_v2",
    "cuCtxPushCurrent_v2",
    "cuCtxSetCurrent",
    "cuDevicePrimaryCtxRetain",
    "cuDriverGetVersion",
    "cuStreamCreate",
];

/// Calls that an old driver, or cudarc built for an old toolkit, may lack are looked up here.
pub(super) struct Cuda(Library);

/// Finds the driver and checks it, before cudarc can panic on a missing library or symbol.
pub(super) fn load() -> Result<&'static dyn Driver, String> {
    // cudarc prefers the unversioned name, so that is the library to check where both exist.
    let library =
        Library::load("libcuda.so").or_else(|_| Library::load("libcuda.so.1")).map_err(|cause| {
            format!(
                "no NVIDIA driver was found ({cause}): install one, or give the container access to the GPUs"
            )
        })?;
    let cuda = Box::leak(Box::new(Cuda(library)));
    // SAFETY: the addresses are not used.
    let is_missing = |name: &&&str| unsafe { library.function::<*const ()>(name) }.is_err();
    if let Some(symbol) = CUDA_SYMBOLS.iter().chain(OWN_SYMBOLS).find(is_missing) {
        return Err(format!("the NVIDIA driver lacks {symbol}: install one for CUDA 11.2 or later"));
    }

    // SAFETY: the pointer is valid, and this call needs no initialisation.
    match returned(|version| status(unsafe { sys::cuDriverGetVersion(version) })) {
        Ok(OLDEST_VERSION..) => Ok(cuda),
        Ok(version) => {
            let (major, minor) = (version / 1000, version % 1000 / 10);
            Err(format!("the NVIDIA driver is for CUDA {major}.{minor}: install one for CUDA 11.2 or later"))
        }
        Err(status) => Err(format!("could not start the NVIDIA driver: {}", cuda.describe(status))),
    }
}

fn status(result: sys::CUresult) -> Status {
    Status(result as i32)
}

impl Cuda {
    /// The first of `names` that the driver has.
    ///
    /// # Safety
    /// `F` must be its type.
    unsafe fn function<F: Copy>(&self, names: &[&str]) -> Result<F, Status> {
        // SAFETY: the caller vouches for the type.
        names.iter().find_map(|name| unsafe { self.0.function(name) }.ok()).ok_or(Status::NOT_SUPPORTED)
    }

    fn text(&self, function: &str, status: Status) -> Option<String> {
        type Describe = unsafe extern "C" fn(i32, *mut *const c_char) -> i32;
        let mut text = std::ptr::null();
        // SAFETY: both functions have this type, and on success return a static string.
        unsafe {
            let found = self.function::<Describe>(&[function]).ok()?(status.0, &mut text) == 0;
            found.then(|| CStr::from_ptr(text).to_string_lossy().into_owned())
        }
    }
}

impl Driver for Cuda {
    fn backend(&self) -> Backend {
        Backend::Cuda
    }

    fn image(&self) -> &'static [u8] {
        kernel::PTX.as_bytes()
    }

    fn describe(&self, status: Status) -> String {
        match (self.text("cuGetErrorString", status), self.text("cuGetErrorName", status)) {
            (Some(text), Some(name)) => format!("{text} ({name})"),
            // The toolkit's stub library fails these calls too.
            _ if status.0 == sys::CUresult::CUDA_ERROR_STUB_LIBRARY as i32 => {
                "CUDA_ERROR_STUB_LIBRARY".into()
            }
            _ => format!("CUDA error {}", status.0),
        }
    }

    fn context(&self, device: i32) -> Result<Handle, Status> {
        returned(|context: *mut Handle| {
            // SAFETY: the pointer is valid.
            status(unsafe { sys::cuDevicePrimaryCtxRetain(context.cast(), device) })
        })
    }

    fn enter(&self, context: Handle) -> Result<Handle, Status> {
        // SAFETY: the context is retained.
        status(unsafe { sys::cuCtxPushCurrent_v2(context as _) }).result().map(|()| 0)
    }

    fn leave(&self, _: Handle) {
        // SAFETY: the pointer is valid. Popping what was just pushed fails only if the driver has.
        unsafe { sys::cuCtxPopCurrent_v2(&mut null_mut()) };
    }

    fn import(&self, handle: IpcHandle) -> Result<u64, Status> {
        type Open = unsafe extern "C" fn(*mut u64, sys::CUipcMemHandle, u32) -> i32;
        let handle = sys::CUipcMemHandle { reserved: bytemuck::cast(handle) };
        let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
        // SAFETY: both have this type.
        let open = unsafe { self.function::<Open>(&["cuIpcOpenMemHandle_v2", "cuIpcOpenMemHandle"]) }?;
        // SAFETY: the pointer is valid, and the driver checks the handle.
        returned(|address| Status(unsafe { open(address, handle, flags) }))
    }

    fn dmabuf(&self, address: u64, len: usize) -> Result<i32, Status> {
        type Export = unsafe extern "C" fn(*mut i32, u64, usize, u32, u64) -> i32;
        const DMA_BUF_FD: u32 = 1;
        // SAFETY: it has this type, since CUDA 11.7.
        let export = unsafe { self.function::<Export>(&["cuMemGetHandleForAddressRange"]) }?;
        // SAFETY: the pointer is valid, and the driver checks the range.
        returned(|file| Status(unsafe { export(file, address, len, DMA_BUF_FD, 0) }))
    }
}
