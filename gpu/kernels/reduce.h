// The fused reduction: combines its sources as a tree, and writes the result to every target.
//
// A thread reads all of an element's sources before it writes any target, so it may work in place.

#pragma once
#include "element.h"

// These two mirror their namesakes in kernel/job.rs.
constexpr u32 MAX_OPERANDS = 64;
struct Job {
    u64 count;            // Elements.
    u64 head;             // Elements before the first vector.
    u64 vectors;          // Vectors, which are aligned in every operand. None with partials or factors.
    u64 partial_sources;  // The set of sources that hold partial results.
    u64 scaled_sources;   // The set of sources that have a factor.
    u16 sources, targets;
    u32 partial_result;  // Whether the result is neither averaged nor rounded.
    u32 world;           // What an average divides by.
    Op op;
    char* operands[2 * MAX_OPERANDS];  // The sources, and then the targets.
    u64 factors[MAX_OPERANDS];
};

PER_BLOCK(Job, job)

template <u32 ELEMENT_BYTES> struct AccessFor {
    using Type = Vector;
};
template <> struct AccessFor<1> {
    using Type = HalfVector;
};

// Reads what the hot loop needs once, since any store might be to the job for all the compiler knows.
template <class E> struct Reducer {
    using Stored = typename E::Stored;
    using Partial = typename E::Partial;
    using One = Values<E, Stored>;
    // Sixteen partial results at each place in the tree would not fit the registers.
    using Access = typename AccessFor<sizeof(Stored)>::Type;
    using Many = Values<E, Access>;
    static constexpr bool WIDENS = !E::IS_INTEGER && sizeof(Stored) < sizeof(Partial);

    Op op = job().op;
    u32 sources = job().sources, end = sources + job().targets;

    INLINE One load(u32 source, u64 element) const {
        const char* start = job().operands[source];
        if (WIDENS && has(job().partial_sources, source)) return {{((const Partial*)start)[element]}};
        One value = One::widen(((const Stored*)start)[element]);
        if (has(job().scaled_sources, source)) {
            struct Word {
                Stored at[8 / sizeof(Stored)];
            };
            value.combine(PROD, One::widen(bit_cast<Word>(job().factors[source]).at[0]));
            value = One::widen(value.narrow());
        }
        return value;
    }

    // A leaf of the tree of vectors: up to four sources, loaded together so that their latencies overlap.
    INLINE Many load_quad(u32 first, u64 offset) const {
        u32 left_over = sources - first;
        Access loaded[4] = {};
        UNROLLED for (u32 i = 0; i < 4; i++) {
            if (i == 0 || i < left_over) loaded[i] = *(const Access*)(job().operands[first + i] + offset);
        }
        Many left = Many::widen(loaded[0]);
        if (left_over > 1) left.combine(op, Many::widen(loaded[1]));
        if (left_over > 2) {
            Many right = Many::widen(loaded[2]);
            if (left_over > 3) right.combine(op, Many::widen(loaded[3]));
            left.combine(op, right);
        }
        return left;
    }

    // Leaves merge like the carries of a binary counter: where bit `level` of a leaf's number is set,
    // a subtree of 2^level leaves is waiting on its left.
    template <class V, u32 LEVELS, class Load> INLINE V tree(u32 leaves, Load load_leaf) const {
        // Level 0 stays in registers. The others are in local memory.
        V values, lowest = {}, higher[LEVELS - 1];
        ROLLED for (u32 leaf = 0;; leaf++) {
            values = load_leaf(leaf);
            bool last = leaf + 1 == leaves;
            u32 waiting = last ? leaf : leaf & ~(leaf + 1);
            ROLLED for (; waiting != 0; waiting &= waiting - 1) {
                V left = lowest;
                if (waiting % 2 == 0) left = higher[__builtin_ctz(waiting) - 1];
                values.combine(op, left);
            }
            if (last) return values;
            lowest = values;
            if (leaf % 2 == 1) higher[__builtin_ctz(~leaf) - 1] = values;
        }
    }

    template <class T> INLINE void store(u64 offset, T result) const {
        ROLLED for (u32 target = sources; target < end; target++) {
            *(T*)(job().operands[target] + offset) = result;
        }
    }

    template <class V> INLINE void finish(u64 offset, V values) const {
        if (op == AVG) values.average(job().world);
        store(offset, values.narrow());
    }

    INLINE void run(Share share) const {
        static_assert(MAX_OPERANDS == 1 << 6, "six levels of sources, or four of quads");
        u64 head = job().head, vectors = job().vectors * (sizeof(Vector) / sizeof(Access)), in_vectors = vectors * Many::COUNT;
        SHARED_LOOP(i, share, vectors) {
            u64 offset = head * sizeof(Stored) + i * sizeof(Access);
            finish(offset, tree<Many, 4>((sources + 3) / 4, [&](u32 quad) { return load_quad(4 * quad, offset); }));
        }
        SHARED_LOOP(i, share, job().count - in_vectors) {
            u64 element = i < head ? i : i + in_vectors;
            One value = tree<One, 6>(sources, [&](u32 source) { return load(source, element); });
            if (!job().partial_result) finish(element * sizeof(Stored), value);
            else if (WIDENS) store(element * sizeof(Partial), value.at[0]);
            else store(element * sizeof(Stored), Stored(value.at[0]));
        }
    }
};

// Does this thread's share of the block's job.
template <class E> OUTLINED void reduce(u64 first, u64 step) { Reducer<E>().run({first, step}); }

template <class E> INLINE void reduce_kernel(const Job& given) {
    u32 operands = given.sources + given.targets;
    copy_words(&job(), &given, __builtin_offsetof(Job, operands) + operands * sizeof(char*));
    if (given.scaled_sources != 0) copy_words(job().factors, given.factors, given.sources * sizeof(u64));
    barrier();
    reduce<E>(within_grid().first, within_grid().step);
}
