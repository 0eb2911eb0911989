// Steps of one sequence through a tiny cell, as audio effects take them: each is only a few dozen nanoseconds, so the
// product and the equations have to be one piece of code. The sums are a tile's, in the same order, and so are the
// bits.
#pragma once

#include "_engine/kernels/gemm/floats.h"
#include "_engine/kernels/recurrent/pieces.h"

namespace MKLPACK_ISA {

template <class Equations, int gates, int vectors>
MKLPACK_INLINE void multiply_and_run(const Step& step, const void* packed, Size unit, Size hidden) {
    using V = Vec<float>;
    constexpr int width = gates * vectors;
    const float* operand = row_of<const float>(step.buffers[STEP_OPERAND], 0);
    const char* columns[width];
    V sums[width], planes[most_planes * vectors];
    MKLPACK_UNROLL
    for (int v = 0; v < width; ++v)
        sums[v] = V{}, columns[v] = place_of<float>(packed, hidden, 0, size_t(unit * gates + v * lanes<float>));
    _Pragma("GCC unroll 2")
    for (Size k = 0; k < hidden; ++k) {
        const V value = splat(operand[k]);
        MKLPACK_UNROLL
        for (int v = 0; v < width; ++v)
            sums[v] = Floats<float>::step(sums[v], value, Floats<float>::right(columns[v] + k * line_bytes, 0));
    }
    float* product = row_of<float>(step.buffers[STEP_PRODUCT], 0) + unit * gates;
    MKLPACK_UNROLL
    for (int v = 0; v < width; ++v) store(product + v * lanes<float>, sums[v]);
    Equations::run(Fused<vectors, false>{step, 0, unit, hidden, planes});
}

// See Cell.
template <class Equations, int gates>
void run_lone(const Step* first, const void* packed, Size steps, Size rows_on) {
    static_assert(LONE_MOST_BYTES / 4 <= Floats<float>::span * Floats<float>::span, "a sum must be one span");
    const Size hidden = first->constants->hidden;
    // What is absent is spelt out, for the compiler to fold.
    Step step = *first;
    step.tape = nullptr, step.buffers[STEP_MASK].data = step.buffers[STEP_CELLS].data = nullptr;
    for (; steps > 0; --steps) {
        for (Size unit = 0; unit < hidden;) {
            const Size left = divide_up(hidden - unit, lanes<float>), vectors = left == 4 ? 2 : lesser(left, 3);
            if (vectors == 1) multiply_and_run<Equations, gates, 1>(step, packed, unit, hidden);
            else if (vectors == 2) multiply_and_run<Equations, gates, 2>(step, packed, unit, hidden);
            else multiply_and_run<Equations, gates, 3>(step, packed, unit, hidden);
            unit += vectors * lanes<float>;
        }
        char* const operand = step.buffers[STEP_OPERAND].data;
        step.buffers[STEP_OPERAND].data = step.buffers[STEP_NEXT].data, step.buffers[STEP_NEXT].data = operand;
        step.buffers[STEP_INPUT].data += rows_on * step.buffers[STEP_INPUT].stride;
        step.buffers[STEP_OUTPUT].data += rows_on * step.buffers[STEP_OUTPUT].stride;
    }
}

}  // namespace MKLPACK_ISA
