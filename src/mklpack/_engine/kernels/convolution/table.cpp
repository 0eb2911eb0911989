// Gathers this build's convolution kernels.
#include "_engine/kernels/convolution/direct.h"
#include "_engine/kernels/convolution/narrowing.h"
#include "_engine/kernels/convolution/toom_cook.h"
#include "_engine/kernels/exports.h"

namespace MKLPACK_ISA {

template <class T>
const ConvolutionKernels* convolution_kernels() {
    static constexpr ConvolutionKernels kernels{
        read_strip<T>,
        scale_strip<T>,
        finish_strip<T>,
        finish_frames<T>,
        direct_sum<T>,
        make_windows<T>,
        overlap_add<T>,
        weight_norm<T>,
        raise_peaks,
        narrow_short_rows,
        toom_cook_kernels<two_taps, three_taps, four_taps, five_taps>,
    };
    return &kernels;
}

template const ConvolutionKernels* convolution_kernels<float>();
template const ConvolutionKernels* convolution_kernels<double>();

}  // namespace MKLPACK_ISA
