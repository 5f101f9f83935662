// The state of the stand-in driver, and the checks that start its calls.

#pragma once
#include <atomic>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <thread>
#include <vector>

using u8 = unsigned char;
using u32 = unsigned;
using u64 = unsigned long long;

// HIP numbers these alike.
#define RESULTS(X) \
    X(INVALID_VALUE, 1) X(OUT_OF_MEMORY, 2) X(NOT_INITIALIZED, 3) X(NO_DEVICE, 100) X(INVALID_DEVICE, 101) \
    X(INVALID_IMAGE, 200) X(INVALID_CONTEXT, 201) X(ALREADY_MAPPED, 208) X(PEER_ACCESS_UNSUPPORTED, 217) \
    X(INVALID_HANDLE, 400) X(ILLEGAL_STATE, 401) X(NOT_FOUND, 500) X(NOT_READY, 600) X(ILLEGAL_ADDRESS, 700) \
    X(LAUNCH_OUT_OF_RESOURCES, 701) X(PEER_ACCESS_ALREADY_ENABLED, 704) \
    X(MISALIGNED_ADDRESS, 716) X(NOT_SUPPORTED, 801) \
    X(STREAM_CAPTURE_UNSUPPORTED, 900) X(STREAM_CAPTURE_INVALIDATED, 901) X(STREAM_CAPTURE_ISOLATION, 905) \
    X(CAPTURED_EVENT, 907) X(STREAM_CAPTURE_WRONG_THREAD, 908)
#define ENUMERATE(name, code) name = code,
enum Result { SUCCESS, RESULTS(ENUMERATE) };

// Enough for each test to have its own. GPUs 2n and 2n + 1 are peers.
constexpr int GPUS = 512;
// Few, so that small tests already outgrow the grid. Each holds one thread block.
constexpr int MULTIPROCESSORS = 24;
constexpr u64 TOTAL_BYTES = 1 << 30;

struct Stream;

struct Context {
    std::set<const Context*> peers;
    std::vector<Stream*> streams;
    Stream* null_stream = nullptr;
    std::atomic<Result> fault = SUCCESS;
    std::atomic<int> resident_blocks = 0;
    // Set and read by tests.
    bool paused = false, fault_next = false, refuse_next = false, whole_blocks = false;
    u64 allocations = 0, used_bytes = 0, queries = 0, launches = 0, copies = 0;
};

// ORDERED memory is from the stream-ordered pool, which neither peer access nor IPC covers.
enum Origin { DEVICE, ORDERED, IMPORTED, PINNED };

struct Allocation {
    Context* context;
    Origin origin;
    u64 bytes;
    std::shared_ptr<void> mapping;
    int file = -1;
    u64 inode = 0;
    // Whose an imported one is, and its descriptor there.
    u64 owner = 0, owners_file = 0;
};

struct Span {
    u64 address, bytes, alignment = 1;
    // It is not touched if this word is set.
    const u64* unless = nullptr;
};

enum WorkKind { LAUNCH, COPY, OTHER };

struct Work {
    WorkKind kind;
    std::vector<Span> spans;
    std::function<void()> run;
};

enum CaptureMode { GLOBAL, THREAD_LOCAL, RELAXED };

struct Graph {
    CaptureMode mode;
    std::thread::id thread;
    std::vector<Work> nodes;
    bool is_invalid = false;
};

struct Stream {
    Context* context;
    std::deque<Work> queue;
    u64 queued = 0, finished = 0;
    bool destroyed = false;
    std::shared_ptr<Graph> capture;
    std::condition_variable changed;
};

// Never destroyed, nor are its streams: their threads may outlive `main`.
static struct Driver {
    std::mutex mutex;
    bool initialised = false;
    Context contexts[GPUS];
    std::map<u64, Allocation> allocations;
    std::set<Graph*> captures;
}& driver = *new Driver;

// Plain data, since a thread's destructors may still call the driver.
static thread_local struct {
    Context* stack[16];
    int depth;
    CaptureMode mode;
    Stream* streams[GPUS];
} this_thread;

using Lock = std::unique_lock<std::mutex>;

#define REQUIRE(condition, result) \
    if (!(condition)) return result
#define TRY(call) \
    if (Result failure = (call)) return failure
#define LOCKED Lock lock(driver.mutex)
#define INITIALISED LOCKED; REQUIRE(driver.initialised, NOT_INITIALIZED)
#define IN_CONTEXT \
    INITIALISED; \
    REQUIRE(this_thread.depth > 0, INVALID_CONTEXT); \
    Context* context = this_thread.stack[this_thread.depth - 1]; \
    TRY(context->fault)
#define OWNED(handle) REQUIRE(handle && handle->context == context, INVALID_HANDLE)

static int ordinal_of(const Context* context) { return context - driver.contexts; }

// A call that allocates or waits ruins the captures that this thread's mode minds.
static Result unsafe_for_captures() {
    Result result = SUCCESS;
    for (Graph* graph : driver.captures) {
        bool is_own = graph->thread == std::this_thread::get_id() && graph->mode != RELAXED;
        if (this_thread.mode != RELAXED && (is_own || (this_thread.mode == GLOBAL && graph->mode == GLOBAL))) {
            graph->is_invalid = true, result = STREAM_CAPTURE_UNSUPPORTED;
        }
    }
    return result;
}

static Allocation* allocation_around(u64 address, u64 bytes) {
    auto after = driver.allocations.upper_bound(address);
    if (after == driver.allocations.begin()) return nullptr;
    auto& [start, allocation] = *--after;
    return address + bytes <= start + allocation.bytes ? &allocation : nullptr;
}

static Result wait_for(Lock& lock, Stream* stream, u64 position) {
    stream->changed.wait(lock, [=] { return stream->finished >= position; });
    return stream->context->fault;
}

static Result wait_for_all(Lock& lock, Context* context) {
    std::vector<std::pair<Stream*, u64>> ends;
    for (Stream* stream : context->streams) ends.push_back({stream, stream->queued});
    for (auto [stream, position] : ends) wait_for(lock, stream, position);
    return context->fault;
}
