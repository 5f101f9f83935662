// Modules and launches. A launch faults unless all the memory that its parameter names is in reach.

#pragma once
#include "grid.h"
#include "streams.h"

namespace kernels {
#include "../../gpu/kernels/kernels.cu"

static std::vector<Span> spans_of(const Job& job, u64 size, u64 partial_size) {
    std::vector<Span> spans;
    for (u32 i = 0; i < u32(job.sources) + job.targets; i++) {
        bool is_partial = i < job.sources ? has(job.partial_sources, i) : job.partial_result;
        u64 start = u64(job.operands[i]), width = is_partial ? partial_size : size;
        spans.push_back({start, job.count * width, width});
    }
    return spans;
}

static std::vector<Span> spans_of(const Copies& copies, u64, u64) {
    std::vector<Span> spans;
    for (u32 i = 0; i < copies.count; i++) {
        spans.insert(spans.end(), {{u64(copies.from[i]), copies.len[i]}, {u64(copies.to[i]), copies.len[i]}});
    }
    return spans;
}

static std::vector<Span> team_spans(const Call& call) {
    const u64* failed = &call.counters->failures;
    std::vector<Span> spans = {{u64(call.counters), sizeof(Counters), 128}, {u64(call.status), sizeof(Status), 8, failed}};
    for (u32 rank = 0; rank < call.world; rank++) {
        spans.push_back({u64(call.workspaces[rank]), sizeof(Workspace), 128, failed});
    }
    return spans;
}

static std::vector<Span> spans_of(const Call& call, u64 size, u64) {
    std::vector<Span> spans = team_spans(call);
    for (u32 i = 0; i < call.pass_count; i++) {
        const Pass& pass = call.passes[i];
        auto side = [&](char* start, u64 stride) {
            return Span{u64(start), stride ? least(pass.limit, call.world * stride) : pass.piece_bytes, size};
        };
        // A rank's own piece between two passes may be cut short, and lies inside the second's output.
        bool has_input = i == 0 && has(pass.senders, call.rank);
        bool has_output = i + 1 == call.pass_count && has(pass.receivers, call.rank);
        if (has_input) spans.push_back(side(pass.input, pass.input_stride));
        if (has_output) spans.push_back(side(pass.output, pass.output_stride));
    }
    return spans;
}

static std::vector<Span> spans_of(const Messages& messages, u64, u64) {
    std::vector<Span> spans = team_spans(messages.calls[messages.blocks[0] == 0]);
    const Pass &sent = messages.calls[0].passes[0], &received = messages.calls[1].passes[0];
    spans.insert(spans.end(), {{u64(sent.input), sent.piece_bytes}, {u64(received.output), received.piece_bytes}});
    return spans;
}

static std::vector<Span> spans_of(const Hold& hold, u64, u64) {
    return {{u64(hold.status), sizeof(Status), 8}, {u64(hold.result), 16 * hold.result_vectors, 16}};
}

struct Kernel {
    const char* name;
    size_t parameter_bytes;
    u32 most_threads;
    std::function<Work(const void* parameter)> bind;
};

template <class Parameter>
static Kernel describe(const char* name, void (*run)(Parameter), u32 threads, u64 size = 1, u64 partial_size = 1) {
    return {name, sizeof(Parameter), threads, [=](const void* given) {
        Parameter parameter = *(const Parameter*)given;
        return Work{LAUNCH, spans_of(parameter, size, partial_size), [=] { run(parameter); }};
    }};
}

#define DESCRIBE(name, ...) \
    describe("reduce_" #name, reduce_##name, BLOCK_THREADS, sizeof(__VA_ARGS__::Stored), sizeof(__VA_ARGS__::Partial)), \
    describe("team_" #name, team_##name, TEAM_THREADS, sizeof(__VA_ARGS__::Stored)),

static const auto& ALL = *new std::vector<Kernel>{
    FOR_EACH_TYPE(DESCRIBE)
    describe("copy_ranges", copy_ranges, BLOCK_THREADS),
    describe("hold_stream", hold_stream, BLOCK_THREADS),
    describe("pass_messages", pass_messages, TEAM_THREADS),
};
}  // namespace kernels

struct Module {
    Context* context;
    // Whether the image has this kernel.
    std::function<bool(const kernels::Kernel&)> declares;
};

struct Function {
    Context* context;
    const kernels::Kernel& kernel;
};

extern "C" {

// The PTX must declare each kernel, with a parameter of the size that the source has now.
Result cuModuleLoadData(Module** module, const char* ptx) {
    IN_CONTEXT;
    REQUIRE(std::strstr(ptx, ".version "), INVALID_IMAGE);
    TRY(unsafe_for_captures());
    *module = new Module{context, [=](const kernels::Kernel& kernel) {
        std::string parameter = std::string(kernel.name) + "_param_0[" + std::to_string(kernel.parameter_bytes) + "]";
        return std::strstr(ptx, parameter.c_str()) != nullptr;
    }};
    return SUCCESS;
}

Result cuModuleGetFunction(Function** function, Module* module, const char* name) {
    IN_CONTEXT;
    OWNED(module);
    for (const kernels::Kernel& kernel : kernels::ALL) {
        if (std::strcmp(kernel.name, name) != 0 || !module->declares(kernel)) continue;
        return *function = new Function{context, kernel}, SUCCESS;
    }
    return NOT_FOUND;
}

Result cuLaunchKernel(Function* function, u32 grid_x, u32 grid_y, u32 grid_z, u32 block_x, u32 block_y,
                      u32 block_z, u32 shared_bytes, Stream* stream, void** parameters, void** extra) {
    ON_STREAM;
    OWNED(function);
    const kernels::Kernel& kernel = function->kernel;
    REQUIRE(0 < grid_x && grid_x < 1u << 31 && 0 < block_x && block_x <= kernel.most_threads, INVALID_VALUE);
    REQUIRE(grid_y * grid_z * block_y * block_z == 1 && shared_bytes == 0 && !extra, INVALID_VALUE);
    REQUIRE(kernel.parameter_bytes <= 4096, INVALID_VALUE);
    if (context->refuse_next) return context->refuse_next = false, LAUNCH_OUT_OF_RESOURCES;
    Work work = kernel.bind(parameters[0]);
    u32 threads = context->whole_blocks ? block_x : std::min(block_x, FEW_THREADS);
    work.run = [=, body = work.run] { run_grid(context, grid_x, threads, body); };
    return context->launches++, enqueue(stream, std::move(work));
}
}
