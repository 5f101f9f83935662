// A stand-in for AMD's runtime, to preload in front of the real one. It is compiled against HIP's own
// header, and has the same GPUs and rules as the stand-in for CUDA.

#include "cuda.cpp"

#define __HIP_PLATFORM_AMD__
#include <hip/hip_runtime_api.h>

static thread_local int current_device;

// HIP has a current device in place of a stack of contexts.
struct OnCurrentDevice {
    OnCurrentDevice() { cuCtxPushCurrent_v2(&driver.contexts[current_device]); }
    ~OnCurrentDevice() { this_thread.depth--; }
};

#define AS(...) { return OnCurrentDevice(), hipError_t(__VA_ARGS__); }
#define ADDRESS(pointer) reinterpret_cast<u64*>(pointer)
#define STREAM reinterpret_cast<Stream*>(stream)
#define EVENT reinterpret_cast<Event*>(event)

// The bundle must hold code for both default architectures, each with the kernel's descriptor.
static Result load_bundle(Module** module, const char* image) {
    IN_CONTEXT;
    std::string magic = "__CLANG_OFFLOAD_BUNDLE__";
    REQUIRE(std::memcmp(image, magic.data(), magic.size()) == 0, INVALID_IMAGE);
    const char* next = image + magic.size();
    auto word = [&] {
        u64 value;
        return std::memcpy(&value, next, 8), next += 8, value;
    };
    std::vector<std::string_view> objects;
    for (u64 entries = word(); entries != 0; entries--) {
        u64 offset = word(), bytes = word(), name_bytes = word();
        std::string_view name(next, name_bytes);
        if (name.find("gfx90a") != name.npos || name.find("gfx942") != name.npos) objects.push_back({image + offset, bytes});
        next += name_bytes;
    }
    REQUIRE(objects.size() == 2, Result(hipErrorNoBinaryForGpu));
    *module = new Module{context, [=](const kernels::Kernel& kernel) {
        std::string descriptor = std::string(kernel.name) + ".kd";
        return objects[0].find(descriptor) != descriptor.npos && objects[1].find(descriptor) != descriptor.npos;
    }};
    return SUCCESS;
}

// Errors keep CUDA's names, so that the tests are the same.
const char* hipGetErrorName(hipError_t error) {
    const char* name = "hipErrorUnknown";
    return cuGetErrorName(Result(error), &name), name;
}

hipError_t hipInit(unsigned flags) AS(initialise(flags, std::getenv("HIP_VISIBLE_DEVICES")))
hipError_t hipGetDeviceCount(int* count) AS(cuDeviceGetCount(count))
hipError_t hipDeviceGet(int* device, int ordinal) AS(cuDeviceGet(device, ordinal))
hipError_t hipDeviceGetName(char* name, int room, int device) AS(cuDeviceGetName(name, room, device))
hipError_t hipDeviceGetPCIBusId(char* id, int room, int device) AS(cuDeviceGetPCIBusId(id, room, device))
hipError_t hipDeviceTotalMem(size_t* bytes, int device) AS(cuDeviceTotalMem_v2(bytes, device))
hipError_t hipDeviceGetAttribute(int* value, hipDeviceAttribute_t attribute, int device)
    AS(attribute == hipDeviceAttributeMultiprocessorCount ? cuDeviceGetAttribute(value, MULTIPROCESSOR_COUNT, device) : INVALID_VALUE)
hipError_t hipGetDevice(int* device) AS((*device = current_device, SUCCESS))
hipError_t hipSetDevice(int device) AS(cuDeviceGet(&current_device, device))
hipError_t hipDeviceEnablePeerAccess(int peer, unsigned flags) AS(cuCtxEnablePeerAccess(&driver.contexts[peer], flags))

static_assert(int(hipStreamCaptureModeRelaxed) == RELAXED);
hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode* mode) AS(cuThreadExchangeStreamCaptureMode((CaptureMode*)mode))

hipError_t hipModuleLoadData(hipModule_t* module, const void* image) AS(load_bundle((Module**)module, (const char*)image))
hipError_t hipModuleGetFunction(hipFunction_t* function, hipModule_t module, const char* name)
    AS(cuModuleGetFunction((Function**)function, (Module*)module, name))
