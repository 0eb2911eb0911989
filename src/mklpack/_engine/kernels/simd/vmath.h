// Transcendental functions on one vector. NaN goes in and comes out.
//
// Each polynomial is a weighted minimax fit on the interval named beside it, lowest power first.
#pragma once

#include "_engine/kernels/simd/vec.h"

namespace MKLPACK_ISA {

template <class V>
MKLPACK_INLINE V keep_nan(V x, V y) { return x == x ? y : x; }

template <class V, class... Rest>
MKLPACK_INLINE V polynomial(V x, double first, Rest... rest) {
    if constexpr (sizeof...(rest) == 0) return constant<V>(first);
    else return fma(polynomial(x, rest...), x, constant<V>(first));
}

// exp(x) = scale * (1 + rest), with scale a power of two. x must lie within low and high.
template <class V>
struct Exponential {
    // At these limits the exponent field of scale is all zeros or all ones: exactly 0, and inf.
    static constexpr double low = is_float<V> ? -88 : -709.1, high = is_float<V> ? 89 : 710;
    V scale, rest;

    MKLPACK_INLINE explicit Exponential(V x) {
        // Adding this rounds to a whole number, and leaves it in the last bits with the exponent bias added.
        const V shift = constant<V>(is_float<V> ? 0x1.8p23 + 127 : 0x1.8p52 + 1023);
        const V shifted = fma(x, constant<V>(1.4426950408889634), shift);
        const V n = shifted - shift;
        // ln 2 in two parts, the first so short that its product with n is exact.
        V r = fma(n, constant<V>(is_float<V> ? -0x1.62e4p-1 : -0x1.62e42feep-1), x);
        r = fma(n, constant<V>(is_float<V> ? -1.4286068203094173e-6 : -1.9082149292705877e-10), r);
        V p;  // (exp(r) - 1 - r) / r^2 for |r| <= ln(2) / 2
        if constexpr (is_float<V>) {
            p = polynomial(r, 0.499999981, 0.166665432, 0.0416672019, 0.00836658089, 0.00138825);
        } else {
            p = polynomial(r, 0.5, 0.16666666666666677, 0.041666666666666507, 0.0083333333333215945,
                           0.0013888888888963178, 0.00019841269886236809, 2.4801587171321847e-5,
                           2.75572440779267e-6, 2.7557403368073864e-7, 2.5109089813529533e-8,
                           2.087520071938562e-9);
        }
        rest = fma(r * r, p, r);
        scale = V(Bits<V>(shifted) << (is_float<V> ? 23 : 52));
    }
};

// Subnormal results may be zero, and the last half binade below overflow is inf.
template <class V>
MKLPACK_INLINE V exp(V x) {
    const Exponential<V> e(clamp(x, Exponential<V>::low, Exponential<V>::high));
    return (e.rest + 1) * e.scale;
}

// exp for x <= 0, which needs one limit only.
template <class V>
MKLPACK_INLINE V exp_of_negative(V x) {
    const Exponential<V> e(at_least(x, constant<V>(Exponential<V>::low)));
    return fma(e.rest, e.scale, e.scale);
}

// For x <= 0.
template <class V>
MKLPACK_INLINE V expm1(V x) {
    const Exponential<V> e(at_least(x, constant<V>(-40)));
    return fma(e.rest, e.scale, e.scale - 1);
}

template <class V>
MKLPACK_INLINE V tanh(V x) {
    const V a = at_most(abs(x), constant<V>(20));
    const Exponential<V> e(a + a);
    const V t = fma(e.rest, e.scale, e.scale - 1);
    return V(Bits<V>(t / (t + 2)) | sign_of(x));
}

// For 0 <= x <= 1, as 2 atanh(s) with s = x / (2 + x). The leading term is x itself, which is exact.
template <class V>
MKLPACK_INLINE V log1p(V x) {
    const V s = x / (x + 2), z = s * s;
    V p;  // (2 atanh(s) - 2 s) / s^3 for z <= 1/9
    if constexpr (is_float<V>) {
        p = polynomial(z, 0.666664131, 0.400216996, 0.279991344, 0.280244859);
    } else {
        p = polynomial(z, 0.66666666666666303, 0.40000000000157354, 0.28571428547845, 0.22222223970083362,
                       0.18181743917290985, 0.15386560013268869, 0.13300973103340358, 0.12106085872817094,
                       0.083401173431407663, 0.17018525367973328);
    }
    return fma(s, fma(z, p, -x), x);
}

// For finite x >= 1.
template <class V>
MKLPACK_INLINE V log(V x) {
    constexpr int digits = is_float<V> ? 23 : 52;
    const V one = constant<V>(1), whole = constant<V>(is_float<V> ? 0x1p23 : 0x1p52);
    const Bits<V> exponent = (Bits<V>(x) - Bits<V>(one)) >> digits;
    const V mantissa = V(Bits<V>(x) - (exponent << digits));
    return keep_nan(x, fma(V(exponent | Bits<V>(whole)) - whole, constant<V>(0.6931471805599453), log1p(mantissa - 1)));
}

// The normal distribution's tail beyond a >= 0, divided by exp(-a^2 / 2).
template <class V>
MKLPACK_INLINE V normal_tail_ratio(V a) {
    const V t = 4 / (a + 4);
    if constexpr (is_float<V>) {  // a <= 14
        return t * polynomial(t, 0.0988686517, 0.112045834, 0.0245542272, 0.282755827, -0.269514937,
                              0.343336508, -0.0920461156);
    } else {  // a <= 40
        return t * polynomial(t, 0.099735578616871991, 0.099735141163106416, 0.093511716927613117,
                              0.080907122612716891, 0.064640409602355985, 0.036067030192857891,
                              0.056884358845007467, -0.1110680035388868, 0.31761860820761509,
                              -0.67853003246272731, 1.0810061273370741, -1.3407588829431049,
                              1.2382522814648843, -0.81816173570642575, 0.37480288695844569,
                              -0.1134692521976532, 0.020509284907998119, -0.001682639987749097);
    }
}

template <MathFunction function, class V>
MKLPACK_INLINE V evaluate(V x) {
    if constexpr (function == MATH_EXP) return exp(x);
    else if constexpr (function == MATH_EXPM1) return expm1(x);
    else if constexpr (function == MATH_TANH) return tanh(x);
    else if constexpr (function == MATH_LOG1P) return log1p(x);
    else if constexpr (function == MATH_SQRT) return sqrt(x);
    else if constexpr (function == MATH_INV_SQRT) return 1 / sqrt(x);
    else return x;
}

}  // namespace MKLPACK_ISA
