// Messages between two ranks of a team. Some blocks of a grid send and the rest receive, so that neither
// direction waits for the other.
//
// Block N of the sender has rounds with block N of the receiver alone. After each, the sender writes a
// tile while the receiver reads the one before. Tiles take turns in the halves of the stage that the
// receiver's next collective does not start with. No other rank can get to that stage until the receiver
// has joined that collective. The two ranks agree on which it is, since neither can pass a collective
// that the other has not reached.

#pragma once
#include "pieces.h"

// Mirrors its namesake in kernel/message.rs. Each direction is a broadcast from one rank to one other.
struct Messages {
    Call calls[2];
    u32 blocks[2];
};

struct Passage {
    char* stage;
    u64* rounds;
    u64 start, step;
    u32 half;
};
PER_BLOCK(Passage, passage)

INLINE bool sends() { return self().inbox == FROM_RECEIVER; }
INLINE u64 first_start() { return u64(self().block) * call().tile_bytes; }

// Called by one thread.
INLINE void meet(bool is_sender, u32 blocks) {
    const Pass& pass = call().passes[0];
    Member& member = self();
    member.peers = is_sender ? pass.receivers : pass.senders;
    member.inbox = is_sender ? FROM_RECEIVER : FROM_SENDER, member.outbox = is_sender ? FROM_SENDER : FROM_RECEIVER;
    char* stage = call().workspaces[__builtin_ctz(pass.receivers)] + stage_offset(member.round + 1);
    u64* rounds = &workspace(call().rank).message_rounds[is_sender][member.block][__builtin_ctz(member.peers)];
    passage() = {stage, rounds, first_start(), u64(blocks) * call().tile_bytes, 0};
    if (!has_failed()) member.round = u32(peek(rounds) + 1);
}

// Returns whether there is another round.
OUTLINED bool pass_tile() {
    post_headers(true);
    check_headers(true);
    barrier();
    if (has_failed()) return false;
    const Pass& pass = call().passes[0];
    Passage& now = passage();
    if (sends()) {
        u64 len = piece_bytes(pass, 0, 0, now.start, call().tile_bytes);
        copy({&now.stage, len != 0, now.half * STAGE_BYTES / 2}, pass.input + now.start, len, within_block());
    } else if (now.start != first_start()) {
        u64 start = now.start - now.step, len = piece_bytes(pass, 0, 0, start, call().tile_bytes);
        copy({&pass.output, 1, start}, now.stage + (1 - now.half) * STAGE_BYTES / 2, len, within_block());
    }
    bool goes_on = now.start < pass.piece_bytes;
    barrier();
    if (thread_index() == 0) post(now.rounds, self().round++), now.start += now.step, now.half ^= 1;
    barrier();
    return goes_on;
}

INLINE void message_kernel(const Messages& given) {
    u32 side = block_index() >= given.blocks[0];
    join(given.calls[side], block_index() - side * given.blocks[0]);
    if (thread_index() == 0) meet(side == 0, given.blocks[side]);
    bool goes_on = !has_failed();
    barrier();
    ROLLED while (goes_on) goes_on = pass_tile();
    if (has_failed() && !sends()) spoil(first_start(), call().tile_bytes, passage().step);
}
