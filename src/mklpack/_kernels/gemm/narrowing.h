// Rounding to bfloat16 and int8, so that both backends hold the same narrow numbers.
#pragma once

#include "_kernels/simd/vec.h"

namespace MKLPACK_ISA {

// To nearest, ties to even, in the upper half of each lane. NaN stays NaN, and nothing finite becomes inf.
MKLPACK_INLINE Vec<uint32_t> round_to_bfloat16(Vec<float> x) {
    const Vec<uint32_t> bits = Vec<uint32_t>(x);
    const Vec<uint32_t> rounded = bits + 0x7fff + (bits >> 16 & 1), cut = x == x ? bits : bits | 0x400000;
    return (abs(x) < 0x1.fep127f ? rounded : cut) & 0xffff0000;
}

// Writes n values as bfloat16.
inline void narrow_to_bfloat16(const float* x, Size n, uint16_t* out) {
    for_vectors<float>(n, [&](Size i, auto count) {
        using Halves = VectorOf<uint16_t, vector_bytes / 2>::type;
        const Halves halves = __builtin_convertvector(round_to_bfloat16(load(x + i, count)) >> 16, Halves);
        if constexpr (std::is_same_v<decltype(count), Whole>) memcpy(out + i, &halves, sizeof halves);
        else memcpy(out + i, &halves, size_t(count) * 2);
    });
}

// ---- int8: unsigned rows times signed weights ----
//
// Without VNNI, x86 adds each two neighbouring products in 16 bits, and saturates. So no two neighbouring weights
// may sum to more than 127 in size: then a pair of products is within 255 * 127, and 2^17 of them fit 32 bits.

// Writes round(x * factor) + zero, modulo 256.
inline void write_bytes(const float* x, Size n, float factor, int32_t zero, void* out) {
    for_vectors<float>(n, [&](Size i, auto count) {
        // Adding 1.5 * 2^23 rounds, and leaves the two's complement in the last byte.
        const Vec<int32_t> words = Vec<int32_t>(load(x + i, count) * factor + 0x1.8p23f) + zero;
#if defined(__AVX2__) && MKLPACK_VECTOR_BYTES == 32
        const __m256i picked = _mm256_shuffle_epi8(__m256i(words), _mm256_set1_epi32(0x0c080400));
        const __m128i bytes = _mm_unpacklo_epi32(_mm256_castsi256_si128(picked), _mm256_extracti128_si256(picked, 1));
#else
        const auto bytes = __builtin_convertvector(words, VectorOf<int8_t, vector_bytes / 4>::type);
#endif
        if constexpr (std::is_same_v<decltype(count), Whole>) memcpy(static_cast<char*>(out) + i, &bytes, lanes<float>);
        else memcpy(static_cast<char*>(out) + i, &bytes, size_t(count));
    });
}

// The greater in each lane, of floats that are not negative. They order like their bits, with NaN on top.
MKLPACK_INLINE Vec<float> greater(Vec<float> a, Vec<float> b) { return Vec<int32_t>(a) > Vec<int32_t>(b) ? a : b; }

// Whether 127 / size is a usable factor. If not, the values become zeros, with a scale of 0 or NaN.
inline bool has_levels(float size) { return size >= 0x1p-119f && size <= 0x1.fffffep127f; }

// A row is scale * (byte - zero).
struct Levels {
    float scale;
    int32_t zero;
};

// Spreads 255 levels over the row's own range, which is made to hold an exact zero.
inline Levels narrow_to_unsigned(const float* x, Size n, uint8_t* out) {
    Vec<float> above{}, below{};
    for_vectors<float>(n, [&](Size i, auto count) {
        const Vec<float> v = load(x + i, count);
        above = greater(above, v), below = greater(below, -v);  // a negative float is a negative integer too
    });
    above = across_lanes(above, greater), below = across_lanes(below, greater);
    const float half_range = above[0] / 2 + below[0] / 2;
    if (!has_levels(half_range)) {
        memset(out, 0, size_t(n));
        return {half_range * 0, 0};
    }
    const float factor = 127 / half_range;
    const int32_t zero = int32_t(below[0] * factor + 0x1.8p23f - 0x1.8p23f);
    write_bytes(x, n, factor, zero, out);
    return {half_range / 127, zero};
}

// An output unit's weights are scale * byte. The sum of the bytes takes a row's zero out of a product.
struct Unit {
    float scale;
    int32_t sum;
};

inline Unit narrow_to_signed(const float* w, Size n, int8_t* out) {
    Vec<float> halves{};  // of each weight, and of each two neighbours' sum
    for_vectors<float>(n, [&](Size i, auto count) { halves = greater(halves, abs(load(w + i, count) / 2)); });
    for_vectors<float>(n - 1, [&](Size i, auto count) {
        halves = greater(halves, abs(load(w + i, count) / 2 + load(w + i + 1, count) / 2));
    });
    const float half = across_lanes(halves, greater)[0];
    if (!has_levels(half)) {
        memset(out, 0, size_t(n));
        return {half * 0, 0};
    }
    write_bytes(w, n, 63 / half, 0, out);  // 126, since rounding can add 1 to a sum
    int32_t sum = 0;
    for (Size i = 0; i < n; ++i) sum += out[i];
    return {half / 63, sum};
}

}  // namespace MKLPACK_ISA
