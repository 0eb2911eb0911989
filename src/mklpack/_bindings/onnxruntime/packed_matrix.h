// The weights of a Dense or a Convolution node.
#pragma once

#include <atomic>

#include "_bindings/onnxruntime/node.h"

namespace operators {

class PackedMatrix {
public:
    // b is (units, k), the one layout that every precision packs.
    PackedMatrix(Backend backend, const float* b, Size k, Size units, const Threads* threads)
        : kernels(*backend.kernels), k(k), units(units) {
        if (k == 0 || units == 0) throw Error{ort::invalid_argument, "the weights are empty"};
        matrix_ = mp_matrix(backend, rows_of(b, k), 1, k, units, 1);
        need_memory(mp_matrix_pack(&matrix_, threads) == MP_OK);
    }

    PackedMatrix(const PackedMatrix&) = delete;
    ~PackedMatrix() { mp_matrix_free(&matrix_); }

    // y (rows, units) = activation(a times the matrix, plus y itself or else any bias). False if memory ran out.
    bool multiply(Size rows, Rows a, Rows y, bool onto_y, const float* bias, Activation activation, bool descending,
                  const Threads* threads) const {
        Dense product{};
        product.rows = rows;
        product.a = a;
        product.c = y;
        if (activation.kind != ACT_IDENTITY) product.y = product.c;
        product.bias = bias;
        product.activation = activation;
        product.accumulate = onto_y;
        product.descending = descending;
        return mp_multiply(&matrix_, &product, threads) == MP_OK;
    }

    // Alternates, for Dense::descending. It changes no result, so a race does no harm.
    bool turn() const {
        const bool descending = !descended_.load(std::memory_order_relaxed);
        descended_.store(descending, std::memory_order_relaxed);
        return descending;
    }

    const Kernels& kernels;
    const Size k, units;

private:
    Matrix matrix_;
    mutable std::atomic<bool> descended_{true};
};

}  // namespace operators
