#include "_engine/kernels/exports.h"

namespace MKLPACK_ISA {

template <class T>
const ScanKernels* scan_kernels() {
    return nullptr;
}

template const ScanKernels* scan_kernels<float>();
template const ScanKernels* scan_kernels<double>();

}  // namespace MKLPACK_ISA
