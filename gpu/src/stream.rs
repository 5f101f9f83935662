//! A stream of copies and kernels, and the events that tell how far it has got.

use std::ffi::c_void;

use cudarc::driver::CudaEvent;
use fanfold_core::Result;

use crate::Device;
use crate::driver::{Handle, Status, returned};
use crate::kernel::Launch;

/// The same in both drivers.
const PER_THREAD: Handle = 2;

/// Whose thread blocks start first when the GPU has room.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Priority {
    /// The application's usual one.
    Normal,
    /// The highest.
    Urgent,
}

/// A queue of work on one GPU.
pub struct Stream {
    device: &'static Device,
    raw: Handle,
    is_owned: bool,
}

impl Stream {
    /// A new stream on `device`, independent of every other, the default one included.
    pub fn new(device: &'static Device, priority: Priority) -> Result<Self> {
        // SAFETY: the pointers are valid.
        let raw = device.attempt("create a stream", |driver| unsafe {
            let priority = match priority {
                Priority::Normal => 0,
                Priority::Urgent => returned(|greatest| driver.priorities(&mut 0, greatest))?,
            };
            returned(|stream| driver.create_stream(stream, priority))
        })?;
        Ok(Self { device, raw, is_owned: true })
    }

    /// The application's stream.
    ///
    /// # Safety
    /// It must be a stream of `device`'s primary context, and outlive every use of the result.
    pub unsafe fn borrow(device: &'static Device, raw: *mut c_void) -> Self {
        Self { device, raw: raw as Handle, is_owned: false }
    }

    /// The GPU that it runs on.
    pub fn device(&self) -> &'static Device {
        self.device
    }

    /// What the driver knows it by.
    pub fn handle(&self) -> usize {
        self.raw
    }

    /// Whether its handle stands for a different stream on each thread.
    pub fn is_per_thread(&self) -> bool {
        self.raw == PER_THREAD
    }

    /// Queues a copy of `len` bytes, on either side of which may be the host or any GPU.
    ///
    /// # Safety
    /// Both ranges must stay allocated until it has ended, and the host must leave them alone.
    pub unsafe fn copy(&self, to: u64, from: u64, len: usize) -> Result<()> {
        // SAFETY: the stream is alive, and the caller answers for the memory.
        self.device.attempt("copy memory", |driver| unsafe { driver.copy(to, from, len, self.raw) }.result())
    }

    /// Queues the filling of `len` bytes of device memory with `byte`.
    ///
    /// # Safety
    /// As for [`Self::copy`].
    pub unsafe fn fill(&self, to: u64, byte: u8, len: usize) -> Result<()> {
        // SAFETY: as in `copy`.
        self.device.attempt("fill memory", |driver| unsafe { driver.fill(to, byte, len, self.raw) }.result())
    }

    /// Queues a kernel. After an error nothing has been queued.
    ///
    /// # Safety
    /// The memory that it names must be aligned to its elements, be in [reach](Device::reach) of this
    /// GPU, and stay allocated until the kernel has ended.
    pub unsafe fn launch<L: Launch>(&self, launch: &L) -> Result<()> {
        let (kernel, blocks) = (launch.kernel(), launch.blocks(self.device.multiprocessors));
        let mut parameters = [std::ptr::from_ref(launch.parameter()).cast_mut().cast()];
        // SAFETY: the parameter has the kernel's layout, and the driver copies it before returning.
        // The caller answers for the addresses in it.
        self.device.attempt("launch a kernel", |driver| unsafe {
            let function = self.device.kernels[kernel.index()];
            driver.launch(function, blocks, kernel.threads(), self.raw, parameters.as_mut_ptr()).result()
        })
    }

    /// Blocks until everything queued has ended.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is alive.
        self.device.attempt("finish its work", |driver| unsafe { driver.synchronize(self.raw) }.result())
    }

    /// Whether what is queued goes into a graph instead of running.
    pub fn is_capturing(&self) -> Result<bool> {
        // SAFETY: the stream is alive and the pointer valid.
        self.device.attempt("examine a stream", |driver| unsafe {
            returned(|status| driver.capture_status(self.raw, status)).map(|status| status != 0)
        })
    }

    /// Makes `event` stand for everything queued so far.
    pub fn record(&self, event: &Event) -> Result<()> {
        // SAFETY: both are alive. The driver refuses an event of another GPU.
        self.device
            .attempt("record an event", |driver| unsafe { driver.record(event.raw, self.raw) }.result())
    }

    /// A new event that stands for everything queued so far.
    pub fn mark(&self) -> Result<Event> {
        let event = Event::new(self.device)?;
        self.record(&event).map(|()| event)
    }

    /// Holds back what is queued from now on until `event`, of any GPU, has passed.
    pub fn follow(&self, event: &Event) -> Result<()> {
        self.follow_raw(event.raw)
    }

    pub(crate) fn follow_raw(&self, event: Handle) -> Result<()> {
        // SAFETY: both are alive.
        self.device.attempt("wait for an event", |driver| unsafe { driver.follow(self.raw, event) }.result())
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if self.is_owned {
            // SAFETY: it is not used again. The driver lets queued work finish.
            let _ = self.device.enter(|driver| unsafe { driver.destroy_stream(self.raw) }.result());
        }
    }
}

/// A point in a [`Stream`].
pub struct Event {
    pub(crate) device: &'static Device,
    pub(crate) raw: Handle,
    /// Its owner, if that is cudarc.
    pub(crate) cudarc: Option<&'static CudaEvent>,
}

impl Event {
    /// An event for the streams of `device`.
    pub fn new(device: &'static Device) -> Result<Self> {
        // SAFETY: the pointer is valid.
        let raw =
            device.attempt("create an event", |driver| returned(|at| unsafe { driver.create_event(at) }))?;
        Ok(Self { device, raw, cudarc: None })
    }

    /// Whether the stream has passed it. This never waits.
    pub fn has_passed(&self) -> Result<bool> {
        // SAFETY: the event is alive.
        self.device.attempt("finish its work", |driver| match unsafe { driver.query(self.raw) } {
            Status::NOT_READY => Ok(false),
            status => status.result().map(|()| true),
        })
    }

    /// Sleeps until the stream has passed it, or the GPU has failed.
    pub fn wait(&self) -> Result<()> {
        // SAFETY: the event is alive.
        self.device.attempt("finish its work", |driver| unsafe { driver.wait(self.raw) }.result())
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        match self.cudarc.zip(self.device.cudarc.as_ref()) {
            Some((event, cudarc)) => cudarc.take_back(event),
            // SAFETY: it is not used again. It need not have been passed.
            None => _ = self.device.enter(|driver| unsafe { driver.destroy_event(self.raw) }.result()),
        }
    }
}
