// Sigmoid and tanh for fused float32 cells, in two thirds of the operations that vmath.h takes.
//
// They reduce the argument with one constant, not two. That moves it by less than the rounding of the sum that it
// came from, so a cell loses nothing; an activation, whose input is exact, would lose digits far from zero.
#pragma once

#include "_engine/kernels/simd/vmath.h"

namespace MKLPACK_ISA {

// 2^(factor x) = scale * 2^fraction, with the fraction within 1/2. See Exponential.
struct PowerOfTwo {
    using V = Vec<float>;
    V scale, fraction;

    MKLPACK_INLINE PowerOfTwo(V x, double factor) {
        const V shift = constant<V>(0x1.8p23 + 127), shifted = fma(x, constant<V>(factor), shift);
        fraction = fma(x, constant<V>(factor), shift - shifted);
        scale = V(Bits<V>(shifted) << 23);
    }
};

MKLPACK_INLINE Vec<float> gate_sigmoid(Vec<float> x) {
    const PowerOfTwo e(clamp(x, -89, 87), -1.4426950408889634);  // at -89 the scale is inf
    const auto power =
        polynomial(e.fraction, 1.0, 0.693146978, 0.240222421, 0.0555073374, 0.00967151279, 0.00132647273);
    return 1 / fma(power, e.scale, splat(1.0f));
}

MKLPACK_INLINE Vec<float> gate_tanh(Vec<float> x) {
    const PowerOfTwo e(clamp(x, -20, 20), 2 * 1.4426950408889634);
    const auto ratio =  // (2^f - 1) / f
        polynomial(e.fraction, 0.693147188, 0.240226498, 0.0555035743, 0.00961823749, 0.00133907356, 0.000154035128);
    const auto t = fma(ratio, e.fraction * e.scale, e.scale - 1);  // exp(2 x) - 1
    return t / (t + 2);
}

}  // namespace MKLPACK_ISA
