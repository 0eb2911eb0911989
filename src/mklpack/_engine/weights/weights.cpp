#include <new>

#include "_engine/weights/matrix.h"
#include "_engine/weights/once.h"

WeightMatrix mp_weight_matrix(Backend backend, Rows values, int transposed, Size inputs, Size outputs) {
    return {plain_matrix(backend, values, transposed, inputs, outputs, 1), nullptr, 0, 0};
}

int mp_weight_matrix_pack(WeightMatrix* weights, const Threads* threads) {
    return pack_matrix(&weights->matrix, threads);
}

size_t mp_weight_matrix_bytes(const WeightMatrix* weights) {
    return size_t(weights->matrix.blocks * weights->matrix.block_bytes);
}

void mp_weight_matrix_free(WeightMatrix* weights) {
    free_pack(&weights->matrix);
    if (weights->for_backward) free_pack(weights->for_backward);
    delete weights->for_backward;
    weights->for_backward = nullptr;
}

bool next_is_descending(const WeightMatrix& weights) {
    // Smaller weights stay in the nearest cache either way, and threads that share them then write nothing in common.
    constexpr Size cached_bytes = 32 * 1024;
    if (weights.matrix.k * weights.matrix.units * weights.matrix.backend.weight_bytes <= cached_bytes) return false;
    int& descending = const_cast<WeightMatrix&>(weights).descending;  // it changes no result, so a race does no harm
    const int next = !__atomic_load_n(&descending, __ATOMIC_RELAXED);
    __atomic_store_n(&descending, next, __ATOMIC_RELAXED);
    return next;
}

bool matrix_for_backward(const WeightMatrix& weights, const Threads* threads, Matrix& found) {
    const Matrix& w = weights.matrix;
    Backend backend = w.backend;
    backend.format = backend.full, backend.weight_bytes = itemsize_of(w);
    found = plain_matrix(backend, w.plain, !w.transposed, w.units, w.k, 1);
    if (!w.packed) return true;

    WeightMatrix& shared = const_cast<WeightMatrix&>(weights);
    const Matrix* packed = made_once(shared.for_backward, shared.packing_process, [&]() -> Matrix* {
        const Threads to_the_end = never_stopped(threads);
        std::unique_ptr<Matrix> made(new (std::nothrow) Matrix(found));
        return made && pack_matrix(made.get(), &to_the_end) == MP_OK ? made.release() : nullptr;
    });
    if (packed) found = *packed;
    return packed;
}
