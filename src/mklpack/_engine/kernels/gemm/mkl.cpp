// The mkl backend: packed products, plain ones for weight gradients, and VML.
//
// The _64 entry points do not depend on MKL_INTERFACE_LAYER. This file is compiled for the baseline and for AVX2,
// which halves the time of rounding and scaling around a narrow product.
#include <mkl_cblas.h>
#include <mkl_service.h>
#include <mkl_vml.h>

#include <cstdlib>

#include "_engine/kernels/gemm/mkl_threads.h"
#include "_engine/kernels/gemm/rounding.h"
#include "_engine/system/float_mode.h"

namespace MKLPACK_ISA {
namespace {

template <class T> struct Mkl;

#define MKLPACK_BIND(T, t)                                                                                        \
    template <> struct Mkl<T> {                                                                                   \
        static constexpr auto size = cblas_##t##gemm_pack_get_size_64;                                            \
        static constexpr auto pack = cblas_##t##gemm_pack_64;                                                     \
        static constexpr auto compute = cblas_##t##gemm_compute_64;                                               \
        static constexpr auto gemm = cblas_##t##gemm_64;                                                          \
        /* In the order of MathFunction. */                                                                       \
        static constexpr decltype(&vm##t##Exp_64) math[] = {vm##t##Exp_64,   vm##t##Expm1_64, vm##t##Tanh_64,     \
                                                            vm##t##Log1p_64, vm##t##Sqrt_64,  vm##t##InvSqrt_64}; \
    };
MKLPACK_BIND(float, s)
MKLPACK_BIND(double, d)

// Packing asks for a row count. The buffer then serves any other, which a test holds MKL to.
constexpr Size packed_rows = 64;
// A packed buffer cannot be sliced, so threads share a weight by blocks; wide ones keep MKL efficient.
constexpr Size block_columns = 512;

template <class T> const T* data(const Rows& m) { return reinterpret_cast<const T*>(m.data); }
template <class T> Size leading(const Rows& m) { return m.stride / Size(sizeof(T)); }

// Fills c with the bias if there is one, and returns the beta that keeps what c should keep.
template <class T>
T start_from(const Product& p) {
    if (p.accumulate || !p.bias) return T(p.accumulate != 0);
    for (Size r = 0; r < p.rows; ++r) memcpy(row_of<T>(p.c, r), p.bias, size_t(p.m) * sizeof(T));
    return 1;
}

template <class T>
struct Floats {
    static size_t bytes(Size k, Size m) {
        const OneThread serial;
        return Mkl<T>::size(CblasBMatrix, packed_rows, m, k);
    }

    static int pack(Rows b, int transposed, Size k, Size m, void* packed) {
        const OneThread serial;
        Mkl<T>::pack(CblasRowMajor, CblasBMatrix, transposed ? CblasTrans : CblasNoTrans, packed_rows, m, k, 1,
                     data<T>(b), leading<T>(b), static_cast<T*>(packed));
        return 0;
    }

    static void multiply(const Product* p) {
        const OneThread serial;
        Mkl<T>::compute(CblasRowMajor, CblasNoTrans, CblasPacked, p->rows, p->m, p->k, data<T>(p->a),
                        leading<T>(p->a), static_cast<const T*>(p->packed), p->m, start_from<T>(*p),
                        row_of<T>(p->c, 0), leading<T>(p->c));
    }

    static void unpacked(const Plain* w, const Product* p) {
        const OneThread serial;
        const T* b = w->transposed ? row_of<const T>(w->b, w->unit) : data<T>(w->b) + w->unit;
        Product sized = *p;
        sized.m = w->units;
        Mkl<T>::gemm(CblasRowMajor, CblasNoTrans, w->transposed ? CblasTrans : CblasNoTrans, p->rows, w->units, w->k, 1,
                     data<T>(p->a), leading<T>(p->a), b, leading<T>(w->b), start_from<T>(sized), row_of<T>(p->c, 0),
                     leading<T>(p->c));
    }

    static void outer(const Outer* o, void*) {
        const OneThread serial;
        Mkl<T>::gemm(CblasRowMajor, CblasTrans, CblasNoTrans, o->m, o->n, o->rows, 1, data<T>(o->a), leading<T>(o->a),
                     data<T>(o->b), leading<T>(o->b), T(o->accumulate), row_of<T>(o->c, 0), leading<T>(o->c));
    }

    // VML sets the flush mode itself, so the thread's is passed on.
    static void math(int function, const void* x, void* y, Size n) {
        const OneThread serial;
        const MKL_INT64 flush = float_mode() & flush_subnormals ? VML_FTZDAZ_ON : VML_FTZDAZ_OFF;
        Mkl<T>::math[function](n, static_cast<const T*>(x), static_cast<T*>(y), VML_HA | VML_ERRMODE_IGNORE | flush);
    }

    static constexpr Format format{block_columns, bytes, pack, nullptr, nullptr, multiply, 1, 0};
};

// Narrow weights come transposed, with each output's weights in one row.
struct Bfloat16 {
    static size_t bytes(Size k, Size m) {
        const OneThread serial;
        return cblas_gemm_bf16bf16f32_pack_get_size_64(CblasBMatrix, packed_rows, m, k);
    }

    static Size stride(Size k) { return round_up(2 * k, 64); }

    static void narrow(Rows a, Size rows, Size k, Rows out) {
        for (Size r = 0; r < rows; ++r) round_to_bfloat16(row_of<const float>(a, r), k, row_of<uint16_t>(out, r));
    }

    static int pack(Rows b, int, Size k, Size m, void* packed) {
        const Rows narrowed{static_cast<char*>(std::malloc(size_t(m * stride(k)))), stride(k)};
        if (!narrowed.data) return 1;
        narrow(b, m, k, narrowed);
        const OneThread serial;
        cblas_gemm_bf16bf16f32_pack_64(CblasRowMajor, CblasBMatrix, CblasTrans, packed_rows, m, k,
                                       data<MKL_BF16>(narrowed), leading<MKL_BF16>(narrowed),
                                       static_cast<MKL_BF16*>(packed));
        std::free(narrowed.data);
        return 0;
    }

    static void multiply(const Product* p) {
        const OneThread serial;
        const OneOpenMpThread really_serial;
        cblas_gemm_bf16bf16f32_compute_64(CblasRowMajor, CblasNoTrans, CblasPacked, p->rows, p->m, p->k, 1,
                                          data<MKL_BF16>(p->a), leading<MKL_BF16>(p->a),
                                          static_cast<const MKL_BF16*>(p->packed), p->m, start_from<float>(*p),
                                          row_of<float>(p->c, 0), leading<float>(p->c));
    }

    static constexpr Format format{block_columns, bytes, pack, stride, narrow, multiply, 1, 0};
};

// ---- Whole numbers. A narrowed row, and a packed block, begin with their scales. ----

constexpr Size row_header = 64;
constexpr MKL_INT32 no_offset = 0;

// MKL gives 32-bit sums: compute(first, rows, sums) writes those of a few rows. Then value(row, j, sums, count) scales
// a vector of them, which is added to c, or else to the bias.
template <class Compute, class Value>
void add_scaled(const Product& p, bool onto_c, Compute compute, Value value) {
    constexpr Size height = 16;
    int32_t sums[height * block_columns];
    for (Size first = 0; first < p.rows; first += height) {
        const Size rows = lesser(height, p.rows - first);
        compute(first, rows, sums);
        for (Size r = 0; r < rows; ++r) {
            float* c = row_of<float>(p.c, first + r);
            const float* add = onto_c ? c : static_cast<const float*>(p.bias);
            const char* row = row_of<char>(p.a, first + r);
            for_vectors<float>(p.m, [&](Size j, auto count) {
                const Vec<float> sum = value(row, j, load(sums + r * p.m + j, count));
                store(c + j, add ? sum + load(add + j, count) : sum, count);
            });
        }
    }
}

// Each span of the inputs has a buffer of its own, since its sums must leave 32 bits before the next one's are added.
struct Int16 {
    struct Units {
        float scales[block_columns], boosts[block_columns];
    };
    static constexpr Size header = sizeof(Units);

    static Size span_bytes(Size k, Size m) {
        return round_up(Size(cblas_gemm_s16s16s32_pack_get_size_64(CblasBMatrix, packed_rows, m, int16_span(k))), 64);
    }

    static size_t bytes(Size k, Size m) {
        const OneThread serial;
        return size_t(header + divide_up(k, int16_span(k)) * span_bytes(k, m));
    }

    static Size stride(Size k) { return row_header + round_up(2 * k, 64); }
    static int16_t* values_of(const Rows& narrowed, Size r) { return row_of<int16_t>(narrowed, r) + row_header / 2; }

    static void narrow(Rows a, Size rows, Size k, Rows out) {
        for (Size r = 0; r < rows; ++r)
            *row_of<float>(out, r) = round_to_int16(row_of<const float>(a, r), k, values_of(out, r));
    }

    static int pack(Rows b, int, Size k, Size m, void* packed) {
        const Size width = padded_count(k), span = int16_span(k);
        int16_t* rounded = static_cast<int16_t*>(std::malloc(size_t(m * width) * 2));
        if (!rounded) return 1;
        Units& units = *static_cast<Units*>(packed) = {};
        for (Size j = 0; j < m; ++j) {
            const Int16Unit unit = round_unit_to_int16(row_of<const float>(b, j), k, rounded + j * width);
            units.scales[j] = unit.scale, units.boosts[j] = unit.boost;
        }
        const OneThread serial;
        char* buffer = static_cast<char*>(packed) + header;
        for (Size start = 0; start < k; start += span, buffer += span_bytes(k, m)) {
            cblas_gemm_s16s16s32_pack_64(CblasRowMajor, CblasBMatrix, CblasTrans, packed_rows, m,
                                         lesser(span, k - start), rounded + start, width,
                                         reinterpret_cast<MKL_INT16*>(buffer));
        }
        std::free(rounded);
        return 0;
    }

    static void multiply(const Product* p) {
        const OneThread serial;
        const Units& units = *static_cast<const Units*>(p->packed);
        const char* buffer = static_cast<const char*>(p->packed) + header;
        const Size span = int16_span(p->k), apart = span_bytes(p->k, p->m);
        for (Size start = 0; start < p->k; start += span, buffer += apart) {
            add_scaled(*p, p->accumulate || start > 0, [&](Size first, Size rows, int32_t* sums) {
                cblas_gemm_s16s16s32_compute_64(CblasRowMajor, CblasNoTrans, CblasPacked, CblasFixOffset, rows, p->m,
                                                lesser(span, p->k - start), 1, values_of(p->a, first) + start,
                                                leading<int16_t>(p->a), 0, reinterpret_cast<const MKL_INT16*>(buffer),
                                                p->m, 0, 0, sums, p->m, &no_offset);
            }, [&](const char* row, Size j, Vec<int32_t> sums) {
                const float row_scale = *reinterpret_cast<const float*>(row);
                return int16_value(sums, load(units.scales + j), load(units.boosts + j), row_scale);
            });
        }
    }

    static constexpr Format format{block_columns, bytes, pack, stride, narrow, multiply, 1, 0};
};

struct Int8 {
    struct Units {
        float scales[block_columns];
        int32_t sums[block_columns];
    };
    static constexpr Size header = sizeof(Units);

    static size_t bytes(Size k, Size m) {
        const OneThread serial;
        return header + cblas_gemm_s8u8s32_pack_get_size_64(CblasBMatrix, packed_rows, m, k);
    }

    static Size stride(Size k) { return row_header + round_up(k, 64); }

    static void narrow(Rows a, Size rows, Size k, Rows out) {
        for (Size r = 0; r < rows; ++r) {
            uint8_t* bytes = row_of<uint8_t>(out, r) + row_header;
            *row_of<Levels>(out, r) = round_row_to_int8(row_of<const float>(a, r), k, 0, bytes);
        }
    }

    static int pack(Rows b, int, Size k, Size m, void* packed) {
        const Size width = padded_count(k);
        int8_t* rounded = static_cast<int8_t*>(std::malloc(size_t(m * width)));
        if (!rounded) return 1;
        Units& units = *static_cast<Units*>(packed) = {};
        for (Size j = 0; j < m; ++j) {
            const Int8Unit unit = round_unit_to_int8(row_of<const float>(b, j), k, rounded + j * width);
            units.scales[j] = unit.scale, units.sums[j] = unit.sum;
        }
        const OneThread serial;
        cblas_gemm_s8u8s32_pack_64(CblasRowMajor, CblasBMatrix, CblasTrans, packed_rows, m, k, rounded, width,
                                   static_cast<char*>(packed) + header);
        std::free(rounded);
        return 0;
    }

    static void multiply(const Product* p) {
        const OneThread serial;
        const Units& units = *static_cast<const Units*>(p->packed);
        add_scaled(*p, p->accumulate, [&](Size first, Size rows, int32_t* sums) {
            cblas_gemm_s8u8s32_compute_64(CblasRowMajor, CblasNoTrans, CblasPacked, CblasFixOffset, rows, p->m, p->k,
                                          1, row_of<char>(p->a, first) + row_header, p->a.stride, 0,
                                          static_cast<const char*>(p->packed) + header, p->m, 0, 0, sums, p->m,
                                          &no_offset);
        }, [&](const char* row, Size j, Vec<int32_t> sums) {
            const Levels levels = *reinterpret_cast<const Levels*>(row);
            return int8_value(sums, load(units.scales + j), load(units.sums + j), levels);
        });
    }

    static constexpr Format format{block_columns, bytes, pack, stride, narrow, multiply, 1, 0};
};

}  // namespace

extern const MklKernels mkl_kernels = {
    {&Floats<float>::format, &Floats<double>::format},
    {nullptr, &Bfloat16::format, &Int8::format, &Int16::format},
    {Floats<float>::outer, Floats<double>::outer},
    {Floats<float>::math, Floats<double>::math},
    {Floats<float>::unpacked, Floats<double>::unpacked},
};

}  // namespace MKLPACK_ISA
