// Sums and maxima over a whole array.
#pragma once

#include "_engine/kernels/simd/vec.h"

namespace MKLPACK_ISA {

// Combines term(vector) over x, starting from `identity`, in several chains at once. Every lane has the result.
template <class T, class Term, class Combine>
MKLPACK_INLINE Vec<T> reduce_array(const T* x, Size n, T identity, Term term, Combine combine) {
    constexpr Size chains = 4;
    Vec<T> results[chains];
    MKLPACK_UNROLL
    for (Size c = 0; c < chains; ++c) results[c] = splat(identity);
    Size i = 0;
    for (; i + chains * lanes<T> <= n; i += chains * lanes<T>) {
        MKLPACK_UNROLL
        for (Size c = 0; c < chains; ++c) results[c] = combine(results[c], term(load(x + i + c * lanes<T>)));
    }
    for (; i + lanes<T> <= n; i += lanes<T>) results[0] = combine(results[0], term(load(x + i)));
    if (i < n) {
        const Vec<T> last = lane_numbers<T>() < T(n - i) ? term(load(x + i, n - i)) : splat(identity);
        results[1] = combine(results[1], last);
    }
    return across_lanes(combine(combine(results[0], results[1]), combine(results[2], results[3])), combine);
}

// The sum of term(vector) over x. Short runs are summed as they are, and the runs in double.
template <class T, class Term>
MKLPACK_INLINE double sum_array(const T* x, Size n, Term term) {
    constexpr Size run = 2048;
    const auto add = [](Vec<T> a, Vec<T> b) MKLPACK_LAMBDA { return a + b; };
    double total = 0;
    for (Size i = 0; i < n; i += run) total += reduce_array(x + i, lesser(run, n - i), T(0), term, add)[0];
    return total;
}

template <class T>
MKLPACK_INLINE T sum_of_squares(const T* x, Size n) {
    constexpr Size chains = 4;
    Vec<T> sums[chains] = {};
    const auto add = [&](Size chain, Vec<T> v) MKLPACK_LAMBDA { sums[chain] = fma(v, v, sums[chain]); };
    Size i = 0;
    for (; i + chains * lanes<T> <= n; i += chains * lanes<T>) {
        MKLPACK_UNROLL
        for (Size c = 0; c < chains; ++c) add(c, load(x + i + c * lanes<T>));
    }
    for_vectors<T>(n - i, [&](Size j, auto count) MKLPACK_LAMBDA { add(0, load(x + i + j, count)); });
    return sum_of_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

}  // namespace MKLPACK_ISA
