// Runs the kernels' source on the CPU. A GPU thread is a coroutine, which gives way at a barrier or
// while it waits. A block starts only when a multiprocessor is free, and keeps it until it ends.

#pragma once
#include <ucontext.h>
#include <unistd.h>

#include <chrono>
#include <list>

#include "model.h"

// A whole block is slow to run. This number divides nothing, so every loop has a ragged end.
constexpr u32 FEW_THREADS = 3;
constexpr size_t STACK_BYTES = 32 << 10, SHARED_BYTES = 48 << 10;

struct Block;

struct Thread {
    Block* block;
    u32 index;
    enum { RUNNING, AT_BARRIER, ENDED } state = RUNNING;
    u32 peeks = 0;
    std::unique_ptr<char[]> stack{new char[STACK_BYTES]};
    ucontext_t place;
};

struct Block {
    u32 index;
    std::vector<Thread> threads;
    alignas(16) char shared[SHARED_BYTES];
};

struct Grid {
    u32 blocks, threads;
    const std::function<void()>& body;
    Thread* running = nullptr;
    ucontext_t scheduler = {};
};

static thread_local Grid* grid;
static size_t shared_bytes_used;

static void give_way() { swapcontext(&grid->running->place, &grid->scheduler); }

// What kernels/platform.h asks of a CPU.
inline u32 thread_index() { return grid->running->index; }
inline u32 thread_count() { return grid->threads; }
inline u32 block_index() { return grid->running->block->index; }
inline u32 block_count() { return grid->blocks; }
inline void barrier() { grid->running->state = Thread::AT_BARRIER, give_way(); }
inline u64 nanoseconds() { return std::chrono::steady_clock::now().time_since_epoch() / std::chrono::nanoseconds(1); }
inline void relax() {
    if (++grid->running->peeks % 128 == 0) give_way();
}

static size_t take_shared(size_t bytes) {
    size_t start = shared_bytes_used;
    if ((shared_bytes_used += (bytes + 15) / 16 * 16) > SHARED_BYTES) std::abort();
    return start;
}

#define PER_BLOCK(Type, name) \
    static const size_t name##_offset = take_shared(sizeof(Type)); \
    static inline Type& name() { return *(Type*)(grid->running->block->shared + name##_offset); }

static void start_block(Block& block, u32 index) {
    block.index = index;
    std::memset(block.shared, 0xa5, shared_bytes_used);
    block.threads.resize(grid->threads);
    for (u32 i = 0; i < grid->threads; i++) {
        Thread& thread = block.threads[i];
        // The order in which threads run differs from block to block.
        thread.block = &block, thread.index = index % 2 ? i : grid->threads - 1 - i, thread.state = Thread::RUNNING;
        getcontext(&thread.place);
        thread.place.uc_stack = {thread.stack.get(), 0, STACK_BYTES}, thread.place.uc_link = &grid->scheduler;
        makecontext(&thread.place, [] { grid->body(), grid->running->state = Thread::ENDED; }, 0);
    }
}

enum Turn { STALLED, MOVED, FINISHED };

static Turn take_turn(Block& block) {
    u32 counts[3] = {};
    bool moved = false;
    for (Thread& thread : block.threads) {
        if (thread.state == Thread::RUNNING) {
            grid->running = &thread, swapcontext(&grid->scheduler, &thread.place);
            moved |= thread.state != Thread::RUNNING;
        }
        counts[thread.state]++;
    }
    if (counts[Thread::ENDED] == grid->threads) return FINISHED;
    if (counts[Thread::ENDED] != 0 && counts[Thread::AT_BARRIER] != 0) {
        std::fputs("some threads of a block skipped a barrier\n", stderr), std::abort();
    }
    if (counts[Thread::RUNNING] == 0) {
        for (Thread& thread : block.threads) thread.state = Thread::RUNNING;
    }
    return moved ? MOVED : STALLED;
}

static void run_grid(Context* context, u32 blocks, u32 threads, const std::function<void()>& body) {
    static std::atomic<u32> launches;
    Grid own = {blocks, threads, body};
    grid = &own;
    std::list<Block> resident, spare;
    bool backwards = launches++ % 2;
    u32 started = 0, stalls = 0;
    while ((started < blocks || !resident.empty()) && context->fault == SUCCESS) {
        if (started < blocks && context->resident_blocks++ >= MULTIPROCESSORS) {
            context->resident_blocks--;
        } else if (started < blocks) {
            if (spare.empty()) spare.emplace_back();
            resident.splice(resident.end(), spare, spare.begin());
            start_block(resident.back(), backwards ? blocks - 1 - started : started);
            started++, stalls = 0;
        }
        for (auto next = resident.begin(); next != resident.end();) {
            auto block = next++;
            Turn turn = take_turn(*block);
            if (turn != STALLED) stalls = 0;
            if (turn == FINISHED) spare.splice(spare.end(), resident, block), context->resident_blocks--;
        }
        if (stalls++ > 0) usleep(std::min(20 * stalls, 500u));
    }
    context->resident_blocks -= resident.size();
}
