//! The calls that CUDA and HIP have in common, side by side.

use std::ffi::{c_char, c_void};

use cudarc::driver::sys as cuda;
#[cfg(feature = "hip")]
use hip_sys::hiprt as hip;

use super::Status;

/// A context, module, kernel, stream or event.
pub(crate) type Handle = usize;

/// What another process opens an allocation by.
pub(crate) type IpcHandle = [u8; 64];

/// Each argument is cast to the type in the vendor's binding, which so checks their number and kinds.
macro_rules! calls {
    ($($name:ident($($parameter:ident: $type:ty),*) = $cuda:ident($($a:expr),*) | $hip:ident($($b:expr),*);)*) => {
        /// Each method is one call of the driver, and is as unsafe as the vendor's manual says.
        pub(crate) trait Calls {
            $(#[allow(clippy::too_many_arguments)] unsafe fn $name(&self, $($parameter: $type),*) -> Status;)*
        }

        pub(super) const CUDA_SYMBOLS: &[&str] = &[$(stringify!($cuda)),*];

        #[allow(unused_unsafe)]
        impl Calls for super::cuda::Cuda {
            $(unsafe fn $name(&self, $($parameter: $type),*) -> Status {
                // SAFETY: the caller keeps the driver's rules.
                Status(unsafe { cuda::$cuda($($a as _),*) } as i32)
            })*
        }

        #[cfg(feature = "hip")]
        impl Calls for super::hip::Hip {
            $(unsafe fn $name(&self, $($parameter: $type),*) -> Status {
                // SAFETY: as above.
                unsafe { super::hip::call!($hip($($b),*)) }
            })*
        }
    };
}

/// Neither driver's null stream waits for such a stream.
const NON_BLOCKING: u32 = 1;
/// Without the first flag a wait would spin. The second makes recording and querying cheaper.
const SLEEPS_UNTIMED: u32 = 1 | 2;
/// Every GPU can address such host memory.
const PORTABLE_AND_MAPPED: u32 = 1 | 2;
const NO_EXTRAS: *mut *mut c_void = std::ptr::null_mut();

calls! {
    init() = cuInit(0) | hipInit(0);
    device_count(count: *mut i32) = cuDeviceGetCount(count) | hipGetDeviceCount(count);
    device(device: *mut i32, ordinal: i32) = cuDeviceGet(device, ordinal) | hipDeviceGet(device, ordinal);
    name(text: *mut c_char, room: i32, device: i32)
        = cuDeviceGetName(text, room, device) | hipDeviceGetName(text, room, device);
    pci_bus_id(text: *mut c_char, room: i32, device: i32)
        = cuDeviceGetPCIBusId(text, room, device) | hipDeviceGetPCIBusId(text, room, device);
    total_bytes(bytes: *mut usize, device: i32)
        = cuDeviceTotalMem_v2(bytes, device) | hipDeviceTotalMem(bytes, device);
    multiprocessors(count: *mut i32, device: i32)
        = cuDeviceGetAttribute(count, cuda::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device)
        | hipDeviceGetAttribute(count, hip::hipDeviceAttribute_t::hipDeviceAttributeMultiprocessorCount, device);
    enable_peer(context: Handle) = cuCtxEnablePeerAccess(context, 0) | hipDeviceEnablePeerAccess(context, 0);
    swap_capture_mode(mode: *mut u32)
        = cuThreadExchangeStreamCaptureMode(mode) | hipThreadExchangeStreamCaptureMode(mode);

    load_module(module: *mut Handle, image: *const u8)
        = cuModuleLoadData(module, image) | hipModuleLoadData(module, image);
    find_kernel(kernel: *mut Handle, module: Handle, name: *const c_char)
        = cuModuleGetFunction(kernel, module, name) | hipModuleGetFunction(kernel, module, name);
    launch(kernel: Handle, blocks: u32, threads: u32, stream: Handle, parameters: *mut *mut c_void)
        = cuLaunchKernel(kernel, blocks, 1, 1, threads, 1, 1, 0, stream, parameters, NO_EXTRAS)
        | hipModuleLaunchKernel(kernel, blocks, 1, 1, threads, 1, 1, 0, stream, parameters, NO_EXTRAS);

    allocate(address: *mut u64, len: usize) = cuMemAlloc_v2(address, len) | hipMalloc(address, len);
    // AMD's ordinary memory shows another GPU's stores only between kernels.
    allocate_coherent(address: *mut u64, len: usize)
        = cuMemAlloc_v2(address, len) | hipExtMallocWithFlags(address, len, hip::hipDeviceMallocFinegrained);
    free(address: u64) = cuMemFree_v2(address) | hipFree(address);
    allocate_pinned(address: *mut u64, len: usize)
        = cuMemHostAlloc(address, len, PORTABLE_AND_MAPPED)
        | hipHostMalloc(address, len, PORTABLE_AND_MAPPED | hip::hipHostMallocCoherent);
    free_pinned(address: u64) = cuMemFreeHost(address) | hipHostFree(address);
    export(handle: *mut IpcHandle, address: u64)
        = cuIpcGetMemHandle(handle, address) | hipIpcGetMemHandle(handle, address);
    close_import(address: u64) = cuIpcCloseMemHandle(address) | hipIpcCloseMemHandle(address);

    copy(to: u64, from: u64, len: usize, stream: Handle)
        = cuMemcpyAsync(to, from, len, stream)
        | hipMemcpyAsync(to, from, len, hip::hipMemcpyKind::hipMemcpyDefault, stream);
    fill(to: u64, byte: u8, len: usize, stream: Handle)
        = cuMemsetD8Async(to, byte, len, stream) | hipMemsetD8Async(to, byte, len, stream);

    priorities(least: *mut i32, greatest: *mut i32)
        = cuCtxGetStreamPriorityRange(least, greatest) | hipDeviceGetStreamPriorityRange(least, greatest);
    create_stream(stream: *mut Handle, priority: i32)
        = cuStreamCreateWithPriority(stream, NON_BLOCKING, priority)
        | hipStreamCreateWithPriority(stream, NON_BLOCKING, priority);
    destroy_stream(stream: Handle) = cuStreamDestroy_v2(stream) | hipStreamDestroy(stream);
    synchronize(stream: Handle) = cuStreamSynchronize(stream) | hipStreamSynchronize(stream);
    capture_status(stream: Handle, status: *mut u32)
        = cuStreamIsCapturing(stream, status) | hipStreamIsCapturing(stream, status);
    follow(stream: Handle, event: Handle) = cuStreamWaitEvent(stream, event, 0) | hipStreamWaitEvent(stream, event, 0);

    create_event(event: *mut Handle)
        = cuEventCreate(event, SLEEPS_UNTIMED) | hipEventCreateWithFlags(event, SLEEPS_UNTIMED);
    destroy_event(event: Handle) = cuEventDestroy_v2(event) | hipEventDestroy(event);
    record(event: Handle, stream: Handle) = cuEventRecord(event, stream) | hipEventRecord(event, stream);
    query(event: Handle) = cuEventQuery(event) | hipEventQuery(event);
    wait(event: Handle) = cuEventSynchronize(event) | hipEventSynchronize(event);
}
