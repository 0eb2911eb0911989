// One step of a recurrent cell, in place of the two products and the dozen small nodes that an exporter spells out.
#include "_bindings/onnxruntime/cell.h"

namespace operators {
namespace cell_node {
namespace {

std::unique_ptr<PackedLayer> pack(const Node& node) {
    LayerOptions options(node);
    options.design.bias = true;
    const std::vector<Size> places = read_places(node, "gate", options.kind.gates);
    const Size rows = options.rows(), hidden = options.design.hidden;
    LayerParameters parameters;
    for (const size_t side : {0, 1}) {
        const Tensor weights = node.weights(WEIGHTS + side);
        const bool by_row = node.flag(side ? "hidden_transposed" : "input_transposed");
        weights.need_axes(2);
        const Size k = side ? hidden : options.design.inputs = weights.dims[by_row];
        if (k == 0) throw Error{ort::invalid_argument, "W is empty"};
        weights.need_shape({by_row ? rows : k, by_row ? k : rows});
        std::vector<float> turned(by_row ? 0 : size_t(weights.size()));
        if (!by_row)
            options.backend.kernels->transpose(rows_of(weights.floats(), rows), k, rows, rows_of(turned.data(), k));
        parameters.add(by_row ? weights.floats() : turned.data(), places, hidden * k);
    }
    for (const size_t side : {0, 1}) {
        const Tensor bias = node.weights(BIASES + side);
        if (bias.size() != rows) bias.need_shape({rows});
        parameters.add(bias.floats(), places, hidden);
    }
    return std::make_unique<PackedLayer>(options, parameters, node.threads());
}

class CellKernel : public Kernel {
public:
    explicit CellKernel(const Node& node) : layer_(packed_cell(node)) {}

    void compute(const Call& call) const override {
        const PackedLayer& layer = *layer_;
        RecurrentCall forward{};
        Size& count = forward.batch.count = forward.batch.steps = 1;
        const Rows x = rows_of_operand(call.input(X), layer.inputs, count);
        forward.x = Series{x.data, 0, x.stride, 0};
        for (Size s = 0; s < layer.states; ++s) {
            const Rows initial = rows_of_operand(call.input(size_t(H + s)), layer.hidden, count);
            forward.initial[s] = State{initial.data, 0, initial.stride};
        }
        for (Size s = 0; s < layer.states; ++s)
            forward.final[s] = State{bytes(call.output(size_t(s), {count, layer.hidden})), 0, layer.hidden * item};
        layer.forward(forward, call.threads());
    }

private:
    const std::shared_ptr<const PackedLayer> layer_;
};

}  // namespace

std::vector<Input> inputs_and(std::initializer_list<Input> more) {
    std::vector<Input> inputs = {{"X", ort::float32, ort::required},
                                 {"H", ort::float32, ort::required},
                                 {"C", ort::float32, ort::optional},
                                 {"W", ort::any_type, ort::required},
                                 {"R", ort::any_type, ort::required},
                                 {"W_bias", ort::any_type, ort::optional},
                                 {"R_bias", ort::any_type, ort::optional}};
    inputs.insert(inputs.end(), more);
    return inputs;
}

std::shared_ptr<const PackedLayer> packed_cell(const Node& node) {
    return node.shared<PackedLayer>([&] { return pack(node); });
}

void broadcast(const Tensor& tensor, size_t axis, Size& count) {
    const Size given = tensor.dims[axis];
    if (count == 1) count = given;
    if (given != 1 && given != count) {
        throw Error{ort::fail, tensor.name + (" must have shape for 1 or " + std::to_string(count)) +
                                   " sequences, got " + text(tensor.dims)};
    }
}

Rows rows_of_operand(Tensor operand, Size width, Size& count) {
    if (!operand.present) return {};
    if (operand.dims.size() == 1) operand.dims.insert(operand.dims.begin(), 1);
    operand.need_axes(2, ort::fail);
    operand.need_shape({operand.dims[0], width});
    broadcast(operand, 0, count);
    return rows_of(operand.floats(), operand.dims[0] == 1 ? 0 : width);
}

}  // namespace cell_node

const Operator cell{"Cell", cell_node::inputs_and({}), 2, make<cell_node::CellKernel>};

}  // namespace operators
