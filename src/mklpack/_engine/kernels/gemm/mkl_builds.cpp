// Lists the builds of mkl.cpp, as mp_install_mkl takes them.
#include "_engine/kernels/kernels.h"

namespace mkl_generic { extern const MklKernels mkl_kernels; }
namespace mkl_avx2 { extern const MklKernels mkl_kernels; }

extern "C" const MklKernels* const mklpack_mkl_kernels[2] = {&mkl_generic::mkl_kernels, &mkl_avx2::mkl_kernels};
