//! NVIDIA's tools: CUPTI's kernels and copies go on the tapes, and calls go to Nsight.

use std::sync::atomic::Ordering;
use std::sync::{Once, OnceLock};

use fanfold_gpu::cupti::{Cupti, Hooks, Work, nvtx};

use super::tape::{Event, Kind, Tape, now};
use super::{TIMELINES, current};

static CUPTI: OnceLock<Option<Cupti>> = OnceLock::new();

/// Turns the spans on if the process runs under a profiler.
pub(super) fn attach_profiler() {
    static ATTACHED: Once = Once::new();
    ATTACHED.call_once(|| _ = TIMELINES.fetch_add(nvtx::attach().into(), Ordering::Relaxed));
}

/// Records the process's kernels and copies from now on, unless CUPTI is missing or taken.
pub fn start() {
    CUPTI.get_or_init(|| {
        let unusable = |why: &String| tracing::info!(why, "the trace will show no GPU kernels or copies");
        Cupti::start(Hooks { now, current, record, dropped }).inspect_err(unusable).ok()
    });
}

/// Whether kernels and copies are being recorded.
pub fn is_recording() -> bool {
    matches!(CUPTI.get(), Some(Some(_)))
}

/// Puts the work that has finished on the tapes. Only the `last` time may cut a buffer short.
pub fn flush(last: bool) {
    CUPTI.get().into_iter().flatten().for_each(|cupti| cupti.flush(last));
}

fn record(Work { name, device, stream, start, end, bytes, launcher }: Work) {
    let kind = Kind::Gpu { device: device as u16, stream };
    let event = Event { start, end, cause: launcher, bytes, ..Event::new(kind, name) };
    if let Some(tape) = Tape::nearest_to(launcher) {
        tape.push(event);
    }
}

fn dropped(records: u64) {
    Tape::nearest_to(0).inspect(|tape| tape.count_dropped(records));
}
