#include "_engine/kernels/cross_entropy/table.h"
#include "_engine/kernels/exports.h"
#include "_engine/kernels/simd/array_loops.h"
#include "_engine/kernels/simd/reductions.h"
#include "_engine/kernels/simd/vmath.h"

namespace MKLPACK_ISA {
namespace {

template <class T>
void row_loss(const void* scores, Size classes, Size target, void* loss, void* log_softmax) {
    using V = Vec<T>;
    const T* x = static_cast<const T*>(scores);
    // A NaN may be missed here, but not in the sum.
    const V top = reduce_array(x, classes, T(-__builtin_inf()), [](V v) MKLPACK_LAMBDA { return v; },
                               [](V a, V b) MKLPACK_LAMBDA { return at_least(a, b); });
    const double sum = sum_array(x, classes, [=](V v) MKLPACK_LAMBDA { return exp_of_negative(v - top); });
    const T log_sum = T(__builtin_log(sum));
    *static_cast<T*>(loss) = target == no_target ? 0 : log_sum - (x[target] - top[0]);
    if (!log_softmax) return;
    map_vectors(static_cast<T*>(log_softmax), classes,
                [=](Size i, auto count) MKLPACK_LAMBDA { return load(x + i, count) - top - log_sum; }, ahead_bytes);
}

template <class T>
void row_gradient(const void* log_softmax, Size classes, Size target, const void* dloss, void* dscores) {
    const T* x = static_cast<const T*>(log_softmax);
    T* dx = static_cast<T*>(dscores);
    const T scale = target == no_target ? 0 : *static_cast<const T*>(dloss);
    for_chains<T, 4>(
        0, classes, [=](Size i) MKLPACK_LAMBDA { fetch(ahead_bytes, x + i, dx + i); },
        [=](Size i, auto count) MKLPACK_LAMBDA { return exp_of_negative(load(x + i, count)) * scale; },
        [=](Size i, auto count, Vec<T> v) MKLPACK_LAMBDA { store(dx + i, v, count); });
    if (target != no_target) dx[target] -= scale;
}

}  // namespace

template <class T>
const CrossEntropyKernels* cross_entropy_kernels() {
    static constexpr CrossEntropyKernels kernels{row_loss<T>, row_gradient<T>};
    return &kernels;
}

template const CrossEntropyKernels* cross_entropy_kernels<float>();
template const CrossEntropyKernels* cross_entropy_kernels<double>();

}  // namespace MKLPACK_ISA
