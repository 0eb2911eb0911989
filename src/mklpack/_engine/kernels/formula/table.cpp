#include "_engine/kernels/exports.h"

namespace MKLPACK_ISA {

template <class T>
const FormulaKernels* formula_kernels() {
    return nullptr;
}

template const FormulaKernels* formula_kernels<float>();
template const FormulaKernels* formula_kernels<double>();

}  // namespace MKLPACK_ISA
