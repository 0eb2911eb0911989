// What the kernel sources of one instruction set offer each other. T is float or double.
#pragma once

#include "_engine/kernels/simd/vec.h"

namespace MKLPACK_ISA {

// pointwise/activations.cpp: see ActivationKernels.
template <class T>
void activate(const Activation* f, VectorMath math, const void* x, void* y, Size n);
template <class T>
void activate_backward(const Activation* f, VectorMath math, const void* x, const void* y, const void* dy,
                       void* dx, Size n);

// gemm/floats.cpp and gemm/plain.cpp: see Kernels.
template <class T> const Format* float_format();
template <class T> void outer_product(const Outer* outer, void* scratch);
template <class T> void pack_plain(const Plain* plain, void* packed);
template <class T> void multiply_plain(const Plain* plain, const Product* product);
template <class T> void column_sums(Rows a, Rows b, Size rows, Size m, double* totals);

// Each operator's own table.
template <class T> const RecurrentKernels* recurrent_kernels();
template <class T> const SoftmaxKernels* softmax_kernels();
template <class T> const NormKernels* norm_kernels();
template <class T> const ConvolutionKernels* convolution_kernels();
template <class T> const PoolingKernels* pooling_kernels();
template <class T> const ScanKernels* scan_kernels();

}  // namespace MKLPACK_ISA
