// Softmax, log-softmax and their gradients.
//
// A long contiguous line is worked on where it lies. Short and strided lines are first gathered side by side, one to
// a lane, so that they need no sums across lanes. The choice depends on a line's shape alone, never on the batch.
#include "_engine/kernels/pointwise/softmax.h"

#include "_engine/kernels/exports.h"
#include "_engine/kernels/simd/array_loops.h"
#include "_engine/kernels/simd/vmath.h"

namespace MKLPACK_ISA {
namespace {

template <class V>
struct Totals {
    V exponentials, gradients;
};

// Adds up leaf(first, end) over [0, n) pairwise, so that the error grows with the logarithm of the length. It keeps
// a stack of its own, because a recursion would have GCC compile the leaf many times over.
template <class T, class Leaf>
MKLPACK_INLINE Totals<Vec<T>> pairwise(Size n, Leaf leaf) {
    struct Split {
        Totals<Vec<T>> low;  // the sums of its first half, once they are known
        Size end;
    } splits[48];
    Size depth = 0;
    for (Size first = 0, end = n;; first = end, end = splits[depth - 1].end) {
        while (end - first > 64 * lanes<T>) {
            splits[depth++].end = end;
            end = first + round_up((end - first) / 2, lanes<T>);
        }
        Totals<Vec<T>> sums = leaf(first, end);
        for (; depth > 0 && splits[depth - 1].end == end; --depth) {
            const Totals<Vec<T>>& low = splits[depth - 1].low;
            sums = {low.exponentials + sums.exponentials, low.gradients + sums.gradients};
        }
        if (depth == 0) return sums;
        splits[depth - 1].low = sums;
    }
}

// Lanes past the end read as -inf, which adds nothing to a maximum or to a sum of exponentials.
template <class T> MKLPACK_INLINE Vec<T> load_logits(const T* p, Whole) { return load(p); }
template <class T>
MKLPACK_INLINE Vec<T> load_logits(const T* p, Size n) {
    return lane_numbers<T>() < T(n) ? load(p, n) : constant<Vec<T>>(-__builtin_inf());
}

template <class T>
MKLPACK_INLINE Vec<T> lane_maxima(const T* x, Size n) {
    Vec<T> top = constant<Vec<T>>(-__builtin_inf());
    const auto larger = [x](Size a, Size b) MKLPACK_LAMBDA { return at_least(load(x + a), load(x + b)); };
    constexpr Size w = lanes<T>;
    Size i = 0;
    for (; i + 4 * w <= n; i += 4 * w) top = at_least(at_least(larger(i, i + w), larger(i + 2 * w, i + 3 * w)), top);
    for_vectors<T>(n - i, [&](Size j, auto count) MKLPACK_LAMBDA {
        top = at_least(load_logits(x + i + j, count), top);
    });
    return top;
}

// How far to fetch ahead: into the next line of n elements, unless that is more than the nearest cache would keep.
template <class T>
Size to_next_line(Size n) { return lesser(n * Size(sizeof(T)), 4 * ahead_bytes); }

// e = exp(x - top) by VML, which is slow on arguments that underflow. Masks are full of them, so they are raised.
template <class T> constexpr T lowest_exponent = sizeof(T) == 4 ? -87.3 : -708.3;
template <class T>
MKLPACK_OUT_OF_LINE void exponentials_by(VectorMath math, const T* x, Vec<T> top, T* e, Size n) {
    for_vectors<T>(n, [=](Size i, auto count) MKLPACK_LAMBDA {
        store(e + i, at_least(load_logits(x + i, count) - top, splat(lowest_exponent<T>)));
    });
    math(MATH_EXP, e, e, round_up(n, lanes<T>));
}

// n elements that are one line, or else a line in each lane. e has room for them, rounded up to whole vectors.
template <class T, bool logarithm, bool backward>
__attribute__((flatten)) void normalize(const T* x, const T* dy, T* out, T* e, Size n, bool one_line, VectorMath math) {
    using V = Vec<T>;
    const auto line_sum = [one_line](V v) { return one_line ? sum_in_each_lane(v) : v; };
    const V maxima = lane_maxima(x, n), top = one_line ? maximum_in_each_lane(maxima) : maxima;
    if (math) exponentials_by(math, x, top, e, n);

    const Totals<V> totals = pairwise<T>(n, [=](Size first, Size end) {
        Totals<V> sums{};
        const auto own = [=](Size i, auto count) { return exp_of_negative(load_logits(x + i, count) - top); };
        const auto from_vml = [=](Size i, auto count) {
            return load_logits(x + i, count) - top < lowest_exponent<T> ? V{} : load(e + i);
        };
        const auto keep = [&](Size i, auto count, V value) {
            if (backward || !logarithm) store(e + i, value);
            sums.exponentials += value;
            if (backward) sums.gradients += logarithm ? load(dy + i, count) : load(dy + i, count) * value;
        };
        // Only this pass has the arithmetic to hide a wait for memory, so it fetches for the next line's passes.
        const auto fetch_next = [=, ahead = to_next_line<T>(n)](Size i) {
            fetch(ahead, x + i, out + i);
            if (backward) fetch(ahead, dy + i);
        };
        if (math) for_chains<T, line<T> / lanes<T>>(first, end, fetch_next, from_vml, keep);
        else for_chains<T, is_float<V> ? 6 : 4>(first, end, fetch_next, own, keep);
        return sums;
    });

    const V sum = line_sum(totals.exponentials);
    const auto write = [=](auto value) { map_vectors(out, n, value, 0); };
    if constexpr (backward) {
        const V share = 1 / sum, mean = line_sum(totals.gradients) / sum;
        write([=](Size i, auto count) {
            const V gradient = load(dy + i, count);
            return logarithm ? fma(-load(e + i), mean, gradient) : load(e + i) * share * (gradient - mean);
        });
    } else if constexpr (logarithm) {
        write([=, log_sum = log(sum)](Size i, auto count) { return load(x + i, count) - top - log_sum; });
    } else {
        write([=, share = 1 / sum](Size i, auto) { return load(e + i) * share; });
    }
}

// The gradient, given softmax's output y. The lines are as in normalize.
template <class T>
__attribute__((flatten)) void from_output(const T* y, const T* dy, T* out, T*, Size n, bool one_line, VectorMath) {
    using V = Vec<T>;
    const V sums = pairwise<T>(n, [=](Size first, Size end) {
        const auto product = [=](Size i, auto count) { return load(y + i, count) * load(dy + i, count); };
        const auto pair = [=](Size i) { return product(i, Whole{}) + product(i + lanes<T>, Whole{}); };
        V sum{};
        for (; first + 4 * lanes<T> <= end; first += 4 * lanes<T>) sum += pair(first) + pair(first + 2 * lanes<T>);
        for_vectors<T>(end - first, [&](Size i, auto count) { sum += product(first + i, count); });
        return Totals<V>{V{}, sum};
    }).gradients;
    const V mean = one_line ? sum_in_each_lane(sums) : sums;
    const auto gradient = [=](Size i, auto count) { return load(y + i, count) * (load(dy + i, count) - mean); };
    map_vectors(out, n, gradient, to_next_line<T>(n), y, dy);
}

// The same for neighbouring strided lines where they lie: so little arithmetic does not pay for gathering them.
template <class T>
MKLPACK_OUT_OF_LINE void from_output_strided(const T* y, const T* dy, T* out, Size length, Size inner, Size lines) {
    for_vectors<T>(lines, [=](Size l, auto count) {
        Vec<T> mean{};
        for (Size i = l; i < length * inner; i += inner) mean += load(y + i, count) * load(dy + i, count);
        for (Size i = l; i < length * inner; i += inner)
            store(out + i, load(y + i, count) * (load(dy + i, count) - mean), count);
    });
}

// Copies between up to lanes<T> short lines that follow each other, and `length` vectors with a line in each lane.
template <class T>
struct ShortLines {
    Size length, lines;

