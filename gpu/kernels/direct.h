// The method for ranks that share a process and a GPU, and so can use each other's addresses.
//
// The last rank to arrive does the whole call, reading each input once and writing each output once.
// The other ranks' grids end at once, but for one block each that holds their stream back. So a grid
// may be of any size, and no two need to be resident together.
//
// In a rank's counters, `started` and `finished` count its blocks. The first to start arrives and
// posts the `verdict`, and the last to finish leaves. Rank 0's workspace has the ranks' `offers`,
// the count of all `arrivals` ever, and that count as of the last call that is `done`.
//
// A rank that gives up must know that nobody will touch its memory, so it withdraws by setting its bit
// above the count. Either the last rank sees the bit, or this one sees that all have arrived and waits.

#pragma once
#include "pieces.h"

enum Verdict : u64 { UNDECIDED, STAY_AWAY, WAIT, REFUSE, WORK };
constexpr u32 WITHDRAWN_SHIFT = 64 - MAX_TEAM;
constexpr u64 COUNT_BITS = (1ull << WITHDRAWN_SHIFT) - 1;

struct Direct {
    char *inputs[MAX_TEAM], *outputs[MAX_TEAM];
    u64 verdict;
    bool leads, is_last, leaves;
};
PER_BLOCK(Direct, direct)

INLINE void fail_if_withdrawn(u64 arrivals) {
    if (arrivals > COUNT_BITS) fail(ABANDONED, __builtin_ctz(u32(arrivals >> WITHDRAWN_SHIFT)));
}

// Returns whether this rank's grid does the work.
OUTLINED bool arrive() {
    Workspace& common = workspace(0);
    bool is_first_thread = thread_index() == 0, had_failed = has_failed();
    if (is_first_thread) direct().leads = add(&own().started, 1) == 0, direct().is_last = false;
    barrier();
    if (direct().leads && !had_failed) {
        post_headers(false);
        barrier();
        if (is_first_thread) {
            common.offers[0][call().rank] = call().passes[0].input;
            common.offers[1][call().rank] = call().passes[0].output;
            u64 before = add(&common.arrivals, 1), count = before & COUNT_BITS;
            own().complete_at = (count / call().world + 1) * call().world;
            direct().is_last = count + 1 == own().complete_at;
            if (direct().is_last) fail_if_withdrawn(before);
        }
        barrier();
        if (direct().is_last) check_headers(false);
        barrier();
    }
    if (is_first_thread && direct().leads) {
        direct().verdict = had_failed ? STAY_AWAY : !direct().is_last ? WAIT : has_failed() ? REFUSE : WORK;
        publish(THIS_GPU, &own().verdict, direct().verdict);
    } else if (is_first_thread) {
        // The leading block is running, and waits for nobody.
        ROLLED while ((direct().verdict = peek(&own().verdict)) == UNDECIDED) relax();
        acquire(THIS_GPU, &own().verdict);
    }
    barrier();
    if (direct().verdict != WORK) return false;
    SHARED_LOOP(rank, within_block(), call().world) {
        direct().inputs[rank] = common.offers[0][rank], direct().outputs[rank] = common.offers[1][rank];
    }
    return true;
}

// Copies the pieces for a set of receivers that all get the same, or else prepares their reduction.
OUTLINED bool serve(u32 receivers, u32 element_shift) {
    const Pass& pass = call().passes[0];
    u64 offset = __builtin_ctz(receivers) * pass.input_stride;
    barrier();
    if (!pass.reduces) {
        EACH_MEMBER(sender, pass.senders) {
            const char* piece = direct().inputs[sender] + offset;
            Targets to = {direct().outputs, receivers, sender * pass.output_stride};
            if (to.bases[sender] + to.offset == piece) to.set &= ~(1u << sender);
            copy(to, piece, pass.piece_bytes, within_grid());
        }
        return false;
    }
    if (thread_index() == 0) {
        u32 next = 0;
        EACH_MEMBER(sender, pass.senders) job().operands[next++] = direct().inputs[sender] + offset;
        EACH_MEMBER(receiver, receivers) job().operands[next++] = direct().outputs[receiver];
        describe_job(next - call().world, pass.piece_bytes, element_shift);
    }
    barrier();
    return true;
}

INLINE void await_worker() {
    Workspace& common = workspace(0);
    u64 complete_at = own().complete_at, done;
    if (has_failed()) {
        u64 arrivals = add(&common.arrivals, 1ull << (WITHDRAWN_SHIFT + call().rank));
        if ((arrivals & COUNT_BITS) < complete_at) return;
    }
    // Every rank's kernel has started, and the last waits for nobody.
    ROLLED while (((done = peek(&common.done)) & COUNT_BITS) != complete_at) relax();
    acquire(THIS_GPU, &common.done);
    fail_if_withdrawn(done);
}

OUTLINED void leave() {
    barrier();
    if (thread_index() == 0) direct().leaves = add(&own().finished, 1) + 1 == block_count();
    barrier();
    if (!direct().leaves) return;
    u64 verdict = direct().verdict;
    if (verdict == WAIT) check_headers(false);
    barrier();
    if (thread_index() == 0) {
        if (verdict == WAIT) await_worker();
        if (verdict >= REFUSE) {
            u64 withdrawn = verdict == REFUSE ? peek(&workspace(0).arrivals) & ~COUNT_BITS : 0;
            publish(THIS_GPU, &workspace(0).done, own().complete_at | withdrawn);
        }
        count_round();
        post(&own().started, 0), post(&own().finished, 0), post(&own().verdict, UNDECIDED);
    }
    barrier();
    if (verdict != WORK && (verdict != WAIT || has_failed())) spoil(0, ~0ull, ~0ull);
}

template <class E> INLINE void direct_kernel(u32 element_shift) {
    u32 waiting = arrive() ? call().passes[0].receivers : 0;
    ROLLED while (waiting != 0) {
        u32 alike = call().passes[0].input_stride == 0 ? waiting : waiting & -waiting;
        if (serve(alike, element_shift)) reduce<E>(within_grid().first, within_grid().step);
        waiting &= ~alike;
    }
    leave();
}
