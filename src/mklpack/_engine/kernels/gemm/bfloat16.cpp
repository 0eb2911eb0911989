// Products on bfloat16 weights, summed in float32.
//
// MKLPACK_DOT selects AVX-512's dot product of bfloat16 pairs; the test build imitates it.
#include "_engine/kernels/gemm/narrow.h"

namespace MKLPACK_ISA {
namespace {

struct Bfloat16 : NarrowScheme {
    using Sum = Singles;
    static constexpr Size depth = 2, span = 256, header = 0, left_header = 0;
    static constexpr int sums = registers * 3 / 4, rows = lesser(6, sums / line_vectors);

    static MKLPACK_INLINE Singles low_halves(Words pairs) { return Singles(Vec<uint32_t>(pairs) << 16); }
    static MKLPACK_INLINE Singles result(Sum sum, const char*, const char*) { return sum; }

    static void round_unit(const float* weights, Size k, char* values, char*) {
        round_to_bfloat16(weights, k, reinterpret_cast<uint16_t*>(values));
    }

#ifdef MKLPACK_DOT
    static MKLPACK_INLINE Sum step(Sum sum, Words a, Words b) {
#ifdef MKLPACK_EMULATED
        return fma(low_halves(a), low_halves(b), fma(Singles(a & -0x10000), Singles(b & -0x10000), sum));
#else
        return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
#endif
    }
    static void round_row(const float* row, Size k, char* out) { round_unit(row, k, out, nullptr); }
#else
    // Weights are widened as they are loaded, and the rows stay float32.
    static constexpr Size left_bytes = 8;
    static constexpr int parts = 2;

    static MKLPACK_INLINE Singles left(const char* p) { return splat(read<float>(p)); }
    static MKLPACK_INLINE Singles right(const char* p, int part) {
        static const volatile Words high = Words{} - 0x10000;  // read each time: a full tile has no register for it
        return part ? Singles(read<Words>(p) & high) : low_halves(read<Words>(p));
    }
    static MKLPACK_INLINE Sum step(Sum sum, Singles a, Singles b) { return fma(a, b, sum); }
    static void round_row(const float* row, Size k, char* out) {
        float* copy = reinterpret_cast<float*>(out);
        for_vectors<float>(k, [&](Size i, auto count) { store(copy + i, load(row + i, count)); });
    }
#endif
};

}  // namespace

extern const Format bfloat16_format = narrow_format<Bfloat16>;

}  // namespace MKLPACK_ISA
