#include "_engine/kernels/exports.h"

namespace MKLPACK_ISA {

template <class T>
const CrossEntropyKernels* cross_entropy_kernels() {
    return nullptr;
}

template const CrossEntropyKernels* cross_entropy_kernels<float>();
template const CrossEntropyKernels* cross_entropy_kernels<double>();

}  // namespace MKLPACK_ISA