    void gather(const T* from, T* to) const {
        for_vectors<T>(length, [&](Size i, auto count) MKLPACK_LAMBDA {
            Vec<T> square[lanes<T>];
            MKLPACK_UNROLL
            for (Size l = 0; l < lanes<T>; ++l) square[l] = l < lines ? load(from + l * length + i, count) : Vec<T>{};
            transpose<T>(square);
            MKLPACK_UNROLL
            for (Size l = 0; l < lanes<T>; ++l) store(to + (i + l) * lanes<T>, square[l]);
        });
    }

    // From the end back, so that a whole vector may spill into the next line's start before that is written.
    void scatter(const T* from, T* to) const {
        for (Size i = round_up(length, lanes<T>) - lanes<T>; i >= 0; i -= lanes<T>) {
            Vec<T> square[lanes<T>];
            MKLPACK_UNROLL
            for (Size l = 0; l < lanes<T>; ++l) square[l] = load(from + (i + l) * lanes<T>);
            transpose<T>(square);
            MKLPACK_UNROLL
            for (Size l = 0; l < lanes<T>; ++l) {
                if (l * length + i + lanes<T> <= lines * length) store(to + l * length + i, square[l]);
                else if (l < lines) store(to + l * length + i, square[l], length - i);
            }
        }
    }
};

// The same for neighbouring strided lines: each lanes<T> of them fill one panel of `length` vectors.
template <class T>
struct StridedLines {
    Size length, lines, inner;

