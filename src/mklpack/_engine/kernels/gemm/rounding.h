// Rounding to bfloat16, int16 and int8, so that both backends and every instruction set hold the same narrow numbers.
//
// Each function writes whole vectors, so `out` needs room for padded_count(n) values.
#pragma once

#include "_engine/kernels/simd/vec.h"

namespace MKLPACK_ISA {

constexpr Size widest_lanes = 16;
constexpr Size padded_count(Size n) { return round_up(n, widest_lanes); }

// Stores the low byte, or the low half, of each lane.
template <class Narrow>
MKLPACK_INLINE void store_low(Narrow* out, Vec<int32_t> words) {
#if defined(__AVX2__) && MKLPACK_VECTOR_BYTES == 32
    constexpr bool bytes = sizeof(Narrow) == 1;
    const __m256i places = _mm256_set1_epi64x(bytes ? 0x0c080400 : 0x0d0c090805040100);
    const __m256i picked = _mm256_shuffle_epi8(__m256i(words), places);
    const __m128i first = _mm256_castsi256_si128(picked), second = _mm256_extracti128_si256(picked, 1);
    const __m128i low = bytes ? _mm_unpacklo_epi32(first, second) : _mm_unpacklo_epi64(first, second);
#else
    const auto low = __builtin_convertvector(words, typename VectorOf<Narrow, lanes<float> * sizeof(Narrow)>::type);
#endif
    memcpy(out, &low, lanes<float> * sizeof(Narrow));
}

// ---- bfloat16 ----

// To nearest, ties to even. NaN stays NaN, and nothing finite becomes inf.
inline void round_to_bfloat16(const float* values, Size n, uint16_t* out) {
    for_vectors<float>(n, [&](Size i, auto count) MKLPACK_LAMBDA {
        const Vec<float> x = load(values + i, count);
        const Vec<uint32_t> bits = Vec<uint32_t>(x);
        const Vec<uint32_t> rounded = bits + 0x7fff + (bits >> 16 & 1), cut = x == x ? bits : bits | 0x400000;
        store_low(out + i, Vec<int32_t>((abs(x) < 0x1.fep127f ? rounded : cut) >> 16));
    });
}

// ---- What the whole-number formats share ----

// Writes round(x * factor) + zero, modulo the range of Narrow.
template <class Narrow>
MKLPACK_INLINE void write_rounded(const float* x, Size n, float factor, int32_t zero, Narrow* out) {
    for_vectors<float>(n, [&](Size i, auto count) MKLPACK_LAMBDA {
        // Adding 1.5 * 2^23 rounds, and leaves the two's complement in the last bits.
        store_low(out + i, Vec<int32_t>(load(x + i, count) * factor + 0x1.8p23f) + zero);
    });
}

// The greater in each lane, of floats that are not negative. They order like their bits, with NaN on top.
MKLPACK_INLINE Vec<float> greater(Vec<float> a, Vec<float> b) {
    const Vec<int32_t> x = Vec<int32_t>(a), y = Vec<int32_t>(b);
    return Vec<float>(x > y ? x : y);
}

// Whether values of this size can be scaled to whole numbers. If not they become zeros, with a scale of 0 or NaN.
inline bool has_levels(float size) { return size >= 0x1p-119f && size <= 0x1.fffffep127f; }

// ---- int16: rows and weights alike ----
//
// Products are summed in 32 bits over one span of the inputs at a time. Within a span neither a row nor a unit is
// longer than 46,000, plus 50 from rounding. So by Cauchy and Schwarz no sum, whole or partial, reaches 2^31.

constexpr float int16_most = 32766;     // with 1 to spare, for any rounding mode
constexpr float int16_longest = 46000;  // a span's Euclidean length
constexpr Size int16_most_pairs = 256;  // in a span
constexpr Size int16_span(Size k) { return 2 * even_share(divide_up(k, 2), int16_most_pairs); }

// The largest of some values in size, and the largest sum of squares of a span of them.
struct Extent {
    float peak, squares;
};

// That of x * shift. Squares are summed in the same order at every vector width.
MKLPACK_INLINE Extent extent_of(const float* x, Size n, float shift) {
    constexpr Size chains = widest_lanes / lanes<float>;
    const Size span = int16_span(n);
    Vec<float> peak{}, longest{};
    for (const float* end = x + n; x < end;) {
        Vec<float> squares[chains] = {};
        const auto add = [&](Size chain, Vec<float> v) MKLPACK_LAMBDA {
            v *= shift;
            peak = greater(peak, abs(v)), squares[chain] += v * v;
        };
        Size left = lesser(span, end - x);
        for (; left >= widest_lanes; left -= widest_lanes, x += widest_lanes) {
            MKLPACK_UNROLL
            for (Size c = 0; c < chains; ++c) add(c, load(x + c * lanes<float>));
        }
        MKLPACK_UNROLL
        for (Size c = 0; c < chains; ++c) {
            const Size first = c * lanes<float>;
            if (first < left) add(c, load(x + first, lesser(lanes<float>, left - first)));
        }
        x += left;
        MKLPACK_UNROLL
        for (Size half = chains / 2; half > 0; half /= 2)
            for (Size c = 0; c < half; ++c) squares[c] += squares[c + half];
        longest = greater(longest, sum_in_each_lane(squares[0]));
    }
    return {across_lanes(peak, greater)[0], longest[0]};
}

// Whether the squares of values up to this size are sure to stay within float32's range.
inline bool has_plain_squares(float peak) { return peak > 0x1p-40f && peak < 0x1p40f; }

// Returns the scale: the values are scale * out, and none of out is beyond `most`.
inline float round_to_int16(const float* x, Size n, int16_t* out, float most = int16_most) {
    Extent extent = extent_of(x, n, 1);
    const float peak = extent.peak;
    if (!has_plain_squares(peak)) {
        if (!has_levels(peak)) {
            memset(out, 0, size_t(padded_count(n)) * 2);
            return peak * 0;
        }
        if (peak < most * 0x1p-125f) most = peak * 0x1p125f;  // so that the scale is not subnormal
        extent = extent_of(x, n, peak < 1 ? 0x1p80f : 0x1p-80f);
    }
    // The peak gets a whole number, so that it is exact, and so is a row of equal sizes.
    const float fitting = int16_longest * __builtin_sqrtf(extent.peak * extent.peak / extent.squares);
    const float top = (fitting < most ? fitting : most) + 0x1.8p23f - 0x1.8p23f;
    write_rounded(x, n, top / peak, 0, out);
    return peak / top;
}

// An output unit's weights are scale * boost * whole number. The boost is 1, unless a sum times the two would overflow.
struct Int16Unit {
    float scale, boost;
};

inline Int16Unit round_unit_to_int16(const float* w, Size n, int16_t* out, float most = int16_most) {
    const float scale = round_to_int16(w, n, out, most), boost = scale > 0x1p90f ? 0x1p32f : 1;
    return {scale / boost, boost};
}

// In this order, nothing overflows or underflows unless the result does.
MKLPACK_INLINE Vec<float> int16_value(Vec<int32_t> sums, Vec<float> scales, Vec<float> boosts, float row_scale) {
    return __builtin_convertvector(sums, Vec<float>) * scales * row_scale * boosts;
}

// ---- int8: unsigned rows times signed weights ----
//
// Without VNNI, x86 adds each two neighbouring products in 16 bits, and saturates. So no two neighbouring weights
// may sum to more than 127 in size: then a pair of products is within 255 * 127, and 2^17 of them fit 32 bits.

// A row is scale * (byte - zero).
struct Levels {
    float scale;
    int32_t zero;
};

// Spreads 255 levels over the row's own range, which is made to hold an exact zero. The first is written as `lowest`.
inline Levels round_row_to_int8(const float* x, Size n, int32_t lowest, uint8_t* out) {
    Vec<float> above{}, below{};
    for_vectors<float>(n, [&](Size i, auto count) MKLPACK_LAMBDA {
        const Vec<float> v = load(x + i, count);
        above = greater(above, v), below = greater(below, -v);  // a negative float is a negative integer too
    });
    above = across_lanes(above, greater), below = across_lanes(below, greater);
    const float half_range = above[0] / 2 + below[0] / 2;
    if (!has_levels(half_range)) {
        memset(out, 0, size_t(padded_count(n)));
        return {half_range * 0, 0};
    }
    const float factor = 127 / half_range;
    const int32_t zero = int32_t(below[0] * factor + 0x1.8p23f - 0x1.8p23f) + lowest;
    write_rounded(x, n, factor, zero, out);
    return {half_range / 127, zero};
}

// An output unit's weights are scale * byte. The sum of the bytes takes a row's zero out of a product.
struct Int8Unit {
    float scale;
    int32_t sum;
};

inline Int8Unit round_unit_to_int8(const float* w, Size n, int8_t* out) {
    Vec<float> halves{};  // of each weight, and of each two neighbours' sum
    for_vectors<float>(n, [&](Size i, auto count) { halves = greater(halves, abs(load(w + i, count) / 2)); });
    for_vectors<float>(n - 1, [&](Size i, auto count) {
        halves = greater(halves, abs(load(w + i, count) / 2 + load(w + i + 1, count) / 2));
    });
    const float half = across_lanes(halves, greater)[0];
    if (!has_levels(half)) {
        memset(out, 0, size_t(padded_count(n)));
        return {half * 0, 0};
    }
    write_rounded(w, n, 63 / half, 0, out);  // 126, since rounding can add 1 to a sum
    int32_t sum = 0;
    for (Size i = 0; i < n; ++i) sum += out[i];
    return {half / 63, sum};
}

// Either scale alone could overflow the sum, so they meet first; and they stay finite, so that a sum of 0 gives 0.
MKLPACK_INLINE Vec<float> int8_value(Vec<int32_t> sums, Vec<float> scales, Vec<int32_t> unit_sums, Levels row) {
    const Vec<float> scale = at_most(scales * row.scale, splat(0x1.fffffep127f));
    return __builtin_convertvector(sums - row.zero * unit_sums, Vec<float>) * scale;
}

}  // namespace MKLPACK_ISA
