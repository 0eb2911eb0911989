// The dense layer's two passes.
#include "_engine/operators/dense/product.h"
#include "_engine/operators/dense/sums.h"

namespace dense {
namespace {

// dz, which is contiguous, is the gradient of what the activation took.
int through_activation(const Matrix& w, const DenseGradients& call, Rows dz, const Threads* threads) {
    const Size together = call.z.stride == dz.stride && call.dy.stride == dz.stride ? call.rows : 1;
    int status = MP_OK;
    for (Size row = 0; row < call.rows && !status; row += together) {
        status = mp_activation_backward(&w.backend, &call.activation, row_at(call.z, row), nullptr,
                                        row_at(call.dy, row), row_at(dz, row), together * w.units, threads);
    }
    return status;
}

int input_gradient(const WeightMatrix& weights, Size rows, Rows dz, Rows dx, const Threads* threads) {
    Matrix back;
    if (!matrix_for_backward(weights, threads, back)) return MP_NO_MEMORY;
    DenseCall product{};
    product.rows = rows, product.x = dz, product.y = dx;
    return multiply_rows(back, product, next_is_descending(weights), threads);
}

int parameter_gradients(const Matrix& w, const DenseGradients& call, Rows dz, const Threads* threads) {
    const Sum sum{dz, w.units, 0, w.units, call.x, call.dweight ? w.k : 0,
                  static_cast<char*>(call.dweight), static_cast<char*>(call.dbias)};
    const double work = work_of(&sum, 1, call.rows);
    ScopedTeam team(threads, work);
    return sum_gradients(w.backend, &sum, 1, call.rows, false, team);
}

}  // namespace
}  // namespace dense

int mp_dense_forward(const WeightMatrix* weights, const DenseCall* call, const Threads* threads) {
    return multiply_rows(weights->matrix, *call, next_is_descending(*weights), threads);
}

int mp_dense_backward(const WeightMatrix* weights, const DenseGradients* call, const Threads* threads) {
    const Matrix& w = weights->matrix;
    int status = MP_OK;
    Rows dz = call->dy;
    Block memory;
    if (call->activation.kind != ACT_IDENTITY) {
        if (!(memory = new_block(call->rows, w.units * itemsize_of(w)))) return MP_NO_MEMORY;
        dz = {memory.get(), w.units * itemsize_of(w)};
        status = dense::through_activation(w, *call, dz, threads);
    }
    if (!status && call->dx.data) status = dense::input_gradient(*weights, call->rows, dz, call->dx, threads);
    if (!status && (call->dweight || call->dbias)) status = dense::parameter_gradients(w, *call, dz, threads);
    return status;
}
