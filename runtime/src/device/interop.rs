//! Lets the application's kernels and libraries use device buffers, in order with Fanfold's calls.

use std::ffi::c_void;

use cudarc::driver::sys::{CUdeviceptr, CUresult};
use cudarc::driver::{CudaEvent, CudaStream, DriverError, SyncOnDrop};
use fanfold_actors::gpu::DeviceRegion;
use fanfold_core::{Element, Error, Result};
use fanfold_gpu::{Access, Memory, Stream};

use super::{DeviceBuffer, DeviceRange, DeviceRangeMut};

pub(super) fn memory(region: &DeviceRegion) -> &Memory {
    region.memory().expect("a buffer's memory is this process's, and on a GPU")
}

/// cudarc's traits cannot fail. Like its own slices, this leaves an error for the stream's next call.
pub(crate) fn lend<'a>(
    region: Result<DeviceRegion>,
    stream: &'a CudaStream,
    access: Access,
) -> (CUdeviceptr, SyncOnDrop<'a>) {
    match region {
        Ok(region) => (region.address(), memory(&region).lend_to_stream(stream, access)),
        Err(error) => {
            tracing::warn!(%error, "a buffer could not move out of the way of a dropped call");
            let code = match error {
                Error::OutOfMemory { .. } => CUresult::CUDA_ERROR_OUT_OF_MEMORY,
                _ => CUresult::CUDA_ERROR_UNKNOWN,
            };
            stream.context().record_err::<()>(Err(DriverError(code)));
            (0, SyncOnDrop::Record(None))
        }
    }
}

/// # Safety
/// `stream` must be a live stream of the region's GPU, in its primary context.
pub(crate) unsafe fn with_address<R>(
    region: DeviceRegion,
    stream: *mut c_void,
    enqueue: impl FnOnce(u64) -> R,
) -> Result<R> {
    // SAFETY: the caller answers for it.
    let stream = unsafe { Stream::borrow(region.gpu().device(), stream) };
    let end = memory(&region).prepare(&stream, Access::Write)?;
    let returned = enqueue(region.address());
    end.map_or(Ok(()), |event| stream.record(&event)).map(|()| returned)
}

/// Implements cudarc's traits for reading, from expressions for a value's length, stream and region.
macro_rules! readable {
    ($($type:ty),* => |$this:ident| ($len:expr, $stream:expr, $region:expr)) => {$(const _: () = {
        use cudarc::driver::{CudaStream, DevicePtr, DeviceSlice, SyncOnDrop, sys::CUdeviceptr};

        impl<T: Element> DeviceSlice<T> for $type {
            fn len(&self) -> usize {
                let $this = self;
                $len
            }

            /// A stream of its GPU, on which Fanfold queues nothing.
            ///
            /// # Panics
            /// On an AMD GPU.
            fn stream(&self) -> &std::sync::Arc<CudaStream> {
                let $this = self;
                $stream
            }
        }

        impl<T: Element> DevicePtr<T> for $type {
            fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
                let $this = self;
                $crate::device::interop::lend($region, stream, fanfold_gpu::Access::Read)
            }
        }
    };)*};
}

/// Implements cudarc's trait for writing and `with_address`, from an expression for a value's region.
macro_rules! writable {
    ($($type:ty),* => |$this:ident| $region:expr) => {$(const _: () = {
        use std::ffi::c_void;

        use cudarc::driver::{CudaStream, DevicePtrMut, SyncOnDrop, sys::CUdeviceptr};
        use $crate::device::interop::{lend, with_address};

        impl<T: Element> DevicePtrMut<T> for $type {
            fn device_ptr_mut<'a>(&'a mut self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
                let $this = self;
                lend($region, stream, fanfold_gpu::Access::Write)
            }
        }

        impl<T: Element> $type {
            /// Gives `enqueue` the address of the first element, for work that it queues on `stream`: a
            /// `hipStream_t` or a `CUstream`. That work follows earlier uses of the buffer, and precedes
            /// later ones.
            ///
            /// # Safety
            /// `stream` must be a live stream of the buffer's GPU, in its primary context.
            pub unsafe fn with_address<R>(&mut self, stream: *mut c_void, enqueue: impl FnOnce(u64) -> R) -> Result<R> {
                let $this = self;
                let region = $region?;
                // SAFETY: the caller answers for the stream.
                unsafe { with_address(region, stream, enqueue) }
            }
        }
    };)*};
}

pub(crate) use {readable, writable};

macro_rules! ordered {
    ($($type:ty),*) => {$(
        impl<T: Element> $type {
            /// Makes later calls and copies on the whole buffer wait for what has been queued on `stream`.
            ///
            /// It is needed only for work that does not go through cudarc's pointer traits, such as a graph.
            pub fn after_stream(&self, stream: &CudaStream) -> Result<()> {
                Stream::with_cudarc(stream, |stream| memory(&self.region()?).after_stream(stream))
            }

            /// Like [`Self::after_stream`], for the work before `event` as it has been recorded by now.
            pub fn after_event(&self, event: &CudaEvent) -> Result<()> {
                memory(&self.region()?).after_event(event)
            }
        }
    )*};
}

readable!(DeviceBuffer<T>, DeviceRange<'_, T>, DeviceRangeMut<'_, T> => |buffer| (
    buffer.elements.len(),
    buffer.storage.gpu().device().cudarc_stream().expect("cudarc has no stream on an AMD GPU"),
    buffer.region()
));
writable!(DeviceBuffer<T>, DeviceRangeMut<'_, T> => |buffer| buffer.region_mut());
ordered!(DeviceBuffer<T>, DeviceRange<'_, T>, DeviceRangeMut<'_, T>);
