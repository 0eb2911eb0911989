// RNN, LSTM and GRU, and ONNX Runtime's DynamicQuantizeLSTM. The inputs and outputs are theirs.
#include "_bindings/onnxruntime/packed_layer.h"

namespace operators {
namespace recurrent_node {

// Each scale is followed by its zero point.
enum { X, W, R, B, LENGTHS, INITIAL_H, INITIAL_C, P, W_SCALE, R_SCALE = W_SCALE + 2 };

using Floats = std::vector<float>;

// The (directions, columns, rows) integers of DynamicQuantizeLSTM, as the (directions, rows, columns) values of LSTM.
Floats dequantize(const Tensor& weight, const Tensor& scale, const Tensor& zero) {
    if ((weight.type != ort::int8 && weight.type != ort::uint8) || zero.type != weight.type)
        throw Error{ort::invalid_argument, weight.name + std::string(" and its zero point must both be int8 or uint8")};
    const Size directions = weight.dims[0], columns = weight.dims[1], rows = weight.dims[2];
    for (const Tensor* each : {&scale, &zero}) {
        if (each->dims.size() == 1) each->need_shape({directions});
        else each->need_shape({directions, rows});
    }
    const auto integer = [](const Tensor& tensor, Size i) -> int {
        return tensor.type == ort::int8 ? static_cast<const int8_t*>(tensor.data)[i]
                                        : static_cast<const uint8_t*>(tensor.data)[i];
    };
    Floats values(size_t(weight.size()));
    float* value = values.data();
    for (Size d = 0; d < directions; ++d) {
        for (Size row = 0; row < rows; ++row) {
            const float step = scale.floats()[scale.dims.size() == 1 ? d : d * rows + row];
            const int origin = integer(zero, zero.dims.size() == 1 ? d : d * rows + row);
            for (Size column = 0; column < columns; ++column)
                *value++ = step * float(integer(weight, (d * columns + column) * rows + row) - origin);
        }
    }
    return values;
}

// W or R as (directions, rows, columns) floats, which `spare` holds if the node's are quantised.
const float* read_weights(const Node& node, size_t index, size_t scale_index, const Dims& shape, Floats& spare) {
    const Tensor weight = node.weights_of_any_type(index), scale = node.weights(scale_index);
    if (scale.present) {
        weight.need_shape({shape[0], shape[2], shape[1]});
        spare = dequantize(weight, scale, node.weights_of_any_type(scale_index + 1));
        return spare.data();
    }
    if (weight.type != ort::float32) throw Error{ort::invalid_argument, weight.name + std::string(" must be float32")};
    weight.need_shape({shape[0], shape[1], shape[2]});
    return weight.floats();
}

// With `coupled`, the forget gate is one minus the input gate.
std::unique_ptr<PackedLayer> pack(LayerOptions options, bool coupled, const Node& node) {
    RecurrentDescription& design = options.design;
    const Size directions = 1 + design.bidirectional, hidden = design.hidden, rows = options.rows();
    const Tensor w = node.weights_of_any_type(W), b = node.weights(B), p = node.weights(P);
    w.need_axes(3);
    b.need_shape({directions, 2 * rows});
    p.need_shape({directions, 3 * hidden});
    design.inputs = w.dims[node.weights(W_SCALE).present ? 1 : 2];
    if (design.inputs == 0) throw Error{ort::invalid_argument, "W is empty"};
    design.bias = b.present;
    design.peepholes = p.present && options.kind.gates == 4;

    Floats spare[2];
    const float* input_weights = read_weights(node, W, W_SCALE, {directions, rows, design.inputs}, spare[0]);
    const float* hidden_weights = read_weights(node, R, R_SCALE, {directions, rows, hidden}, spare[1]);
    const std::vector<Size> gates = read_places(node, "gate", options.kind.gates);
    LayerParameters parameters;
    const auto add = [&](const float* all, Size index, const std::vector<Size>& places, Size each) {
        float* added = parameters.add(all + index * Size(places.size()) * each, places, each);
        // 1 - sigmoid(z) is sigmoid(-z).
        if (coupled) std::transform(added, added + each, added + each, std::negate<>());
    };
    for (Size d = 0; d < directions; ++d) {
        add(input_weights, d, gates, hidden * design.inputs);
        add(hidden_weights, d, gates, hidden * hidden);
        for (Size side = 0; design.bias && side < 2; ++side) add(b.floats(), 2 * d + side, gates, hidden);
        if (design.peepholes) add(p.floats(), d, read_places(node, "peephole", 3), hidden);
    }
    return std::make_unique<PackedLayer>(options, parameters, node.threads());
}

// Empty if the node has none.
std::vector<Size> read_lengths(const Tensor& tensor, Size count) {
    if (!tensor.present) return {};
    tensor.need_shape({count});
    const int32_t* given = static_cast<const int32_t*>(tensor.data);
    return {given, given + count};
}

class RecurrentKernel : public Kernel {
public:
    explicit RecurrentKernel(const Node& node)
        : options_(node),
          coupled_(node.flag("input_forget") && options_.kind.gates == 4),
          step_axis_(node.integer("y_step_axis", 0, 2)),
          sequence_axis_(node.integer("y_sequence_axis", 0, 2)) {
        if (step_axis_ == sequence_axis_) throw Error{ort::invalid_argument, "the axes of Y must differ"};
        RecurrentDescription& design = options_.design;
        design.bidirectional = node.flag("bidirectional");
        design.reverse = node.flag("reverse") && !design.bidirectional;
        design.clip = std::max(0.f, node.real("clip"));
        layer_ = node.shared<PackedLayer>([&] { return pack(options_, coupled_, node); });
    }

