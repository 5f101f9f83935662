// The arithmetic of each element type, which gives the same bits as the host's.

#pragma once
#include "platform.h"

// Mirrors `ReduceOp`.
enum Op : u32 { SUM, PROD, MIN, MAX, AVG, BIT_AND, BIT_OR, BIT_XOR };

template <class To, class From> INLINE To bit_cast(From from) { return __builtin_bit_cast(To, from); }

// Each element type says how it is `Stored`, and what `Partial` type it accumulates in.

// `Wide` is at least a register wide, and only its low bits count until the end.
template <class T, class Wide, class Unsigned> struct Integer {
    using Stored = T;
    using Partial = Wide;
    static constexpr bool IS_INTEGER = true;
    static INLINE Wide widen(T value) { return value; }
    static INLINE T narrow(Wide value) { return T(value); }
    static INLINE Wide sum(Wide a, Wide b) { return Wide(Unsigned(a) + Unsigned(b)); }
    static INLINE Wide prod(Wide a, Wide b) { return Wide(Unsigned(a) * Unsigned(b)); }
    static INLINE Wide min(Wide a, Wide b) { return a < b ? a : b; }
    static INLINE Wide max(Wide a, Wide b) { return a < b ? b : a; }
    static INLINE Wide average(Wide sum, u32 world) { return Wide(T(sum)) / Wide(world); }
};

template <class T, class Bits> struct Float {
    using Stored = T;
    using Partial = T;
    static constexpr bool IS_INTEGER = false;
    static INLINE T widen(T value) { return value; }
    static INLINE T narrow(T value) { return value; }
    static INLINE T sum(T a, T b) { return a + b; }
    static INLINE T prod(T a, T b) { return a * b; }
    // When neither is less, the union of their bits is NaN if either is, and -0 if either is.
    static INLINE T min(T a, T b) {
        T either = bit_cast<T>(bit_cast<Bits>(a) | bit_cast<Bits>(b));
        return a < b ? a : b < a ? b : either;
    }
    static INLINE T max(T a, T b) { return -min(-a, -b); }
    static INLINE T average(T sum, u32 world) { return sum / T(world); }
};

// Rounds to the nearest even value of a narrower format. Magnitudes stop at the encoding `LIMIT`.
template <class Stored, u32 MANTISSA, u32 BIAS, u32 LIMIT> INLINE Stored round_to(float value) {
    constexpr u32 SIGN = 1u << (8 * sizeof(Stored) - 1), DROPPED = 23 - MANTISSA;
    constexpr u32 LEAST_NORMAL = (128 - BIAS) << 23;
    // The last place of this float is the format's least denormal, so adding it does the rounding.
    constexpr u32 ANCHOR = LEAST_NORMAL + (DROPPED << 23);

    u32 bits = bit_cast<u32>(value), magnitude = bits & 0x7fffffff;
    u32 denormal = bit_cast<u32>(bit_cast<float>(magnitude) + bit_cast<float>(ANCHOR)) - ANCHOR;
    u32 nudge = (1u << (DROPPED - 1)) - 1 + (magnitude >> DROPPED & 1);
    u32 normal = (magnitude - ((127 - BIAS) << 23) + nudge) >> DROPPED;
    u32 code = magnitude < LEAST_NORMAL ? denormal : normal < LIMIT ? normal : LIMIT;
    return Stored((value != value ? SIGN - 1 : code) | (bits >> 31) * SIGN);
}

struct F16 : Float<float, u32> {
    using Stored = u16;
#ifdef ON_GPU
    static INLINE float widen(u16 bits) { return bit_cast<_Float16>(bits); }
    static INLINE u16 narrow(float value) { return bit_cast<u16>(_Float16(value)); }
#else
    // Not every host compiler has `_Float16`.
    static INLINE float widen(u16 bits) {
        u32 shifted = u32(bits & 0x7fff) << 13;
        float magnitude = (bits & 0x7c00) == 0x7c00 ? bit_cast<float>(shifted | 0x7f800000)
                                                    : bit_cast<float>(shifted) * 0x1p112f;
        return bits & 0x8000 ? -magnitude : magnitude;
    }
    static INLINE u16 narrow(float value) { return round_to<u16, 10, 15, 0x7c00>(value); }
#endif
};

