// The vector type of this build and the few operations that the compiler's vector extension lacks.
//
// Every kernel source is compiled once per instruction set, with MKLPACK_ISA naming a namespace of its own and
// MKLPACK_VECTOR_BYTES the width. The kernels use no inline function from outside that namespace, not even
// std::min: the linker would keep one build's copy for all of them.
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include <type_traits>
#include <utility>

#if defined(__AVX__)
#include <immintrin.h>
#elif defined(__x86_64__)
#include <emmintrin.h>  // a tenth as long to read
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "_engine/kernels/kernels.h"

#define MKLPACK_INLINE inline __attribute__((always_inline))
#define MKLPACK_LAMBDA __attribute__((always_inline))
#define MKLPACK_OUT_OF_LINE __attribute__((noinline))
#define MKLPACK_SET_UP __attribute__((cold))  // runs once for a layer, and so is compiled for size
#define MKLPACK_UNROLL _Pragma("GCC unroll 32")
#define MKLPACK_KEEP_ROLLED _Pragma("GCC unroll 1")

// The intrinsic for this width. The test build has 64-byte vectors and no such instructions: see by_halves.
#if defined(__AVX512F__)
#define MKLPACK_X86(name) _mm512_##name
#elif defined(__AVX2__)
#define MKLPACK_X86(name) _mm256_##name
#elif defined(__x86_64__)
#define MKLPACK_X86(name) _mm_##name
#endif
#if MKLPACK_VECTOR_BYTES == 64 && !defined(__AVX512F__)
#define MKLPACK_EMULATED 1
#endif

