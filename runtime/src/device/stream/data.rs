//! The kinds of memory that calls on a stream accept.

use std::sync::Arc;

use cudarc::driver::{
    CudaSlice, CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut, DeviceSlice, SyncOnDrop,
};
use fanfold_actors::gpu::DeviceRegion;
use fanfold_core::{Element, Error, Result};
use fanfold_gpu::{Access, Event, Stream};

use crate::device::interop::memory;
use crate::{DeviceBuffer, DeviceRange, DeviceRangeMut};

/// Elements on a stream's GPU that its calls can read: cudarc's `CudaSlice` or a view of one, or a
/// [`DeviceBuffer`] or a range of one.
pub trait StreamData<T: Element> {
    /// Orders the stream after other work on the elements.
    #[doc(hidden)]
    fn place<'a>(&'a self, target: &'a Target) -> Result<Placed<'a>>;
}

/// [`StreamData`] that a call can also write.
pub trait StreamDataMut<T: Element>: StreamData<T> {
    /// Orders the stream after other work on the elements.
    #[doc(hidden)]
    fn place_mut<'a>(&'a mut self, target: &'a Target) -> Result<Placed<'a>>;
}

/// The caller's stream. Nobody else can name this, so nobody else can implement the traits.
pub struct Target {
    pub(super) stream: Stream,
    pub(super) cudarc: Option<Arc<CudaStream>>,
}

/// Elements in use on the stream. Dropping it makes their later uses wait for what has been enqueued.
pub struct Placed<'a> {
    pub(super) address: u64,
    pub(super) len: usize,
    _cudarc: Option<SyncOnDrop<'a>>,
    end: Option<(&'a Stream, Arc<Event>)>,
}

impl Drop for Placed<'_> {
    fn drop(&mut self) {
        // It fails only if the GPU has, and then so does every later use.
        self.end.as_ref().map(|(stream, event)| stream.record(event));
    }
}

impl Target {
    fn refuse(&self, problem: impl Into<String>) -> Error {
        Error::Gpu { ordinal: self.stream.device().ordinal(), problem: problem.into() }
    }

    fn expect_gpu(&self, ordinal: usize) -> Result<()> {
        if ordinal == self.stream.device().ordinal() {
            return Ok(());
        }
        Err(self
            .refuse(format!("a call on its stream was given memory of GPU {ordinal}: copy that here first")))
    }

    /// The stream, for a slice that was allocated on `home`.
    fn for_slice(&self, home: &CudaStream) -> Result<&CudaStream> {
        self.expect_gpu(home.context().ordinal())?;
        let stream = self.cudarc.as_deref().filter(|own| own.context().cu_ctx() == home.context().cu_ctx());
        stream.ok_or_else(|| {
            self.refuse("a cudarc slice needs `on_stream`, with a stream of the slice's context")
        })
    }

    fn slice<'a>(&self, len: usize, (address, guard): (u64, SyncOnDrop<'a>)) -> Result<Placed<'a>> {
        if let Some(Err(error)) = self.cudarc.as_ref().map(|stream| stream.context().check_err()) {
            let advice = "to capture a graph, call `disable_event_tracking` before allocating";
            return Err(
                self.refuse(format!("cudarc could not order the stream after a slice ({error}): {advice}"))
            );
        }
        Ok(Placed { address, len, _cudarc: Some(guard), end: None })
    }

    fn buffer(&self, len: usize, region: DeviceRegion, access: Access) -> Result<Placed<'_>> {
        self.expect_gpu(region.gpu().device().ordinal())?;
        let end = memory(&region).prepare(&self.stream, access)?.map(|event| (&self.stream, event));
        Ok(Placed { address: region.address(), len, _cudarc: None, end })
    }
}

macro_rules! readable {
    ($($slice:ty, $buffer:ty;)*) => {$(
        impl<T: Element> StreamData<T> for $slice {
            fn place<'a>(&'a self, target: &'a Target) -> Result<Placed<'a>> {
                target.slice(self.len(), self.device_ptr(target.for_slice(DeviceSlice::stream(self))?))
            }
        }

        impl<T: Element> StreamData<T> for $buffer {
            fn place<'a>(&'a self, target: &'a Target) -> Result<Placed<'a>> {
                target.buffer(self.len(), self.region()?, Access::Read)
            }
        }
    )*};
}

macro_rules! writable {
    ($($slice:ty, $buffer:ty;)*) => {$(
        impl<T: Element> StreamDataMut<T> for $slice {
            fn place_mut<'a>(&'a mut self, target: &'a Target) -> Result<Placed<'a>> {
                let stream = target.for_slice(DeviceSlice::stream(self))?;
                target.slice(Self::len(self), self.device_ptr_mut(stream))
            }
        }

        impl<T: Element> StreamDataMut<T> for $buffer {
            fn place_mut<'a>(&'a mut self, target: &'a Target) -> Result<Placed<'a>> {
                target.buffer(Self::len(self), self.region_mut()?, Access::Write)
            }
        }
    )*};
}

readable! {
    CudaSlice<T>, DeviceBuffer<T>;
    CudaView<'_, T>, DeviceRange<'_, T>;
    CudaViewMut<'_, T>, DeviceRangeMut<'_, T>;
}

writable! {
    CudaSlice<T>, DeviceBuffer<T>;
    CudaViewMut<'_, T>, DeviceRangeMut<'_, T>;
}
