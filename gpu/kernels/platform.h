// All that differs between NVIDIA, AMD and the CPU of the tests. No header is included, so clang
// needs no toolkit.
//
// Threads of different blocks or ranks meet only through these words:
//   peek, post   a whole word, which orders nothing else
//   publish      a post that follows everything the block did before its last barrier
//   acquire      after a peek saw a published word: what preceded it can now be read
//   add          an atomic addition that both publishes and acquires, within one GPU

#pragma once

using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using Vector = u32 __attribute__((vector_size(16)));
using HalfVector = u32 __attribute__((vector_size(8)));

// Who has to see something in order.
enum Scope { THIS_GPU, SYSTEM };

#if defined(__CUDA__) || defined(__HIP__)

#define ON_GPU
#define KERNEL(threads) extern "C" __attribute__((global, launch_bounds(threads, MIN_OCCUPANCY(threads))))
#define INLINE __attribute__((device, always_inline)) inline
// Emitted once for all kernels. The driver's compiler may still inline it.
#define OUTLINED static __attribute__((device, noinline))
#define PER_BLOCK(Type, name) \
    static __attribute__((shared)) Type name##_of_block; \
    INLINE Type& name() { return name##_of_block; }
#define UNROLLED _Pragma("unroll")
#define ROLLED _Pragma("nounroll")

#ifdef __HIP__

#define MIN_OCCUPANCY(threads) 1
INLINE u32 thread_index() { return __builtin_amdgcn_workitem_id_x(); }
INLINE u32 thread_count() { return __builtin_amdgcn_workgroup_size_x(); }
INLINE u32 block_index() { return __builtin_amdgcn_workgroup_id_x(); }
INLINE u32 block_count() { return __builtin_amdgcn_grid_size_x() / thread_count(); }
// The counter runs at 25 MHz up to the MI200 series, and at 100 MHz since.
#if defined(__gfx900__) || defined(__gfx906__) || defined(__gfx908__) || defined(__gfx90a__)
INLINE u64 nanoseconds() { return 40 * __builtin_readsteadycounter(); }
#else
INLINE u64 nanoseconds() { return 10 * __builtin_readsteadycounter(); }
#endif
INLINE void relax() { __builtin_amdgcn_s_sleep(1); }
INLINE u64 peek(const u64* word) { return __atomic_load_n(word, __ATOMIC_RELAXED); }
INLINE void post(u64* word, u64 value) { __atomic_store_n(word, value, __ATOMIC_RELAXED); }

INLINE void barrier() {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
    __builtin_amdgcn_s_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

INLINE void fence(Scope scope) {
    if (scope == THIS_GPU) __builtin_amdgcn_fence(__ATOMIC_ACQ_REL, "agent");
    else __builtin_amdgcn_fence(__ATOMIC_ACQ_REL, "");
}

#else

// Half of a multiprocessor's threads, which leaves each 64 registers.
#define MIN_OCCUPANCY(threads) (1024 / (threads))
INLINE u32 thread_index() { return __nvvm_read_ptx_sreg_tid_x(); }
INLINE u32 thread_count() { return __nvvm_read_ptx_sreg_ntid_x(); }
INLINE u32 block_index() { return __nvvm_read_ptx_sreg_ctaid_x(); }
INLINE u32 block_count() { return __nvvm_read_ptx_sreg_nctaid_x(); }
INLINE void relax() {}
// PTX treats a volatile access as a relaxed one at system scope.
INLINE u64 peek(const u64* word) { return *(const volatile u64*)word; }
INLINE void post(u64* word, u64 value) { *(volatile u64*)word = value; }
INLINE void barrier() { __syncthreads(); }
INLINE void fence(Scope scope) { scope == THIS_GPU ? __nvvm_membar_gl() : __nvvm_membar_sys(); }

INLINE u64 nanoseconds() {
    u64 now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

#endif

INLINE void publish(Scope scope, u64* word, u64 value) { fence(scope), post(word, value); }
INLINE void acquire(Scope scope, const u64*) { fence(scope); }

INLINE u64 add(u64* word, u64 value) {
    fence(THIS_GPU);
    u64 before = __atomic_fetch_add(word, value, __ATOMIC_RELAXED);
    return fence(THIS_GPU), before;
}

#else

// Whoever includes this on a CPU defines the block, the barrier, the clock and `PER_BLOCK`.
#define KERNEL(threads) static
#define INLINE inline
#define OUTLINED static
#define UNROLLED
#define ROLLED
INLINE u64 peek(const u64* word) { return __atomic_load_n(word, __ATOMIC_RELAXED); }
INLINE void post(u64* word, u64 value) { __atomic_store_n(word, value, __ATOMIC_RELAXED); }
INLINE void publish(Scope, u64* word, u64 value) { __atomic_store_n(word, value, __ATOMIC_RELEASE); }
INLINE void acquire(Scope, const u64* word) { __atomic_load_n(word, __ATOMIC_ACQUIRE); }
INLINE u64 add(u64* word, u64 value) { return __atomic_fetch_add(word, value, __ATOMIC_ACQ_REL); }

#endif

// A thread's share of a loop. Every kernel is right with any number of threads in a block.
struct Share {
    u64 first, step;
};

INLINE Share within_block() { return {thread_index(), thread_count()}; }

INLINE Share among_blocks(u32 block, u32 blocks) {
    return {u64(block) * thread_count() + thread_index(), u64(blocks) * thread_count()};
}

INLINE Share within_grid() { return among_blocks(block_index(), block_count()); }

#define SHARED_LOOP(i, share, count) ROLLED for (u64 i = (share).first; i < (count); i += (share).step)

INLINE u64 least(u64 a, u64 b) { return a < b ? a : b; }
INLINE bool has(u64 set, u32 member) { return set >> member & 1; }

// Copies a kernel's parameter to the block's memory, where outlined functions can index it.
INLINE void copy_words(void* to, const void* from, u32 bytes) {
    using Word = u64 __attribute__((may_alias));
    SHARED_LOOP(i, within_block(), bytes / 8) ((Word*)to)[i] = ((const Word*)from)[i];
}
