//! NVTX ranges, which Nsight Systems shows beside the kernels.
//!
//! NVTX 3 is a header, with no library to load. A profiler names its own in `NVTX_INJECTION64_PATH`,
//! which is handed tables of empty slots, and puts its functions there.

use std::ffi::{CString, c_char, c_int, c_uint, c_void};
use std::mem::transmute;
use std::ptr::{from_ref, null, null_mut};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

use crate::library::Library;

const VERSION: u32 = 3;
const CALLBACKS_TABLE: u32 = 1;
const VERSION_TABLE: u32 = 3;
const CORE_MODULE: u32 = 1;
const LAST_MODULE: u32 = 6;
const RANGE_START_A: usize = 5;
const RANGE_END: usize = 7;
/// The core module's size, which none exceeds.
const FUNCTIONS: usize = 16;

type Slot = AtomicPtr<c_void>;

/// The core module's slots, and slots that all the other modules share and nobody reads.
static SLOTS: [[Slot; FUNCTIONS]; 2] = [const { [const { Slot::new(null_mut()) }; FUNCTIONS] }; 2];

/// `NvtxExportTableCallbacks`.
#[repr(C)]
struct Callbacks(usize, unsafe extern "C" fn(u32, *mut *const Option<&'static Slot>, *mut c_uint) -> c_int);

/// `NvtxExportTableVersionInfo`.
#[repr(C)]
struct VersionInfo(usize, u32, u32, extern "C" fn(u32));

extern "C" fn export_table(id: u32) -> *const c_void {
    extern "C" fn ignore_version(_: u32) {}
    static CALLBACKS: Callbacks = Callbacks(size_of::<Callbacks>(), function_table);
    static VERSION_INFO: VersionInfo = VersionInfo(size_of::<VersionInfo>(), VERSION, 0, ignore_version);
    match id {
        CALLBACKS_TABLE => from_ref(&CALLBACKS).cast(),
        VERSION_TABLE => from_ref(&VERSION_INFO).cast(),
        _ => null(),
    }
}

unsafe extern "C" fn function_table(
    module: u32,
    table: *mut *const Option<&'static Slot>,
    len: *mut c_uint,
) -> c_int {
    static TABLES: OnceLock<[[Option<&Slot>; FUNCTIONS + 1]; 2]> = OnceLock::new();
    if !(CORE_MODULE..=LAST_MODULE).contains(&module) {
        return 0;
    }
    // As in NVIDIA's header, a table begins and ends with null.
    let pointers =
        |slots: &'static [Slot; FUNCTIONS]| std::array::from_fn(|id| slots.get(id).filter(|_| id > 0));
    let pointers = &TABLES.get_or_init(|| SLOTS.each_ref().map(pointers))[usize::from(module != CORE_MODULE)];
    // SAFETY: the profiler passes pointers that are valid or null.
    unsafe {
        table.as_mut().into_iter().for_each(|table| *table = pointers.as_ptr());
        len.as_mut().into_iter().for_each(|len| *len = FUNCTIONS as c_uint);
    }
    1
}

type Start = unsafe extern "C" fn(*const c_char) -> u64;
type End = unsafe extern "C" fn(u64);

struct Profiler {
    start: Start,
    end: End,
}

static PROFILER: OnceLock<Option<Profiler>> = OnceLock::new();

/// Lets the profiler attach, and returns whether there is one.
pub fn attach() -> bool {
    type Initialize = unsafe extern "C" fn(extern "C" fn(u32) -> *const c_void) -> c_int;
    let inject = || {
        let path = std::env::var_os("NVTX_INJECTION64_PATH").filter(|path| !path.is_empty())?;
        let function = |id: usize| Some(SLOTS[0][id].load(Relaxed)).filter(|function| !function.is_null());
        let library = Library::load(path).ok()?;
        // SAFETY: the variable names a library that follows NVTX's protocol.
        unsafe {
            let initialize: Initialize = library.function("InitializeInjectionNvtx2").ok()?;
            (initialize(export_table) != 0).then_some(())?;
            let start = transmute::<*mut c_void, Start>(function(RANGE_START_A)?);
            Some(Profiler { start, end: transmute::<*mut c_void, End>(function(RANGE_END)?) })
        }
    };
    PROFILER.get_or_init(inject).is_some()
}

/// A range that ends when it is dropped, on any thread.
#[derive(Debug)]
pub struct Range(u64);

impl Range {
    /// Starts a range, if a profiler has [attached](attach).
    pub fn start(name: &str) -> Option<Self> {
        let profiler = PROFILER.get()?.as_ref()?;
        let name = CString::new(format!("fanfold::{name}")).ok()?;
        // SAFETY: the profiler copies the string.
        Some(Self(unsafe { (profiler.start)(name.as_ptr()) }))
    }
}

impl Drop for Range {
    fn drop(&mut self) {
        if let Some(Some(profiler)) = PROFILER.get() {
            // SAFETY: the id is that of an open range.
            unsafe { (profiler.end)(self.0) };
        }
    }
}
