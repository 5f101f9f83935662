//! Finds the driver and checks it, before cudarc can panic on a missing library or symbol.

use std::sync::OnceLock;

use cudarc::driver::{DriverError, result, sys};
use libloading::Library;

/// CUDA 11.0, the first to accept the kernels' PTX.
const OLDEST_VERSION: i32 = 11_000;

/// Every function that this crate calls. The tests' stand-in driver exports these and no others.
const SYMBOLS: &[&str] = &[
    "cuCtxEnablePeerAccess",
    "cuCtxPopCurrent_v2",
    "cuCtxPushCurrent_v2",
    "cuDeviceGet",
    "cuDeviceGetAttribute",
    "cuDeviceGetCount",
    "cuDeviceGetName",
    "cuDevicePrimaryCtxRelease_v2",
    "cuDevicePrimaryCtxRetain",
    "cuDriverGetVersion",
    "cuEventCreate",
    "cuEventDestroy_v2",
    "cuEventQuery",
    "cuEventRecord",
    "cuEventSynchronize",
    "cuGetErrorName",
    "cuGetErrorString",
    "cuInit",
    "cuLaunchKernel",
    "cuMemAlloc_v2",
    "cuMemFree_v2",
    "cuMemcpyDtoDAsync_v2",
    "cuMemcpyDtoHAsync_v2",
    "cuMemcpyHtoDAsync_v2",
    "cuMemsetD8Async",
    "cuModuleGetFunction",
    "cuModuleLoadData",
    "cuStreamCreate",
    "cuStreamDestroy_v2",
    "cuStreamSynchronize",
];

/// The number of GPUs, or why none can be used. cudarc may be called only after this has succeeded.
pub(super) fn device_count() -> Result<usize, &'static str> {
    static STARTED: OnceLock<Result<usize, String>> = OnceLock::new();
    STARTED.get_or_init(start).as_ref().copied().map_err(String::as_str)
}

fn start() -> Result<usize, String> {
    // cudarc prefers the unversioned name, so that is the library to check where both exist.
    // SAFETY: the driver's initialisers have no preconditions.
    let library = unsafe { Library::new("libcuda.so").or_else(|_| Library::new("libcuda.so.1")) };
    let library = library.map_err(|error| {
        let cause = std::error::Error::source(&error).unwrap_or(&error);
        format!("no NVIDIA driver was found ({cause}): install one, or give the container access to the GPUs")
    })?;
    // Unloading it only for cudarc to load it again would run its initialisers twice.
    let library = Box::leak(Box::new(library));
    // SAFETY: the addresses are not used.
    if let Some(symbol) = SYMBOLS.iter().find(|&&name| unsafe { library.get::<*const ()>(name) }.is_err()) {
        return Err(format!("the NVIDIA driver lacks {symbol}: install one for CUDA 11.0 or later"));
    }

    let failed = |error| format!("could not start the NVIDIA driver: {}", describe(error));
    let mut version = 0;
    // SAFETY: the pointer is valid, and this call needs no initialisation.
    unsafe { sys::cuDriverGetVersion(&mut version) }.result().map_err(failed)?;
    if version < OLDEST_VERSION {
        let (major, minor) = (version / 1000, version % 1000 / 10);
        return Err(format!(
            "the NVIDIA driver is for CUDA {major}.{minor}: install one for CUDA 11.0 or later"
        ));
    }
    result::init().and_then(|()| result::device::get_count()).map(|count| count as usize).map_err(failed)
}

/// The driver's own words for `error`.
pub(super) fn describe(error: DriverError) -> String {
    match (error.error_string(), error.error_name()) {
        (Ok(text), Ok(name)) => format!("{} ({})", text.to_string_lossy(), name.to_string_lossy()),
        // The toolkit's stub library fails these calls too.
        _ => format!("{:?}", error.0),
    }
}
