//! AMD's runtime, through hip-sys.
//!
//! The bindings are for HIP 5.4, so this uses only what has stayed the same since.

use std::ffi::{CStr, c_char};
use std::mem::transmute;

use hip_sys::hiprt::{hipError_t, hipGetErrorName, hipIpcMemHandle_t};

use super::{Backend, Driver, Handle, IpcHandle, Status, returned};

/// Calls a function of hip-sys as if it returned an integer, since newer codes lie outside its enum.
macro_rules! call {
    ($function:ident($($argument:expr),*)) => {{
        let function: unsafe extern "C" fn($($crate::driver::hip::call!(@any $argument)),*) -> _ =
            hip_sys::hiprt::$function;
        $crate::driver::Status($crate::driver::hip::Function::with_integer_status(function)($($argument as _),*))
    }};
    (@any $argument:expr) => { _ };
}
pub(super) use call;

pub(super) trait Function {
    type WithIntegerStatus;

    fn with_integer_status(self) -> Self::WithIntegerStatus;
}

macro_rules! functions {
    ($(($($parameter:ident)*))*) => {$(
        impl<$($parameter),*> Function for unsafe extern "C" fn($($parameter),*) -> hipError_t {
            type WithIntegerStatus = unsafe extern "C" fn($($parameter),*) -> i32;

            fn with_integer_status(self) -> Self::WithIntegerStatus {
                // SAFETY: the function is written in C++, where its result is such an integer.
                unsafe { transmute::<Self, Self::WithIntegerStatus>(self) }
            }
        }
    )*};
}
functions!((A) (A B) (A B C) (A B C D) (A B C D E) (A B C D E F G H I J K));

/// A code object is ELF, whose headers the runtime reads in place.
#[repr(C, align(4096))]
struct Aligned<T: ?Sized>(T);

static KERNELS: &Aligned<[u8]> = &Aligned(*include_bytes!(concat!(env!("OUT_DIR"), "/kernels.hipfb")));

/// HIP has a current device in place of a current context.
pub(super) struct Hip;

impl Driver for Hip {
    fn backend(&self) -> Backend {
        Backend::Hip
    }

    fn image(&self) -> &'static [u8] {
        &KERNELS.0
    }

    fn describe(&self, status: Status) -> String {
        type Name<Code> = unsafe extern "C" fn(Code) -> *const c_char;
        // SAFETY: it takes any integer, and returns a static string.
        let name =
            unsafe { CStr::from_ptr(transmute::<Name<hipError_t>, Name<i32>>(hipGetErrorName)(status.0)) };
        let name = name.to_string_lossy();
        match status.0 == hipError_t::hipErrorNoBinaryForGpu as i32 {
            true => format!("{name}: build again with this GPU's architecture in GPU_TARGETS"),
            false => name.into_owned(),
        }
    }

    fn context(&self, device: i32) -> Result<Handle, Status> {
        Ok(device as Handle)
    }

    fn enter(&self, context: Handle) -> Result<Handle, Status> {
        // SAFETY: the pointer is valid.
        let previous = returned(|device: *mut i32| unsafe { call!(hipGetDevice(device)) })?;
        // SAFETY: the runtime checks the number.
        unsafe { call!(hipSetDevice(context)) }.result().map(|()| previous as Handle)
    }

    fn leave(&self, previous: Handle) {
        // SAFETY: the runtime checks the number.
        let _ = unsafe { call!(hipSetDevice(previous)) };
    }

    fn import(&self, handle: IpcHandle) -> Result<u64, Status> {
        let handle = hipIpcMemHandle_t { reserved: bytemuck::cast(handle) };
        // SAFETY: the pointer is valid, and the runtime checks the handle.
        let open =
            |flags: u32| returned(|at: *mut u64| unsafe { call!(hipIpcOpenMemHandle(at, handle, flags)) });
        // The one flag that it accepts was 0 in the bindings' release, and has since become 1.
        match open(1) {
            Err(status) if status.0 == hipError_t::hipErrorInvalidValue as i32 => open(0),
            opened => opened,
        }
    }
}
