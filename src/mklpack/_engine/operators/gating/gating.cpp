#include "_engine/operators/array_pass.h"

int mp_gating_forward(const Backend* backend, Size rows, Size length, Rows values, Rows gates, Rows y,
                      const Threads* threads) {
    constexpr Size most = 8192;  // values in a piece of a row
    const Size pieces = divide_up(length, most), item = backend->kernels->itemsize;
    // The sigmoid is the slope of softplus, so the gradient of that is the very product that is wanted.
    const Activation softplus{ACT_SOFTPLUS, 0, 0};
    return ArrayPass(threads, rows * pieces, std::min(length, most)).run([&](Size first, Size end, int) {
        for (Size index = first; index < end; ++index) {
            const Size row = index / pieces, start = index % pieces * most;
            const auto at = [&](Rows array) { return row_at(array, row) + start * item; };
            backend->kernels->activations->backward(&softplus, backend->math, at(gates), nullptr, at(values), at(y),
                                                    std::min(most, length - start));
        }
    });
}
