// Streams, events and graphs. A stream is a thread.

#pragma once
#include <dlfcn.h>

#include "model.h"

struct Event {
    Context* context;
    bool sleeps;
    Stream* stream = nullptr;
    u64 position = 0;
    std::shared_ptr<Graph> captured;
};

// Adds the allocation around `span` to `held`, if the work may use it.
static Result check(const Context* context, WorkKind kind, Span span, std::vector<std::shared_ptr<void>>& held) {
    if (span.bytes == 0 || (span.unless && *span.unless)) return SUCCESS;
    Allocation* allocation = allocation_around(span.address, span.bytes);
    REQUIRE(allocation, ILLEGAL_ADDRESS);
    bool is_peers = allocation->origin == DEVICE && context->peers.count(allocation->context);
    REQUIRE(kind == COPY || allocation->origin == PINNED || allocation->context == context || is_peers, ILLEGAL_ADDRESS);
    REQUIRE(span.address % span.alignment == 0, MISALIGNED_ADDRESS);
    return held.push_back(allocation->mapping), SUCCESS;
}

static void serve(Stream* stream) {
    LOCKED;
    Context* context = stream->context;
    while (!stream->destroyed || !stream->queue.empty()) {
        if (stream->queue.empty() || (context->paused && stream->queue.front().kind == LAUNCH)) {
            stream->changed.wait(lock);
            continue;
        }
        Work work = std::move(stream->queue.front());
        stream->queue.pop_front();
        if (work.kind != OTHER && context->fault_next) context->fault = ILLEGAL_ADDRESS;
        std::vector<std::shared_ptr<void>> held;
        for (Span span : work.spans) {
            if (context->fault == SUCCESS) context->fault = check(context, work.kind, span, held);
        }
        if (context->fault == SUCCESS) {
            lock.unlock();
            work.run();
            lock.lock();
        }
        // Memory that was freed while the work ran.
        for (Span span : work.spans) {
            if (context->fault == SUCCESS) context->fault = check(context, work.kind, span, held);
        }
        stream->finished++;
        stream->changed.notify_all();
    }
}

static Stream* start_stream(Context* context) {
    Stream* stream = new Stream{context};
    context->streams.push_back(stream);
    return std::thread(serve, stream).detach(), stream;
}

static Stream* resolve(Context* context, Stream* stream) {
    constexpr u64 PER_THREAD = 2;
    if (u64(stream) > PER_THREAD) return stream;
    Stream*& known = u64(stream) == PER_THREAD ? this_thread.streams[ordinal_of(context)] : context->null_stream;
    return known = known ? known : start_stream(context);
}

#define ON_STREAM \
    IN_CONTEXT; \
    stream = resolve(context, stream); \
    OWNED(stream); \
    REQUIRE(!stream->destroyed, INVALID_HANDLE); \
    REQUIRE(!stream->capture || !stream->capture->is_invalid, STREAM_CAPTURE_INVALIDATED)

#define NOT_CAPTURED(graph, result) \
    if (graph) return graph->is_invalid = true, result

// Reports kernels and copies to the stand-in for CUPTI, if that was loaded before the first of them.
static void profile(Work& work) {
    static void* cupti = dlopen("libcupti.so.13", RTLD_NOW | RTLD_NOLOAD);
    if (!cupti || !dlsym(cupti, "stand_in_queued")) return;
    u64 token = ((u64(*)())dlsym(cupti, "stand_in_queued"))();
    auto now = (u32(*)(u64*))dlsym(cupti, "cuptiGetTimestamp");
    auto ran = (void (*)(u64, const char*, int, u32, u64, u64, u64))dlsym(cupti, "stand_in_ran");
    work.run = [=, run = std::move(work.run), kernel = work.kind == LAUNCH ? "kernel" : nullptr] {
        u64 start, end;
        now(&start), run(), now(&end);
        ran(token, kernel, 0, 0, start, end, 0);
    };
}

static Result enqueue(Stream* stream, Work work) {
    if (stream->capture) return stream->capture->nodes.push_back(std::move(work)), SUCCESS;
    if (work.kind != OTHER) profile(work);
    stream->queue.push_back(std::move(work));
    stream->queued++;
    return stream->changed.notify_all(), SUCCESS;
}

