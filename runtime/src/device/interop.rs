//! Lets the application's kernels and libraries use device buffers, in order with Fanfold's calls.

use std::ffi::c_void;
use std::sync::Arc;

use cudarc::driver::sys::{CUdeviceptr, CUresult};
use cudarc::driver::{CudaEvent, CudaStream, DevicePtr, DevicePtrMut, DeviceSlice, DriverError, SyncOnDrop};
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

macro_rules! readable {
    ($($name:ident $(<$life:lifetime>)?),*) => {$(
        impl<T: Element> DeviceSlice<T> for $name<$($life,)? T> {
            fn len(&self) -> usize {
                self.elements.len()
            }

            /// A stream of its GPU, on which Fanfold queues nothing.
            ///
            /// # Panics
            /// On an AMD GPU.
            fn stream(&self) -> &Arc<CudaStream> {
                self.storage.gpu().device().cudarc_stream().expect("cudarc has no stream on an AMD GPU")
            }
        }

        impl<T: Element> DevicePtr<T> for $name<$($life,)? T> {
            fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
                lend(self.region(), stream, Access::Read)
            }
        }

        impl<T: Element> $name<$($life,)? T> {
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

macro_rules! writable {
    ($($name:ident $(<$life:lifetime>)?),*) => {$(
        impl<T: Element> DevicePtrMut<T> for $name<$($life,)? T> {
            fn device_ptr_mut<'a>(&'a mut self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
                lend(self.region_mut(), stream, Access::Write)
            }
        }

        impl<T: Element> $name<$($life,)? T> {
            /// Gives `enqueue` the address of the first element, for work that it queues on `stream`: a
            /// `hipStream_t` or a `CUstream`. That work follows earlier uses of the buffer, and precedes
            /// later ones.
            ///
            /// # Safety
            /// `stream` must be a live stream of the buffer's GPU, in its primary context.
            pub unsafe fn with_address<R>(&mut self, stream: *mut c_void, enqueue: impl FnOnce(u64) -> R) -> Result<R> {
                // SAFETY: the caller answers for the stream.
                unsafe { with_address(self.region_mut()?, stream, enqueue) }
            }
        }
    )*};
}

readable!(DeviceBuffer, DeviceRange<'_>, DeviceRangeMut<'_>);
writable!(DeviceBuffer, DeviceRangeMut<'_>);