struct Bf16 : Float<float, u32> {
    using Stored = u16;
    static INLINE float widen(u16 bits) { return bit_cast<float>(u32(bits) << 16); }
    static INLINE u16 narrow(float value) {
        u32 bits = bit_cast<u32>(value);
        return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    }
};

struct F8E4M3 : Float<float, u32> {
    using Stored = u8;
    static INLINE float widen(u8 bits) {
        u16 half = (bits & 0x7f) == 0x7f ? 0x7fff : (bits & 0x80) << 8 | (bits & 0x7f) << 7;
        return F16::widen(half) * 256.0f;
    }
    static INLINE u8 narrow(float value) { return round_to<u8, 3, 7, 0x7e>(value); }
};

struct F8E5M2 : Float<float, u32> {
    using Stored = u8;
    static INLINE float widen(u8 bits) { return F16::widen(u16(bits << 8)); }
    static INLINE u8 narrow(float value) { return round_to<u8, 2, 15, 0x7b>(value); }
};

// The elements of type `E` in one memory access of type `Access`, as partial results.
template <class E, class Access> struct Values {
    using Stored = typename E::Stored;
    static constexpr u32 COUNT = sizeof(Access) / sizeof(Stored), BITS = 8 * sizeof(Stored);
    // Narrow elements are shifted in and out of a vector's words. Given a cast instead, clang takes
    // them through memory and splits the store.
    static constexpr bool SHIFTED = COUNT > 4;
    struct Packed {
        Stored at[COUNT];
    };
    typename E::Partial at[COUNT];

#define EACH UNROLLED for (u32 i = 0; i < COUNT; i++)

    static INLINE Values widen(Access access) {
        Values values;
        EACH {
            if constexpr (SHIFTED) values.at[i] = E::widen(Stored(access[i * BITS / 32] >> i * BITS % 32));
            else values.at[i] = E::widen(bit_cast<Packed>(access).at[i]);
        }
        return values;
    }

    INLINE void average(u32 world) { EACH at[i] = E::average(at[i], world); }

    INLINE Access narrow() const {
        if constexpr (SHIFTED) {
            Access words = {};
            EACH words[i * BITS / 32] |= (E::narrow(at[i]) & ((1u << BITS) - 1)) << i * BITS % 32;
            return words;
        } else {
            Packed packed;
            EACH packed.at[i] = E::narrow(at[i]);
            return bit_cast<Access>(packed);
        }
    }

    // Every thread takes the same branch, and a kernel per operator would be far more to compile.
    // All the operators commute, so the order of the two sides does not matter.
    INLINE void combine(Op op, const Values& other) {
        if (op == SUM || op == AVG) EACH at[i] = E::sum(at[i], other.at[i]);
        else if (op == PROD) EACH at[i] = E::prod(at[i], other.at[i]);
        else if (op == MIN) EACH at[i] = E::min(at[i], other.at[i]);
        else if (op == MAX) EACH at[i] = E::max(at[i], other.at[i]);
        else if constexpr (E::IS_INTEGER) {
            if (op == BIT_AND) EACH at[i] &= other.at[i];
            else if (op == BIT_OR) EACH at[i] |= other.at[i];
            else EACH at[i] ^= other.at[i];
        }
    }
};

#define FOR_EACH_TYPE(X) \
    X(i8, Integer<i8, i32, u32>) X(u8, Integer<u8, u32, u32>) \
    X(i16, Integer<i16, i32, u32>) X(u16, Integer<u16, u32, u32>) \
    X(i32, Integer<i32, i32, u32>) X(u32, Integer<u32, u32, u32>) \
    X(i64, Integer<i64, i64, u64>) X(u64, Integer<u64, u64, u64>) \
    X(f32, Float<float, u32>) X(f64, Float<double, u64>) X(f16, F16) X(bf16, Bf16) \
    X(f8e4m3, F8E4M3) X(f8e5m2, F8E5M2)
