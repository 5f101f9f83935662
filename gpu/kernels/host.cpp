// The kernels compiled for the CPU, for tests. A GPU thread is a call: they never wait for each other.

#include <cstring>

static thread_local unsigned long long this_thread, all_threads;

#define KERNEL static
#define INLINE inline
#define THREAD this_thread
#define THREADS all_threads
#define UNROLLED
#define ROLLED
#include "reduce.cu"

struct Kernel {
    const char* name;
    void (*run)(Arguments);
    u64 element_bytes;
};

#define LIST(name, ...) {"reduce_" #name, reduce_##name, sizeof(__VA_ARGS__::Stored)},
static const Kernel KERNELS[] = {FOR_EACH_TYPE(LIST)};

// Returns null if there is no such kernel.
extern "C" const Kernel* find_kernel(const char* name) {
    for (const Kernel& kernel : KERNELS) {
        if (std::strcmp(kernel.name, name) == 0) return &kernel;
    }
    return nullptr;
}

// Runs the first `running` threads of a grid of `threads`.
extern "C" void run_kernel(const Kernel* kernel, const Arguments* arguments, u64 running, u64 threads) {
    all_threads = threads;
    for (this_thread = 0; this_thread < running; this_thread++) kernel->run(*arguments);
}
