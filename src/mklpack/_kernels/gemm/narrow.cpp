// Products on bfloat16 and int8 weights. Sums are 32 bits wide throughout, and none can saturate.
//
// MKLPACK_BF16 and MKLPACK_VNNI select the AVX-512 dot-product instructions; the test build imitates them.
#include "_kernels/gemm/narrowing.h"
#include "_kernels/gemm/panels.h"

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

// Copies four bytes to every lane: as a float, which takes no arithmetic unit on AMD processors.
template <size_t... i>
MKLPACK_INLINE Words splat_word(float word, std::index_sequence<i...>) {
    return Words(in_register(Floats{(void(i), word)...}));
}
MKLPACK_INLINE Words splat_word(const char* p) {
    return splat_word(read<float>(p), std::make_index_sequence<lanes<float>>{});
}

MKLPACK_INLINE Floats low_halves(Words pairs) { return Floats(Vec<uint32_t>(pairs) << 16); }

struct Bfloat16 {
    using Out = float;
    using Sum = Floats;
    static constexpr bool cached = false;
    static constexpr Size depth = 2, span = 256, header = 0, left_header = 0;

    static MKLPACK_INLINE Floats result(Sum sum, const char*, const char*) { return sum; }

    static void narrow_weights(const float* column, Size k, char* values, char*) {
        narrow_to_bfloat16(column, k, reinterpret_cast<uint16_t*>(values));
    }

#ifdef MKLPACK_BF16
    static constexpr Size left_bytes = 4;
    static constexpr int parts = 1, sums = 24, rows = 6;

    static MKLPACK_INLINE Words left(const char* p) { return splat_word(p); }
    static MKLPACK_INLINE Words right(const char* p, int) { return read<Words>(p); }
    static MKLPACK_INLINE Sum step(Sum sum, Words a, Words b) {
#ifdef MKLPACK_EMULATED
        return fma(low_halves(a), low_halves(b), fma(Floats(a & -0x10000), Floats(b & -0x10000), sum));
#else
        return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
#endif
    }
    static void narrow_row(const float* row, Size k, char* out) { narrow_weights(row, k, out, nullptr); }
#else
    // Weights are widened as they are loaded, and the rows stay float32.
    static constexpr Size left_bytes = 8;
    static constexpr int parts = 2, sums = registers * 3 / 4, rows = lesser(6, sums / line_vectors);

    static MKLPACK_INLINE Floats left(const char* p) { return splat(read<float>(p)); }
    static MKLPACK_INLINE Floats right(const char* p, int part) {
        static const volatile Words high = Words{} - 0x10000;  // read each time: a full tile has no register for it
        return part ? Floats(read<Words>(p) & high) : low_halves(read<Words>(p));
    }
    static MKLPACK_INLINE Sum step(Sum sum, Floats a, Floats b) { return fma(a, b, sum); }
    static void narrow_row(const float* row, Size k, char* out) { memcpy(out, row, size_t(k) * sizeof(float)); }
#endif
};

// A panel's header holds a line of scales and a line of column sums. A row's holds its Levels.
struct Int8 {
    using Out = float;
    using Sum = Words;
    static constexpr bool cached = false;
    static constexpr Size depth = 4, span = PTRDIFF_MAX / 2, header = 2 * line_bytes;
    static constexpr Size left_bytes = 4, left_header = sizeof(Levels);
    static constexpr int parts = 1, sums = registers == 32 ? 24 : 10, rows = lesser(6, sums / line_vectors);

    static void narrow_weights(const float* column, Size k, char* values, char* lane) {
        const Unit unit = narrow_to_signed(column, k, reinterpret_cast<int8_t*>(values));
        memcpy(lane, &unit.scale, 4);
        memcpy(lane + line_bytes, &unit.sum, 4);
    }

    static void narrow_row(const float* row, Size k, char* out) {
        const Levels levels = narrow_to_unsigned(row, k, reinterpret_cast<uint8_t*>(out));
        memcpy(out - left_header, &levels, sizeof levels);
    }

    static MKLPACK_INLINE Words left(const char* p) { return splat_word(p); }
    static MKLPACK_INLINE Words right(const char* p, int) { return read<Words>(p); }

    // Adds the four products of unsigned bytes in a with signed bytes in b to each lane.
    static MKLPACK_INLINE Sum step(Sum sum, Words a, Words b) {
#if defined(MKLPACK_VNNI) && defined(MKLPACK_EMULATED)
        for (int i = 0; i < 4; ++i) sum += (a >> 8 * i & 255) * (Words(Vec<uint32_t>(b) << (24 - 8 * i)) >> 24);
        return sum;
#elif defined(MKLPACK_VNNI)
        return Words(_mm512_dpbusd_epi32(__m512i(sum), __m512i(a), __m512i(b)));
#elif defined(__AVX2__)
        return in_register(sum) + by_halves([](auto x, auto y) MKLPACK_LAMBDA {
            using Integers = typename VectorOf<long long, sizeof x>::type;
            const Integers pairs = MKLPACK_X86(maddubs_epi16)(Integers(x), Integers(y));
            return MKLPACK_X86(madd_epi16)(pairs, MKLPACK_X86(set1_epi16)(1));
        }, a, b);
#else
        using Signed = Vec<int16_t>;
        using Unsigned = Vec<uint16_t>;
        const Signed even = Signed(Unsigned(a) & 255) * (Signed(Unsigned(b) << 8) >> 8);
        const Words pairs = Words(even + Signed(Unsigned(a) >> 8) * (Signed(b) >> 8));
        return sum + (Words(Vec<uint32_t>(pairs) << 16) >> 16) + (pairs >> 16);
#endif
    }

    static MKLPACK_INLINE Floats result(Sum sum, const char* a, const char* b) {
        const Levels row = read<Levels>(a - left_header);
        const Floats scale = read<Floats>(b) * row.scale;  // first: either alone could overflow the sum
        return __builtin_convertvector(sum - row.zero * read<Words>(b + line_bytes), Floats) * scale;
    }
};

// Narrow weights come as PyTorch keeps them: transposed, with each output's weights in one row.
template <class Scheme>
int pack(Rows b, int, Size k, Size m, void* packed) {
    const Size lines = divide_up(k, Scheme::depth), stride = panel_bytes<Scheme>(k);
    char* values = static_cast<char*>(__builtin_calloc(size_t(lines) + 1, 4));
    if (!values) return 1;
    memset(packed, 0, packed_bytes<Scheme>(k, m));
    for (Size column = 0; column < m; ++column) {
        constexpr Size wide = panel_columns<float>;
        char* lane = static_cast<char*>(packed) + column / wide * stride + column % wide * 4;
        Scheme::narrow_weights(row_of<const float>(b, column), k, values, lane);
        for (Size line = 0; line < lines; ++line)
            memcpy(lane + Scheme::header + line * line_bytes, values + line * 4, 4);
    }
    __builtin_free(values);
    return 0;
}

template <class Scheme>
Size narrow_stride(Size k) {
    const Size bytes = Scheme::left_header + divide_up(k, Scheme::depth) * Scheme::left_bytes;
    return (divide_up(bytes, line_bytes) | 1) * line_bytes;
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
                        narrow<Scheme>, multiply<Scheme>, 0, 1};

}  // namespace

const Format* bfloat16_format() { return &format<Bfloat16>; }
const Format* int8_format() { return &format<Int8>; }

}  // namespace MKLPACK_ISA
