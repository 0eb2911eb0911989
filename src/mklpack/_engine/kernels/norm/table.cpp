// The passes of batch norm and instance norm; table.h describes them. `sums` are float64 whatever the data.
#include "_engine/kernels/norm/table.h"

#include "_engine/kernels/exports.h"
#include "_engine/kernels/simd/array_loops.h"

namespace MKLPACK_ISA {
namespace {

using Wide = Vec<double>;
constexpr Size wide_lanes = lanes<double>;

template <class T>
MKLPACK_INLINE const T* start_of(const char* data, const NormTile& t, Size row) {
    return reinterpret_cast<const T*>(data + row * t.stride);
}

template <class Count>
MKLPACK_INLINE Wide load_wide(const double* p, Count count) { return load(p, count); }

MKLPACK_INLINE Wide load_wide(const float* p, Whole) {
#if defined(__AVX512F__)
    return _mm512_cvtps_pd(_mm256_loadu_ps(p));
#elif defined(__AVX2__) && !defined(MKLPACK_EMULATED)
    return _mm256_cvtps_pd(_mm_loadu_ps(p));
#else
    return __builtin_convertvector(*reinterpret_cast<const VectorOf<float, vector_bytes / 2>::unaligned*>(p), Wide);
#endif
}

MKLPACK_INLINE Wide load_wide(const float* p, Size count) {
    float values[lanes<float>];
    store(values, load(p, count));
    return load_wide(values, Whole{});
}

// How many rows make up the distance to fetch ahead by, if `count` elements are read from each.
template <class T>
Size rows_ahead(Size count) { return divide_up(ahead_bytes, count * Size(sizeof(T))); }

// That distance. What is fetched from beyond a very long row would not stay in cache, so there it is along the row.
template <class T>
Size bytes_ahead(const NormTile& t, Size count) {
    return count * Size(sizeof(T)) > 8 * ahead_bytes ? ahead_bytes : rows_ahead<T>(count) * t.stride;
}

template <bool with_dy>
struct Sums {
    Wide plain, products;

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
    const Size ahead = round_up(rows_ahead<T>(t.slots), rows_at_once) * t.stride;
    memset(plain, 0, size_t(t.slots) * sizeof(double));
    memset(products, 0, size_t(t.slots) * sizeof(double));
    const Size step = t.stride / Size(sizeof(T));
    const T *x = start_of<T>(t.x, t, 0), *dy = start_of<T>(t.dy, t, 0);
    const auto add = [&](Size i, auto count, auto rows) MKLPACK_LAMBDA {
        Sums<with_dy> sums{load(plain + i, count), load(products + i, count)};
        const Wide centre = load(shift + i, count);
        constexpr Size height = decltype(rows)::value;
        MKLPACK_UNROLL
        for (Size r = 0; r < height; ++r) sums.add(x + r * step + i, dy + r * step + i, centre, count);
        store(plain + i, sums.plain, count);
        store(products + i, sums.products, count);
    };
    Size left = t.rows;
    for (; left >= rows_at_once; left -= rows_at_once, x += rows_at_once * step, dy += rows_at_once * step) {
        constexpr std::integral_constant<Size, rows_at_once> rows;
        Size i = 0;
        for (; i + line<T> <= t.slots; i += line<T>) {
            MKLPACK_UNROLL
            for (Size r = 0; r < rows_at_once; ++r) {
                // Rows that touch are fetched in the order of their addresses, which memory serves faster.
                const Size at = step == t.slots ? i * rows_at_once + r * line<T> : r * step + i;
                fetch(ahead, x + at);
                if (with_dy) fetch(ahead, dy + at);
            }
            MKLPACK_UNROLL
            for (Size j = 0; j < line<T>; j += wide_lanes) add(i + j, Whole{}, rows);
        }
        for_vectors<double>(t.slots - i, [&](Size j, auto count) MKLPACK_LAMBDA { add(i + j, count, rows); });
    }
    for (; left > 0; --left, x += step, dy += step) {
        constexpr std::integral_constant<Size, 1> one_row;
        for_vectors<double>(t.slots, [&](Size i, auto count) MKLPACK_LAMBDA { add(i, count, one_row); });
    }
}

// Adds one slot of rows [first, end) to its two sums.
template <class T, bool with_dy>
MKLPACK_INLINE void sum_slot(const NormTile& t, Size slot, Size first, Size end, Size ahead, double shift,
                             double& plain, double& products) {
    constexpr Size chains = 4;  // to cover the latency of an addition
    const Wide centre = splat(shift);
    Sums<with_dy> sums[chains];
    MKLPACK_UNROLL
    for (Size c = 0; c < chains; ++c) sums[c].plain = sums[c].products = Wide{};
    double last_plain = 0, last_products = 0;
    for (Size r = first; r < end; ++r) {
        const T *x = start_of<T>(t.x, t, r) + slot * t.run, *dy = start_of<T>(t.dy, t, r) + slot * t.run;
        const auto fetch_for = [=](Size i) MKLPACK_LAMBDA {
            fetch(ahead, x + i);
            if (with_dy) fetch(ahead, dy + i);
        };
        Size i = 0;
        for (; i + chains * wide_lanes <= t.run; i += chains * wide_lanes) {
            MKLPACK_UNROLL
            for (Size c = 0; c < chains; ++c) {
                const Size at = i + c * wide_lanes;
                sums[c].add(x + at, dy + at, centre, Whole{});
                if (c * wide_lanes % line<T> == 0) fetch_for(at);
            }
        }
        fetch_for(i);
        for (; i + wide_lanes <= t.run; i += wide_lanes) sums[0].add(x + i, dy + i, centre, Whole{});
        for (; i < t.run; ++i) {
            const double centred = x[i] - shift, a = with_dy ? dy[i] : centred;
            last_plain += a;
            last_products += a * centred;
        }
    }
    MKLPACK_UNROLL
    for (Size c = 1; c < chains; ++c) sums[0].plain += sums[c].plain, sums[0].products += sums[c].products;
    plain += sum_of_lanes(sums[0].plain) + last_plain;
    products += sum_of_lanes(sums[0].products) + last_products;
}

// A few rows at a time, while the next few are fetched.
template <class T, bool with_dy>
void sum_runs(const NormTile t, const double* shift, double* plain, double* products) {
    const Size rows = rows_ahead<T>(t.run), ahead = bytes_ahead<T>(t, t.run);
    memset(plain, 0, size_t(t.slots) * sizeof(double));
    memset(products, 0, size_t(t.slots) * sizeof(double));
    for (Size first = 0; first < t.rows; first += rows)
        for (Size slot = 0; slot < t.slots; ++slot)
            sum_slot<T, with_dy>(t, slot, first, lesser(first + rows, t.rows), ahead, shift[slot], plain[slot],
                                 products[slot]);
}

template <class T>
void sums(const NormTile* tile, const double* shift, double* plain, double* products) {
    NormTile t = *tile;
    const auto kernel = t.run == 1 ? (t.dy ? sum_columns<T, true> : sum_columns<T, false>)
                                   : (t.dy ? sum_runs<T, true> : sum_runs<T, false>);
    if (!t.dy) t.dy = t.x;  // never read, but a pointer that may be advanced
    kernel(t, shift, plain, products);
}

// Writes value(at, count, coefficient) to each vector of the tile's output, `at` elements from its start.
// coefficient(which) gives one of the first `used` rows of coefficients for that vector. `arrays` are fetched ahead.
template <class T, int used, class Value, class... Arrays>
MKLPACK_INLINE void map_tile(const NormTile t, const Rows coefficients, Value value, Arrays... arrays) {
    const auto from = [=](int which) MKLPACK_LAMBDA {
        return reinterpret_cast<const T*>(coefficients.data + which * coefficients.stride);
    };
    const Size ahead = bytes_ahead<T>(t, t.slots * t.run);
    T* out = reinterpret_cast<T*>(t.out);
    for (Size r = 0, start = 0; r < t.rows; ++r, start += t.stride / Size(sizeof(T))) {
        if (t.run == 1) {
            map_vectors(out + start, t.slots, [&](Size i, auto count) MKLPACK_LAMBDA {
                return value(start + i, count, [&](int which) MKLPACK_LAMBDA { return load(from(which) + i, count); });
            }, ahead, (arrays + start)...);
            continue;
        }
        for (Size slot = 0, at = start; slot < t.slots; ++slot, at += t.run) {
            Vec<T> held[used];
            MKLPACK_UNROLL
            for (int which = 0; which < used; ++which) held[which] = splat(from(which)[slot]);
            map_vectors(out + at, t.run, [&](Size i, auto count) MKLPACK_LAMBDA {
                return value(at + i, count, [&](int which) MKLPACK_LAMBDA { return held[which]; });
            }, ahead, (arrays + at)...);
        }
    }
}

template <class T>
void affine(const NormTile* tile, Rows coefficients) {
    const T* x = reinterpret_cast<const T*>(tile->x);
    const auto pass = [=](auto... copy) MKLPACK_LAMBDA {
        map_tile<T, NORM_OFFSET + 1>(*tile, coefficients, [=](Size at, auto count, auto k) MKLPACK_LAMBDA {
            const Vec<T> v = load(x + at, count), y = fma(v - k(NORM_CENTRE), k(NORM_SCALE), k(NORM_OFFSET));
            (store(copy + at, v, count), ...);
            return y;
        }, x, copy...);
    };
    if (tile->copy) pass(reinterpret_cast<T*>(tile->copy));
    else pass();
}

template <class T>
void input_gradient(const NormTile* tile, Rows coefficients) {
    const T *x = reinterpret_cast<const T*>(tile->x), *dy = reinterpret_cast<const T*>(tile->dy);
    map_tile<T, NORM_COEFFICIENTS>(*tile, coefficients, [=](Size at, auto count, auto k) MKLPACK_LAMBDA {
        // Not one coefficient of x - centre: that is of the order of 1 / variance, which leaves float32's range.
        const Vec<T> normalized = (load(x + at, count) - k(NORM_CENTRE)) * k(NORM_INV_STD);
        const Vec<T> residual = fma(-normalized, k(NORM_DY_SLOPE), load(dy + at, count) - k(NORM_DY_CENTRE));
        return fma(residual, k(NORM_SCALE), k(NORM_DX_OFFSET));
    }, x, dy);
}

// The sums of x - shift and of its square.
template <class T>
MKLPACK_INLINE void sum_about(const T* x, Size n, T shift, double& plain, double& squares) {
    constexpr Size chains = 4;  // to cover the latency of an addition
    Vec<T> sums[chains] = {}, products[chains] = {};
    const auto add = [&](Size chain, Vec<T> centred) MKLPACK_LAMBDA {
        sums[chain] += centred;
        products[chain] = fma(centred, centred, products[chain]);
    };
    Size i = 0;
    for (; i + chains * lanes<T> <= n; i += chains * lanes<T>) {
        MKLPACK_UNROLL
        for (Size c = 0; c < chains; ++c) add(c, load(x + i + c * lanes<T>) - shift);
    }
    for (; i + lanes<T> <= n; i += lanes<T>) add(0, load(x + i) - shift);
    plain = sum_of_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
    squares = sum_of_lanes((products[0] + products[1]) + (products[2] + products[3]));
    for (; i < n; ++i) {
        const double centred = x[i] - shift;
        plain += centred;
        squares += centred * centred;
    }
}

// The first pass finds the mean nearly, so that the second one's sums do not cancel.
template <class T>
Moments moments(const void* values, Size n) {
    const T* x = static_cast<const T*>(values);
    const double share = 1 / double(n);
    double plain, squares;
    sum_about(x, n, x[0], plain, squares);
    const T centre = T(x[0] + plain * share);
    sum_about(x, n, centre, plain, squares);
    squares -= plain * plain * share;
    return {double(n), centre + plain * share, squares < 0 ? 0 : squares};
}

}  // namespace

template <class T>
const NormKernels* norm_kernels() {
    static constexpr NormKernels kernels{sums<T>, affine<T>, input_gradient<T>, moments<T>};
    return &kernels;
}
template const NormKernels* norm_kernels<float>();
template const NormKernels* norm_kernels<double>();

}  // namespace MKLPACK_ISA
