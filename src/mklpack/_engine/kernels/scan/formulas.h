// The element-wise parts of state-space layers: time steps, rates and gates.
#pragma once

#include "_engine/kernels/scan/sheets.h"
#include "_engine/kernels/simd/vmath.h"

namespace MKLPACK_ISA::scans {

template <class V>
MKLPACK_INLINE V one_plus_exp(V x) {
    const Exponential<V> e(clamp(x, -80, Exponential<V>::high - 1));
    return fma(e.rest, e.scale, e.scale + 1);
}

template <class V> MKLPACK_INLINE V sigmoid(V x) { return 1 / one_plus_exp(-x); }
template <class V> MKLPACK_INLINE V silu(V x) { return x * sigmoid(x); }
template <class V> MKLPACK_INLINE V softplus(V x) { return at_least(x, V{}) + log1p(exp_of_negative(negative_abs(x))); }

template <class V>
struct Silu {
    V value, slope;

    Silu() = default;
    MKLPACK_INLINE explicit Silu(V x) {
        const V s = sigmoid(x);
        value = x * s;
        slope = fma(value, 1 - s, s);
    }
};

template <class V>
MKLPACK_INLINE V rate_from(const ScanDescription& d, V given) { return d.log_rates ? -exp(given) : given; }

// Turns step sizes, with their bias added, into dt. `slopes`, unless it has no data, receives the derivatives.
template <class T>
MKLPACK_OUT_OF_LINE void find_time_steps(const ScanDescription& d, Sheet<T> dt, Sheet<T> slopes, Size rows) {
    using V = Vec<T>;
    if (slopes.data && d.softplus)
        fill(slopes, rows, [=](Size r, Size c) MKLPACK_LAMBDA { return sigmoid(load(dt[r] + c)); });
    else if (slopes.data)
        fill(slopes, rows, [](Size, Size) MKLPACK_LAMBDA { return constant<V>(1); });
    if (d.softplus) fill(dt, rows, [=](Size r, Size c) MKLPACK_LAMBDA { return softplus(load(dt[r] + c)); });
    if (d.least_step <= (d.softplus ? 0 : -__builtin_inf()) && d.most_step == __builtin_inf()) return;
    const V least = constant<V>(d.least_step), most = constant<V>(d.most_step);
    for (Size r = 0; r < rows; ++r) {
        for (Size c = 0; c < dt.width; c += lanes<T>) {
            const V free = load(dt[r] + c), held = at_most(at_least(free, least), most);
            store(dt[r] + c, held);
            if (slopes.data) store(slopes[r] + c, held == free ? load(slopes[r] + c) : V{});
        }
    }
}

// y *= silu(gate).
template <class T>
MKLPACK_OUT_OF_LINE void apply_gate(Sheet<T> y, Sheet<T> gate, Size rows) {
    fill(y, rows, [=](Size r, Size c) MKLPACK_LAMBDA { return load(y[r] + c) * silu(load(gate[r] + c)); });
}

// dy becomes the gradient before the gate. The gate becomes what its own gradient is, once multiplied by that y.
template <class T>
MKLPACK_OUT_OF_LINE void pass_back_through_gate(Sheet<T> dy, Sheet<T> gate, Size rows) {
    for_bands<T>(
        rows, dy.width, [=](Size r, Size c) MKLPACK_LAMBDA { return Silu<Vec<T>>(load(gate[r] + c)); },
        [=](Size r, Size c, Silu<Vec<T>> f) MKLPACK_LAMBDA {
            const Vec<T> gradient = load(dy[r] + c);
            store(gate[r] + c, gradient * f.slope);
            store(dy[r] + c, gradient * f.value);
        });
}

// Gives each of `count` channels, from `first` on, the value of its head. `values` begins with the first one's.
template <class T>
MKLPACK_INLINE void spread_over_heads(T* to, const T* values, Size head_size, Size first, Size count) {
    for (Size i = 0, end = head_size - first % head_size; i < count; end += head_size) {
        const T value = *values++;
        for (; i + lanes<T> <= lesser(end, count); i += lanes<T>) store(to + i, splat(value));
        for (; i < lesser(end, count); ++i) to[i] = value;
    }
}

// The skip weights of `count` channels, from `first` on.
template <class T>
void gather_skips(const ScanDescription& d, const ScanCall& call, Size first, Size count, T* to) {
    const T* skip = static_cast<const T*>(call.skip);
    if (!skip) memset(to, 0, size_t(count) * sizeof(T));
    else if (d.skip_per_head) spread_over_heads(to, skip + first / d.head_size, d.head_size, first, count);
    else memcpy(to, skip + first, size_t(count) * sizeof(T));
}

}  // namespace MKLPACK_ISA::scans
