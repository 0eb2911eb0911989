// Runs the activation formulas over arrays.
#include "_engine/kernels/exports.h"
#include "_engine/kernels/pointwise/activation_formulas.h"
#include "_engine/kernels/simd/array_loops.h"

namespace MKLPACK_ISA {
namespace {

// A formula on our own maths.
template <class F, class V>
MKLPACK_INLINE V value_of(const F& formula, V x) {
    return formula.finish(x, evaluate<F::second>(evaluate<F::first>(formula.argument(x))));
}

template <class F, class V>
constexpr bool needs_few_registers =
    is_float<V> && (std::is_base_of_v<Tanh<V>, F> || std::is_base_of_v<Sigmoid<V>, F>);

// Calls write(offset, count, value) with the formula's value on each vector of x.
template <class F, class T, class Write>
__attribute__((flatten)) void evaluate_array(const Activation& f, VectorMath math, const T* x, Size n, Write write) {
    F formula;
    formula.alpha = splat(T(f.alpha));
    formula.beta = splat(T(f.beta));
    if (F::first == MATH_NONE || !math) {
        const auto value = [=](Size i, auto count) { return value_of(formula, load(x + i, count)); };
        const auto nothing = [](Size) {};  // the processor foresees so plain a walk
        if constexpr (needs_few_registers<F, Vec<T>>) for_chains<T, 6, 4>(0, n, nothing, value, write);
        else for_chains<T, 4>(0, n, nothing, value, write);
        return;
    }
    constexpr Size piece = 8192 / sizeof(T);
    alignas(64) T values[piece];
    for (Size start = 0; start < n; start += piece) {
        const Size size = lesser(piece, n - start);
        for_vectors<T>(size, [&](Size i, auto count) {
            store(values + i, formula.argument(load(x + start + i, count)));
        });
        math(F::first, values, values, size);
        if (F::second != MATH_NONE) math(F::second, values, values, size);
        for_vectors<T>(size, [&](Size i, auto count) {
            write(start + i, count, formula.finish(load(x + start + i, count), load(values + i)));
        });
    }
}

// The identity, and its gradient.
template <class T>
void copy_values(const void* from, void* to, Size n) {
    if (to != from && n) memcpy(to, from, size_t(n) * sizeof(T));
}

template <class F>
struct Tag {
    using type = F;
};

// Calls use(value, slope) with tags for the two formulas of an activation other than the identity.
template <class V, class Use>
void with_formulas(int kind, Use use) {
    switch (kind) {
        case ACT_RELU: return use(Tag<Relu<V>>{}, Tag<LeakyReluSlope<V>>{});
        case ACT_TANH: return use(Tag<Tanh<V>>{}, Tag<TanhSlope<V>>{});
        case ACT_SQRT: return use(Tag<Sqrt<V>>{}, Tag<SqrtSlope<V>>{});
        case ACT_ABS: return use(Tag<Abs<V>>{}, Tag<AbsSlope<V>>{});
        case ACT_SIGMOID: return use(Tag<Sigmoid<V>>{}, Tag<SigmoidSlope<V>>{});
        case ACT_SILU: return use(Tag<Silu<V>>{}, Tag<SiluSlope<V>>{});
        case ACT_SOFTPLUS: return use(Tag<Softplus<V>>{}, Tag<Sigmoid<V>>{});
        case ACT_LEAKY_RELU: return use(Tag<LeakyRelu<V>>{}, Tag<LeakyReluSlope<V>>{});
        case ACT_ELU: return use(Tag<Elu<V>>{}, Tag<EluSlope<V>>{});
        case ACT_HARD_SIGMOID: return use(Tag<HardSigmoid<V>>{}, Tag<HardSigmoidSlope<V>>{});
        case ACT_GELU: return use(Tag<Gelu<V>>{}, Tag<GeluSlope<V>>{});
        case ACT_GELU_TANH: return use(Tag<GeluTanh<V>>{}, Tag<GeluTanhSlope<V>>{});
    }
}

}  // namespace

template <class T>
void activate(const Activation* f, VectorMath math, const void* x, void* y, Size n) {
    if (f->kind == ACT_IDENTITY) return copy_values<T>(x, y, n);
    T* out = static_cast<T*>(y);
    with_formulas<Vec<T>>(f->kind, [&](auto value, auto) {
        evaluate_array<typename decltype(value)::type>(
            *f, math, static_cast<const T*>(x), n, [out](Size i, auto count, Vec<T> v) { store(out + i, v, count); });
    });
}

template <class T>
void activate_backward(const Activation* f, VectorMath math, const void* x, const void* y, const void* dy,
                       void* dx, Size n) {
    using V = Vec<T>;
    if (f->kind == ACT_IDENTITY) return copy_values<T>(dy, dx, n);
    const T* in = static_cast<const T*>(dy);
    T* out = static_cast<T*>(dx);
    // For the gradients that take only a little arithmetic on x or y.
    const auto pass_back = [=](const void* array, auto gradient) {
        const auto value = [=, values = static_cast<const T*>(array)](Size i, auto count) MKLPACK_LAMBDA {
            return gradient(load(values + i, count), load(in + i, count));
        };
        for_chains<T, 4>(0, n, [](Size) {}, value, [=](Size i, auto count, V v) { store(out + i, v, count); });
    };
    if (f->kind == ACT_RELU) return pass_back(x, [](V v, V d) { return relu_gradient(v, d); });
    if (y && f->kind == ACT_TANH) return pass_back(y, [](V v, V d) { return d * TanhSlope<V>::from_value(v); });
    if (y && f->kind == ACT_SIGMOID) return pass_back(y, [](V v, V d) { return d * SigmoidSlope<V>::from_value(v); });

    const auto chain = [=](Size i, auto count, V slope) { store(out + i, load(in + i, count) * slope, count); };
    with_formulas<V>(f->kind, [&](auto, auto slope) {
        evaluate_array<typename decltype(slope)::type>(*f, math, static_cast<const T*>(x), n, chain);
    });
}

template void activate<float>(const Activation*, VectorMath, const void*, void*, Size);
template void activate<double>(const Activation*, VectorMath, const void*, void*, Size);
template void activate_backward<float>(const Activation*, VectorMath, const void*, const void*, const void*, void*,
                                       Size);
template void activate_backward<double>(const Activation*, VectorMath, const void*, const void*, const void*, void*,
                                        Size);

}  // namespace MKLPACK_ISA
