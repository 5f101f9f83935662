//! libibverbs, loaded at run time, behind types that destroy its objects in the right order.

mod device;
mod queues;
pub mod sys;

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::io;
use std::ptr::NonNull;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::process::{Resource, getrlimit};

pub use self::device::{Device, Domain, Pages, Region};
pub use self::queues::{Address, Completions, QueuePair, Route};
use self::sys::*;

const LIBRARY: &str = "libibverbs.so.1";

static IS_FORKED: AtomicBool = AtomicBool::new(false);

macro_rules! functions {
    ($($name:ident($($argument:ty),*) $(-> $result:ty)?;)* $(? $newer:ident: $type:ty;)*) => {
        struct Library {
            $($name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
            $($newer: Option<$type>,)*
            _loaded: libloading::Library,
        }

        impl Library {
            fn load() -> Result<Self, String> {
                let too_old = |name| format!("{LIBRARY} lacks {name}: install rdma-core 32 or later");
                // SAFETY: the library's initialisers have no conditions, the signatures are its header's,
                // and it stays loaded for as long as the pointers are kept.
                unsafe {
                    let loaded = libloading::Library::new(LIBRARY)
                        .map_err(|_| format!("{LIBRARY} cannot be loaded: install rdma-core"))?;
                    Ok(Self {
                        $($name: *loaded.get(stringify!($name)).map_err(|_| too_old(stringify!($name)))?,)*
                        $($newer: loaded.get(stringify!($newer)).ok().map(|function| *function),)*
                        _loaded: loaded,
                    })
                }
            }
        }
    };
}

functions! {
    ibv_get_device_list(*mut c_int) -> *mut *mut ibv_device;
    ibv_free_device_list(*mut *mut ibv_device);
    ibv_open_device(*mut ibv_device) -> *mut ibv_context;
    ibv_close_device(*mut ibv_context) -> c_int;
    ibv_get_async_event(*mut ibv_context, *mut ibv_async_event) -> c_int;
    ibv_ack_async_event(*mut ibv_async_event);
    ibv_query_device(*mut ibv_context, *mut ibv_device_attr) -> c_int;
    ibv_query_port(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
    _ibv_query_gid_table(*mut ibv_context, *mut ibv_gid_entry, usize, u32, usize) -> isize;
    ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
    ibv_dealloc_pd(*mut ibv_pd) -> c_int;
    ibv_reg_mr_iova2(*mut ibv_pd, *mut c_void, usize, u64, c_uint) -> *mut ibv_mr;
    ibv_dereg_mr(*mut ibv_mr) -> c_int;
    ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
    ibv_destroy_comp_channel(*mut ibv_comp_channel) -> c_int;
    ibv_create_cq(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
    ibv_resize_cq(*mut ibv_cq, c_int) -> c_int;
    ibv_destroy_cq(*mut ibv_cq) -> c_int;
    ibv_get_cq_event(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
    ibv_ack_cq_events(*mut ibv_cq, c_uint);
    ibv_create_qp(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
    ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
    ibv_destroy_qp(*mut ibv_qp) -> c_int;
    ibv_wc_status_str(c_uint) -> *const c_char;
    ? ibv_reg_dmabuf_mr: unsafe extern "C" fn(*mut ibv_pd, u64, usize, u64, c_int, c_int) -> *mut ibv_mr;
}

fn library() -> io::Result<&'static Library> {
    static LOADED: OnceLock<Result<Library, String>> = OnceLock::new();
    extern "C" fn in_child() {
        IS_FORKED.store(true, Ordering::Relaxed);
    }
    let loaded = LOADED.get_or_init(|| {
        // SAFETY: the handler only stores to memory.
        unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
        Library::load()
    });
    loaded.as_ref().map_err(|why| io::Error::other(why.as_str()))
}

/// Whether this is a forked child, whose queues and registrations are really its parent's.
#[inline]
pub fn is_forked() -> bool {
    IS_FORKED.load(Ordering::Relaxed)
}

/// The library's words for the status of a completion.
pub fn describe(status: c_uint) -> io::Result<String> {
    // SAFETY: it returns a static string for any number.
    Ok(unsafe { CStr::from_ptr((library()?.ibv_wc_status_str)(status)) }.to_string_lossy().into_owned())
}

/// An object of the library, with the function that destroys it.
struct Owned<T> {
    object: NonNull<T>,
    destroy: unsafe extern "C" fn(*mut T) -> c_int,
}

// SAFETY: libibverbs lets any thread use any of its objects, at the same time too.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: as for `Send`.
unsafe impl<T> Sync for Owned<T> {}

impl<T> Owned<T> {
    /// Takes what the library has just returned when it was to `action`.
    fn new(object: *mut T, destroy: unsafe extern "C" fn(*mut T) -> c_int, action: &str) -> io::Result<Self> {
        let object = NonNull::new(object).ok_or_else(|| failure(action, io::Error::last_os_error()))?;
        Ok(Self { object, destroy })
    }

    fn raw(&self) -> *mut T {
        self.object.as_ptr()
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: the object is this value's, and whatever was made from it holds it alive.
        if !is_forked() && unsafe { (self.destroy)(self.raw()) } != 0 {
            tracing::error!(object = std::any::type_name::<T>(), "libibverbs refused to destroy an object");
        }
    }
}

/// For the functions that return an error's number.
fn check(code: c_int, action: &str) -> io::Result<()> {
    if code == 0 { Ok(()) } else { Err(failure(action, io::Error::from_raw_os_error(code.abs()))) }
}

/// Queues and registrations are pinned, and the system's words for a refusal name no limit.
fn failure(action: &str, cause: io::Error) -> io::Error {
    let is_short = matches!(cause.raw_os_error(), Some(libc::ENOMEM | libc::EPERM));
    io::Error::other(match getrlimit(Resource::Memlock).current.filter(|_| is_short) {
        Some(bytes) => format!(
            "cannot {action} within the memlock limit of {} KiB: raise `ulimit -l`, best to unlimited",
            bytes >> 10
        ),
        None => format!("cannot {action}: {cause}"),
    })
}
