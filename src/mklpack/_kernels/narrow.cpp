// Products on bfloat16 and int8 weights. Sums are 32 bits wide throughout, and none can saturate.
//
// MKLPACK_BF16 and MKLPACK_VNNI select the AVX-512 dot-product instructions; the test build imitates them.
#include "narrowing.h"
#include "panels.h"

namespace MKLPACK_ISA {
namespace {

using Floats = Vec<float>;
using Words = Vec<int32_t>;

template <class T>
MKLPACK_INLINE T read(const char* p) {
    T value;
    memcpy(&value, p, sizeof value);
    return value;
}

MKLPACK_INLINE Floats low_halves(Words pairs) { return Floats(Vec<uint32_t>(pairs) << 16); }
MKLPACK_INLINE Floats high_halves(Words pairs) { return Floats(Vec<uint32_t>(pairs) & 0xffff0000); }

struct Bfloat16 {
    using Out = float;
    using Sum = Floats;
    static constexpr Size depth = 2, span = 256, header = 0, left_header = 0;

    static MKLPACK_INLINE Floats result(Sum sum, const char*, const char*) { return sum; }

    static void narrow_weights(const float* column, Size k, char* values, char*) {
        narrow_to_bfloat16(column, k, reinterpret_cast<uint16_t*>(values));
    }

#ifdef MKLPACK_BF16
    static constexpr Size left_bytes = 4;
    static constexpr int sums = 24, rows = 6;

    static MKLPACK_INLINE Words left(const char* p) { return splat(read<int32_t>(p)); }
    static MKLPACK_INLINE Words right(const char* p) { return in_register(read<Words>(p)); }
    static MKLPACK_INLINE Sum step(Sum sum, Words a, Words b) {
#ifdef MKLPACK_EMULATED
        return fma(low_halves(a), low_halves(b), fma(high_halves(a), high_halves(b), sum));
#else
        return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
#endif
    }
    static void narrow_row(const float* row, Size k, char* out) { narrow_weights(row, k, out, nullptr); }
#else
    // Weights are widened as they are loaded, and the rows stay float32.
    struct Pair {
        Floats even, odd;
    };
    static constexpr Size left_bytes = 8;
    static constexpr int sums = registers == 32 ? 20 : 10, rows = lesser(5, sums / line_vectors);

    static MKLPACK_INLINE const char* left(const char* p) { return p; }
    static MKLPACK_INLINE Pair right(const char* p) {
        const Words pairs = read<Words>(p);
        return {low_halves(pairs), high_halves(pairs)};
    }
    static MKLPACK_INLINE Sum step(Sum sum, const char* a, const Pair& b) {
        return fma(splat(read<float>(a + 4)), b.odd, fma(splat(read<float>(a)), b.even, sum));
    }
    static void narrow_row(const float* row, Size k, char* out) { memcpy(out, row, size_t(k) * sizeof(float)); }
#endif
};

// A panel's header holds a line of scales and a line of column sums. A row's holds its scale.
struct Int8 {
    using Out = float;
    using Sum = Words;
    static constexpr Size depth = 4, span = PTRDIFF_MAX / 2, header = 2 * line_bytes, left_header = 4;

    static void narrow_weights(const float* column, Size k, char* values, char* lane) {
        int8_t* bytes = reinterpret_cast<int8_t*>(values);
        const float scale = narrow_to_int8(column, k, bytes);
        int32_t sum = 0;
        for (Size i = 0; i < k; ++i) sum += bytes[i];
        memcpy(lane, &scale, 4);
        memcpy(lane + line_bytes, &sum, 4);
    }

    static int8_t* narrow_signed(const float* row, Size k, char* out) {
        int8_t* bytes = reinterpret_cast<int8_t*>(out);
        const float scale = narrow_to_int8(row, k, bytes);
        memcpy(out - left_header, &scale, 4);
        return bytes;
    }

    static MKLPACK_INLINE Floats scaled(Words sum, const char* a, const char* b) {
        return __builtin_convertvector(sum, Floats) * read<Floats>(b) * read<float>(a - left_header);
    }

    // Byte i of each lane, with its sign.
    static MKLPACK_INLINE Words byte_of(Words w, int i) { return Words(Vec<uint32_t>(w) << (24 - 8 * i)) >> 24; }

    static MKLPACK_INLINE Words right(const char* p) { return in_register(read<Words>(p)); }

#if defined(MKLPACK_VNNI)
    // The instruction wants unsigned rows: they carry an offset of 128, which the column sums take out again.
    // The sums may wrap on the way, and are exact at the end.
    static constexpr Size left_bytes = 4;
    static constexpr int sums = 24, rows = 6;

