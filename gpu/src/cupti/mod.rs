//! CUPTI, which says when each kernel and copy of this process ran, and [`nvtx`].
//!
//! The driver calls back on the thread that queues work, which is how the work is tied to what
//! that thread was doing. The times come later, in buffers that CUPTI fills and hands back.

pub mod nvtx;
mod record;

use std::ffi::{CStr, c_char, c_void};
use std::ptr::{null, null_mut};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use crate::library::Library;

const NAMES: [&str; 3] = ["libcupti.so.13", "libcupti.so.12", "libcupti.so"];
/// The toolkit keeps it outside the loader's path.
const TOOLKIT: &str = "/usr/local/cuda/extras/CUPTI/lib64/libcupti.so";

const SUCCESS: u32 = 0;
const MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED: u32 = 39;
const DRIVER_API: u32 = 1;
const API_ENTER: u32 = 0;
const FLUSH_FORCED: u32 = 1;
/// The driver has about 900 functions, and adds some tens a year.
const CALLBACK_IDS: u32 = 4096;
/// The functions that queue work. A callback on any other would slow the polling of events.
const QUEUEING: [&[u8]; 4] = [b"cuLaunch", b"cuMemcpy", b"cuMemset", b"cuGraphLaunch"];

/// A buffer holds some thousand records. Past the limit CUPTI drops records, and counts them.
const BUFFER_WORDS: usize = 1 << 17;
const MOST_BUFFERS: usize = 32;
/// Work is tied to its launcher if it is reported within so many driver calls.
const LAUNCHERS: usize = 1 << 16;

/// A kernel or a copy that has run.
#[derive(Clone, Copy, Debug)]
pub struct Work {
    /// The kernel's name, or the sort of copy.
    pub name: &'static str,
    /// The GPU.
    pub device: u32,
    /// CUPTI's number for the stream.
    pub stream: u32,
    /// On the clock of [`Hooks::now`].
    pub start: u64,
    /// Likewise.
    pub end: u64,
    /// How much was copied.
    pub bytes: u64,
    /// What [`Hooks::current`] said when it was queued, or 0.
    pub launcher: u64,
}

/// What CUPTI's callbacks call, on any thread. None may use the driver.
#[derive(Clone, Copy, Debug)]
pub struct Hooks {
    /// The time in nanoseconds.
    pub now: fn() -> u64,
    /// What the calling thread is doing, in 48 bits.
    pub current: fn() -> u64,
    /// Takes a piece of work.
    pub record: fn(Work),
    /// Takes a count of records that CUPTI had no room for.
    pub dropped: fn(u64),
}

type Callback = unsafe extern "C" fn(*mut c_void, u32, u32, *const CallbackData);
type Request = unsafe extern "C" fn(*mut *mut u8, *mut usize, *mut usize);
type Complete = unsafe extern "C" fn(*mut c_void, u32, *mut u8, usize, usize);

/// `CUpti_CallbackData`.
#[repr(C)]
struct CallbackData {
    site: u32,
    _function: [*const c_void; 5],
    _context: u32,
    _correlation_data: *mut u64,
    correlation: u32,
}

macro_rules! api {
    ($($field:ident = $name:ident($($argument:ty),*);)*) => {
        struct Api {
            $($field: unsafe extern "C" fn($($argument),*) -> u32,)*
        }

        impl Api {
            fn of(library: Library) -> Result<Self, String> {
                let lacks = |name| format!("CUPTI lacks {name}: install one for CUDA 11 or later");
                // SAFETY: each signature is that of CUPTI's headers.
                unsafe { Ok(Self { $($field: library.function(stringify!($name)).map_err(lacks)?,)* }) }
            }
        }
    };
}

api! {
    subscribe = cuptiSubscribe(*mut *mut c_void, Callback, *mut c_void);
    unsubscribe = cuptiUnsubscribe(*mut c_void);
    callback_name = cuptiGetCallbackName(u32, u32, *mut *const c_char);
    enable_callback = cuptiEnableCallback(u32, *mut c_void, u32, u32);
    register = cuptiActivityRegisterCallbacks(Request, Complete);
    enable = cuptiActivityEnable(u32);
    next_record = cuptiActivityGetNextRecord(*mut u8, usize, *mut *mut u8);
    count_dropped = cuptiActivityGetNumDroppedRecords(*mut c_void, u32, *mut usize);
    flush = cuptiActivityFlushAll(u32);
    timestamp = cuptiGetTimestamp(*mut u64);
    describe = cuptiGetResultString(u32, *mut *const c_char);
}

struct State {
    api: Api,
    hooks: Hooks,
    /// By the low half of a correlation id: its high half, above the launcher.
    launchers: Box<[AtomicU64]>,
    buffers: AtomicUsize,
}

static STATE: OnceLock<State> = OnceLock::new();

