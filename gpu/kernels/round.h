// How the kernels of a team of ranks wait for each other, and give up.
//
// Block N of each rank talks only to block N of the others, in rounds. In every round it posts the
// call's description to all of them and compares theirs, so no rank gets two rounds ahead, and two
// copies of each inbox suffice. Rounds are counted in device memory, so a graph can be replayed.

#pragma once
#include "platform.h"

// Everything down to `Workspace` mirrors its namesake in kernel/team.rs or kernel/status.rs.
constexpr u32 MAX_TEAM = 8, MAX_BLOCKS = 24, PACKET_TILE_BYTES = 4 << 10, STAGE_BYTES = 256 << 10;
constexpr u64 COUNTERS_BYTES = 1 << 10, WORKSPACE_BYTES = 4 << 20;
enum Method : u32 { PACKETS, STAGED, DIRECT };
enum Cause : u64 { NONE, TIMEOUT, ABANDONED, MISMATCH, STALLED_HOST, MESSAGE_ENDS };
// Whom a header is from: any rank in a collective, or the other end of a message.
enum Inbox : u32 { FROM_ANY, FROM_SENDER, FROM_RECEIVER };

// In pinned host memory. The host writes the first two fields, and kernels the rest.
struct Status {
    u64 absent;              // The set of ranks that are not worth waiting for.
    u64 carried, delivered;  // Counts of chunks: see hold.h.
    u64 cause, peer, calls[2][2];
};

// What only a rank's own kernels use. It starts as zeros. Once `failures` is set, a kernel touches
// nothing but this and its output, so a graph can outlive the rest.
struct Counters {
    u64 failures, rounds[MAX_BLOCKS];
    // These are explained in direct.h.
    alignas(128) u64 started, finished, complete_at;
    alignas(128) u64 verdict;
};
static_assert(sizeof(Counters) <= COUNTERS_BYTES);

// Every sender gives every receiver a piece. It comes from `input + receiver * input_stride`, and is
// reduced into `output` or else copied to `output + sender * output_stride`.
struct Pass {
    char *input, *output;
    u64 input_stride, output_stride;
    u64 piece_bytes;
    u64 limit;  // Pieces are cut short where either stride takes them past this.
    u16 senders, receivers;
    u32 reduces;
};

struct Call {
    u64 description[2];
    i64 timeout_ns;
    Status* status;
    Counters* counters;
    u32 rank, world, op;
    Method method;
    u32 tile_bytes;  // How much of a piece a block moves in a round.
    u32 pass_count;
    char* workspaces[MAX_TEAM];
    Pass passes[2];
};

// A packet is a word that holds 32 bits and a flag, so that it needs no fence.
constexpr u32 HEADER_PACKETS = 4, TILE_PACKETS = PACKET_TILE_BYTES / 4;

// A rank's inboxes, by block, parity of the round and sender. It starts as zeros. A stage of
// `STAGE_BYTES` for each block and parity follows at `WORKSPACE_BYTES`.
struct Workspace {
    // The first three are explained in direct.h.
    alignas(128) u64 arrivals;
    alignas(128) u64 done;
    alignas(128) char* offers[2][MAX_TEAM];
    // How many the rank has had with each peer, as the receiver and as the sender.
    alignas(128) u64 message_rounds[2][MAX_BLOCKS][MAX_TEAM];
    alignas(128) u64 headers[3][MAX_BLOCKS][2][MAX_TEAM][HEADER_PACKETS];
    u64 packets[MAX_BLOCKS][2][MAX_TEAM][TILE_PACKETS];
};
static_assert(sizeof(Workspace) <= WORKSPACE_BYTES);

struct Member {
    Call call;
    u64 failed;
    u32 block;  // Whose inboxes it uses.
    u32 round;
    u32 peers;  // The set of ranks that it has its rounds with.
    Inbox inbox, outbox;
};
PER_BLOCK(Member, self)

INLINE const Call& call() { return self().call; }
INLINE Workspace& workspace(u32 rank) { return *(Workspace*)call().workspaces[rank]; }
INLINE Counters& own() { return *call().counters; }
INLINE bool has_failed() { return peek(&self().failed) != 0; }

INLINE u64 stage_offset(u32 round) { return WORKSPACE_BYTES + (2 * self().block + round % 2) * STAGE_BYTES; }

