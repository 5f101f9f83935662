//! A stream of copies and kernels, and the events that tell how far it has got.

use cudarc::driver::result::stream::StreamKind;
use cudarc::driver::sys::{self, CUevent_flags, CUresult};
use cudarc::driver::{DriverError, result};
use fanfold_core::Result;

use super::{Device, Memory};
use crate::kernel::{BLOCK_THREADS, Reduction};

/// A queue of work on one GPU, independent of every other stream, the default one included.
///
/// Copies block until they, and everything queued before them, have finished.
pub struct Stream {
    device: &'static Device,
    raw: sys::CUstream,
}

// SAFETY: the driver's handles may be used from any thread, and from several at once.
unsafe impl Send for Stream {}
// SAFETY: as above.
unsafe impl Sync for Stream {}

impl Stream {
    /// A new stream on `device`.
    pub fn new(device: &'static Device) -> Result<Self> {
        let raw = device.attempt("create a stream", || result::stream::create(StreamKind::NonBlocking))?;
        Ok(Self { device, raw })
    }

    /// The GPU that it runs on.
    pub fn device(&self) -> &'static Device {
        self.device
    }

    /// Clears all of `memory`.
    pub fn zero(&self, memory: &Memory) -> Result<()> {
        let len = memory.len_bytes();
        // SAFETY: the bytes are the allocation's, which is borrowed until the stream is idle.
        self.complete("clear memory", len, || unsafe {
            result::memset_d8_async(memory.address(), 0, len, self.raw)
        })
    }

    /// Copies `from` to the bytes of `to` at `offset`.
    pub fn write(&self, to: &Memory, offset: usize, from: &[u8]) -> Result<()> {
        let to = to.address_of(offset, from.len())?;
        // SAFETY: the bytes are inside the allocation. Both sides are borrowed until the stream is idle.
        self.complete("copy from the host", from.len(), || unsafe {
            result::memcpy_htod_async(to, from, self.raw)
        })
    }

    /// Copies the bytes of `from` at `offset` to `to`.
    pub fn read(&self, from: &Memory, offset: usize, to: &mut [u8]) -> Result<()> {
        let from = from.address_of(offset, to.len())?;
        // SAFETY: as in `write`.
        self.complete("copy to the host", to.len(), || unsafe {
            result::memcpy_dtoh_async(to, from, self.raw)
        })
    }

    /// Copies `from` to a new allocation on this stream's GPU.
    pub fn duplicate(&self, from: &Memory) -> Result<Memory> {
        let len = from.len_bytes();
        let to = Memory::new(self.device, len)?;
        // SAFETY: both allocations are `len` long, and live until the stream is idle.
        let copy = || unsafe { result::memcpy_dtod_async(to.address(), from.address(), len, self.raw) };
        self.complete("copy memory", len, copy).map(|()| to)
    }

    /// The driver's "synchronous" copies and fills may return early, so this waits on the stream.
    fn complete(
        &self,
        action: &str,
        bytes: usize,
        queue: impl FnOnce() -> Result<(), DriverError>,
    ) -> Result<()> {
        if bytes == 0 {
            return Ok(());
        }
        // SAFETY: the stream is alive.
        self.device
            .attempt(action, || queue().and_then(|()| unsafe { result::stream::synchronize(self.raw) }))
    }

    /// Queues `reduction`. After an error nothing has been queued.
    ///
    /// # Safety
    ///
    /// Its blocks must be aligned to their element, lie in memory that this GPU can
    /// [reach](Device::reach), and stay allocated until the kernel has ended.
    pub unsafe fn launch(&self, reduction: &Reduction) -> Result<()> {
        let kernel = self.device.kernels[reduction.dtype as usize];
        let grid = (reduction.grid(self.device.multiprocessors), 1, 1);
        let mut parameters = [std::ptr::from_ref(reduction.arguments()).cast_mut().cast()];
        // SAFETY: the parameter has the kernel's layout, and the driver copies it before returning.
        // The caller answers for the addresses in it.
        self.device.attempt("launch a kernel", || unsafe {
            result::launch_kernel(kernel, grid, (BLOCK_THREADS, 1, 1), 0, self.raw, &mut parameters)
        })
    }

    /// Makes `event` stand for everything queued so far.
    pub fn record(&self, event: &mut Event) -> Result<()> {
        // SAFETY: both are alive. The driver refuses an event of another GPU.
        self.device.attempt("record an event", || unsafe { result::event::record(event.raw, self.raw) })
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: it is not used again. The driver lets queued work finish.
        let _ = self.device.enter(|| unsafe { result::stream::destroy(self.raw) });
    }
}

/// A point in a [`Stream`].
pub struct Event {
    device: &'static Device,
    raw: sys::CUevent,
}

// SAFETY: the driver's handles may be used from any thread, and from several at once.
unsafe impl Send for Event {}
// SAFETY: as above.
unsafe impl Sync for Event {}

impl Event {
    /// An event for the streams of `device`.
    pub fn new(device: &'static Device) -> Result<Self> {
        // Without the first flag `wait` would spin. The second makes recording and querying cheaper.
        let flags =
            CUevent_flags::CU_EVENT_BLOCKING_SYNC as u32 | CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        let mut raw = std::ptr::null_mut();
        // SAFETY: the pointer is valid.
        device.attempt("create an event", || unsafe { sys::cuEventCreate(&mut raw, flags) }.result())?;
        Ok(Self { device, raw })
    }

    /// Whether the stream has passed it. This never waits.
    pub fn has_passed(&self) -> Result<bool> {
        // SAFETY: the event is alive.
        self.device.attempt("finish a kernel", || match unsafe { result::event::query(self.raw) } {
            Err(DriverError(CUresult::CUDA_ERROR_NOT_READY)) => Ok(false),
            outcome => outcome.map(|()| true),
        })
    }

    /// Sleeps until the stream has passed it, or the GPU has failed.
    pub fn wait(&self) -> Result<()> {
        // SAFETY: the event is alive.
        self.device.attempt("finish a kernel", || unsafe { result::event::synchronize(self.raw) })
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: it is not used again. It need not have been passed.
        let _ = self.device.enter(|| unsafe { result::event::destroy(self.raw) });
    }
}
