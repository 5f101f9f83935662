//! Finds cuFile and opens its driver. The types and numbers are those of `cufile.h`.

use std::ffi::{c_int, c_uint, c_void};
use std::path::Path;
use std::sync::OnceLock;

use crate::Device;
use crate::driver::Backend;
use crate::library::Library;

const ALREADY_OPEN: c_int = 5026;
/// `CUFILE_PARAM_PROPERTIES_ALLOW_COMPAT_MODE`.
const ALLOW_COMPATIBILITY: c_int = 1;
/// The control flags that allow copies through the host: the compatibility, POSIX and fallback modes.
const THROUGH_THE_HOST: c_uint = 1 << 1 | 1 << 2 | 1 << 4;
/// `CU_FILE_HANDLE_TYPE_OPAQUE_FD`.
const DESCRIPTOR: c_int = 1;
/// What cuFile makes in the working folder when its driver opens, whatever parameters it was given.
const LOG: &str = "cufile.log";

/// `CUfileError_t`.
#[repr(C)]
pub(super) struct Status {
    pub code: c_int,
    cuda: c_int,
}

/// `CUfileDescr_t`.
#[repr(C)]
pub(super) struct Description {
    kind: c_int,
    /// A union of the descriptor and a pointer.
    handle: u64,
    operations: *const c_void,
}

impl Description {
    pub fn of(descriptor: c_int) -> Self {
        Self { kind: DESCRIPTOR, handle: descriptor as u64, operations: std::ptr::null() }
    }
}

/// `CUfileDrvProps_t`, with room for fields that a later version may add.
#[repr(C)]
#[derive(Default)]
struct Properties {
    version: [c_uint; 2],
    sizes: [usize; 2],
    status_flags: c_uint,
    control_flags: c_uint,
    rest: [u64; 32],
}

pub(super) type Transfer = unsafe extern "C" fn(*mut c_void, *mut c_void, usize, i64, i64) -> isize;

pub(super) struct Functions {
    pub register: unsafe extern "C" fn(*mut *mut c_void, *mut Description) -> Status,
    pub deregister: unsafe extern "C" fn(*mut c_void),
    pub read: Transfer,
    pub write: Transfer,
}

/// cuFile's functions, or why it cannot go straight between a disk and a GPU.
pub(super) fn functions(device: &'static Device) -> Result<&'static Functions, String> {
    if device.driver.backend() != Backend::Cuda {
        return Err("it serves only NVIDIA's GPUs".into());
    }
    static OPENED: OnceLock<Result<Functions, String>> = OnceLock::new();
    let opened = OPENED.get_or_init(|| {
        without_log(|| device.with_context(open).unwrap_or_else(|cause| Err(cause.to_string())))
    });
    opened.as_ref().map_err(Clone::clone)
}

/// Runs `open` on a thread whose working folder is gone, so no log can be made there. A log that the
/// user has given a path is unaffected.
fn without_log(open: impl FnOnce() -> Result<Functions, String> + Send) -> Result<Functions, String> {
    let opener = || {
        // SAFETY: it takes no pointer, and only gives this thread a working folder of its own.
        let is_apart = unsafe { libc::unshare(libc::CLONE_FS) } == 0;
        let scratch = std::env::temp_dir().join(format!("fanfold-cufile-{:x}", crate::process_id()));
        let has_moved = is_apart
            && std::fs::create_dir(&scratch).and_then(|()| std::env::set_current_dir(&scratch)).is_ok();
        // Containers often refuse `unshare`. The log is then made where the user is.
        let is_users = !has_moved && Path::new(LOG).symlink_metadata().is_ok();
        let opened = open();
        if !is_users {
            let _ = std::fs::remove_file(LOG);
        }
        let _ = std::fs::remove_dir(scratch);
        opened
    };
    std::thread::scope(|scope| {
        let thread =
            std::thread::Builder::new().spawn_scoped(scope, opener).map_err(|cause| cause.to_string())?;
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

fn open() -> Result<Functions, String> {
    let load = |name| Library::load(name).map_err(|cause| format!("{name} did not load ({cause})"));
    let lacks = |name| format!("libcufile lacks {name}");
    // cuFile loads the CUDA driver by this name. If it cannot, opening its own spins for ever.
    load("libcuda.so.1")?;
    let library = load("libcufile.so.0")?;
    // SAFETY: each type is that of the function in `cufile.h`, and each pointer is valid.
    unsafe {
        let functions = Functions {
            register: library.function("cuFileHandleRegister").map_err(lacks)?,
            deregister: library.function("cuFileHandleDeregister").map_err(lacks)?,
            read: library.function("cuFileRead").map_err(lacks)?,
            write: library.function("cuFileWrite").map_err(lacks)?,
        };
        let open: unsafe extern "C" fn() -> Status = library.function("cuFileDriverOpen").map_err(lacks)?;
        let get: unsafe extern "C" fn(*mut Properties) -> Status =
            library.function("cuFileDriverGetProperties").map_err(lacks)?;
        // Older versions take this only from their configuration file.
        let set: Option<unsafe extern "C" fn(c_int, bool) -> Status> =
            library.function("cuFileSetParameterBool").ok();

        // In that mode cuFile copies through the host for any file it likes, and does not say which.
        let allow_compatibility = |allowed| set.map(|set| set(ALLOW_COMPATIBILITY, allowed));
        allow_compatibility(false);
        let code = open().code;
        if code != 0 && code != ALREADY_OPEN {
            // Another library in this process may want it.
            allow_compatibility(true);
            return Err(format!("its driver did not open: {}", describe(code)));
        }
        let mut properties = Properties::default();
        match get(&mut properties).code {
            0 if properties.control_flags & THROUGH_THE_HOST == 0 => Ok(functions),
            0 => Err("its compatibility mode is on, which copies through the host: \
                      set allow_compat_mode to false in cufile.json"
                .into()),
            code => Err(format!("its driver did not tell its mode: {}", describe(code))),
        }
    }
}

/// cuFile has no function for this.
pub(super) fn describe(code: c_int) -> String {
    let meaning = match code {
        5001 => "the nvidia-fs module is not loaded",
        5004 => "the nvidia-fs module is of another version",
        5007 => "this platform has no GPUDirect Storage",
        5008 => "this file system has no GPUDirect Storage",
        5009 => "this GPU has no GPUDirect Storage",
        5011 => "the CUDA driver failed",
        5025 => "permission was denied",
        5034 => "cufile.json disables it for this file",
        _ => "see cufile.h",
    };
    format!("{meaning} (cuFile error {code})")
}