/// The process's one subscription to CUPTI, which lasts until it exits.
#[derive(Clone, Copy)]
pub struct Cupti(&'static State);

impl Cupti {
    /// Starts recording, or says why it cannot. Call it once.
    pub fn start(hooks: Hooks) -> Result<Self, String> {
        let library = NAMES.iter().chain([&TOOLKIT]).find_map(|name| Library::load(name).ok());
        let library = library.ok_or("libcupti was not found: add its folder to LD_LIBRARY_PATH")?;
        let api = Api::of(library)?;
        let launchers = (0..LAUNCHERS).map(|_| AtomicU64::new(0)).collect();
        let state = STATE.get_or_init(|| State { api, hooks, launchers, buffers: AtomicUsize::new(0) });
        let (api, mut subscriber) = (&state.api, null_mut());
        // SAFETY: the callback matches its type, and lives as long as the process.
        api.check(unsafe { (api.subscribe)(&mut subscriber, launched, null_mut()) })?;
        // SAFETY: the handle is the one just given.
        api.enable_all(subscriber).inspect_err(|_| _ = unsafe { (api.unsubscribe)(subscriber) })?;
        Ok(Self(state))
    }

    /// Reports the work in buffers whose records are all complete, or in every buffer if `forced`.
    pub fn flush(self, forced: bool) {
        // SAFETY: the buffer callbacks are registered, and this is not one of them.
        unsafe { (self.0.api.flush)(if forced { FLUSH_FORCED } else { 0 }) };
    }
}

impl Api {
    fn enable_all(&self, subscriber: *mut c_void) -> Result<(), String> {
        // SAFETY: the callbacks match their types, and each name is a static string of the library's.
        unsafe {
            self.check((self.register)(request, complete))?;
            record::KINDS.iter().try_for_each(|&kind| self.check((self.enable)(kind)))?;
            for id in 1..CALLBACK_IDS {
                let mut name = null();
                if (self.callback_name)(DRIVER_API, id, &mut name) == SUCCESS
                    && !name.is_null()
                    && QUEUEING.iter().any(|prefix| CStr::from_ptr(name).to_bytes().starts_with(prefix))
                {
                    (self.enable_callback)(1, subscriber, DRIVER_API, id);
                }
            }
        }
        Ok(())
    }

    fn check(&self, result: u32) -> Result<(), String> {
        let mut text = c"an unknown error".as_ptr();
        match result {
            SUCCESS => Ok(()),
            MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED => Err("another profiler has CUPTI".into()),
            // SAFETY: it sets the pointer to a static string, or to null.
            _ if unsafe { (self.describe)(result, &mut text) } != SUCCESS || text.is_null() => {
                Err(format!("CUPTI failed with error {result}"))
            }
            // SAFETY: as above.
            _ => Err(format!("CUPTI failed with {}", unsafe { CStr::from_ptr(text) }.to_string_lossy())),
        }
    }
}

impl State {
    fn slot(&self, correlation: u32) -> (&AtomicU64, u64) {
        (&self.launchers[correlation as usize % LAUNCHERS], u64::from(correlation) / LAUNCHERS as u64)
    }

    /// What to add, wrapping, to CUPTI's time, which is the wall clock's. A stall would spoil one try.
    fn clock_offset(&self) -> u64 {
        let measure = |_| {
            let (before, mut theirs) = ((self.hooks.now)(), 0);
            // SAFETY: the pointer is valid.
            unsafe { (self.api.timestamp)(&mut theirs) };
            let gap = (self.hooks.now)() - before;
            (gap, (before + gap / 2).wrapping_sub(theirs))
        };
        (0..3).map(measure).min().unwrap_or_default().1
    }
}

unsafe extern "C" fn launched(_: *mut c_void, domain: u32, _: u32, data: *const CallbackData) {
    let Some(state) = STATE.get().filter(|_| domain == DRIVER_API) else { return };
    // SAFETY: in this domain the data has this type.
    if let CallbackData { site: API_ENTER, correlation, .. } = *unsafe { &*data } {
        let (slot, check) = state.slot(correlation);
        slot.store(check << 48 | (state.hooks.current)(), Relaxed);
    }
}

unsafe extern "C" fn request(buffer: *mut *mut u8, bytes: *mut usize, most_records: *mut usize) {
    let take = |held| (held < MOST_BUFFERS).then_some(held + 1);
    let words = match STATE.get().map(|state| state.buffers.fetch_update(Relaxed, Relaxed, take)) {
        Some(Ok(_)) => Box::into_raw(vec![0u64; BUFFER_WORDS].into_boxed_slice()).cast::<u8>(),
        _ => null_mut(),
    };
    // SAFETY: CUPTI passes three valid pointers, and takes a null buffer as a refusal.
    unsafe {
        (*buffer, *bytes, *most_records) = (words, if words.is_null() { 0 } else { BUFFER_WORDS * 8 }, 0)
    };
}

unsafe extern "C" fn complete(context: *mut c_void, stream: u32, buffer: *mut u8, _: usize, valid: usize) {
    let Some(state) = STATE.get().filter(|_| !buffer.is_null()) else { return };
    let (offset, mut next, mut dropped) = (state.clock_offset(), null_mut(), 0);
    // SAFETY: the buffer is one that `request` gave and CUPTI is done with, and each record lies in it.
    unsafe {
        while (state.api.next_record)(buffer, valid, &mut next) == SUCCESS {
            let Some((work, correlation)) = record::read(next) else { continue };
            let (slot, check) = state.slot(correlation);
            let noted = slot.load(Relaxed);
            let launcher = if noted >> 48 == check { noted ^ check << 48 } else { 0 };
            let [start, end] = [work.start, work.end].map(|time| time.wrapping_add(offset));
            (state.hooks.record)(Work { start, end, launcher, ..work });
        }
        drop(Box::from_raw(std::ptr::slice_from_raw_parts_mut(buffer.cast::<u64>(), BUFFER_WORDS)));
        (state.api.count_dropped)(context, stream, &mut dropped);
    }
    state.buffers.fetch_sub(1, Relaxed);
    (state.hooks.dropped)(dropped as u64);
}
