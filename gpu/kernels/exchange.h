// The methods for ranks that can reach only each other's workspaces. A sender pushes a tile to the
// receiver's inbox, since stores cross a link faster than loads.
//
// PACKETS  one round, in which data carries its own flags. It costs twice the bytes and no fence.
// STAGED   any number of rounds, in which the headers say that the data is there.

#pragma once
#include "pieces.h"

struct Tiles {
    alignas(16) u32 from[MAX_TEAM][TILE_PACKETS];
};
PER_BLOCK(Tiles, tiles)

// Where the block has got to. In registers it would be spilled around every call.
struct Progress {
    u64 start;
    u32 pass;
    bool goes_on;
};
PER_BLOCK(Progress, progress)

INLINE u64* packets(u32 receiver, u32 sender) {
    return workspace(receiver).packets[self().block][self().round % 2][sender];
}

INLINE u64 tile_offset(u32 sender) { return stage_offset(self().round) + sender * call().tile_bytes; }

OUTLINED u32 load_bytes(const char* from, u64 len) {
    u32 word = 0;
    ROLLED for (u32 i = 0; i < least(len, 4); i++) word |= u32(u8(from[i])) << 8 * i;
    return word;
}

// The receiver clears each packet, so its flag needs no counter that could wrap around. The end of
// the kernel orders that before the rank's next header.
constexpr u32 FULL = 1;

INLINE void swap_packets(const Pass& pass, u64 start) {
    u32 rank = call().rank, to = receivers_from_here(pass), from = senders_to_here(pass) & ~(1u << rank);
    u64 len = piece_bytes(pass, 0, 0, start, call().tile_bytes);
    post_headers(false);
    SHARED_LOOP(i, within_block(), (len + 3) / 4) {
        u32 words[MAX_TEAM] = {};
        UNROLLED for (u32 peer = 0; peer < MAX_TEAM; peer++) {
            if (!has(to, peer)) continue;
            const char* place = pass.input + peer * pass.input_stride + start + 4 * i;
            bool is_whole = u64(place) % 4 == 0 && 4 * i + 4 <= len;
            words[peer] = is_whole ? *(const u32*)place : load_bytes(place, len - 4 * i);
        }
        UNROLLED for (u32 peer = 0; peer < MAX_TEAM; peer++) {
            if (peer == rank) tiles().from[peer][i] = words[peer];
            else if (has(to, peer)) post(packets(peer, rank) + i, u64(FULL) << 32 | words[peer]);
        }
    }
    check_headers(false);
    SHARED_LOOP(i, within_block(), (len + 3) / 4) {
        u64 words[MAX_TEAM] = {};
        UNROLLED for (u32 peer = 0; peer < MAX_TEAM; peer++) {
            if (has(from, peer)) words[peer] = peek(packets(rank, peer) + i);
        }
        UNROLLED for (u32 peer = 0; peer < MAX_TEAM; peer++) {
            if (!has(from, peer)) continue;
            u64* packet = packets(rank, peer) + i;
            tiles().from[peer][i] = words[peer] != 0 ? u32(words[peer]) : await_packet(packet, FULL, peer);
            post(packet, 0);
        }
    }
}

INLINE void swap_stages(const Pass& pass, u64 start) {
    u32 rank = call().rank, to = receivers_from_here(pass) & ~(1u << rank);
    // Ranks start with different peers, so that all links are busy at once.
    ROLLED for (u32 i = 1; i < call().world && to != 0; i++) {
        u32 peer = (rank + i) % call().world, alike = pass.input_stride == 0 ? to : to & 1u << peer;
        u64 len = piece_bytes(pass, rank, peer, start, call().tile_bytes);
        const char* piece = pass.input + peer * pass.input_stride + start;
        copy({call().workspaces, alike, tile_offset(rank)}, piece, len, within_block());
        to &= ~alike;
    }
    barrier();
    post_headers(true);
    check_headers(true);
}

INLINE char* received(const Pass& pass, u32 sender, u64 start) {
    if (call().method == PACKETS) return (char*)tiles().from[sender];
    if (sender == call().rank) return pass.input + sender * pass.input_stride + start;
    return call().workspaces[call().rank] + tile_offset(sender);
}

// Runs a round on the next tiles. Returns whether the block now has a job to reduce.
OUTLINED bool exchange(u32 element_shift) {
    const Pass& pass = call().passes[progress().pass];
    u64 start = progress().start;
    u32 rank = call().rank, from = senders_to_here(pass);
    bool reduces = pass.reduces && from != 0;
    // A thread that seldom has data prepares the job while the others wait for theirs.
    if (reduces && thread_index() == thread_count() * 7 / 8) {
        EACH_MEMBER(sender, from) job().operands[sender] = received(pass, sender, start);
        job().operands[call().world] = pass.output + start;
        describe_job(1, piece_bytes(pass, 0, rank, start, call().tile_bytes), element_shift);
    }
    call().method == PACKETS ? swap_packets(pass, start) : swap_stages(pass, start);
    barrier();
    if (has_failed()) return false;
    EACH_MEMBER(sender, reduces ? 0 : from) {
        const char* tile = received(pass, sender, start);
        u64 offset = sender * pass.output_stride + start;
        u64 len = piece_bytes(pass, sender, rank, start, call().tile_bytes);
        copy({&pass.output, tile != pass.output + offset, offset}, tile, len, within_block());
    }
    return reduces;
}

INLINE u64 first_tile() { return u64(block_index()) * call().tile_bytes; }
INLINE u64 tile_step() { return u64(block_count()) * call().tile_bytes; }

OUTLINED void next_round() {
    barrier();
    if (thread_index() == 0) {
        Progress& next = progress();
        count_round(), self().round++;
        next.start += tile_step();
        if (next.start >= call().passes[next.pass].piece_bytes) next.pass++, next.start = first_tile();
        next.goes_on = next.pass < call().pass_count && !has_failed();
    }
    barrier();
}

// Even a call with no data has a round.
template <class E> INLINE void exchange_kernel(u32 element_shift) {
    if (thread_index() == 0) progress() = {first_tile(), 0, !has_failed()};
    barrier();
    ROLLED while (progress().goes_on) {
        if (exchange(element_shift)) reduce<E>(thread_index(), thread_count());
        next_round();
    }
    if (has_failed()) spoil(first_tile(), call().tile_bytes, tile_step());
}
