#include "parts.h"
namespace MKLPACK_ISA {
template <class T> const SoftmaxKernels* softmax_kernels() { return nullptr; }
template const SoftmaxKernels* softmax_kernels<float>();
template const SoftmaxKernels* softmax_kernels<double>();
}
