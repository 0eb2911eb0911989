// MatMul and Gemm with a constant matrix: Y = activation(alpha A B + beta C).
#include "_bindings/onnxruntime/node.h"

namespace operators {
namespace dense_node {

enum { A, B, C };

struct PackedWeights : WeightMatrix {
    // alpha times B, which is (k, units), or if `transposed` (units, k).
    PackedWeights(const Node& node, bool transposed, float alpha) : WeightMatrix{} {
        const Tensor b = node.weights(B);
        b.need_axes(2);
        if (b.size() == 0) throw Error{ort::invalid_argument, "B is empty"};
        std::vector<float> scaled(b.floats(), b.floats() + (alpha == 1 ? 0 : b.size()));
        for (float& weight : scaled) weight *= alpha;
        const Rows values = rows_of(alpha == 1 ? b.floats() : scaled.data(), b.dims[1]);
        WeightMatrix& own = *this;
        own = mp_weight_matrix(node.backend("precision"), values, transposed, b.dims[transposed], b.dims[!transposed]);
        need_memory(mp_weight_matrix_pack(this, node.threads()) == MP_OK);
    }
    PackedWeights(const PackedWeights&) = delete;
    ~PackedWeights() { mp_weight_matrix_free(this); }
};

class DenseKernel : public Kernel {
public:
    explicit DenseKernel(const Node& node)
        : activation_(node.activation("activation")),
          beta_(node.real("beta")),
          gemm_(node.flag("gemm")),
          weights_(node.shared<PackedWeights>([&] {
              return std::make_unique<PackedWeights>(node, node.flag("transposed"), node.real("alpha"));
          })) {}

    void compute(const Call& call) const override {
        const Matrix& matrix = weights_->matrix;
        Tensor a = call.input(A);
        const Tensor c = call.input(C);
        if (gemm_ && a.dims.size() == 1) a.dims.insert(a.dims.begin(), 1);  // as ONNX Runtime's Gemm does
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
        DenseCall product{};
        product.rows = rows;
        product.x = rows_of(a.floats(), matrix.k);
        product.y = rows_of(y, units);
        product.bias = is_bias ? c.floats() : nullptr;
        product.activation = activation_;
        product.accumulate = adds && !is_bias;
        need_memory(mp_dense_forward(weights_.get(), &product, call.threads()) == MP_OK);
    }

private:
    void broadcast(const float* c, Size c_rows, Size c_columns, float* y, Size rows, Size units) const {
        const float beta = beta_;
        for (Size row = 0; row < rows; ++row, y += units, c += c_rows == 1 ? 0 : c_columns) {
            if (c_columns == 1) std::fill_n(y, units, beta * *c);
            else std::transform(c, c + units, y, [beta](float value) { return beta * value; });
        }
    }

    const Activation activation_;
    const float beta_;
    const bool gemm_;  // Gemm takes only matrices, and has other errors than MatMul
    const std::shared_ptr<const PackedWeights> weights_;
};

}  // namespace dense_node

const Operator dense{
    "Dense",
    {{"A", ort::float32, ort::required}, {"B", ort::any_type, ort::required}, {"C", ort::float32, ort::optional}},
    1,
    make<dense_node::DenseKernel>};

}  // namespace operators
