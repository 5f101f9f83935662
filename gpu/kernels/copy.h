// Copies that read their source once, however many targets it has.

#pragma once
#include "platform.h"

// The places `bases[i] + offset`, for each `i` in `set`.
struct Targets {
    char* const* bases;
    u32 set;
    u64 offset;
};

#define EACH_MEMBER(member, set) \
    ROLLED for (u32 left = (set), member = 0; left && (member = __builtin_ctz(left), true); left &= left - 1)

// Copies `count` accesses from byte `start`, with `DEPTH` loads in flight for each thread.
template <class Access, u32 DEPTH>
INLINE void copy_as(Targets to, const char* from, u64 start, u64 count, Share share) {
    SHARED_LOOP(i, (Share{share.first, DEPTH * share.step}), count) {
        Access loaded[DEPTH] = {};
        UNROLLED for (u32 k = 0; k < DEPTH; k++) {
            if (i + k * share.step < count) loaded[k] = ((const Access*)(from + start))[i + k * share.step];
        }
        EACH_MEMBER(target, to.set) {
            Access* place = (Access*)(to.bases[target] + to.offset + start);
            UNROLLED for (u32 k = 0; k < DEPTH; k++) {
                if (i + k * share.step < count) place[i + k * share.step] = loaded[k];
            }
        }
    }
}

OUTLINED void copy_bytes(char* const* bases, u32 set, u64 offset, const char* from, u64 len, u64 first, u64 step) {
    Targets to = {bases, set, offset};
    Share share = {first, step};
    u64 differing = 0;
    EACH_MEMBER(target, set) differing |= u64(bases[target] + offset) ^ u64(from);
    u64 width = differing % 16 == 0 ? 16 : differing % 4 == 0 ? 4 : 1;
    u64 head = width == 1 ? len : least(len, -u64(from) & (width - 1)), body = (len - head) & ~(width - 1);

    if (width == 16) copy_as<Vector, 4>(to, from, head, body / 16, share);
    else copy_as<u32, 4>(to, from, head, body / 4, share);
    copy_as<u8, 4>(to, from, 0, head, share);
    copy_as<u8, 1>(to, from, head + body, len - head - body, share);
}

INLINE void copy(Targets to, const char* from, u64 len, Share share) {
    if (to.set != 0) copy_bytes(to.bases, to.set, to.offset, from, len, share.first, share.step);
}

// These three mirror their namesakes in kernel/copies.rs.
constexpr u32 MAX_COPIES = 128, MAX_FAN_OUT = 16;
struct Copies {
    u64 count;
    const char* from[MAX_COPIES];
    char* to[MAX_COPIES];
    u64 len[MAX_COPIES];
    // One past its last thread block. A copy with no blocks is one more target of the copy before it.
    u32 end[MAX_COPIES];
};

struct FanOut {
    char* bases[MAX_FAN_OUT];
};
PER_BLOCK(FanOut, fan_out)

INLINE void copy_kernel(const Copies& copies) {
    u32 mine = 0, last = copies.count - 1;
    ROLLED while (mine < last) {
        u32 middle = (mine + last) / 2;
        if (copies.end[middle] > block_index()) last = middle;
        else mine = middle + 1;
    }
    u32 start = mine == 0 ? 0 : copies.end[mine - 1], end = copies.end[mine], targets = 1;
    ROLLED while (mine + targets < copies.count && copies.end[mine + targets] == end) targets++;
    SHARED_LOOP(i, within_block(), targets) fan_out().bases[i] = copies.to[mine + i];
    barrier();
    Share share = among_blocks(block_index() - start, end - start);
    copy({fan_out().bases, (1u << targets) - 1, 0}, copies.from[mine], copies.len[mine], share);
}