namespace MKLPACK_ISA {

using Size = ptrdiff_t;

constexpr Size vector_bytes = MKLPACK_VECTOR_BYTES;
#if defined(__aarch64__)
constexpr int registers = 32;
#else
constexpr int registers = vector_bytes == 64 ? 32 : 16;
#endif

template <class T, Size bytes = vector_bytes>
struct VectorOf {
    typedef T type __attribute__((vector_size(bytes)));
    typedef T unaligned __attribute__((vector_size(bytes), aligned(sizeof(T))));
};

template <class T> using Vec = typename VectorOf<T>::type;
template <class V> using Element = std::decay_t<decltype(std::declval<V>()[0])>;
template <class T> constexpr Size lanes = vector_bytes / Size(sizeof(T));
template <class V> constexpr bool is_float = sizeof(Element<V>) == 4;
template <class V> using Bits = Vec<std::conditional_t<is_float<V>, uint32_t, uint64_t>>;

constexpr Size lesser(Size a, Size b) { return a < b ? a : b; }
constexpr Size divide_up(Size n, Size by) { return (n + by - 1) / by; }
constexpr Size round_up(Size n, Size to) { return divide_up(n, to) * to; }
// The size of the fewest equal parts of n that are at most `most`. The last may be smaller.
constexpr Size even_share(Size n, Size most) { return n > most ? divide_up(n, divide_up(n, most)) : n; }

template <class T>
MKLPACK_INLINE T* row_of(const Rows& m, Size row) {
    return reinterpret_cast<T*>(m.data + row * m.stride);
}

template <class T>
MKLPACK_INLINE Vec<T> splat(T x) { return x - Vec<T>{}; }  // not a sum, which would lose the sign of -0

template <class V>
MKLPACK_INLINE V constant(double x) { return splat(Element<V>(x)); }

// 0, 1, 2 and so on.
template <class T>
MKLPACK_INLINE Vec<T> lane_numbers() {
    Vec<T> numbers{};
    MKLPACK_UNROLL
    for (Size i = 0; i < lanes<T>; ++i) numbers[i] = T(i);
    return numbers;
}

// ---- Memory ----

template <class T>
MKLPACK_INLINE Vec<T> load(const T* p) { return *reinterpret_cast<const typename VectorOf<T>::unaligned*>(p); }

template <class T>
MKLPACK_INLINE void store(T* p, Vec<T> v) { *reinterpret_cast<typename VectorOf<T>::unaligned*>(p) = v; }

// How many lanes take part: all of them, or the first Size at the end of an array.
struct Whole {};

template <class T> constexpr Size lanes_in(Whole) { return lanes<T>; }
template <class T> constexpr Size lanes_in(Size count) { return count; }

template <class T> MKLPACK_INLINE Vec<T> load(const T* p, Whole) { return load(p); }
template <class T> MKLPACK_INLINE void store(T* p, Vec<T> v, Whole) { store(p, v); }

// These move the first n lanes. The others read as zero, and their memory is not touched.
#if defined(__AVX512F__)

template <class T>
MKLPACK_INLINE __mmask16 first_lanes(Size n) { return __mmask16((1u << n * Size(sizeof(T) / 4)) - 1); }

template <class T>
MKLPACK_INLINE Vec<T> load(const T* p, Size n) { return Vec<T>(_mm512_maskz_loadu_ps(first_lanes<T>(n), p)); }

template <class T>
MKLPACK_INLINE void store(T* p, Vec<T> v, Size n) { _mm512_mask_storeu_ps(p, first_lanes<T>(n), __m512(v)); }

#elif defined(__AVX2__) && MKLPACK_VECTOR_BYTES == 32

template <class T>
MKLPACK_INLINE __m256i first_lanes(Size n) {
    const int words = int(n * Size(sizeof(T) / 4));
    return _mm256_cmpgt_epi32(_mm256_set1_epi32(words), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}

template <class T>
MKLPACK_INLINE Vec<T> load(const T* p, Size n) {
    return Vec<T>(_mm256_maskload_ps(reinterpret_cast<const float*>(p), first_lanes<T>(n)));
}

template <class T>
MKLPACK_INLINE void store(T* p, Vec<T> v, Size n) {
    _mm256_maskstore_ps(reinterpret_cast<float*>(p), first_lanes<T>(n), __m256(v));
}

#else

// Without masks these branch on each lane, which is too much code for the tail of every loop. Being static, they let
// GCC see that they spare their callers' registers.
template <class T>
static MKLPACK_OUT_OF_LINE Vec<T> load(const T* p, Size n) {
    Vec<T> v{};
    MKLPACK_UNROLL
    for (Size i = 0; i < lanes<T>; ++i)
        if (i < n) v[i] = p[i];
    return v;
}

template <class T>
static MKLPACK_OUT_OF_LINE void store(T* p, Vec<T> v, Size n) {
    MKLPACK_UNROLL
    for (Size i = 0; i < lanes<T>; ++i)
        if (i < n) p[i] = v[i];
}

#endif

// Calls body(offset, count) on each vector of n elements. The tail runs the same arithmetic as the rest.
template <class T, class Body>
MKLPACK_INLINE void for_vectors(Size n, Body body) {
    Size i = 0;
    for (; i + lanes<T> <= n; i += lanes<T>) body(i, Whole{});
    if (i < n) body(i, n - i);
}

// Stops the compiler from loading v again for each use.
template <class V>
MKLPACK_INLINE V in_register(V v) {
#if defined(__x86_64__) && !defined(MKLPACK_EMULATED)
    asm("" : "+v"(v));
#endif
    return v;
}

// ---- Arithmetic ----

#ifdef MKLPACK_X86
// Applies an intrinsic: at once, or in the test build to each half of the vectors.
template <class Operation, class V, class... More>
MKLPACK_INLINE V by_halves(Operation operation, V first, More... more) {
#ifdef MKLPACK_EMULATED
    using Half = typename VectorOf<Element<V>, 32>::type;
    const auto half = [](const V& v, int which) MKLPACK_LAMBDA {
        Half part;
        memcpy(&part, reinterpret_cast<const char*>(&v) + 32 * which, 32);
        return part;
    };
    const Half halves[2] = {Half(operation(half(first, 0), half(more, 0)...)),
                            Half(operation(half(first, 1), half(more, 1)...))};
    memcpy(&first, halves, 64);
    return first;
#else
    return V(operation(first, more...));
#endif
}

#define MKLPACK_INTRINSIC(name, ...)                                            \
    by_halves([](auto... v) MKLPACK_LAMBDA {                                    \
        if constexpr (is_float<V>) return MKLPACK_X86(name##_ps)(v...);         \
        else return MKLPACK_X86(name##_pd)(v...);                               \
    }, __VA_ARGS__)
#endif

// a * b + c: fused wherever the processor can, and never by the compiler's own choice.
template <class V>
MKLPACK_INLINE V fma(V a, V b, V c) {
#if defined(__FMA__)
    return MKLPACK_INTRINSIC(fmadd, a, b, c);
#elif defined(__aarch64__)
    if constexpr (is_float<V>) return vfmaq_f32(c, a, b);
    else return vfmaq_f64(c, a, b);
#else
    return a * b + c;
#endif
}

// at_most, at_least and clamp keep a NaN in x.
template <class V>
MKLPACK_INLINE V at_most(V x, V limit) {
#ifdef MKLPACK_X86
    return MKLPACK_INTRINSIC(min, limit, x);
#else
    return limit < x ? limit : x;
#endif
}

template <class V>
MKLPACK_INLINE V at_least(V x, V limit) {
#ifdef MKLPACK_X86
    return MKLPACK_INTRINSIC(max, limit, x);
#else
    return limit > x ? limit : x;
#endif
}

template <class V>
MKLPACK_INLINE V clamp(V x, double low, double high) {
    return at_most(at_least(x, constant<V>(low)), constant<V>(high));
}

template <class V>
MKLPACK_INLINE V sqrt(V x) {
#ifdef MKLPACK_X86
    return MKLPACK_INTRINSIC(sqrt, x);
#else
    for (Size i = 0; i < lanes<Element<V>>; ++i) x[i] = Element<V>(__builtin_sqrt(x[i]));
    return x;
#endif
}

template <class V> MKLPACK_INLINE Bits<V> sign_of(V x) { return Bits<V>(x) & Bits<V>(constant<V>(-0.0)); }
template <class V> MKLPACK_INLINE V abs(V x) { return V(Bits<V>(x) & ~Bits<V>(constant<V>(-0.0))); }
template <class V> MKLPACK_INLINE V negative_abs(V x) { return V(Bits<V>(x) | Bits<V>(constant<V>(-0.0))); }

// ---- Between lanes ----

// The lanes so numbered, where those of b follow those of a.
template <size_t... lane, class V>
MKLPACK_INLINE V shuffle(V a, V b) {
#ifdef __clang__
    return __builtin_shufflevector(a, b, lane...);
#else
    return __builtin_shuffle(a, b, Bits<V>{lane...});
#endif
}

// Exchanges the off-diagonal blocks of `span` lanes between two rows of a square.
template <Size span, class V, size_t... i>
MKLPACK_INLINE void swap_blocks(V& a, V& b, std::index_sequence<i...>) {
    constexpr Size n = sizeof...(i);
    const V low = shuffle<(i & span ? n + i - span : i)...>(a, b);
    b = shuffle<(i & span ? n + i : i + span)...>(a, b);
    a = low;
}

// Combines all the lanes, and leaves the result in each.
template <class V, class Operation, Size span = lanes<Element<V>> / 2>
MKLPACK_INLINE V across_lanes(V v, Operation operation) {
    V other = v;
    swap_blocks<span>(v, other, std::make_index_sequence<lanes<Element<V>>>{});
    if constexpr (span > 1) return across_lanes<V, Operation, span / 2>(operation(v, other), operation);
    else return operation(v, other);
}

template <class V>
MKLPACK_INLINE V sum_in_each_lane(V v) { return across_lanes(v, [](V a, V b) MKLPACK_LAMBDA { return a + b; }); }

template <class V>
MKLPACK_INLINE V maximum_in_each_lane(V v) {
    return across_lanes(v, [](V a, V b) MKLPACK_LAMBDA { return at_least(a, b); });
}

template <class V>
MKLPACK_INLINE Element<V> sum_of_lanes(V v) { return sum_in_each_lane(v)[0]; }

// Transposes the square held in lanes<T> vectors.
template <class T, Size span = lanes<T> / 2>
MKLPACK_INLINE void transpose(Vec<T>* square) {
    MKLPACK_UNROLL
    for (Size i = 0; i < lanes<T>; ++i)
        if (!(i & span)) swap_blocks<span>(square[i], square[i + span], std::make_index_sequence<lanes<T>>{});
    if constexpr (span > 1) transpose<T, span / 2>(square);
}

}  // namespace MKLPACK_ISA