extern "C" {

Result cuCtxGetStreamPriorityRange(int* least, int* greatest) {
    IN_CONTEXT;
    return *least = 0, *greatest = -5, SUCCESS;
}

// A stream that waits for the null stream is not modelled.
Result cuStreamCreateWithPriority(Stream** stream, unsigned flags, int) {
    IN_CONTEXT;
    constexpr unsigned NON_BLOCKING = 1;
    REQUIRE(flags == NON_BLOCKING, NOT_SUPPORTED);
    return *stream = start_stream(context), SUCCESS;
}

Result cuStreamCreate(Stream** stream, unsigned flags) { return cuStreamCreateWithPriority(stream, flags, 0); }

Result cuStreamDestroy_v2(Stream* stream) {
    INITIALISED;
    REQUIRE(stream && !stream->destroyed, INVALID_HANDLE);
    return stream->destroyed = true, stream->changed.notify_all(), SUCCESS;
}

Result cuStreamSynchronize(Stream* stream) {
    ON_STREAM;
    NOT_CAPTURED(stream->capture, STREAM_CAPTURE_UNSUPPORTED);
    TRY(unsafe_for_captures());
    return wait_for(lock, stream, stream->queued);
}

Result cuCtxSynchronize() {
    IN_CONTEXT;
    for (Stream* stream : context->streams) NOT_CAPTURED(stream->capture, STREAM_CAPTURE_UNSUPPORTED);
    return wait_for_all(lock, context);
}

// Joining another stream to a capture is not modelled.
Result cuStreamWaitEvent(Stream* stream, Event* event, unsigned flags) {
    ON_STREAM;
    REQUIRE(event && flags == 0, INVALID_VALUE);
    if (event->captured) return event->captured == stream->capture ? SUCCESS : CAPTURED_EVENT;
    if (!event->stream) return SUCCESS;
    NOT_CAPTURED(stream->capture, STREAM_CAPTURE_ISOLATION);
    auto wait = [other = event->stream, position = event->position] {
        LOCKED;
        wait_for(lock, other, position);
    };
    return enqueue(stream, {OTHER, {}, wait});
}

Result cuEventCreate(Event** event, unsigned flags) {
    IN_CONTEXT;
    constexpr unsigned BLOCKING_SYNC = 1;
    return *event = new Event{context, (flags & BLOCKING_SYNC) != 0}, SUCCESS;
}

Result cuEventRecord(Event* event, Stream* stream) {
    ON_STREAM;
    OWNED(event);
    return event->stream = stream, event->position = stream->queued, event->captured = stream->capture, SUCCESS;
}

#define ON_EVENT \
    INITIALISED; \
    TRY(event->context->fault); \
    NOT_CAPTURED(event->captured, CAPTURED_EVENT); \
    TRY(unsafe_for_captures())

Result cuEventQuery(Event* event) {
    ON_EVENT;
    event->context->queries++;
    return !event->stream || event->stream->finished >= event->position ? SUCCESS : NOT_READY;
}

// The driver would spin on an event made without BLOCKING_SYNC, so that is refused.
Result cuEventSynchronize(Event* event) {
    ON_EVENT;
    REQUIRE(event->sleeps, INVALID_VALUE);
    return event->stream ? wait_for(lock, event->stream, event->position) : SUCCESS;
}

Result cuEventDestroy_v2(Event* event) {
    INITIALISED;
    return delete event, SUCCESS;
}

Result cuThreadExchangeStreamCaptureMode(CaptureMode* mode) {
    REQUIRE(u32(*mode) <= RELAXED, INVALID_VALUE);
    return std::swap(*mode, this_thread.mode), SUCCESS;
}

Result cuStreamBeginCapture_v2(Stream* stream, CaptureMode mode) {
    REQUIRE(stream, STREAM_CAPTURE_UNSUPPORTED);
    ON_STREAM;
    REQUIRE(!stream->capture, ILLEGAL_STATE);
    stream->capture.reset(new Graph{mode, std::this_thread::get_id()});
    return driver.captures.insert(stream->capture.get()), SUCCESS;
}

Result cuStreamIsCapturing(Stream* stream, int* status) {
    IN_CONTEXT;
    stream = resolve(context, stream);
    return *status = stream->capture ? 1 + stream->capture->is_invalid : 0, SUCCESS;
}

Result cuStreamEndCapture(Stream* stream, Graph** graph) {
    IN_CONTEXT;
    stream = resolve(context, stream);
    REQUIRE(stream->capture, ILLEGAL_STATE);
    std::shared_ptr<Graph> captured = std::move(stream->capture);
    driver.captures.erase(captured.get());
    REQUIRE(captured->mode == RELAXED || captured->thread == std::this_thread::get_id(), STREAM_CAPTURE_WRONG_THREAD);
    REQUIRE(!captured->is_invalid, STREAM_CAPTURE_INVALIDATED);
    return *graph = new Graph(*captured), SUCCESS;
}

Result cuGraphInstantiateWithFlags(Graph** runnable, Graph* graph, u64) { return *runnable = new Graph(*graph), SUCCESS; }

Result cuGraphLaunch(Graph* graph, Stream* stream) {
    ON_STREAM;
    for (const Work& node : graph->nodes) enqueue(stream, node);
    return SUCCESS;
}

Result cuGraphDestroy(Graph* graph) { return delete graph, SUCCESS; }
Result cuGraphExecDestroy(Graph* graph) { return delete graph, SUCCESS; }
}
