// Allocations, copies, and sharing between processes. Device memory is a memfd.

#pragma once
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "streams.h"

struct IpcHandle {
    u64 process, file, inode, bytes, ordinal, unused[3];
};

constexpr unsigned PORTABLE_AND_MAPPED = 1 | 2;

static Result map(u64* address, Allocation allocation) {
    int file = allocation.file, sharing = file < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED;
    void* start = mmap(nullptr, allocation.bytes, PROT_READ | PROT_WRITE, sharing, file, 0);
    REQUIRE(start != MAP_FAILED, OUT_OF_MEMORY);
    allocation.mapping = {start, [file, bytes = allocation.bytes](void* start) {
        munmap(start, bytes);
        if (file >= 0) close(file);
    }};
    // Only so much, since touching fresh pages is most of a test's time.
    if (allocation.origin != IMPORTED) std::memset(start, 0xa5, std::min(allocation.bytes, 64ull << 10));
    return driver.allocations[*address = u64(start)] = allocation, SUCCESS;
}

static Result allocate(Context* context, Origin origin, u64* address, u64 bytes) {
    REQUIRE(bytes <= TOTAL_BYTES - (origin == PINNED ? 0 : context->used_bytes), OUT_OF_MEMORY);
    Allocation allocation = {context, origin, bytes};
    if (origin == DEVICE) {
        struct stat about;
        allocation.file = memfd_create("stand-in", MFD_CLOEXEC);
        REQUIRE(ftruncate(allocation.file, bytes) == 0 && fstat(allocation.file, &about) == 0, OUT_OF_MEMORY);
        allocation.inode = about.st_ino;
    }
    TRY(map(address, allocation));
    if (origin != PINNED) context->allocations++, context->used_bytes += bytes;
    return SUCCESS;
}

static Result forget(Origin origin, u64 address) {
    auto found = driver.allocations.find(address);
    REQUIRE(found != driver.allocations.end() && found->second.origin == origin, INVALID_VALUE);
    Context* owner = found->second.context;
    if (origin <= ORDERED) owner->allocations--, owner->used_bytes -= found->second.bytes;
    return driver.allocations.erase(found), SUCCESS;
}

// Like the driver, it first waits for all the GPU's work.
static Result release(Origin origin, u64 address) {
    IN_CONTEXT;
    TRY(unsafe_for_captures());
    TRY(wait_for_all(lock, context));
    return forget(origin, address);
}

static std::string path_of(u64 process, u64 file) {
    return "/proc/" + std::to_string(process) + "/fd/" + std::to_string(file);
}

static bool is_allocated(u64 process, u64 file, u64 inode) {
    struct stat about;
    return stat(path_of(process, file).c_str(), &about) == 0 && about.st_ino == inode;
}