INLINE void join(const Call& given, u32 block) {
    if (thread_index() == 0) {
        const Counters* mine = given.counters;
        u64 rounds = peek(&mine->rounds[block]), failures = peek(&mine->failures);
        self().block = block, self().round = u32(rounds + 1), self().failed = failures;
        self().peers = ~(1u << given.rank), self().inbox = self().outbox = FROM_ANY;
    }
    copy_words(&self().call, &given, sizeof(Call));
    barrier();
}

// Called by one thread, between the barrier that ends a round and the next.
INLINE void count_round() { post(&own().rounds[self().block], self().round); }

// Fails this call and every later one. Only the rank's first failure is reported.
OUTLINED void fail(Cause cause, u32 peer, u64 their_tags = 0, u64 their_count = 0) {
    post(&self().failed, 1);
    if (add(&own().failures, 1) != 0) return;
    Status& status = *call().status;
    status.peer = peer;
    status.calls[0][0] = call().description[0], status.calls[0][1] = call().description[1];
    status.calls[1][0] = their_tags, status.calls[1][1] = their_count;
    publish(SYSTEM, &status.cause, cause);
}

// The clock may be set back.
INLINE bool has_lasted(u64 start, i64 timeout_ns) { return i64(nanoseconds() - start) > timeout_ns; }

// Looking at the host's memory takes microseconds, so it is done about twice a millisecond.
constexpr u32 PEEKS_BETWEEN_CHECKS = 1024;

// The contents of `peer`'s packet, once it has `flag`. They mean nothing if the call has failed.
OUTLINED u32 await_packet(const u64* packet, u32 flag, u32 peer) {
    u64 start = 0;
    Cause cause = NONE;
    // The packet gets one more look after a reason to give up, since a peer may post it and then leave.
    ROLLED for (u32 peeks = 1;; peeks++) {
        u64 word = peek(packet);
        if (word >> 32 == flag || has_failed()) return u32(word);
        if (cause != NONE) return fail(cause, peer), 0;
        relax();
        if (peeks % PEEKS_BETWEEN_CHECKS != 0) continue;
        if (start == 0) start = nanoseconds();
        if (peek(&own().failures) != 0 || has(peek(&call().status->absent), peer)) cause = ABANDONED;
        else if (has_lasted(start, call().timeout_ns)) cause = TIMEOUT;
        if (cause != NONE) acquire(SYSTEM, &call().status->absent);
    }
}

INLINE u64* header(u32 receiver, Inbox inbox, u32 sender) {
    return workspace(receiver).headers[inbox][self().block][self().round % 2][sender];
}

INLINE u32 described(u32 packet) { return u32(call().description[packet / 2] >> packet % 2 * 32); }

// Headers fall to the last threads of a block, which have the least data to move.
#define EACH_HEADER_PACKET(i) \
    ROLLED for (u32 i = thread_count() - 1 - thread_index(); i < call().world * HEADER_PACKETS; i += thread_count()) \
        if (has(self().peers, i / HEADER_PACKETS))

// If `ordered`, a peer that has checked the headers can read what this block wrote before its last barrier.
OUTLINED void post_headers(bool ordered) {
    EACH_HEADER_PACKET(i) {
        u64* packet = header(i / HEADER_PACKETS, self().outbox, call().rank) + i % HEADER_PACKETS;
        u64 word = u64(self().round) << 32 | described(i % HEADER_PACKETS);
        ordered ? publish(SYSTEM, packet, word) : post(packet, word);
    }
}

OUTLINED void check_headers(bool ordered) {
    EACH_HEADER_PACKET(i) {
        u32 peer = i / HEADER_PACKETS, mine = i % HEADER_PACKETS;
        const u64* packets = header(call().rank, self().inbox, peer);
        auto theirs = [&](u32 packet) { return u64(await_packet(packets + packet, self().round, peer)); };
        if (theirs(mine) != described(mine)) {
            u64 tags = theirs(0) | theirs(1) << 32, count = theirs(2) | theirs(3) << 32;
            if (!has_failed()) fail(self().inbox == FROM_ANY ? MISMATCH : MESSAGE_ENDS, peer, tags, count);
        }
        if (ordered) acquire(SYSTEM, packets + mine);
    }
}
