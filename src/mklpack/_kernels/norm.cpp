// The passes of batch normalisation; norm.h describes them. Sums are float64 whatever the data.
#include "norm.h"

#include "parts.h"

namespace MKLPACK_ISA {
namespace {

using Wide = Vec<double>;
constexpr Size wide_lanes = lanes<double>;
template <class T> constexpr Size line = 64 / sizeof(T);

template <class T>
MKLPACK_INLINE const T* start_of(const char* data, const NormTile& t, Size row) {
    return reinterpret_cast<const T*>(data + row * t.stride);
}

template <class Count>
MKLPACK_INLINE Wide load_wide(const double* p, Count count) { return load(p, count); }

MKLPACK_INLINE Wide load_wide(const float* p, Size count) {
    Wide v{};
    for (Size i = 0; i < count; ++i) v[i] = p[i];
    return v;
}

MKLPACK_INLINE Wide load_wide(const float* p, Whole) {
#if defined(__AVX512F__)
    return _mm512_cvtps_pd(_mm256_loadu_ps(p));
#elif defined(__AVX2__) && !defined(MKLPACK_EMULATED)
    return _mm256_cvtps_pd(_mm_loadu_ps(p));
#else
    return __builtin_convertvector(*reinterpret_cast<const VectorOf<float, vector_bytes / 2>::unaligned*>(p), Wide);
#endif
}

// A tile's rows are too short, and too far apart, for the processor to foresee the next.
template <bool with_dy, class T>
MKLPACK_INLINE void fetch_ahead(const T* x, const T* dy, Size bytes) {
    // Added as integers, since the address may lie past the array.
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(x) + size_t(bytes)));
    if constexpr (with_dy) fetch_ahead<false>(dy, dy, bytes);
}

template <bool with_dy>
struct Sums {
    Wide plain{}, products{};

    template <class T, class Count>
    MKLPACK_INLINE void add(const T* x, const T* dy, Wide shift, Count count) {
        const Wide centred = load_wide(x, count) - shift, a = with_dy ? load_wide(dy, count) : centred;
        plain += a;
        products = fma(a, centred, products);
    }
};

template <class T, bool with_dy>
void sum_columns(const NormTile t, const double* shift, double* plain, double* products) {
    constexpr Size rows_at_once = 4;  // in registers, between two visits to the sums in memory
    memset(plain, 0, size_t(t.slots) * sizeof(double));
    memset(products, 0, size_t(t.slots) * sizeof(double));
    const auto add_rows = [&](Size first, auto rows) MKLPACK_LAMBDA {
        for_vectors<double>(t.slots, [&](Size i, auto count) MKLPACK_LAMBDA {
            Sums<with_dy> sums{load(plain + i, count), load(products + i, count)};
            const Wide centre = load(shift + i, count);
            for (Size r = first; r < first + rows; ++r) {
                const T *x = start_of<T>(t.x, t, r) + i, *dy = start_of<T>(t.dy, t, r) + i;
                sums.add(x, dy, centre, count);
                if (i % line<T> == 0) fetch_ahead<with_dy>(x, dy, 2 * rows_at_once * t.stride);
            }
            store(plain + i, sums.plain, count);
            store(products + i, sums.products, count);
        });
    };
    Size row = 0;
    for (; row + rows_at_once <= t.rows; row += rows_at_once)
        add_rows(row, std::integral_constant<Size, rows_at_once>{});
    if (row < t.rows) add_rows(row, t.rows - row);
}

template <class T, bool with_dy>
void sum_runs(const NormTile t, const double* shift, double* plain, double* products) {
    constexpr Size chains = 4;  // to cover the latency of an addition
    const auto add = [](Wide a, Wide b) { return a + b; };
    for (Size slot = 0; slot < t.slots; ++slot) {
        const Wide centre = splat(shift[slot]);
        Sums<with_dy> sums[chains];
        double last_plain = 0, last_products = 0;
        for (Size r = 0; r < t.rows; ++r) {
            const T *x = start_of<T>(t.x, t, r) + slot * t.run, *dy = start_of<T>(t.dy, t, r) + slot * t.run;
            Size i = 0;
            while (i + chains * wide_lanes <= t.run) {
                MKLPACK_UNROLL
                for (Size c = 0; c < chains; ++c, i += wide_lanes) {
                    sums[c].add(x + i, dy + i, centre, Whole{});
                    if (c * wide_lanes % line<T> == 0) fetch_ahead<with_dy>(x + i, dy + i, t.stride);
                }
            }
            for (; i + wide_lanes <= t.run; i += wide_lanes) sums[0].add(x + i, dy + i, centre, Whole{});
            for (; i < t.run; ++i) {
                const double centred = x[i] - shift[slot], a = with_dy ? dy[i] : centred;
                last_plain += a;
                last_products += a * centred;
            }
        }
        MKLPACK_UNROLL
        for (Size c = 1; c < chains; ++c) sums[0].plain += sums[c].plain, sums[0].products += sums[c].products;
        plain[slot] = across_lanes(sums[0].plain, add)[0] + last_plain;
        products[slot] = across_lanes(sums[0].products, add)[0] + last_products;
    }
}