    static MKLPACK_INLINE Words left(const char* p) { return splat(read<int32_t>(p)); }
    static MKLPACK_INLINE Sum step(Sum sum, Words a, Words b) {
#ifdef MKLPACK_EMULATED
        for (int i = 0; i < 4; ++i) sum = Words(Vec<uint32_t>(sum) + Vec<uint32_t>((a >> 8 * i & 255) * byte_of(b, i)));
        return sum;
#else
        return Words(_mm512_dpbusd_epi32(__m512i(sum), __m512i(a), __m512i(b)));
#endif
    }
    static MKLPACK_INLINE Floats result(Sum sum, const char* a, const char* b) {
        return scaled(Words(Vec<uint32_t>(sum) - (read<Vec<uint32_t>>(b + line_bytes) << 7)), a, b);
    }
    static void narrow_row(const float* row, Size k, char* out) {
        int8_t* bytes = narrow_signed(row, k, out);
        for (Size i = 0; i < k; ++i) bytes[i] = int8_t(bytes[i] ^ -128);
    }
#else
    static constexpr Size left_bytes = 4;
    static MKLPACK_INLINE Floats result(Sum sum, const char* a, const char* b) { return scaled(sum, a, b); }
    static void narrow_row(const float* row, Size k, char* out) { narrow_signed(row, k, out); }

#if defined(__AVX2__) && MKLPACK_VECTOR_BYTES == 32
    // The byte product saturates beyond 32767 a pair. Moving the row's signs onto the weights keeps both factors
    // within 127, and a pair within 32258.
    static constexpr int sums = 8, rows = 4;
    struct Signed {
        __m256i value, size;
    };
    static MKLPACK_INLINE Signed left(const char* p) {
        const __m256i value = _mm256_set1_epi32(read<int32_t>(p));
        return {value, _mm256_abs_epi8(value)};
    }
    static MKLPACK_INLINE Sum step(Sum sum, const Signed& a, Words b) {
        const __m256i pairs = _mm256_maddubs_epi16(a.size, _mm256_sign_epi8(__m256i(b), a.value));
        return in_register(sum + Words(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1))));
    }
#else
    // Even and odd bytes are widened to 16 bits and multiplied in pairs.
    static constexpr int sums = registers / 2, rows = lesser(4, sums / line_vectors);
    static MKLPACK_INLINE Words left(const char* p) { return splat(read<int32_t>(p)); }
    static MKLPACK_INLINE Words pair_products(Vec<int16_t> a, Vec<int16_t> b) {
#ifdef MKLPACK_X86
        return Words(by_halves([](auto x, auto y) MKLPACK_LAMBDA {
            using Integers = typename VectorOf<long long, sizeof x>::type;
            return MKLPACK_X86(madd_epi16)(Integers(x), Integers(y));
        }, a, b));
#else
        const Words products = Words(a * b);
        return (Words(Vec<uint32_t>(products) << 16) >> 16) + (products >> 16);
#endif
    }
    static MKLPACK_INLINE Sum step(Sum sum, Words a, Words b) {
        const auto even = [](Words w) MKLPACK_LAMBDA { return Vec<int16_t>(Vec<uint16_t>(w) << 8) >> 8; };
        const auto odd = [](Words w) MKLPACK_LAMBDA { return Vec<int16_t>(w) >> 8; };
        return sum + pair_products(even(a), even(b)) + pair_products(odd(a), odd(b));
    }
#endif
#endif
};

// Narrow weights come as PyTorch keeps them: transposed, with each output's weights in one row.
template <class Scheme>
int pack(Rows b, int, Size k, Size m, void* packed) {
    const Size lines = divide_up(k, Scheme::depth), stride = panel_bytes<Scheme>(k);
    char* values = static_cast<char*>(__builtin_calloc(size_t(lines) + 1, 4));
    if (!values) return 1;
    memset(packed, 0, packed_bytes<Scheme>(k, m));
    for (Size column = 0; column < m; ++column) {
        char* lane = static_cast<char*>(packed) + column / panel_columns<float> * stride + column % panel_columns<float> * 4;
        Scheme::narrow_weights(row_of<const float>(b, column), k, values, lane);
        for (Size line = 0; line < lines; ++line) memcpy(lane + Scheme::header + line * line_bytes, values + line * 4, 4);
    }
    __builtin_free(values);
    return 0;
}

template <class Scheme>
Size narrow_stride(Size k) {
    return (divide_up(Scheme::left_header + divide_up(k, Scheme::depth) * Scheme::left_bytes, line_bytes) | 1) * line_bytes;
}

template <class Scheme>
void narrow(Rows a, Size rows, Size k, Rows narrowed) {
    for (Size r = 0; r < rows; ++r) {
        char* out = row_of<char>(narrowed, r) + Scheme::left_header;
        // The last line may be part full.
        memset(out + (k - 1) / Scheme::depth * Scheme::left_bytes, 0, Scheme::left_bytes);
        Scheme::narrow_row(row_of<const float>(a, r), k, out);
    }
}

template <class Scheme>
constexpr Format format{block_columns<float>, packed_bytes<Scheme>, pack<Scheme>, narrow_stride<Scheme>,
                        narrow<Scheme>, multiply<Scheme>, 0};

}  // namespace

const Format* bfloat16_format() { return &format<Bfloat16>; }
const Format* int8_format() { return &format<Int8>; }

}  // namespace MKLPACK_ISA
