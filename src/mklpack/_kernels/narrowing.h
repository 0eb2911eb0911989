// Rounding to bfloat16 and int8, so that both backends hold the same narrow numbers.
#pragma once

#include "vec.h"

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

// Writes n values as whole numbers from -127 to 127 and returns their scale, which is NaN if any is not finite.
inline float narrow_to_int8(const float* x, Size n, int8_t* out) {
    // Sizes order like their bits, with inf and NaN on top.
    Vec<int32_t> tops{};
    for_vectors<float>(n, [&](Size i, auto count) {
        const Vec<int32_t> size = Vec<int32_t>(abs(load(x + i, count)));
        tops = size > tops ? size : tops;
    });
    int32_t top = 0;
    for (Size i = 0; i < lanes<float>; ++i) top = tops[i] > top ? tops[i] : top;
    float largest;
    memcpy(&largest, &top, sizeof largest);
    const bool finite = top < 0x7f800000;
    if (!finite || largest < 0x1p-119f) {  // 127 / largest would overflow
        memset(out, 0, size_t(n));
        return finite ? 0 : __builtin_nanf("");
    }
    const Vec<float> factor = splat(127 / largest);
    for (Size i = 0; i < n; i += lanes<float>) {
        // Adding 1.5 * 2^23 rounds, and leaves the two's complement in the last byte.
        const bool whole = i + lanes<float> <= n;
        const Vec<float> v = whole ? load(x + i) : load(x + i, n - i);
        const Vec<int32_t> words = Vec<int32_t>(v * factor + 0x1.8p23f);
#if defined(__AVX2__) && MKLPACK_VECTOR_BYTES == 32
        const __m256i picked = _mm256_shuffle_epi8(__m256i(words), _mm256_set1_epi32(0x0c080400));
        const __m128i bytes = _mm_unpacklo_epi32(_mm256_castsi256_si128(picked), _mm256_extracti128_si256(picked, 1));
#else
        const auto bytes = __builtin_convertvector(words, VectorOf<int8_t, vector_bytes / 4>::type);
#endif
        if (whole) memcpy(out + i, &bytes, lanes<float>);
        else memcpy(out + i, &bytes, size_t(n - i));
    }
    return largest / 127;
}

}  // namespace MKLPACK_ISA