extern "C" {

Result cuMemAlloc_v2(u64* address, size_t bytes) {
    IN_CONTEXT;
    REQUIRE(bytes != 0, INVALID_VALUE);
    TRY(unsafe_for_captures());
    return allocate(context, DEVICE, address, bytes);
}

Result cuMemHostAlloc(u64* address, size_t bytes, unsigned flags) {
    IN_CONTEXT;
    REQUIRE(bytes != 0 && flags == PORTABLE_AND_MAPPED, INVALID_VALUE);
    TRY(unsafe_for_captures());
    return allocate(context, PINNED, address, bytes);
}

// A graph's own allocations are not modelled.
Result cuMemAllocAsync(u64* address, size_t bytes, Stream* stream) {
    ON_STREAM;
    NOT_CAPTURED(stream->capture, NOT_SUPPORTED);
    return bytes == 0 ? (*address = 0, SUCCESS) : allocate(context, ORDERED, address, bytes);
}

Result cuMemFreeAsync(u64 address, Stream* stream) {
    ON_STREAM;
    NOT_CAPTURED(stream->capture, NOT_SUPPORTED);
    return enqueue(stream, {OTHER, {}, [=] {
        LOCKED;
        forget(ORDERED, address);
    }});
}

Result cuMemFree_v2(u64 address) { return release(DEVICE, address); }
Result cuMemFreeHost(u64 address) { return release(PINNED, address); }
Result cuIpcCloseMemHandle(u64 address) { return release(IMPORTED, address); }

Result cuIpcGetMemHandle(IpcHandle* handle, u64 address) {
    IN_CONTEXT;
    auto found = driver.allocations.find(address);
    REQUIRE(found != driver.allocations.end() && found->second.origin == DEVICE, INVALID_VALUE);
    Allocation& its = found->second;
    REQUIRE(its.context == context, INVALID_CONTEXT);
    return *handle = {u64(getpid()), u64(its.file), its.inode, its.bytes, u64(ordinal_of(context))}, SUCCESS;
}

// A handle opens only in another process, once in each context, and on a GPU that reaches its owner.
// The driver also refuses one whose addresses were those of a freed allocation that is still mapped, so
// this takes every address to have been reused.
Result cuIpcOpenMemHandle_v2(u64* address, IpcHandle handle, unsigned flags) {
    IN_CONTEXT;
    constexpr unsigned LAZY_ENABLE_PEER_ACCESS = 1;
    REQUIRE(flags == LAZY_ENABLE_PEER_ACCESS, INVALID_VALUE);
    REQUIRE(handle.process != u64(getpid()), INVALID_CONTEXT);
    REQUIRE(handle.ordinal / 2 == u64(ordinal_of(context) / 2), PEER_ACCESS_UNSUPPORTED);
    TRY(unsafe_for_captures());
    for (auto& [_, other] : driver.allocations) {
        if (other.origin != IMPORTED || other.context != context || other.owner != handle.process) continue;
        REQUIRE(other.inode != handle.inode && is_allocated(other.owner, other.owners_file, other.inode), ALREADY_MAPPED);
    }
    REQUIRE(is_allocated(handle.process, handle.file, handle.inode), INVALID_HANDLE);
    int file = open(path_of(handle.process, handle.file).c_str(), O_RDWR | O_CLOEXEC);
    REQUIRE(file >= 0, INVALID_HANDLE);
    return map(address, {context, IMPORTED, handle.bytes, nullptr, file, handle.inode, handle.process, handle.file});
}

// The descriptor is the allocation's memfd.
Result cuMemGetHandleForAddressRange(int* file, u64 address, size_t bytes, unsigned type, u64 flags) {
    IN_CONTEXT;
    constexpr unsigned DMA_BUF_FD = 1;
    Allocation* allocation = allocation_around(address, bytes);
    REQUIRE(type == DMA_BUF_FD && flags == 0 && (address | bytes) % getpagesize() == 0, INVALID_VALUE);
    REQUIRE(allocation && allocation->origin == DEVICE, INVALID_VALUE);
    return *file = fcntl(allocation->file, F_DUPFD_CLOEXEC, 0), SUCCESS;
}

Result cuMemsetD8Async(u64 to, u8 value, size_t bytes, Stream* stream) {
    ON_STREAM;
    return enqueue(stream, {OTHER, {{to, bytes}}, [=] { std::memset((void*)to, value, bytes); }});
}

// A pageable source is read before the call returns, and for a pageable target the call waits.
Result cuMemcpyAsync(u64 to, u64 from, size_t bytes, Stream* stream) {
    ON_STREAM;
    if (bytes == 0) return SUCCESS;
    std::vector<Span> spans;
    for (u64 side : {to, from}) {
        if (!allocation_around(side, 1)) continue;
        REQUIRE(allocation_around(side, bytes), INVALID_VALUE);
        spans.push_back({side, bytes});
    }
    if (spans.size() < 2) NOT_CAPTURED(stream->capture, STREAM_CAPTURE_UNSUPPORTED);
    auto staged = allocation_around(from, 1) ? nullptr : std::make_shared<std::string>((char*)from, bytes);
    context->copies++;
    enqueue(stream, {COPY, spans, [=] { std::memcpy((void*)to, staged ? staged->data() : (char*)from, bytes); }});
    return allocation_around(to, 1) ? SUCCESS : wait_for(lock, stream, stream->queued);
}

#define ALSO_COPIES(name) Result name(u64, u64, size_t, Stream*) __attribute__((alias("cuMemcpyAsync")));
ALSO_COPIES(cuMemcpyHtoDAsync_v2)
ALSO_COPIES(cuMemcpyDtoHAsync_v2)
ALSO_COPIES(cuMemcpyDtoDAsync_v2)
}
