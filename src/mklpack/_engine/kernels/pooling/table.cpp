// Pooling in two passes, each along whole vectors: down the rows of the windows, then across their columns.
#include "_engine/kernels/exports.h"
#include "_engine/kernels/pooling/table.h"

namespace MKLPACK_ISA {
namespace {

struct Greatest {
    static constexpr double identity = -__builtin_inf();
    // A comparison that holds sets every bit, which is a NaN.
    template <class V>
    static MKLPACK_INLINE V of(V so_far, V x) { return V(Bits<V>(at_least(so_far, x)) | Bits<V>(x != x)); }
};

struct Total {
    static constexpr double identity = 0;
    template <class V>
    static MKLPACK_INLINE V of(V so_far, V x) { return so_far + x; }
};

// out[i] combines x[i + tap * step] over all the taps, of which there is one at least.
template <class Combine, class T>
MKLPACK_INLINE void combine_taps(const T* x, Size taps, Size step, Size n, T* out) {
    constexpr Size together = 4;
    Size i = 0;
    for (; i + together * lanes<T> <= n; i += together * lanes<T>) {
        Vec<T> values[together];
        MKLPACK_UNROLL
        for (Size v = 0; v < together; ++v) values[v] = load(x + i + v * lanes<T>);
        for (Size tap = 1; tap < taps; ++tap) {
            MKLPACK_UNROLL
            for (Size v = 0; v < together; ++v)
                values[v] = Combine::of(values[v], load(x + tap * step + i + v * lanes<T>));
        }
        MKLPACK_UNROLL
        for (Size v = 0; v < together; ++v) store(out + i + v * lanes<T>, values[v]);
    }
    const auto one_vector = [&](Size at, auto count) MKLPACK_LAMBDA {
        Vec<T> value = load(x + at, count);
        for (Size tap = 1; tap < taps; ++tap) value = Combine::of(value, load(x + tap * step + at, count));
        store(out + at, value, count);
    };
    // Masked stores are slow on AMD, so the last vector overlaps the one before it where there is one.
    if (n < lanes<T>) one_vector(0, n);
    else for (; i < n; i += lanes<T>) one_vector(lesser(i, n - lanes<T>), Whole{});
}

// The same for `runs` runs of n outputs, whose inputs begin `apart` from each other.
template <class Combine, class T>
MKLPACK_OUT_OF_LINE void combine_runs(const T* x, Size taps, Size step, Size n, T* out, Size runs = 1, Size apart = 0) {
    for (; runs > 0; --runs, x += apart, out += n) combine_taps<Combine>(x, taps, step, n, out);
}

// The taps of one output that fall on inputs.
struct Window {
    Size first, taps;  // `first` is an input's index

    Window(const PoolingAxis& axis, Size output) : first(output * axis.stride - axis.padding), taps(axis.taps) {
        for (; taps && first < 0; first += axis.dilation) --taps;
        while (taps && first + (taps - 1) * axis.dilation >= axis.inputs) --taps;
    }
};

// What one axis gives to the divisor of a mean.
MKLPACK_INLINE Size counted_taps(int kind, const PoolingAxis& axis, Size output) {
    const Size margin = kind == POOL_PADDED_MEAN ? axis.padding : 0, first = output * axis.stride - axis.padding;
    return lesser(first + axis.taps, axis.inputs + margin) + lesser(-first, margin);
}

template <class T>
void divide_totals(const PoolingDescription& p, const PoolingPiece& piece) {
    T* y = reinterpret_cast<T*>(piece.y);
    const Size rows = counted_taps(p.kind, p.height, piece.row);
    const auto divide = [&](Size first, Size end) {
        const Vec<T> divisor = splat(T(rows * counted_taps(p.kind, p.width, first)));
        T* totals = y + (first - piece.first) * p.depth;
        for_vectors<T>((end - first) * p.depth, [&](Size i, auto count) MKLPACK_LAMBDA {
            store(totals + i, load(totals + i, count) / divisor, count);
        });
    };
    // Only windows at either end are short.
    Size first = piece.first, end = piece.end;
    for (; first < end && counted_taps(p.kind, p.width, first) < p.width.taps; ++first) divide(first, first + 1);
    for (; first < end && counted_taps(p.kind, p.width, end - 1) < p.width.taps; --end) divide(end - 1, end);
    if (first < end) divide(first, end);
}

template <class Combine, class T>
void combine_windows(const PoolingDescription& p, const PoolingPiece& piece, T* scratch) {
    const PoolingAxis width = p.width;
    const Size depth = p.depth, outputs = piece.end - piece.first, row_values = width.inputs * depth;
    // The piece's windows span columns [left, left + span), of which [first, end) exist.
    const Size left = piece.first * width.stride - width.padding, starts = (outputs - 1) * width.stride + 1;
    const Size span = starts + (width.taps - 1) * width.dilation;
    const Window rows(p.height, piece.row);
    const Size first = left < 0 ? 0 : left, end = rows.taps ? lesser(left + span, width.inputs) : first;

    const T* line = reinterpret_cast<const T*>(piece.image) + rows.first * row_values + first * depth;
    if (rows.taps != 1 || end - first < span) {
        const Size before = lesser(first - left, span) * depth, inside = end > first ? (end - first) * depth : 0;
        for (Size i = 0; i < before; ++i) scratch[i] = T(Combine::identity);
        if (inside) combine_runs<Combine>(line, rows.taps, p.height.dilation * row_values, inside, scratch + before);
        for (Size i = before + inside; i < span * depth; ++i) scratch[i] = T(Combine::identity);
        line = scratch;
    }

    T* y = reinterpret_cast<T*>(piece.y);
    if (width.stride == 1) {
        combine_runs<Combine>(line, width.taps, width.dilation * depth, outputs * depth, y);
    } else if (depth > 1) {
        combine_runs<Combine>(line, width.taps, width.dilation * depth, depth, y, outputs, width.stride * depth);
    } else {
        // At the usual strides, a window at every column costs less than bringing the wanted ones into vectors.
        T* every = scratch + span;
        combine_runs<Combine>(line, width.taps, width.dilation, starts, every);
        if (width.stride == 2) {
            for (Size i = 0; i < outputs; ++i) y[i] = every[2 * i];
        } else {
            _Pragma("GCC unroll 4")
            for (Size i = 0; i < outputs; ++i) y[i] = every[i * width.stride];
        }
    }
}

template <class T>
void pool(const PoolingDescription& pooling, const PoolingPiece& piece, void* scratch) {
    if (pooling.kind == POOL_MAX) return combine_windows<Greatest>(pooling, piece, static_cast<T*>(scratch));
    combine_windows<Total>(pooling, piece, static_cast<T*>(scratch));
    divide_totals<T>(pooling, piece);
}

}  // namespace

template <class T>
const PoolingKernels* pooling_kernels() {
    static constexpr PoolingKernels kernels{pool<T>};
    return &kernels;
}

template const PoolingKernels* pooling_kernels<float>();
template const PoolingKernels* pooling_kernels<double>();

}  // namespace MKLPACK_ISA
