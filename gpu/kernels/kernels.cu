// Every kernel, for NVIDIA, AMD and the CPU of the tests. generate.sh compiles it.

#include "direct.h"
#include "exchange.h"
#include "hold.h"
#include "message.h"

// These mirror `BLOCK_THREADS` and `TEAM_THREADS` in kernel/.
constexpr u32 BLOCK_THREADS = 256, TEAM_THREADS = 512;

template <class E> INLINE void team_kernel(const Call& given) {
    constexpr u32 ELEMENT_SHIFT = __builtin_ctz(sizeof(typename E::Stored));
    join(given, given.method == DIRECT ? 0 : block_index());
    call().method == DIRECT ? direct_kernel<E>(ELEMENT_SHIFT) : exchange_kernel<E>(ELEMENT_SHIFT);
}

#define DEFINE(name, ...) \
    KERNEL(BLOCK_THREADS) void reduce_##name(const Job given) { reduce_kernel<__VA_ARGS__>(given); } \
    KERNEL(TEAM_THREADS) void team_##name(const Call given) { team_kernel<__VA_ARGS__>(given); }
FOR_EACH_TYPE(DEFINE)

KERNEL(BLOCK_THREADS) void copy_ranges(const Copies given) { copy_kernel(given); }
KERNEL(BLOCK_THREADS) void hold_stream(const Hold given) { hold_kernel(given); }
KERNEL(TEAM_THREADS) void pass_messages(const Messages given) { message_kernel(given); }
