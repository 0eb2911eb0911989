// The Schemes of int16 and int8. Sums are exact in 32 bits: rounding.h says why none can overflow or saturate.
//
// On Arm, MKLPACK_DOT selects the processor's dot products. Those of x86 are in vnni.h.
#pragma once

#include "_engine/kernels/gemm/narrow.h"

namespace MKLPACK_ISA {

// ---- Adding to each lane the products of its two halves, or of its four bytes ----

#if defined(__aarch64__)

constexpr int32_t lowest_byte = -128;  // Arm multiplies signed bytes by signed ones

// Arm has no instruction for pairs, so b holds its four lanes' first halves, and then their second ones.
MKLPACK_INLINE Words add_halves(Words sum, Words a, Words b) {
    return vmlal_high_laneq_s16(vmlal_laneq_s16(sum, vget_low_s16(int16x8_t(b)), int16x8_t(a), 0), int16x8_t(b),
                                int16x8_t(a), 1);
}

MKLPACK_INLINE Words add_bytes(Words sum, Words a, Words b) {
#ifdef MKLPACK_DOT
    return vdotq_laneq_s32(sum, int8x16_t(b), int8x16_t(a), 0);
#else
    const int8x16_t x = int8x16_t(vdupq_laneq_s32(a, 0)), y = int8x16_t(b);
    return vpadalq_s16(sum, vpaddq_s16(vmull_s8(vget_low_s8(x), vget_low_s8(y)), vmull_high_s8(x, y)));
#endif
}

#else

constexpr int32_t lowest_byte = 0;

MKLPACK_INLINE Words add_halves(Words sum, Words a, Words b) {
    return in_register(sum) + by_halves([](auto x, auto y) MKLPACK_LAMBDA {
        using Integers = typename VectorOf<long long, sizeof x>::type;
        return MKLPACK_X86(madd_epi16)(Integers(x), Integers(y));
    }, a, b);
}

MKLPACK_INLINE Words add_bytes(Words sum, Words a, Words b) {
    using Signed = Vec<int16_t>;
#ifdef __AVX2__
    const Words pairs = by_halves([](auto x, auto y) MKLPACK_LAMBDA {
        using Integers = typename VectorOf<long long, sizeof x>::type;
        return MKLPACK_X86(maddubs_epi16)(Integers(x), Integers(y));
    }, a, b);
#else
    using Unsigned = Vec<uint16_t>;
    const Signed even = Signed(Unsigned(a) & 255) * (Signed(Unsigned(b) << 8) >> 8);
    const Words pairs = Words(even + Signed(Unsigned(a) >> 8) * (Signed(b) >> 8));
#endif
    return add_halves(sum, pairs, Words(Signed{} + 1));
}

#endif

// A panel's header holds a line of each of a unit's two words.
template <class Unit>
void write_header(const Unit& unit, char* lane) {
    static_assert(sizeof unit == 8);
    memcpy(lane, &unit, 4);
    memcpy(lane + line_bytes, reinterpret_cast<const char*>(&unit) + 4, 4);
}

// A row's header ends in its scale.
struct Int16 : NarrowScheme {
    using Sum = Words;
    static constexpr Size depth = 2, span = int16_most_pairs, header = 2 * line_bytes, left_header = 32;
    static constexpr int sums = registers * 3 / 4, rows = lesser(6, sums / line_vectors);

    static void round_unit(const float* weights, Size k, char* values, char* lane, float most = int16_most) {
        write_header(round_unit_to_int16(weights, k, reinterpret_cast<int16_t*>(values), most), lane);
    }

    static void round_row(const float* row, Size k, char* out, float most = int16_most) {
        const float scale = round_to_int16(row, k, reinterpret_cast<int16_t*>(out), most);
        memcpy(out - sizeof scale, &scale, sizeof scale);
    }

#ifdef __aarch64__
    static void place(const char* word, char* line, Size lane) {
        for (int half = 0; half < 2; ++half) memcpy(line + lane / 4 * 16 + half * 8 + lane % 4 * 2, word + half * 2, 2);
    }
#endif

    static MKLPACK_INLINE Sum step(Sum sum, Words a, Words b) { return add_halves(sum, a, b); }
    static MKLPACK_INLINE Singles result(Sum sum, const char* a, const char* b) {
        return int16_value(sum, read<Singles>(b), read<Singles>(b + line_bytes), read<float>(a - sizeof(float)));
    }
};

// A row's header ends in its Levels.
struct Int8 : NarrowScheme {
    using Sum = Words;
    static constexpr Size depth = 4, span = PTRDIFF_MAX / 2, header = 2 * line_bytes, left_header = 16;
#ifdef MKLPACK_DOT
    static constexpr int sums = registers * 3 / 4;
#else
    static constexpr int sums = registers == 32 ? 24 : 10;  // a step needs two more registers
#endif
    static constexpr int rows = lesser(6, sums / line_vectors);

    static void round_unit(const float* weights, Size k, char* values, char* lane) {
        write_header(round_unit_to_int8(weights, k, reinterpret_cast<int8_t*>(values)), lane);
    }

    static void round_row(const float* row, Size k, char* out) {
        const Levels levels = round_row_to_int8(row, k, lowest_byte, reinterpret_cast<uint8_t*>(out));
        memcpy(out - sizeof levels, &levels, sizeof levels);
    }

    static MKLPACK_INLINE Sum step(Sum sum, Words a, Words b) { return add_bytes(sum, a, b); }
    static MKLPACK_INLINE Singles result(Sum sum, const char* a, const char* b) {
        return int8_value(sum, read<Singles>(b), read<Words>(b + line_bytes), read<Levels>(a - sizeof(Levels)));
    }
};

}  // namespace MKLPACK_ISA
