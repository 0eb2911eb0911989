#include "_engine/kernels/cross_entropy/table.h"

#include "_engine/operators/array_pass.h"

namespace cross_entropy {
namespace {

Size target_of(const CrossEntropyDescription& loss, Size row) {
    return loss.targets[row] == loss.ignored ? no_target : Size(loss.targets[row]);
}

}  // namespace
}  // namespace cross_entropy

int mp_cross_entropy_forward(const Backend* backend, const CrossEntropyDescription* loss, Rows scores, void* losses,
                             Rows log_softmax, const Threads* threads) {
    const Kernels& kernels = *backend->kernels;
    return ArrayPass(threads, loss->rows, loss->classes).run([&](Size first, Size end, int) {
        for (Size row = first; row < end; ++row)
            kernels.cross_entropy->forward(row_at(scores, row), loss->classes, cross_entropy::target_of(*loss, row),
                                           bytes_on(losses, row * kernels.itemsize), submatrix(log_softmax, row).data);
    });
}

int mp_cross_entropy_backward(const Backend* backend, const CrossEntropyDescription* loss, Rows log_softmax,
                              const void* dlosses, Rows dscores, const Threads* threads) {
    const Kernels& kernels = *backend->kernels;
    return ArrayPass(threads, loss->rows, loss->classes).run([&](Size first, Size end, int) {
        for (Size row = first; row < end; ++row)
            kernels.cross_entropy->backward(row_at(log_softmax, row), loss->classes,
                                            cross_entropy::target_of(*loss, row),
                                            bytes_on(dlosses, row * kernels.itemsize), row_at(dscores, row));
    });
}
