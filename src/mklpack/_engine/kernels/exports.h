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

// gemm/floats.cpp, gemm/plain.cpp and transpose.cpp: see Kernels.
template <class T> const Format* float_format();
template <class T> void outer_product(const Outer* outer, void* scratch);
template <class T> void pack_plain(const Plain* plain, void* packed);
template <class T> void multiply_plain(const Plain* plain, const Product* product);
template <class T> void column_sums(Rows a, Rows b, Size rows, Size m, double* totals);
template <class T> void transpose_matrix(Rows from, Size rows, Size columns, Rows to);

// Each operator's own table.
#define MKLPACK_DECLARE(Table, name) template <class T> const Table* name##_kernels();
MKLPACK_OPERATOR_TABLES(MKLPACK_DECLARE)
#undef MKLPACK_DECLARE

}  // namespace MKLPACK_ISA