hipError_t hipModuleLaunchKernel(hipFunction_t function, u32 grid_x, u32 grid_y, u32 grid_z, u32 block_x, u32 block_y,
                                 u32 block_z, u32 shared_bytes, hipStream_t stream, void** parameters, void** extra)
    AS(cuLaunchKernel((Function*)function, grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes, STREAM, parameters, extra))

static_assert((hipHostMallocPortable | hipHostMallocMapped) == PORTABLE_AND_MAPPED);
hipError_t hipMalloc(void** address, size_t bytes) AS(cuMemAlloc_v2(ADDRESS(address), bytes))
hipError_t hipExtMallocWithFlags(void** address, size_t bytes, unsigned flags)
    AS(flags == hipDeviceMallocFinegrained ? cuMemAlloc_v2(ADDRESS(address), bytes) : INVALID_VALUE)
hipError_t hipFree(void* address) AS(cuMemFree_v2(u64(address)))
// A running kernel sees the host's stores only in coherent memory.
hipError_t hipHostMalloc(void** address, size_t bytes, unsigned flags) AS(cuMemHostAlloc(ADDRESS(address), bytes, flags ^ hipHostMallocCoherent))
hipError_t hipHostFree(void* address) AS(cuMemFreeHost(u64(address)))

static_assert(sizeof(hipIpcMemHandle_t) == sizeof(IpcHandle));
hipError_t hipIpcGetMemHandle(hipIpcMemHandle_t* handle, void* address) {
    IpcHandle made = {};
    Result result = (OnCurrentDevice(), cuIpcGetMemHandle(&made, u64(address)));
    return std::memcpy(handle, &made, sizeof made), hipError_t(result);
}
hipError_t hipIpcOpenMemHandle(void** address, hipIpcMemHandle_t handle, unsigned flags)
    AS(cuIpcOpenMemHandle_v2(ADDRESS(address), __builtin_bit_cast(IpcHandle, handle), flags == hipIpcMemLazyEnablePeerAccess))
hipError_t hipIpcCloseMemHandle(void* address) AS(cuIpcCloseMemHandle(u64(address)))

hipError_t hipMemcpyAsync(void* to, const void* from, size_t bytes, hipMemcpyKind kind, hipStream_t stream)
    AS(kind == hipMemcpyDefault ? cuMemcpyAsync(u64(to), u64(from), bytes, STREAM) : INVALID_VALUE)
hipError_t hipMemsetD8Async(hipDeviceptr_t to, u8 value, size_t bytes, hipStream_t stream) AS(cuMemsetD8Async(u64(to), value, bytes, STREAM))

static_assert(hipStreamNonBlocking == 1 && hipEventBlockingSync == 1 && hipStreamCaptureStatusNone == 0);
hipError_t hipDeviceGetStreamPriorityRange(int* least, int* greatest) AS(cuCtxGetStreamPriorityRange(least, greatest))
hipError_t hipStreamCreateWithPriority(hipStream_t* stream, unsigned flags, int priority)
    AS(cuStreamCreateWithPriority((Stream**)stream, flags, priority))
hipError_t hipStreamDestroy(hipStream_t stream) AS(cuStreamDestroy_v2(STREAM))
hipError_t hipStreamSynchronize(hipStream_t stream) AS(cuStreamSynchronize(STREAM))
hipError_t hipStreamIsCapturing(hipStream_t stream, hipStreamCaptureStatus* status) AS(cuStreamIsCapturing(STREAM, (int*)status))
hipError_t hipStreamWaitEvent(hipStream_t stream, hipEvent_t event, unsigned flags) AS(cuStreamWaitEvent(STREAM, EVENT, flags))

hipError_t hipEventCreateWithFlags(hipEvent_t* event, unsigned flags) AS(cuEventCreate((Event**)event, flags))
hipError_t hipEventDestroy(hipEvent_t event) AS(cuEventDestroy_v2(EVENT))
hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream) AS(cuEventRecord(EVENT, STREAM))
hipError_t hipEventQuery(hipEvent_t event) AS(cuEventQuery(EVENT))
hipError_t hipEventSynchronize(hipEvent_t event) AS(cuEventSynchronize(EVENT))

// Fanfold and the stand-in read these codes as CUDA's.
static_assert(int(hipErrorOutOfMemory) == OUT_OF_MEMORY && int(hipErrorNotReady) == NOT_READY);
static_assert(int(hipErrorPeerAccessAlreadyEnabled) == PEER_ACCESS_ALREADY_ENABLED && int(hipErrorNotSupported) == NOT_SUPPORTED);
