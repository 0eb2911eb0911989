// Turns a matrix of floats, with the widest vectors that fit it.
#pragma once

#include "_engine/kernels/simd/transpose.h"
#include "_bindings/onnxruntime/node.h"

namespace operators {

// to (columns, rows) = the transpose of from (rows, columns). Strides count values.
inline void transpose(const Kernels& kernels, const float* from, Size from_stride, Size rows, Size columns, float* to,
                      Size to_stride) {
    const bool fills_vectors = std::min(rows, columns) >= kernels.lanes;
    const auto turn = fills_vectors ? kernels.transpose : MKLPACK_ISA::transpose_matrix<float>;
    if ((rows == 1 && to_stride == 1) || (columns == 1 && from_stride == 1)) std::copy_n(from, rows * columns, to);
    else turn(rows_of(from, from_stride), rows, columns, rows_of(to, to_stride));
}

}  // namespace operators