    void gather(const T* from, T* to) const {
        for (Size i = 0; i < length; ++i, from += inner, to += lanes<T>)
            for_vectors<T>(lines, [=, n = length](Size l, auto count) { store(to + l * n, load(from + l, count)); });
    }

    void scatter(const T* from, T* to) const {
        for (Size i = 0; i < length; ++i, from += lanes<T>, to += inner)
            for_vectors<T>(lines, [=, n = length](Size l, auto count) { store(to + l, load(from + l * n), count); });
    }
};

template <class T>
bool lies_well(const Softmax& s) { return s.inner == 1 && s.length >= 48; }

// How many lines are gathered at a time: as many as fit 64 KB, but from one to sixteen cache lines of them.
template <class T>
Size lines_at_once(const Softmax& s) {
    if (s.inner == 1) return lanes<T>;
    return lesser(round_up(s.inner, lanes<T>), line<T> * lesser(divide_up(1024, s.length), 16));
}

// The elements in each of the scratch's parts: x, the exponentials and dy.
template <class T>
Size part_size(const Softmax& s) {
    return round_up(s.length, lanes<T>) * (lies_well<T>(s) ? 1 : lines_at_once<T>(s));
}

template <class T>
size_t scratch_bytes(const Softmax* s) {
    return size_t(round_up(part_size<T>(*s) * Size(sizeof(T)) * (lies_well<T>(*s) ? 1 : s->dy ? 3 : 2), 64));
}

template <class T>
void run(const Softmax* softmax, Size first, Size end, void* scratch) {
    const Softmax s = *softmax;
    const auto kernel = s.form == SOFTMAX_FROM_OUTPUT ? from_output<T>
                        : s.form == SOFTMAX_LOGARITHM ? (s.dy ? normalize<T, true, true> : normalize<T, true, false>)
                                                      : (s.dy ? normalize<T, false, true> : normalize<T, false, false>);
    const T *x = static_cast<const T*>(s.x), *dy = static_cast<const T*>(s.dy);
    T *out = static_cast<T*>(s.out), *e = static_cast<T*>(scratch);
    if (lies_well<T>(s)) {
        for (Size at = first * s.length; at < end * s.length; at += s.length)
            kernel(x + at, dy ? dy + at : nullptr, out + at, e, s.length, true, s.math);
        return;
    }
    const Size part = part_size<T>(s), most = lines_at_once<T>(s);
    T *values = e + part, *gradients = values + part;
    const auto side_by_side = [&](auto layout, Size at) {
        layout.gather(x + at, values);
        if (dy) layout.gather(dy + at, gradients);
        for (Size i = 0; i < layout.lines * s.length; i += lanes<T> * s.length)
            kernel(values + i, dy ? gradients + i : nullptr, values + i, e, lanes<T> * s.length, false, s.math);
        layout.scatter(values, out + at);
    };
    while (first < end) {
        const Size lines = lesser(most, end - first);
        if (s.inner == 1) {
            side_by_side(ShortLines<T>{s.length, lines}, first * s.length);
            first += lines;
            continue;
        }
        const Size column = first % s.inner, at = (first - column) * s.length + column;
        const Size neighbours = lesser(lines, s.inner - column);
        if (s.form == SOFTMAX_FROM_OUTPUT && s.length <= 128)  // a longer sum must be pairwise
            from_output_strided(x + at, dy + at, out + at, s.length, s.inner, neighbours);
        else
            side_by_side(StridedLines<T>{s.length, neighbours, s.inner}, at);
        first += neighbours;
    }
}

}  // namespace

template <class T>
const SoftmaxKernels* softmax_kernels() {
    static constexpr SoftmaxKernels kernels{scratch_bytes<T>, run<T>};
    return &kernels;
}
template const SoftmaxKernels* softmax_kernels<float>();
template const SoftmaxKernels* softmax_kernels<double>();

}  // namespace MKLPACK_ISA
