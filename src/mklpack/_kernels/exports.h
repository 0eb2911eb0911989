// What the kernel sources of one instruction set offer each other. T is float or double.
#pragma once

#include "_kernels/simd/vec.h"

namespace MKLPACK_ISA {

// activations.cpp: see ActivationKernels.
template <class T>
void activate(const Activation* f, VectorMath math, const void* x, void* y, Size n);
template <class T>
void activate_backward(const Activation* f, VectorMath math, const void* x, const void* y, const void* dy,
                       void* dx, Size n);

// products.cpp
template <class T> const Format* float_format();
template <class T> void outer_product(const Outer* outer, void* scratch);
template <class T> void column_sums(Rows a, Size rows, Size m, void* sums);

// cells.cpp, softmax.cpp and norm.cpp
template <class T> const CellKernels* cell_kernels();
template <class T> const SoftmaxKernels* softmax_kernels();
template <class T> const NormKernels* norm_kernels();

}  // namespace MKLPACK_ISA
