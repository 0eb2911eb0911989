// One step of an LSTM or a GRU, in place of the two products and the dozen small nodes of an unrolled cell.
#include "_bindings/onnxruntime/layer.h"
#include "_bindings/onnxruntime/transpose.h"

namespace operators {
namespace cell_node {

// The weights and the biases each have the input's side first.
enum { X, H, C, WEIGHTS, BIASES = WEIGHTS + 2 };

class CellKernel : public Kernel {
public:
    explicit CellKernel(const Node& node)
        : options_(node),
          transposed_{node.flag("input_transposed"), node.flag("hidden_transposed")} {
        places_ = read_places(node, "gate", options_.kind.gates);
        options_.design.bias = true;
        options_.design.gate.kind = ACT_SIGMOID;
        options_.design.candidate.kind = options_.design.output.kind = ACT_TANH;
        layer_ = node.shared<Layer>([&] { return pack(node); });
    }

    void compute(const Call& call) const override {
        const Layer& layer = *layer_;
        Tensor operands[] = {call.input(X), call.input(H), call.input(C)};
        Size count = 1;
        Rows rows[3] = {};
        // A single row is broadcast, as it was by the nodes' sums and products.
        for (Size i = X; i <= layer.states; ++i) {
            Tensor& operand = operands[i];
            if (!operand.present) continue;
            const Size width = i == X ? layer.inputs : layer.hidden;
            if (operand.dims.size() == 1) operand.dims.insert(operand.dims.begin(), 1);
            operand.need_axes(2, ort::fail);
            const Size given = operand.dims[0];
            operand.need_shape({given, width});
            if (count == 1) count = given;
            if (given != 1) operand.need_shape({count, width}, ort::fail);
            rows[i] = rows_of(operand.floats(), given == 1 ? 0 : width);
        }

        RecurrentCall forward{};
        forward.batch.count = count;
        forward.batch.steps = 1;
        forward.x = Series{rows[X].data, 0, rows[X].stride, 0};
        for (Size s = 0; s < layer.states; ++s) {
            forward.initial[s] = State{rows[H + s].data, 0, rows[H + s].stride};
            forward.final[s] = State{bytes(call.output(size_t(s), {count, layer.hidden})), 0, layer.hidden * item};
        }
        layer.forward(forward, call.threads());
    }

private:
    std::unique_ptr<Layer> pack(const Node& node) const {
        LayerOptions options = options_;
        const Size rows = options.rows(), hidden = options.design.hidden;
        Parameters parameters;
        for (const size_t side : {0, 1}) {
            const Tensor weights = node.weights(WEIGHTS + side);
            const bool by_row = transposed_[side];
            weights.need_axes(2);
            const Size k = side ? hidden : options.design.inputs = weights.dims[by_row];
            if (k == 0) throw Error{ort::invalid_argument, "W is empty"};
            weights.need_shape({by_row ? rows : k, by_row ? k : rows});
            std::vector<float> turned(by_row ? 0 : size_t(weights.size()));
            if (!by_row) transpose(*options.backend.kernels, weights.floats(), rows, k, rows, turned.data(), k);
            parameters.add(by_row ? weights.floats() : turned.data(), places_, hidden * k);
        }
        for (const size_t side : {0, 1}) {
            const Tensor bias = node.weights(BIASES + side);
            if (bias.size() != rows) bias.need_shape({rows});
            parameters.add(bias.floats(), places_, hidden);
        }
        return std::make_unique<Layer>(options, parameters, node.threads());
    }

    LayerOptions options_;
    const bool transposed_[2];
    std::vector<Size> places_;
    std::shared_ptr<const Layer> layer_;
};

}  // namespace cell_node

const Operator cell{"Cell",
                    {{"X", ort::float32, ort::required},
                     {"H", ort::float32, ort::required},
                     {"C", ort::float32, ort::optional},
                     {"W", ort::any_type, ort::required},
                     {"R", ort::any_type, ort::required},
                     {"W_bias", ort::float32, ort::optional},
                     {"R_bias", ort::float32, ort::optional}},
                    2,
                    make<cell_node::CellKernel>};

}  // namespace operators