template <class T>
void sums(const NormTile* tile, const double* shift, double* plain, double* products) {
    NormTile t = *tile;
    const auto kernel = t.run == 1 ? (t.dy ? sum_columns<T, true> : sum_columns<T, false>)
                                   : (t.dy ? sum_runs<T, true> : sum_runs<T, false>);
    if (!t.dy) t.dy = t.x;  // never read, but a pointer that may be advanced
    kernel(t, shift, plain, products);
}

// Calls body(at, count, coefficient) on each vector of the tile, `at` elements from its start. coefficient(which)
// gives one of the first `used` rows of coefficients for that vector.
template <class T, int used, class Body>
MKLPACK_INLINE void for_tile(const NormTile t, const Rows coefficients, Body body) {
    const auto from = [=](int which) MKLPACK_LAMBDA {
        return reinterpret_cast<const T*>(coefficients.data + which * coefficients.stride);
    };
    for (Size r = 0, start = 0; r < t.rows; ++r, start += t.stride / Size(sizeof(T))) {
        if (t.run == 1) {
            for_vectors<T>(t.slots, [&](Size i, auto count) MKLPACK_LAMBDA {
                body(start + i, count, [&](int which) MKLPACK_LAMBDA { return load(from(which) + i, count); });
            });
            continue;
        }
        for (Size slot = 0; slot < t.slots; ++slot) {
            Vec<T> held[used];
            MKLPACK_UNROLL
            for (int which = 0; which < used; ++which) held[which] = splat(from(which)[slot]);
            for_vectors<T>(t.run, [&](Size i, auto count) MKLPACK_LAMBDA {
                body(start + slot * t.run + i, count, [&](int which) MKLPACK_LAMBDA { return held[which]; });
            });
        }
    }
}

template <class T>
void affine(const NormTile* tile, Rows coefficients) {
    const T* x = reinterpret_cast<const T*>(tile->x);
    T *out = reinterpret_cast<T*>(tile->out), *copy = reinterpret_cast<T*>(tile->copy);
    const auto pass = [=](auto keep) MKLPACK_LAMBDA {
        for_tile<T, NORM_OFFSET + 1>(*tile, coefficients, [=](Size at, auto count, auto k) MKLPACK_LAMBDA {
            const Vec<T> v = load(x + at, count), y = fma(v - k(NORM_CENTRE), k(NORM_SCALE), k(NORM_OFFSET));
            if constexpr (keep) store(copy + at, v, count);
            store(out + at, y, count);
        });
    };
    if (copy) pass(std::true_type{});
    else pass(std::false_type{});
}

template <class T>
void input_gradient(const NormTile* tile, Rows coefficients) {
    const T *x = reinterpret_cast<const T*>(tile->x), *dy = reinterpret_cast<const T*>(tile->dy);
    T* out = reinterpret_cast<T*>(tile->out);
    for_tile<T, NORM_COEFFICIENTS>(*tile, coefficients, [=](Size at, auto count, auto k) MKLPACK_LAMBDA {
        // Not one coefficient of x - centre: that is of the order of 1 / variance, which leaves float32's range.
        const Vec<T> normalized = (load(x + at, count) - k(NORM_CENTRE)) * k(NORM_INV_STD);
        const Vec<T> residual = fma(-normalized, k(NORM_DY_SLOPE), load(dy + at, count) - k(NORM_DY_CENTRE));
        store(out + at, fma(residual, k(NORM_SCALE), k(NORM_DX_OFFSET)), count);
    });
}

}  // namespace

template <class T>
const NormKernels* norm_kernels() {
    static constexpr NormKernels kernels{sums<T>, affine<T>, input_gradient<T>};
    return &kernels;
}
template const NormKernels* norm_kernels<float>();
template const NormKernels* norm_kernels<double>();

}  // namespace MKLPACK_ISA
