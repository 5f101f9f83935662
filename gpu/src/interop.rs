//! Orders cudarc's work on a [`Memory`] with Fanfold's.
//!
//! cudarc's pointer traits return a guard that records an event once the caller has queued its work,
//! but only if the stream's context tracks events, which candle turns off. So the guard is given the
//! same stream as seen through a context of Fanfold's own, which always does.

use std::collections::BTreeMap;
use std::sync::Arc;

use cudarc::driver::sys::CUevent_flags;
use cudarc::driver::{CudaContext, CudaEvent, CudaStream, DriverError, SyncOnDrop};
use fanfold_core::{Error, Result};
use parking_lot::Mutex;

use crate::driver::{Handle, Status};
use crate::{Access, Device, Event, Memory, Priority, Stream};

/// A device's cudarc objects. They are never freed, so a guard can borrow them for as long as it likes.
pub(crate) struct Cudarc {
    /// In the context that guards use. One stored error, or turning its tracking off, would stop them all,
    /// so the application never sees it.
    stream: Arc<CudaStream>,
    /// In another context, for the application.
    public: Arc<CudaStream>,
    /// The application's streams, by handle.
    streams: Mutex<BTreeMap<Handle, &'static CudaStream>>,
    spare_events: Mutex<Vec<&'static CudaEvent>>,
}

fn status(error: DriverError) -> Status {
    Status(error.0 as i32)
}

/// A stream in a new cudarc context that tracks events.
fn tracking_stream(ordinal: usize) -> Result<Arc<CudaStream>, Status> {
    let context = CudaContext::new(ordinal).map_err(status)?;
    // SAFETY: it has no memory yet. While tracking, its first stream would wait for the whole GPU.
    unsafe {
        context.disable_event_tracking();
        let stream = context.new_stream().map_err(status)?;
        context.enable_event_tracking();
        Ok(stream)
    }
}

impl Cudarc {
    /// cudarc replaces the thread's current context, so call this with the device's entered.
    pub fn new(ordinal: usize) -> Result<Self, Status> {
        let (stream, public) = (tracking_stream(ordinal)?, tracking_stream(ordinal)?);
        Ok(Self { stream, public, streams: Mutex::default(), spare_events: Mutex::default() })
    }

    pub fn take_back(&self, event: &'static CudaEvent) {
        self.spare_events.lock().push(event);
    }

    pub fn event(&self, device: &'static Device) -> Result<Event> {
        let spare = self.spare_events.lock().pop();
        let event = match spare {
            Some(event) => event,
            None => device.attempt("create an event", |_| {
                let event = self.stream.context().new_event(Some(CUevent_flags::CU_EVENT_BLOCKING_SYNC));
                Ok(&*Box::leak(Box::new(event.map_err(status)?)))
            })?,
        };
        Ok(Event { device, raw: event.cu_event() as Handle, cudarc: Some(event) })
    }

    fn tracked(&self, stream: &CudaStream) -> &'static CudaStream {
        self.streams.lock().entry(stream.cu_stream() as Handle).or_insert_with(|| {
            // SAFETY: it is used only by guards that borrow a live stream with this handle.
            Box::leak(Box::new(unsafe { self.stream.context().wrap_borrowed_stream(stream.cu_stream()) }))
        })
    }
}

impl Device {
    /// A cudarc stream of this GPU, unless it is AMD's.
    pub fn cudarc_stream(&self) -> Option<&Arc<CudaStream>> {
        self.cudarc.as_ref().map(|cudarc| &cudarc.public)
    }

    /// The GPU that `stream` runs on.
    pub fn of_stream(stream: &CudaStream) -> Result<&'static Self> {
        let (context, device) = (stream.context(), Self::open(stream.context().ordinal())?);
        match device.cudarc_stream() {
            Some(own) if own.context().cu_ctx() == context.cu_ctx() => Ok(device),
            _ => {
                let problem = "the stream is not in the primary context: make it with `CudaContext::new`";
                Err(Error::Gpu { ordinal: context.ordinal(), problem: problem.into() })
            }
        }
    }
}

impl Stream {
    /// Runs `work` on the application's cudarc stream.
    pub fn with_cudarc<T>(stream: &CudaStream, work: impl FnOnce(&Self) -> Result<T>) -> Result<T> {
        // SAFETY: it is in that GPU's primary context, and borrowed until `work` returns.
        work(&unsafe { Self::borrow(Device::of_stream(stream)?, stream.cu_stream().cast()) })
    }
}

impl Memory {
    /// Orders `stream` after other streams' work on this memory. What is queued on it until the guard is
    /// dropped then comes before any later use of the memory.
    pub fn lend_to_stream<'a>(&self, stream: &'a CudaStream, access: Access) -> SyncOnDrop<'a> {
        self.track(stream, access).unwrap_or_else(|_| {
            // Waiting on the host keeps the same order, and reports a failed GPU through cudarc.
            self.unfinished(access).iter().for_each(|event| _ = event.wait());
            SyncOnDrop::sync_stream(stream)
        })
    }

    fn track(&self, stream: &CudaStream, access: Access) -> Result<SyncOnDrop<'static>> {
        Stream::with_cudarc(stream, |borrowed| {
            let (event, cudarc) = (self.prepare(borrowed, access)?, borrowed.device().cudarc.as_ref());
            let tracked = |event| Some((event, cudarc?.tracked(stream)));
            Ok(SyncOnDrop::Record(event.and_then(|event| event.cudarc).and_then(tracked)))
        })
    }

    /// Makes every later use of this memory wait for `event` as it stands now.
    pub fn after_event(&self, event: &CudaEvent) -> Result<()> {
        // The caller may record its event again, so its place is carried over to one of Fanfold's.
        let carrier = Stream::new(self.device(), Priority::Normal)?;
        carrier.follow_raw(event.cu_event() as Handle)?;
        self.after_stream(&carrier)
    }
}
