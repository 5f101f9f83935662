// What every method does with the pieces of a pass.

#pragma once
#include "copy.h"
#include "reduce.h"
#include "round.h"

INLINE u32 receivers_from_here(const Pass& pass) { return has(pass.senders, call().rank) ? pass.receivers : 0; }
INLINE u32 senders_to_here(const Pass& pass) { return has(pass.receivers, call().rank) ? pass.senders : 0; }

// How many bytes of a piece lie in the `most` from `start`.
INLINE u64 piece_bytes(const Pass& pass, u32 sender, u32 receiver, u64 start, u64 most) {
    u64 skipped = least(pass.limit, receiver * pass.input_stride + sender * pass.output_stride);
    u64 whole = least(pass.piece_bytes, pass.limit - skipped);
    return least(most, whole - least(whole, start));
}

// Completes the block's job, whose operands are in place: a source for each rank, and then `targets`.
OUTLINED void describe_job(u32 targets, u64 bytes, u32 element_shift) {
    Job& next = job();
    u64 differing = 0;
    ROLLED for (u32 i = 1; i < call().world + targets; i++) differing |= u64(next.operands[i]) ^ u64(next.operands[0]);
    u64 head = differing % 16 == 0 ? least(bytes, -u64(next.operands[0]) % 16) : bytes;
    next.count = bytes >> element_shift, next.head = head >> element_shift, next.vectors = (bytes - head) / 16;
    next.partial_sources = next.scaled_sources = next.partial_result = 0;
    next.sources = next.world = call().world, next.targets = targets, next.op = Op(call().op);
}

// Fills tiles of a failed call's output with ones, which is NaN in every float, so that nobody takes it
// for a result. Other blocks may still be sending their tiles of an input that is also the output.
OUTLINED void spoil(u64 first, u64 tile_bytes, u64 step) {
    const Pass& pass = call().passes[call().pass_count - 1];
    u32 senders = senders_to_here(pass);
    EACH_MEMBER(sender, pass.reduces ? senders & 1 : senders) {
        char* piece = pass.output + sender * pass.output_stride;
        // This rank's own data, as at the root of a broadcast.
        if (!pass.reduces && call().pass_count == 1 && sender == call().rank && piece == pass.input) continue;
        ROLLED for (u64 start = first; start < pass.piece_bytes; start += step) {
            u64 len = piece_bytes(pass, sender, call().rank, start, tile_bytes);
            SHARED_LOOP(i, within_block(), len) piece[start + i] = char(0xff);
        }
    }
}
