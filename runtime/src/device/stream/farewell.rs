//! Finds out when a rank's kernels have ended, once its last handle has gone.

use std::sync::Arc;
use std::time::{Duration, Instant};

use cudarc::driver::CudaStream;
use fanfold_actors::gpu::DeviceRegion;
use fanfold_core::Result;
use fanfold_gpu::{Event, Stream};

/// Nothing announces the end of a capture, which takes milliseconds.
const ASK_EVERY: Duration = Duration::from_millis(10);

/// What the last handle leaves behind.
pub(super) enum Farewell {
    /// The calls that were enqueued end at this event.
    Marked(Event, Remains),
    /// The stream was being captured, so it has to be marked later.
    Capturing { stream: Arc<CudaStream>, has_graphs: bool },
    /// The stream could not be marked, and may not be used any more.
    Unmarked,
}

/// What must stay for ever, for kernels that may still run.
#[derive(PartialEq)]
pub(super) enum Remains {
    Nothing,
    /// They tell the kernels of a graph to touch nothing else.
    Counters,
    Everything,
}

impl Farewell {
    /// Blocks until the enqueued calls have ended. It gives up on a capture that outlasts `patience`.
    pub fn wait(self, counters: Option<&DeviceRegion>, patience: Duration) -> Result<Remains> {
        match self {
            Self::Marked(end, remains) => end.wait().map(|()| remains),
            Self::Capturing { stream, has_graphs } => Stream::with_cudarc(&stream, |stream| {
                if !drain(stream, patience)? {
                    return Ok(Remains::Everything);
                }
                let Some(counters) = counters.filter(|_| has_graphs) else { return Ok(Remains::Nothing) };
                // On the application's stream this could land in its next capture. From outside, it may
                // come too late for a replay that has begun, so the stream is drained again.
                counters.part(0..1)?.write(&[1])?;
                Ok(if drain(stream, patience)? { Remains::Counters } else { Remains::Everything })
            }),
            Self::Unmarked => Ok(Remains::Everything),
        }
    }
}

/// Waits until `stream` is out of capture and has passed its work. Returns false if it stays in capture.
fn drain(stream: &Stream, patience: Duration) -> Result<bool> {
    let (start, mut has_failed) = (Instant::now(), false);
    while start.elapsed() <= patience {
        // The application may begin another capture at any moment. An event that falls into it adds
        // nothing to the graph, but waiting for that event before the capture has ended would ruin it.
        if !stream.is_capturing()?
            && let end = stream.mark()?
            && !stream.is_capturing()?
        {
            // A whole capture may have passed between the two looks. Its event fails, but the next does not.
            let outcome = end.wait();
            if outcome.is_ok() || std::mem::replace(&mut has_failed, true) {
                return outcome.map(|()| true);
            }
        }
        std::thread::sleep(ASK_EVERY);
    }
    Ok(false)
}
