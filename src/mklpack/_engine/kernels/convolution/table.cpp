#include "_engine/kernels/exports.h"

namespace MKLPACK_ISA {

template <class T>
const ConvolutionKernels* convolution_kernels() {
    return nullptr;
}

template const ConvolutionKernels* convolution_kernels<float>();
template const ConvolutionKernels* convolution_kernels<double>();

}  // namespace MKLPACK_ISA
