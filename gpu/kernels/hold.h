// Holds a stream back while the host carries a call between ranks that cannot reach each other.
//
// The stream copies a chunk to the host and counts it as `delivered`. The host runs the collective on
// it and counts it as `carried`, and the stream then copies the result back.

#pragma once
#include "round.h"

// Mirrors its namesake in kernel/hold.rs.
struct Hold {
    Status* status;
    u64 delivered, carried;
    i64 timeout_ns;
    Vector* result;
    u64 result_vectors;
};

PER_BLOCK(bool, is_carried)

INLINE bool await_host(const Hold& hold) {
    Status& status = *hold.status;
    publish(SYSTEM, &status.delivered, hold.delivered);
    // The count gets one more look after a reason to give up, since the host may raise it and then fail.
    bool gives_up = false;
    ROLLED for (u64 start = nanoseconds(); peek(&status.carried) < hold.carried; relax()) {
        if (gives_up) return false;
        if (has_lasted(start, hold.timeout_ns)) publish(SYSTEM, &status.cause, STALLED_HOST);
        gives_up = peek(&status.absent) != 0 || peek(&status.cause) != NONE;
        if (gives_up) acquire(SYSTEM, &status.absent);
    }
    return acquire(SYSTEM, &status.carried), true;
}

INLINE void hold_kernel(const Hold& hold) {
    if (thread_index() == 0) is_carried() = await_host(hold);
    barrier();
    // Ones are NaN in every float, so nobody takes them for a result.
    SHARED_LOOP(i, within_block(), is_carried() ? 0 : hold.result_vectors) hold.result[i] = ~Vector{};
}
