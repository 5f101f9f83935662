//! Lets the application's kernels use the guards of a window on a GPU, as they use a device buffer.

use std::ffi::c_void;
use std::sync::Arc;

use cudarc::driver::sys::CUdeviceptr;
use cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut, DeviceSlice, SyncOnDrop};
use fanfold_core::{Element, Result};
use fanfold_gpu::Access;

use super::{WindowRead, WindowWrite};
use crate::DeviceBuffer;
use crate::device::interop::{lend, with_address};

macro_rules! readable {
    ($($name:ident),*) => {$(
        impl<T: Element> DeviceSlice<T> for $name<'_, DeviceBuffer<T>> {
            fn len(&self) -> usize {
                self.len()
            }

            fn stream(&self) -> &Arc<CudaStream> {
                self.1.buffer.stream()
            }
        }

        impl<T: Element> DevicePtr<T> for $name<'_, DeviceBuffer<T>> {
            fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
                lend(self.0.region(), stream, Access::Read)
            }
        }
    )*};
}

readable!(WindowRead, WindowWrite);

impl<T: Element> DevicePtrMut<T> for WindowWrite<'_, DeviceBuffer<T>> {
    fn device_ptr_mut<'a>(&'a mut self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        lend(self.0.region(), stream, Access::Write)
    }
}

impl<T: Element> WindowWrite<'_, DeviceBuffer<T>> {
    /// As [`DeviceBuffer::with_address`].
    ///
    /// # Safety
    /// `stream` must be a live stream of the window's GPU, in its primary context.
    pub unsafe fn with_address<R>(
        &mut self,
        stream: *mut c_void,
        enqueue: impl FnOnce(u64) -> R,
    ) -> Result<R> {
        // SAFETY: the caller's conditions.
        unsafe { with_address(self.0.region()?, stream, enqueue) }
    }
}
