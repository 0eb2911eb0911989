// The inner loops of a formula, on float32. Their arrays do not overlap, but for the two operands.
#pragma once

#include "_engine/kernels/kernels.h"

// y = a and b combined. An operand that is a number stands for n equal values.
using Arithmetic = void (*)(const float* a, bool a_is_number, const float* b, bool b_is_number, float* y, ptrdiff_t n);

struct FormulaKernels {
    Arithmetic arithmetic[4];  // add, subtract, multiply and divide
    void (*sine)(const float* x, float* y, ptrdiff_t n);
    float (*sum)(const float* x, ptrdiff_t n);
};
