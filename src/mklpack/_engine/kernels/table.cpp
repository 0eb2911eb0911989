// Gathers this build's kernels into tables.
#include "_engine/kernels/exports.h"

namespace MKLPACK_ISA {
namespace {

#define MKLPACK_ENTRY(Table, name) name##_kernels<T>(),

template <class T>
const Kernels* kernels_of() {
    static constexpr ActivationKernels activations{activate<T>, activate_backward<T>};
    static const Kernels kernels{sizeof(T), lanes<T>, float_format<T>(), outer_product<T>, pack_plain<T>,
                                 multiply_plain<T>, column_sums<T>, transpose_matrix<T>, &activations,
                                 MKLPACK_OPERATOR_TABLES(MKLPACK_ENTRY)};
    return &kernels;
}

}  // namespace

const Kernels* kernels(Size itemsize) { return itemsize == 4 ? kernels_of<float>() : kernels_of<double>(); }

// Multiply-adds on registers alone, for the benchmark's measure of the machine. Returns the operations done.
double fma_peak(Size iterations) {
    constexpr int chains = registers * 3 / 4;
    volatile float opaque = 0.5f;
    const Vec<float> half = splat<float>(opaque);
    Vec<float> sums[chains];
    MKLPACK_UNROLL
    for (int i = 0; i < chains; ++i) sums[i] = splat<float>(opaque);
    for (Size n = 0; n < iterations; ++n) {
        MKLPACK_UNROLL
        for (int i = 0; i < chains; ++i) sums[i] = fma(sums[i], half, half);
    }
    Vec<float> total{};
    MKLPACK_UNROLL
    for (int i = 0; i < chains; ++i) total += sums[i];
    for (Size i = 0; i < lanes<float>; ++i) opaque = total[i];
    return 2.0 * chains * lanes<float> * double(iterations);
}

}  // namespace MKLPACK_ISA
