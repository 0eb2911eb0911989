// MatMul and Gemm with a constant matrix: Y = activation(alpha A B + beta C).
#include "_bindings/onnxruntime/packed_matrix.h"
#include "_bindings/onnxruntime/shared_weights.h"
#include "_bindings/onnxruntime/transpose.h"

namespace operators {
namespace dense_node {

enum { A, B, C };

class DenseKernel : public Kernel {
public:
    explicit DenseKernel(const Attributes& attributes)
        : backend_(attributes.backend("precision")),
          activation_(attributes.activation("activation")),
          alpha_(attributes.real("alpha")),
          beta_(attributes.real("beta")),
          transposed_(attributes.flag("transposed")),
          gemm_(attributes.flag("gemm")),
          weights_(attributes) {}

    void compute(const Call& call) const override {
        const PackedMatrix& matrix = weights_.get([&] { return pack(call); });
        const Tensor a = call.input(A), c = call.input(C);
        if (gemm_) a.need_axes(2, ort::fail);
        if (a.dims.empty() || a.dims.back() != matrix.k) {
            throw Error{gemm_ ? ort::invalid_argument : ort::fail,
                        "A must have " + std::to_string(matrix.k) + " columns, got shape " + text(a.dims)};
        }
        const Size rows = a.size() / matrix.k, units = matrix.units;
        const Size c_rows = c.dims.size() == 2 ? c.dims[0] : 1, c_columns = c.dims.empty() ? 1 : c.dims.back();
        if (c.dims.size() > 2 || (c_rows != 1 && c_rows != rows) || (c_columns != 1 && c_columns != units))
            throw Error{ort::invalid_argument, "C must broadcast to " + text({rows, units}) + ", got " + text(c.dims)};

        Dims shape = a.dims;
        shape.back() = units;
        float* y = call.output(0, shape);
        if (!y || rows == 0) return;

        const bool adds = c.present && beta_ != 0, is_bias = adds && beta_ == 1 && c_rows == 1 && c_columns == units;
        if (adds && !is_bias) broadcast(c.floats(), c_rows, c_columns, y, rows, units);
        need_memory(matrix.multiply(rows, rows_of(a.floats(), matrix.k), rows_of(y, units), adds && !is_bias,
                                    is_bias ? c.floats() : nullptr, activation_, matrix.turn(), call.threads()));
    }

private:
    std::unique_ptr<PackedMatrix> pack(const Call& call) const {
        const Tensor b = call.input(B);
        b.need_axes(2);
        const Size k = b.dims[transposed_], units = b.dims[!transposed_];
        if (transposed_ && alpha_ == 1)
            return std::make_unique<PackedMatrix>(backend_, b.floats(), k, units, call.threads());
        std::vector<float> by_unit(size_t(b.size()));
        if (transposed_) std::copy_n(b.floats(), b.size(), by_unit.data());
        else if (b.size() > 0) transpose(*backend_.kernels, b.floats(), units, k, units, by_unit.data(), k);
        for (float& weight : by_unit) weight *= alpha_;
        return std::make_unique<PackedMatrix>(backend_, by_unit.data(), k, units, call.threads());
    }

    void broadcast(const float* c, Size c_rows, Size c_columns, float* y, Size rows, Size units) const {
        const float beta = beta_;
        for (Size row = 0; row < rows; ++row, y += units, c += c_rows == 1 ? 0 : c_columns) {
            if (c_columns == 1) std::fill_n(y, units, beta * *c);
            else std::transform(c, c + units, y, [beta](float value) { return beta * value; });
        }
    }

    const Backend backend_;
    const Activation activation_;
    const float alpha_, beta_;
    const bool transposed_, gemm_;  // Gemm takes only matrices, and has other errors than MatMul
    const SharedWeights<PackedMatrix> weights_;
};

}  // namespace dense_node

const Operator dense{
    "Dense",
    {{"A", ort::float32, ort::required}, {"B", ort::float32, ort::required}, {"C", ort::float32, ort::optional}},
    1,
    make<dense_node::DenseKernel>};

}  // namespace operators