    void compute(const Call& call) const override {
        const PackedLayer& layer = *layer_;
        const Tensor x = call.input(X);
        x.need_axes(3);
        const Size steps = x.dims[0], count = x.dims[1], directions = layer.directions, hidden = layer.hidden;
        x.need_shape({steps, count, layer.inputs});
        const std::vector<Size> lengths = read_lengths(call.input(LENGTHS), count);

        RecurrentCall forward{};
        forward.batch.count = count;
        forward.batch.steps = steps;
        forward.batch.lengths = lengths.empty() ? nullptr : lengths.data();
        if (const Size bad = mp_first_bad_length(&forward.batch); bad >= 0) {
            throw Error{ort::invalid_argument, "sequence_lens must be from 0 to " + std::to_string(steps) + ", got " +
                                                   std::to_string(lengths[size_t(bad)])};
        }
        const Size row = hidden * item, sweep = times(count, row);
        forward.x = Series{bytes(x.data), times(count, layer.inputs * item), layer.inputs * item, 0};
        forward.y = make_y(call, layer, steps, count);
        for (Size s = 0; s < layer.states; ++s) {
            const Tensor initial = call.input(size_t(INITIAL_H + s));
            initial.need_shape({directions, count, hidden}, ort::fail);
            forward.initial[s] = State{bytes(initial.data), sweep, row};
            forward.final[s] = State{bytes(call.output(size_t(1 + s), {directions, count, hidden})), sweep, row};
        }
        layer.forward(forward, call.threads());

        // Our layers hand on the initial state of an empty sequence. ONNX Runtime gives zeros.
        for (const State& state : forward.final) {
            for (Size n = 0; state.data && n < count; ++n) {
                if ((lengths.empty() ? steps : lengths[size_t(n)]) > 0) continue;
                for (Size d = 0; d < directions; ++d) std::fill_n(state.data + d * sweep + n * row, row, 0);
            }
        }
    }

private:
    // ONNX's Y is (T, directions, N, H). Its first three axes may come in any order, which saves a Transpose.
    Series make_y(const Call& call, const PackedLayer& layer, Size steps, Size count) const {
        const Size direction_axis = 3 - step_axis_ - sequence_axis_;
        Dims shape(4, layer.hidden);
        shape[size_t(step_axis_)] = steps;
        shape[size_t(sequence_axis_)] = count;
        shape[size_t(direction_axis)] = layer.directions;
        const Size row = layer.hidden * item, plane = times(shape[2], row);
        const Size strides[] = {times(shape[1], plane), plane, row};
        char* y = bytes(call.output(0, shape));
        return Series{y, strides[step_axis_], strides[sequence_axis_], strides[direction_axis]};
    }

    LayerOptions options_;
    const bool coupled_;
    const Size step_axis_, sequence_axis_;
    std::shared_ptr<const PackedLayer> layer_;
};

}  // namespace recurrent_node

const Operator recurrent{"Recurrent",
                         {{"X", ort::float32, ort::required},
                          {"W", ort::any_type, ort::required},
                          {"R", ort::any_type, ort::required},
                          {"B", ort::float32, ort::optional},
                          {"sequence_lens", ort::int32, ort::optional},
                          {"initial_h", ort::float32, ort::optional},
                          {"initial_c", ort::float32, ort::optional},
                          {"P", ort::float32, ort::optional},
                          {"W_scale", ort::float32, ort::optional},
                          {"W_zero_point", ort::any_type, ort::optional},
                          {"R_scale", ort::float32, ort::optional},
                          {"R_zero_point", ort::any_type, ort::optional}},
                         3,
                         make<recurrent_node::RecurrentKernel>};

}  // namespace operators
