#include "_engine/kernels/exports.h"

namespace MKLPACK_ISA {

template <class T>
const PoolingKernels* pooling_kernels() {
    return nullptr;
}

template const PoolingKernels* pooling_kernels<float>();
template const PoolingKernels* pooling_kernels<double>();

}  // namespace MKLPACK_ISA
