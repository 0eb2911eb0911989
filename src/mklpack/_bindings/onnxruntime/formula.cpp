// A run of arithmetic on tensors of up to three axes, which broadcast. onnx/_rules/formula.py writes its steps.
#include "_bindings/onnxruntime/node.h"

namespace operators {
namespace formula_node {

constexpr Size most_inputs = 16;

// How a step reads one of the node's inputs.
struct Reading {
    enum Form { WHOLE, SOME_CHANNELS, VALUE_PER_CHANNEL } form;
    size_t input;
    Size start = 0, stop = 0, channels = 0;  // [start, stop) of so many, for SOME_CHANNELS

    FormulaInput of(Tensor tensor) const {
        if (!tensor.present) throw Error{ort::invalid_argument, "an input is missing"};
        if (form == VALUE_PER_CHANNEL) {
            tensor.need_axes(1);
            tensor.dims.push_back(1);
        }
        if (tensor.dims.size() < 3) tensor.dims.insert(tensor.dims.begin(), 3 - tensor.dims.size(), 1);
        tensor.need_axes(3, ort::fail);
        const Size row = times(tensor.dims[2], item), plane = times(tensor.dims[1], row);
        if (form != SOME_CHANNELS)
            return {bytes(tensor.data), {tensor.dims[0], tensor.dims[1], tensor.dims[2]}, {plane, row}};
        tensor.need_shape({tensor.dims[0], channels, tensor.dims[2]}, ort::fail);
        const Size offset = tensor.size() == 0 ? 0 : start * row;
        return {bytes(tensor.data) + offset, {tensor.dims[0], stop - start, tensor.dims[2]}, {plane, row}};
    }
};

class FormulaKernel : public Kernel {
public:
    explicit FormulaKernel(const Node& node) : backend_(node.backend("precision")) {
        const Size count = node.integer("steps", 1, FORMULA_MOST_STEPS);
        for (Size i = 0; i < count; ++i) steps_.push_back(read_step(node, "step_" + std::to_string(i) + "_"));
        if (std::count(is_read_, is_read_ + count, true) != count - 1)
            throw Error{ort::invalid_argument, "the result must need every step"};
    }

    void compute(const Call& call) const override {
        Tensor tensors[most_inputs];
        FormulaInput inputs[FORMULA_MOST_STEPS];
        for (size_t i = 0; i < readings_.size(); ++i) {
            Tensor& tensor = tensors[readings_[i].input];
            if (!tensor.present) tensor = call.input(readings_[i].input);
            inputs[i] = readings_[i].of(tensor);
        }
        const FormulaDescription description{steps_.data(), int(steps_.size())};
        Size sizes[3];
        if (!mp_formula_sizes(&description, inputs, sizes)) {
            std::string shapes;
            for (const Tensor& tensor : tensors) shapes += tensor.present ? " " + text(tensor.dims) : "";
            throw Error{ort::fail, "its inputs must broadcast, got shapes" + shapes};
        }
        if (float* y = call.output(0, {sizes[0], sizes[1], sizes[2]}))
            need_memory(mp_formula_forward(&backend_, &description, inputs, y, call.threads()) == MP_OK);
    }

private:
    FormulaStep read_step(const Node& node, const std::string& prefix) {
        const auto integer = [&](const char* name, Size least, Size most) {
            return node.integer((prefix + name).c_str(), least, most);
        };
        const auto operand = [&](const char* name) {
            const Size earlier = integer(name, 0, Size(steps_.size()) - 1);
            is_read_[earlier] = true;
            return int(earlier);
        };
        const auto reading = [&](Reading::Form form) {
            Reading& added = readings_.emplace_back(Reading{form, size_t(integer("input", 0, most_inputs - 1))});
            if (form == Reading::SOME_CHANNELS) {
                added.channels = integer("channels", 1, Size(1) << 32);
                added.start = integer("start", 0, added.channels);
                added.stop = integer("stop", added.start, added.channels);
            }
            return FormulaStep{FORMULA_INPUT, int(readings_.size()) - 1, 0, 0, {}};
        };
        const auto unary = [&](int kind) { return FormulaStep{kind, operand("first"), 0, 0, {}}; };
        const auto binary = [&](int kind) { return FormulaStep{kind, operand("first"), operand("second"), 0, {}}; };

        const std::string kind = node.string((prefix + "kind").c_str());
        if (kind == "input") return reading(Reading::WHOLE);
        if (kind == "channels") return reading(Reading::SOME_CHANNELS);
        if (kind == "per_channel") return reading(Reading::VALUE_PER_CHANNEL);
        if (kind == "constant") return {FORMULA_CONSTANT, 0, 0, node.real((prefix + "value").c_str()), {}};
        if (kind == "add") return binary(FORMULA_ADD);
        if (kind == "subtract") return binary(FORMULA_SUBTRACT);
        if (kind == "multiply") return binary(FORMULA_MULTIPLY);
        if (kind == "divide") return binary(FORMULA_DIVIDE);
        if (kind == "activate")
            return {FORMULA_ACTIVATE, operand("first"), 0, 0, node.activation(prefix + "activation")};
        if (kind == "sine") return unary(FORMULA_SINE);
        if (kind == "mean") return unary(FORMULA_MEAN);
        throw Error{ort::invalid_argument, prefix + "kind is unknown: " + kind};
    }

    const Backend backend_;
    std::vector<FormulaStep> steps_;
    std::vector<Reading> readings_;
    bool is_read_[FORMULA_MOST_STEPS] = {};
};

}  // namespace formula_node

const Operator formula{"Formula", std::vector<Input>(formula_node::most_inputs, {"input", ort::float32, ort::optional}),
                       1, make<formula_node::FormulaKernel>};

}  // namespace operators
