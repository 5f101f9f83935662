// A stand-in for libcuda, for tests. It runs the real kernel source on the CPU, on a thread per
// stream, and is at least as strict as the driver's documentation:
// - calls need cuInit, and the right context current;
// - copies and kernels happen later, and fault outside live, reachable allocations;
// - a fault is sticky, for its context alone;
// - new memory holds rubbish, and freeing waits for nothing.

#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "../../gpu/kernels/host.cpp"

#define STATUSES(X) \
    X(INVALID_VALUE, 1) X(OUT_OF_MEMORY, 2) X(NOT_INITIALIZED, 3) X(NO_DEVICE, 100) X(INVALID_DEVICE, 101) \
    X(INVALID_CONTEXT, 201) X(PEER_ACCESS_UNSUPPORTED, 217) X(INVALID_PTX, 218) X(INVALID_HANDLE, 400) \
    X(NOT_FOUND, 500) X(NOT_READY, 600) X(ILLEGAL_ADDRESS, 700) X(LAUNCH_OUT_OF_RESOURCES, 701) \
    X(PEER_ACCESS_ALREADY_ENABLED, 704) X(MISALIGNED_ADDRESS, 716)
#define ENUMERATE(name, code) name = code,
enum Status { SUCCESS, STATUSES(ENUMERATE) };

// Enough for each test to have its own. GPUs 2n and 2n + 1 are peers.
constexpr int GPUS = 32;
constexpr u64 LARGEST_ALLOCATION = 1 << 30;

struct Context {
    std::set<const Context*> peers;
    Status fault = SUCCESS;
    // Set and read by tests.
    bool paused = false, fault_next = false, refuse_next = false;
    u64 allocations = 0, queries = 0;
};

struct Allocation {
    Context* context;
    u64 bytes;
    std::shared_ptr<void> memory;
};

struct Span {
    u64 address, bytes, alignment;
};

struct Work {
    bool is_kernel;
    std::vector<Span> spans;
    std::function<void()> run;
};

struct Stream {
    Context* context;
    std::deque<Work> queue;
    u64 queued = 0, finished = 0;
    bool destroyed = false;
    std::condition_variable changed;
};

struct Event {
    Context* context;
    bool sleeps;
    Stream* stream = nullptr;
    u64 position = 0;
};

struct Module {
    Context* context;
    std::string ptx;
};

struct Function {
    Context* context;
    const Kernel* kernel;
};

// Never destroyed, nor are its streams: their threads may outlive `main`.
static struct Driver {
    std::mutex mutex;
    bool initialised = false;
    Context contexts[GPUS];
    std::map<u64, Allocation> allocations;
    std::vector<Stream*> streams;
}& driver = *new Driver;

static thread_local std::vector<Context*> current;

#define REQUIRE(condition, status) \
    if (!(condition)) return status
#define LOCKED std::unique_lock<std::mutex> lock(driver.mutex)
#define INITIALISED LOCKED; REQUIRE(driver.initialised, NOT_INITIALIZED)
#define IN_CONTEXT \
    INITIALISED; \
    REQUIRE(!current.empty(), INVALID_CONTEXT); \
    Context* context = current.back(); \
    REQUIRE(context->fault == SUCCESS, context->fault)
#define OWNED(handle) REQUIRE(handle && handle->context == context, INVALID_HANDLE)

// Adds the allocation around `span` to `held`, if `context` may use it.
static Status check(const Context* context, Span span, std::vector<std::shared_ptr<void>>& held) {
    auto after = driver.allocations.upper_bound(span.address);
    REQUIRE(after != driver.allocations.begin(), ILLEGAL_ADDRESS);
    auto& [start, allocation] = *--after;
    REQUIRE(span.address + span.bytes <= start + allocation.bytes, ILLEGAL_ADDRESS);
    REQUIRE(allocation.context == context || context->peers.count(allocation.context), ILLEGAL_ADDRESS);
    REQUIRE(span.address % span.alignment == 0, MISALIGNED_ADDRESS);
    held.push_back(allocation.memory);
    return SUCCESS;
}

static void serve(Stream* stream) {
    LOCKED;
    Context* context = stream->context;
    while (!stream->destroyed || !stream->queue.empty()) {
        if (stream->queue.empty() || (context->paused && stream->queue.front().is_kernel)) {
            stream->changed.wait(lock);
            continue;
        }
        Work work = std::move(stream->queue.front());
        stream->queue.pop_front();
        if (work.is_kernel && context->fault_next) context->fault = ILLEGAL_ADDRESS;
        std::vector<std::shared_ptr<void>> held;
        for (Span span : work.spans) {
            if (context->fault == SUCCESS) context->fault = check(context, span, held);
        }
        if (context->fault == SUCCESS) {
            lock.unlock();
            work.run();
            lock.lock();
        }
        stream->finished++;
        stream->changed.notify_all();
    }
}

