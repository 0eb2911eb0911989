#include "parts.h"
namespace MKLPACK_ISA {
template <class T> const NormKernels* norm_kernels() { return nullptr; }
template const NormKernels* norm_kernels<float>();
template const NormKernels* norm_kernels<double>();
}
