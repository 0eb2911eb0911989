// Gathers this build's scan kernels into their table.
#include "_engine/kernels/exports.h"
#include "_engine/kernels/scan/causal_convolution.h"
#include "_engine/kernels/scan/chunked.h"
#include "_engine/kernels/scan/gated_norm.h"
#include "_engine/kernels/scan/linear.h"
#include "_engine/kernels/scan/selective.h"
#include "_engine/kernels/scan/step.h"

namespace MKLPACK_ISA {
namespace scans {

template <class T>
void add_up(Rows from, Size terms, Size count, void* total) {
    for_vectors<T>(count, [=](Size i, auto used) MKLPACK_LAMBDA {
        Vec<T> sum{};
        for (Size term = 0; term < terms; ++term) sum += load(row_of<const T>(from, term) + i, used);
        store(static_cast<T*>(total) + i, sum, used);
    });
}

}  // namespace scans

template <class T>
const ScanKernels* scan_kernels() {
    using namespace scans;
    static constexpr ScanKernels kernels{
        Blocks<T, SelectiveScan<T>>::kernels,
        Blocks<T, ChunkedScan<T>>::kernels,
        {CausalConvolution<T>::scratch_bytes, CausalConvolution<T>::forward, CausalConvolution<T>::backward},
        {LinearScan<T>::scratch_bytes, LinearScan<T>::forward, LinearScan<T>::backward},
        Step<T>::kernel,
        CausalConvolution<T>::advance,
        GatedNorm<T>::forward,
        GatedNorm<T>::backward,
        add_up<T>,
    };
    return &kernels;
}

template const ScanKernels* scan_kernels<float>();
template const ScanKernels* scan_kernels<double>();

}  // namespace MKLPACK_ISA
