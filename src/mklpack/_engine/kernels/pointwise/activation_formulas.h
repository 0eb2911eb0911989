// The element-wise activations and their slopes, once for both backends.
//
// Each formula is finish(x, second(first(argument(x)))), where first and second are transcendental functions or
// absent. The native backend evaluates that in registers; with MKL the two functions are VML passes.
#pragma once

#include "_engine/kernels/simd/vmath.h"

namespace MKLPACK_ISA {

template <class V, MathFunction f = MATH_NONE, MathFunction g = MATH_NONE>
struct Formula {
    static constexpr MathFunction first = f, second = g;
    V alpha, beta;
    V argument(V x) const { return x; }
    V finish(V, V e) const { return e; }
};

template <class V> struct Relu : Formula<V> {
    V finish(V x, V) const { return at_least(x, V{}); }
};

// x may be the input or the output. A selection, not a product: an infinite dy behind a closed unit must give 0.
template <class V>
MKLPACK_INLINE V relu_gradient(V x, V dy) { return keep_nan(x, x > 0 ? dy : V{}); }

template <class V> struct LeakyRelu : Formula<V> {
    V finish(V x, V) const { return x > 0 ? x : x * this->alpha; }
};
// Also relu's slope, with alpha = 0.
template <class V> struct LeakyReluSlope : Formula<V> {
    V finish(V x, V) const { return keep_nan(x, x > 0 ? constant<V>(1) : this->alpha); }
};

template <class V> struct Abs : Formula<V> {
    V finish(V x, V) const { return abs(x); }
};
template <class V> struct AbsSlope : Formula<V> {
    V finish(V x, V) const { return abs(x) > 0 ? V(Bits<V>(constant<V>(1)) | sign_of(x)) : x; }
};

template <class V> struct HardSigmoid : Formula<V> {
    V finish(V x, V) const { return clamp(fma(x, this->alpha, this->beta), 0, 1); }
};
template <class V> struct HardSigmoidSlope : Formula<V> {
    // The rounded product alone puts the corners of the default form exactly at -3 and 3; adding beta would blur them.
    V finish(V x, V) const {
        const V rise = x * this->alpha;
        return keep_nan(x, ((rise > -this->beta) & (rise < 1 - this->beta)) ? this->alpha : V{});
    }
};

template <class V> using Sqrt = Formula<V, MATH_SQRT>;
template <class V> struct SqrtSlope : Formula<V, MATH_SQRT> {
    V finish(V, V root) const { return Element<V>(0.5) / abs(root); }  // the root of -0 is -0
};

template <class V> using Tanh = Formula<V, MATH_TANH>;
template <class V> struct TanhSlope : Tanh<V> {
    static V from_value(V y) { return fma(-y, y, constant<V>(1)); }
    V finish(V, V y) const { return from_value(y); }
};

template <class V> struct Sigmoid : Formula<V, MATH_EXP> {
    V argument(V x) const { return clamp(-x, -87, Exponential<V>::high); }
    V finish(V, V e) const { return 1 / (e + 1); }
};
template <class V> struct SigmoidSlope : Sigmoid<V> {
    static V from_value(V y) { return fma(-y, y, y); }
    V finish(V x, V e) const { return from_value(Sigmoid<V>::finish(x, e)); }
};

// Its slope is Sigmoid.
template <class V> struct Softplus : Formula<V, MATH_EXP, MATH_LOG1P> {
    V argument(V x) const { return negative_abs(x); }
    V finish(V x, V e) const { return at_least(x, V{}) + e; }
};

template <class V> struct Elu : Formula<V, MATH_EXPM1> {
    V argument(V x) const { return at_most(x, V{}); }
    V finish(V x, V e) const { return x > 0 ? x : e * this->alpha; }
};
template <class V> struct EluSlope : Formula<V, MATH_EXP> {
    V argument(V x) const { return at_most(x, V{}); }
    V finish(V x, V e) const { return x > 0 ? constant<V>(1) : e * this->alpha; }
};

// Beyond this size every gate below is exactly 0 or 1. Clamping there keeps inf * 0 out of the products.
constexpr double saturated = 1000;

template <class V> struct Silu : Formula<V, MATH_EXP> {
    // Far below zero exp(x) underflows before x exp(x) does. There the exponent is raised by 64, exactly.
    static auto far(V x) { return x < Element<V>(is_float<V> ? -84 : -700); }
    V argument(V x) const { return far(x) ? x + 64 : -x; }
    V finish(V x, V e) const {
        const V tail = at_least(x, constant<V>(-saturated)) * e * Element<V>(1.603810890548638e-28);
        return far(x) ? tail : x / (e + 1);
    }
};
template <class V> struct SiluSlope : Sigmoid<V> {
    V finish(V x, V e) const {
        const V s = Sigmoid<V>::finish(x, e), rest = x > 0 ? e * s : 1 - s;
        return fma(clamp(x, -saturated, saturated) * rest, s, s);
    }
};

template <class V> struct Gelu : Formula<V, MATH_EXP> {
    static V size(V x) { return at_most(abs(x), constant<V>(saturated)); }
    V argument(V x) const { return size(x) * size(x) * Element<V>(-0.5); }
    V finish(V x, V e) const { return fma(-size(x) * e, normal_tail_ratio(size(x)), at_least(x, V{})); }
};
template <class V> struct GeluSlope : Gelu<V> {
    V finish(V x, V e) const {
        const V a = this->size(x);
        const V below = e * fma(a, constant<V>(-0.3989422804014327), normal_tail_ratio(a));  // 1 / sqrt(2 pi)
        return x > 0 ? 1 - below : below;
    }
};

// x sigmoid(u), with u = 2 sqrt(2 / pi) (x + 0.044715 x^3).
template <class V> struct GeluTanh : Formula<V, MATH_EXP> {
    static constexpr double linear = 1.5957691216057308, cubic = linear * 0.044715;
    V argument(V x) const { return x * polynomial(x * x, -linear, -cubic); }
    V finish(V x, V e) const { return at_least(x, constant<V>(-saturated)) / (e + 1); }
};
template <class V> struct GeluTanhSlope : GeluTanh<V> {
    V finish(V x, V e) const {
        const V a = clamp(x, -saturated, saturated), s = 1 / (e + 1), rest = x > 0 ? e * s : 1 - s;
        return fma(a * polynomial(a * a, this->linear, 3 * this->cubic) * rest, s, s);
    }
};

}  // namespace MKLPACK_ISA
