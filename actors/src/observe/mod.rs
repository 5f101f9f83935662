//! Spans, metrics, the trace and the flight recorder.
//!
//! A [`Span`] is the one hook. It feeds whoever is watching when it begins: the application's `tracing`
//! subscriber and `metrics` recorder, the job's trace, and Nsight. If nobody is, it is a null pointer.
//!
//! The flight recorder is always on, and so never reads the clock for a call that does not wait.

mod context;
mod flight;
pub mod gpu;
mod inquiry;
mod report;
mod span;
mod stages;
mod tape;

use std::sync::atomic::{AtomicU32, Ordering};

use tracing::level_filters::LevelFilter;

pub use self::context::TraceContext;
pub(crate) use self::flight::{FlightId, Recorder, Subject};
pub(crate) use self::inquiry::{LANE as INQUIRY_LANE, hear, investigate, start};
pub use self::inquiry::{survey, timeout_report};
pub use self::report::{Awaited, CallOutcome, CallRecord, Operation, RankReport, Report};
pub(crate) use self::span::serve;
pub use self::span::{Activity, Entered, Span, current, on_behalf_of, watch};
pub(crate) use self::stages::Stages;
pub use self::tape::{Event, Kind, Tape, now};

/// Where the [stamp](Span::stamp) of a send lies in the first word of its label.
pub(crate) const STAMP_SHIFT: u32 = 16;

/// How many traces and profilers want every span.
static TIMELINES: AtomicU32 = AtomicU32::new(0);

/// Has `exit` call `handler`.
pub fn at_exit(handler: extern "C" fn()) {
    // SAFETY: the handler is a safe function, which aborts rather than unwinds.
    unsafe { libc::atexit(handler) };
}

/// Whether anybody may want a span. It is a few loads of lines that nobody writes.
#[inline(always)]
pub fn is_on() -> bool {
    has_timeline() || LevelFilter::current() >= LevelFilter::DEBUG || has_recorder()
}

#[inline(always)]
fn has_timeline() -> bool {
    TIMELINES.load(Ordering::Relaxed) != 0
}

/// `metrics` does not say whether a recorder is installed. Its stand-in is a static without fields,
/// whereas an installed recorder has fields, or else the address that a box gives to nothing.
#[inline(always)]
fn has_recorder() -> bool {
    metrics::with_recorder(|recorder| {
        size_of_val(recorder) != 0 || std::ptr::from_ref(recorder).addr() == align_of_val(recorder)
    })
}
