// A stand-in for CUPTI and for a profiler's NVTX library.
//
// It writes records at the offsets in `cupti_abi.h`, and keeps CUPTI's rules: one subscriber, callbacks
// only where enabled, wall-clock times, and records dropped when it is refused a buffer.

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <ctime>
#include <mutex>
#include <set>
#include <vector>

#include "../trace/cupti_abi.h"

namespace {

using namespace cupti_abi;

using Callback = void (*)(void*, uint32_t, uint32_t, const void*);
using Request = void (*)(uint8_t**, size_t*, size_t*);
using Complete = void (*)(void*, uint32_t, uint8_t*, size_t, size_t);

struct Buffer {
    uint8_t* bytes;
    size_t size, valid;
};

struct State {
    std::recursive_mutex mutex;
    Callback callback = nullptr;
    Request request = nullptr;
    Complete complete = nullptr;
    std::set<uint32_t> ids, kinds;
    std::vector<Buffer> buffers;
    uint32_t correlation = 65530;
    size_t dropped = 0;
};

// It is used while the process exits, so it is never destroyed.
State& state = *new State;

template <typename T>
void put(uint8_t* record, size_t offset, T value) {
    memcpy(record + offset, &value, sizeof value);
}

uint8_t* new_record(uint32_t kind) {
    if (!state.kinds.count(kind)) return nullptr;
    if (state.buffers.empty() || state.buffers.back().valid + RECORD_BYTES > state.buffers.back().size) {
        Buffer buffer{};
        size_t most_records;
        state.request(&buffer.bytes, &buffer.size, &most_records);
        if (!buffer.bytes) return state.dropped++, nullptr;
        if (reinterpret_cast<uintptr_t>(buffer.bytes) % 8) abort();
        state.buffers.push_back(buffer);
    }
    Buffer& buffer = state.buffers.back();
    uint8_t* record = buffer.bytes + buffer.valid;
    buffer.valid += RECORD_BYTES;
    memset(record, 0xee, RECORD_BYTES);
    put(record, 0, kind);
    return record;
}

uint64_t start_range(const char* name) {
    static uint64_t ranges = 0;
    std::lock_guard lock(state.mutex);
    printf("range %lu starts: %s\n", ++ranges, name);
    return ranges;
}

void end_range(uint64_t id) { printf("range %lu ends\n", id); }

}  // namespace

extern "C" {

uint32_t cuptiSubscribe(void** subscriber, Callback callback, void*) {
    if (state.callback || getenv("STAND_IN_CUPTI_IS_TAKEN")) return MULTIPLE_SUBSCRIBERS;
    state.callback = callback;
    *subscriber = &state;
    return SUCCESS;
}

uint32_t cuptiUnsubscribe(void*) { return state.callback = nullptr, SUCCESS; }

uint32_t cuptiGetCallbackName(uint32_t domain, uint32_t id, const char** name) {
    *name = id == LAUNCH_ID ? "cuLaunchKernel" : id == COPY_ID ? "cuMemcpyHtoDAsync_v2" : "cuEventQuery";
    return domain == DRIVER_API && id < 877 ? SUCCESS : INVALID_PARAMETER;
}

uint32_t cuptiEnableCallback(uint32_t enable, void* subscriber, uint32_t domain, uint32_t id) {
    if (!enable || subscriber != &state || domain != DRIVER_API || id == QUERY_ID) abort();
    return state.ids.insert(id), SUCCESS;
}

uint32_t cuptiActivityRegisterCallbacks(Request request, Complete complete) {
    return state.request = request, state.complete = complete, SUCCESS;
}

uint32_t cuptiActivityEnable(uint32_t kind) {
    if (kind == KERNEL || !state.callback) abort();
    return state.kinds.insert(kind), SUCCESS;
}

uint32_t cuptiActivityGetNextRecord(uint8_t* buffer, size_t valid, uint8_t** record) {
    *record = *record ? *record + RECORD_BYTES : buffer;
    return *record < buffer + valid ? SUCCESS : MAX_LIMIT_REACHED;
}

uint32_t cuptiActivityGetNumDroppedRecords(void*, uint32_t, size_t* dropped) {
    return *dropped = state.dropped, state.dropped = 0, SUCCESS;
}

uint32_t cuptiActivityFlushAll(uint32_t) {
    std::lock_guard lock(state.mutex);
    for (Buffer& buffer : state.buffers) state.complete(nullptr, 0, buffer.bytes, buffer.size, buffer.valid);
    return state.buffers.clear(), SUCCESS;
}

uint32_t cuptiGetTimestamp(uint64_t* nanos) {
    timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return *nanos = now.tv_sec * 1'000'000'000ull + now.tv_nsec, SUCCESS;
}

uint32_t cuptiGetResultString(uint32_t, const char** text) { return *text = "CUPTI_ERROR_UNKNOWN", SUCCESS; }

// A driver calls this on the thread that queues work, and gives the result to `stand_in_ran`.
uint64_t stand_in_queued() {
    std::lock_guard lock(state.mutex);
    alignas(8) uint8_t data[CALLBACK_BYTES] = {};
    put(data, CALLBACK_CORRELATION, ++state.correlation);
    for (uint32_t site : {API_ENTER, API_EXIT}) {
        put(data, 0, site);
        if (state.ids.count(LAUNCH_ID) && state.ids.count(COPY_ID)) state.callback(nullptr, DRIVER_API, LAUNCH_ID, data);
    }
    return state.correlation;
}

// Work without a kernel is a copy: between GPUs on an odd stream, and otherwise to a GPU.
void stand_in_ran(uint64_t token, const char* kernel, int gpu, uint32_t stream, uint64_t start, uint64_t end, uint64_t bytes) {
    std::lock_guard lock(state.mutex);
    Kind kind = kernel ? CONCURRENT_KERNEL : stream % 2 ? MEMCPY2 : MEMCPY;
    uint8_t* record = new_record(kind);
    if (!record) return;
    const Fields& fields = kernel ? OF_KERNEL : kind == MEMCPY2 ? OF_MEMCPY2 : OF_MEMCPY;
    put(record, fields.start, start);
    put(record, fields.end, end);
    put(record, fields.device, gpu);
    put(record, fields.stream, stream);
    put<uint32_t>(record, fields.correlation, token);
    if (kernel) return put(record, KERNEL_NAME, kernel);
    put<uint8_t>(record, COPY_DIRECTION, kind == MEMCPY2 ? BETWEEN_GPUS : TO_GPU);
    put(record, COPY_BYTES, bytes);
}

int InitializeInjectionNvtx2(const void* (*export_table)(uint32_t)) {
    struct Callbacks {
        size_t size;
        int (*function_table)(uint32_t module, void**** table, unsigned* size);
    };
    auto callbacks = static_cast<const Callbacks*>(export_table(CALLBACKS_TABLE));
    void*** table;
    unsigned size;
    if (callbacks->size != sizeof(Callbacks) || !callbacks->function_table(CORE_MODULE, &table, &size)) return 0;
    if (size <= RANGE_END) return 0;
    *table[RANGE_START_A] = reinterpret_cast<void*>(start_range);
    *table[RANGE_END] = reinterpret_cast<void*>(end_range);
    // Another module's slots are not those of the ranges.
    if (!callbacks->function_table(CORE2_MODULE, &table, &size)) return 0;
    for (unsigned id = 1; id < size; id++)
        if (table[id]) *table[id] = reinterpret_cast<void*>(abort);
    return 1;
}
}
