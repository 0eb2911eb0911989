#include "_engine/kernels/formula/table.h"

#include "_engine/kernels/exports.h"
#include "_engine/kernels/simd/array_loops.h"
#include "_engine/kernels/simd/vmath.h"

namespace MKLPACK_ISA {
namespace {

using V = Vec<float>;

template <char sign, class T>
MKLPACK_INLINE T combine(T a, T b) {
    return sign == '+' ? a + b : sign == '-' ? a - b : sign == '*' ? a * b : a / b;
}

template <char sign, bool a_is_number, bool b_is_number>
void combine_arrays(const float* a, const float* b, float* y, Size n) {
    const V a_number = splat(*a), b_number = splat(*b);
    Size i = 0;
#pragma GCC unroll 4
    for (; i + lanes<float> <= n; i += lanes<float>)
        store(y + i, combine<sign>(a_is_number ? a_number : load(a + i), b_is_number ? b_number : load(b + i)));
    for (; i < n; ++i) y[i] = combine<sign>(a[a_is_number ? 0 : i], b[b_is_number ? 0 : i]);
}

template <char sign>
void arithmetic(const float* a, bool a_is_number, const float* b, bool b_is_number, float* y, Size n) {
    if (a_is_number && b_is_number) *y = combine<sign>(*a, *b);
    else if (a_is_number) combine_arrays<sign, true, false>(a, b, y, n);
    else if (b_is_number) combine_arrays<sign, false, true>(a, b, y, n);
    else combine_arrays<sign, false, false>(a, b, y, n);
}

// sin(x) = ±sin(r), where r = x - k pi is within ±pi / 2. The first two parts of pi have so few bits that their
// products with k are exact, even without fused multiply-adds, up to this x.
constexpr float largest_angle = 16384;
constexpr double pi = 3.14159265358979323846, pi_high = 3.140625, pi_middle = 0.000967502593994140625;

MKLPACK_INLINE V sine_of(V x) {
    const V rounder = constant<V>(3 << 22), shifted = fma(x, constant<V>(1 / pi), rounder), k = shifted - rounder;
    V r = fma(k, constant<V>(-pi_high), x);
    r = fma(k, constant<V>(-pi_middle), r);
    r = fma(k, constant<V>(pi_high + pi_middle - pi), r);
    r = V(Bits<V>(r) ^ Bits<V>(shifted) << 31);  // the last bit of `shifted` is that of k

    // Taylor's series, whose next term is under 7e-10.
    const V square = r * r;
    const V series = polynomial(square, -1 / 6., 1 / 120., -1 / 5040., 1 / 362880., -1 / 39916800., 1 / 6227020800.);
    return fma(r * square, series, r);
}

void sine(const float* x, float* y, Size n) {
    V largest{};
    for_chains<float, 4>(
        0, n, [](Size) {}, [&](Size i, auto count) MKLPACK_LAMBDA { return sine_of(load(x + i, count)); },
        [&](Size i, auto count, V value) MKLPACK_LAMBDA {
            store(y + i, value, count);
            largest = at_least(largest, abs(load(x + i, count)));
        });
    if (maximum_in_each_lane(largest)[0] <= largest_angle) return;
    for (Size i = 0; i < n; ++i)
        if (__builtin_fabsf(x[i]) > largest_angle) y[i] = __builtin_sinf(x[i]);
}

float sum(const float* x, Size n) {
    constexpr Size chains = 4;
    V totals[chains] = {};
    Size i = 0;
    for (; i + chains * lanes<float> <= n; i += chains * lanes<float>) {
        MKLPACK_UNROLL
        for (Size chain = 0; chain < chains; ++chain) totals[chain] += load(x + i + chain * lanes<float>);
    }
    V total = (totals[0] + totals[1]) + (totals[2] + totals[3]);
    for_vectors<float>(n - i, [&](Size j, auto count) { total += load(x + i + j, count); });
    return sum_of_lanes(total);
}

constexpr FormulaKernels of_floats{{arithmetic<'+'>, arithmetic<'-'>, arithmetic<'*'>, arithmetic<'/'>}, sine, sum};

}  // namespace

template <class T>
const FormulaKernels* formula_kernels() {
    return std::is_same_v<T, float> ? &of_floats : nullptr;
}

template const FormulaKernels* formula_kernels<float>();
template const FormulaKernels* formula_kernels<double>();

}  // namespace MKLPACK_ISA
