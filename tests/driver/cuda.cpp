// A stand-in for libcuda, for tests. It runs the real kernel source on the CPU, and is at least as
// strict as the driver's documentation:
// - calls need cuInit, and the right context current;
// - copies and kernels happen later, and fault outside live, reachable allocations;
// - a fault is sticky, for its context alone;
// - new memory starts with rubbish, and freeing waits for the GPU;
// - allocating or waiting ruins a capture, as its mode says.

#include <sys/resource.h>

#include "kernels.h"
#include "memory.h"

#define ON_DEVICE \
    INITIALISED; \
    REQUIRE(0 <= device && device < GPUS, INVALID_DEVICE)

extern "C" {

Result cuGetErrorName(Result result, const char** name) {
#define NAME(known, code) if (result == known) return *name = "CUDA_ERROR_" #known, SUCCESS;
    RESULTS(NAME)
    return INVALID_VALUE;
}

Result cuGetErrorString(Result, const char** text) { return *text = "the stand-in driver failed", SUCCESS; }

Result cuDriverGetVersion(int* version) {
    const char* chosen = std::getenv("STAND_IN_CUDA_VERSION");
    return *version = chosen ? std::atoi(chosen) : 13000, SUCCESS;
}

static Result initialise(unsigned flags, const char* visible) {
    LOCKED;
    REQUIRE(flags == 0, INVALID_VALUE);
    REQUIRE(!visible || std::strcmp(visible, "-1") != 0, NO_DEVICE);
    // Each allocation holds a descriptor.
    rlimit files;
    getrlimit(RLIMIT_NOFILE, &files), files.rlim_cur = files.rlim_max, setrlimit(RLIMIT_NOFILE, &files);
    return driver.initialised = true, SUCCESS;
}

Result cuInit(unsigned flags) { return initialise(flags, std::getenv("CUDA_VISIBLE_DEVICES")); }

Result cuDeviceGetCount(int* count) {
    INITIALISED;
    return *count = GPUS, SUCCESS;
}

Result cuDeviceGet(int* handle, int device) {
    ON_DEVICE;
    return *handle = device, SUCCESS;
}

Result cuDeviceGetName(char* name, int room, int device) {
    ON_DEVICE;
    return std::snprintf(name, room, "Stand-in %d", device), SUCCESS;
}

Result cuDeviceGetPCIBusId(char* id, int room, int device) {
    ON_DEVICE;
    return std::snprintf(id, room, "FFFF:%02X:00.0", device), SUCCESS;
}

Result cuDeviceTotalMem_v2(size_t* bytes, int device) {
    ON_DEVICE;
    return *bytes = TOTAL_BYTES, SUCCESS;
}

enum Attribute { MULTIPROCESSOR_COUNT = 16, MEMORY_POOLS_SUPPORTED = 115 };

Result cuDeviceGetAttribute(int* value, Attribute attribute, int device) {
    ON_DEVICE;
    REQUIRE(attribute == MULTIPROCESSOR_COUNT || attribute == MEMORY_POOLS_SUPPORTED, INVALID_VALUE);
    return *value = attribute == MULTIPROCESSOR_COUNT ? MULTIPROCESSORS : 1, SUCCESS;
}

Result cuDevicePrimaryCtxRetain(Context** context, int device) {
    ON_DEVICE;
    return *context = &driver.contexts[device], SUCCESS;
}

Result cuDevicePrimaryCtxRelease_v2(int) { return SUCCESS; }

Result cuCtxPushCurrent_v2(Context* context) {
    REQUIRE(context && this_thread.depth < int(std::size(this_thread.stack)), INVALID_CONTEXT);
    return this_thread.stack[this_thread.depth++] = context, SUCCESS;
}

Result cuCtxPopCurrent_v2(Context** context) {
    REQUIRE(this_thread.depth > 0, INVALID_CONTEXT);
    return *context = this_thread.stack[--this_thread.depth], SUCCESS;
}

Result cuCtxGetCurrent(Context** context) {
    return *context = this_thread.depth > 0 ? this_thread.stack[this_thread.depth - 1] : nullptr, SUCCESS;
}

Result cuCtxSetCurrent(Context* context) {
    if (this_thread.depth > 0) this_thread.depth--;
    return context ? cuCtxPushCurrent_v2(context) : SUCCESS;
}

Result cuCtxEnablePeerAccess(Context* peer, unsigned flags) {
    IN_CONTEXT;
    REQUIRE(flags == 0, INVALID_VALUE);
    REQUIRE(peer != context, INVALID_CONTEXT);
    REQUIRE(ordinal_of(peer) / 2 == ordinal_of(context) / 2, PEER_ACCESS_UNSUPPORTED);
    return context->peers.insert(peer).second ? SUCCESS : PEER_ACCESS_ALREADY_ENABLED;
}

// The tests' controls, which tests/src/driver.rs explains.
#define CONTROL(name, ...) \
    u64 stand_in_##name(size_t ordinal) { \
        LOCKED; \
        Context& gpu = driver.contexts[ordinal]; \
        for (Stream* stream : gpu.streams) stream->changed.notify_all(); \
        return __VA_ARGS__; \
    }
CONTROL(pause, gpu.paused = true)
CONTROL(resume, gpu.paused = false)
CONTROL(fault_next, gpu.fault_next = true)
CONTROL(refuse_next, gpu.refuse_next = true)
CONTROL(use_whole_blocks, gpu.whole_blocks = true)
CONTROL(allocations, gpu.allocations)
CONTROL(queries, gpu.queries)
CONTROL(launches, gpu.launches)
CONTROL(copies, gpu.copies)
CONTROL(resident_blocks, gpu.resident_blocks)
CONTROL(contexts_on_this_thread, this_thread.depth)
}