static Status enqueue(Stream* stream, Work work) {
    IN_CONTEXT;
    OWNED(stream);
    REQUIRE(!stream->destroyed, INVALID_HANDLE);
    if (work.is_kernel && context->refuse_next) {
        context->refuse_next = false;
        return LAUNCH_OUT_OF_RESOURCES;
    }
    stream->queue.push_back(std::move(work));
    stream->queued++;
    stream->changed.notify_all();
    return SUCCESS;
}

static Status copy(Stream* stream, void* to, const void* from, u64 bytes, std::vector<Span> spans) {
    return enqueue(stream, {false, spans, [=] { std::memcpy(to, from, bytes); }});
}

static Status wait_for(std::unique_lock<std::mutex>& lock, Stream* stream, u64 position) {
    stream->changed.wait(lock, [=] { return stream->finished >= position; });
    return stream->context->fault;
}

extern "C" {

Status cuGetErrorName(Status status, const char** name) {
#define NAME(known, code) if (status == known) return *name = "CUDA_ERROR_" #known, SUCCESS;
    STATUSES(NAME)
    return INVALID_VALUE;
}

Status cuGetErrorString(Status, const char** text) { return *text = "the stand-in driver failed", SUCCESS; }

Status cuDriverGetVersion(int* version) {
    const char* chosen = std::getenv("STAND_IN_CUDA_VERSION");
    return *version = chosen ? std::atoi(chosen) : 13000, SUCCESS;
}

Status cuInit(unsigned flags) {
    LOCKED;
    REQUIRE(flags == 0, INVALID_VALUE);
    const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
    REQUIRE(!visible || std::strcmp(visible, "-1") != 0, NO_DEVICE);
    return driver.initialised = true, SUCCESS;
}

Status cuDeviceGetCount(int* count) {
    INITIALISED;
    return *count = GPUS, SUCCESS;
}

Status cuDeviceGet(int* device, int ordinal) {
    INITIALISED;
    REQUIRE(0 <= ordinal && ordinal < GPUS, INVALID_DEVICE);
    return *device = ordinal, SUCCESS;
}

Status cuDeviceGetName(char* name, int room, int device) {
    return std::snprintf(name, room, "Stand-in %d", device), SUCCESS;
}

// Few multiprocessors, so that small tests already outgrow the grid.
Status cuDeviceGetAttribute(int* value, int attribute, int) {
    constexpr int MULTIPROCESSOR_COUNT = 16;
    REQUIRE(attribute == MULTIPROCESSOR_COUNT, INVALID_VALUE);
    return *value = 1, SUCCESS;
}

Status cuDevicePrimaryCtxRetain(Context** context, int device) {
    INITIALISED;
    return *context = &driver.contexts[device], SUCCESS;
}

Status cuDevicePrimaryCtxRelease_v2(int) { return SUCCESS; }

Status cuCtxPushCurrent_v2(Context* context) {
    REQUIRE(context, INVALID_CONTEXT);
    return current.push_back(context), SUCCESS;
}

Status cuCtxPopCurrent_v2(Context** context) {
    REQUIRE(!current.empty(), INVALID_CONTEXT);
    return *context = current.back(), current.pop_back(), SUCCESS;
}

Status cuCtxEnablePeerAccess(Context* peer, unsigned flags) {
    IN_CONTEXT;
    REQUIRE(flags == 0, INVALID_VALUE);
    REQUIRE(peer != context, INVALID_CONTEXT);
    REQUIRE((peer - driver.contexts) / 2 == (context - driver.contexts) / 2, PEER_ACCESS_UNSUPPORTED);
    return context->peers.insert(peer).second ? SUCCESS : PEER_ACCESS_ALREADY_ENABLED;
}

Status cuModuleLoadData(Module** module, const char* ptx) {
    IN_CONTEXT;
    REQUIRE(std::strstr(ptx, ".version "), INVALID_PTX);
    return *module = new Module{context, ptx}, SUCCESS;
}

// The PTX must declare the kernel, with a parameter of the size that the source has now.
Status cuModuleGetFunction(Function** function, Module* module, const char* name) {
    IN_CONTEXT;
    OWNED(module);
    std::string parameter = std::string(name) + "_param_0[" + std::to_string(sizeof(Arguments)) + "]";
    REQUIRE(find_kernel(name) && module->ptx.find(parameter) != std::string::npos, NOT_FOUND);
    return *function = new Function{context, find_kernel(name)}, SUCCESS;
}

Status cuMemAlloc_v2(u64* address, size_t bytes) {
    IN_CONTEXT;
    REQUIRE(bytes != 0, INVALID_VALUE);
    void* memory;
    REQUIRE(bytes <= LARGEST_ALLOCATION && posix_memalign(&memory, 256, bytes) == 0, OUT_OF_MEMORY);
    *address = u64(std::memset(memory, 0xa5, bytes));
    driver.allocations[*address] = {context, bytes, {memory, std::free}};
    return context->allocations++, SUCCESS;
}

Status cuMemFree_v2(u64 address) {
    IN_CONTEXT;
    auto found = driver.allocations.find(address);
    REQUIRE(found != driver.allocations.end() && found->second.context == context, INVALID_VALUE);
    driver.allocations.erase(found);
    return context->allocations--, SUCCESS;
}

Status cuMemsetD8Async(u64 to, u8 value, size_t bytes, Stream* stream) {
    return enqueue(stream, {false, {{to, bytes, 1}}, [=] { std::memset((void*)to, value, bytes); }});
}

Status cuMemcpyHtoDAsync_v2(u64 to, const void* from, size_t bytes, Stream* stream) {
    return copy(stream, (void*)to, from, bytes, {{to, bytes, 1}});
}

Status cuMemcpyDtoHAsync_v2(void* to, u64 from, size_t bytes, Stream* stream) {
    return copy(stream, to, (void*)from, bytes, {{from, bytes, 1}});
}

Status cuMemcpyDtoDAsync_v2(u64 to, u64 from, size_t bytes, Stream* stream) {
    return copy(stream, (void*)to, (void*)from, bytes, {{to, bytes, 1}, {from, bytes, 1}});
}

Status cuLaunchKernel(Function* function, u32 grid_x, u32 grid_y, u32 grid_z, u32 block_x, u32 block_y,
                      u32 block_z, u32 shared_bytes, Stream* stream, void** parameters, void** extra) {
    REQUIRE(function && stream && function->context == stream->context, INVALID_HANDLE);
    REQUIRE(0 < grid_x && grid_x < 1u << 31 && 0 < block_x && block_x <= 1024, INVALID_VALUE);
    REQUIRE(grid_y * grid_z * block_y * block_z == 1 && shared_bytes == 0 && !extra, INVALID_VALUE);
    const Kernel* kernel = function->kernel;
    Arguments arguments = *(Arguments*)parameters[0];
    u64 size = kernel->element_bytes, threads = u64(grid_x) * block_x;
    std::vector<Span> spans;
    for (u32 rank = 0; rank < arguments.world; rank++) {
        for (u64 block : {u64(arguments.inputs[rank]), u64(arguments.outputs[rank])}) {
            spans.push_back({block, arguments.count * size, size});
            if (arguments.vectors) spans.push_back({block + arguments.head * size, arguments.vectors * 16, 16});
        }
    }
    return enqueue(stream, {true, spans, [=] { run_kernel(kernel, &arguments, threads, threads); }});
}

Status cuStreamCreate(Stream** stream, unsigned) {
    IN_CONTEXT;
    driver.streams.push_back(*stream = new Stream);
    (*stream)->context = context;
    return std::thread(serve, *stream).detach(), SUCCESS;
}

Status cuStreamSynchronize(Stream* stream) {
    IN_CONTEXT;
    OWNED(stream);
    return wait_for(lock, stream, stream->queued);
}

Status cuStreamDestroy_v2(Stream* stream) {
    IN_CONTEXT;
    OWNED(stream);
    return stream->destroyed = true, stream->changed.notify_all(), SUCCESS;
}

Status cuEventCreate(Event** event, unsigned flags) {
    IN_CONTEXT;
    constexpr unsigned BLOCKING_SYNC = 1;
    return *event = new Event{context, (flags & BLOCKING_SYNC) != 0}, SUCCESS;
}

Status cuEventRecord(Event* event, Stream* stream) {
    IN_CONTEXT;
    OWNED(event);
    OWNED(stream);
    return event->stream = stream, event->position = stream->queued, SUCCESS;
}

Status cuEventQuery(Event* event) {
    IN_CONTEXT;
    OWNED(event);
    context->queries++;
    return !event->stream || event->stream->finished >= event->position ? SUCCESS : NOT_READY;
}

// The driver would spin on an event made without BLOCKING_SYNC, so that is refused.
Status cuEventSynchronize(Event* event) {
    IN_CONTEXT;
    OWNED(event);
    REQUIRE(event->sleeps, INVALID_VALUE);
    return event->stream ? wait_for(lock, event->stream, event->position) : SUCCESS;
}

Status cuEventDestroy_v2(Event* event) {
    IN_CONTEXT;
    OWNED(event);
    return delete event, SUCCESS;
}

// The tests' controls, which tests/src/driver.rs explains.
#define CONTROL(name, ...) \
    u64 stand_in_##name(size_t ordinal) { \
        LOCKED; \
        [[maybe_unused]] Context& gpu = driver.contexts[ordinal]; \
        for (Stream* stream : driver.streams) stream->changed.notify_all(); \
        return __VA_ARGS__; \
    }
CONTROL(pause, gpu.paused = true)
CONTROL(resume, gpu.paused = false)
CONTROL(fault_next, gpu.fault_next = true)
CONTROL(refuse_next, gpu.refuse_next = true)
CONTROL(allocations, gpu.allocations)
CONTROL(queries, gpu.queries)
CONTROL(contexts_on_this_thread, current.size())
}
