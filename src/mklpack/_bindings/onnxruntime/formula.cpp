// A run of arithmetic on tensors that broadcast. onnx/_rewriting/rules/formula.py writes its steps.
//
// The rewrite expects a result of three axes. But it goes by the shapes that a file declares, to which ONNX Runtime
// does not hold it. So steps that name no axis take any number.
#include "_bindings/onnxruntime/broadcasting.h"
#include "_bindings/onnxruntime/node.h"

namespace operators {
namespace formula_node {

constexpr Size most_inputs = 16;

// How a step reads one of the node's inputs.
struct Reading {
    enum Form { WHOLE, SOME_CHANNELS, VALUE_PER_CHANNEL } form;
    size_t input;
    Size start = 0, stop = 0, channels = 0;  // [start, stop) of so many, for SOME_CHANNELS

    // The shape with which it broadcasts.
    Dims shape_of(const Tensor& tensor) const {
        if (!tensor.present) throw Error{ort::invalid_argument, "an input is missing"};
        if (form == WHOLE) return tensor.dims;
        tensor.need_axes(form == VALUE_PER_CHANNEL ? 1 : 3, ort::fail);
        if (form == VALUE_PER_CHANNEL) return {tensor.dims[0], 1};
        tensor.need_shape({tensor.dims[0], channels, tensor.dims[2]}, ort::fail);
        return {tensor.dims[0], stop - start, tensor.dims[2]};
    }

    // Its last three axes, at the start of any others.
    FormulaInput first_part(const Tensor& tensor, const Dims& shape) const {
        FormulaInput part{bytes(tensor.data), {1, 1, 1}, {}};
        std::copy_n(shape.rbegin(), std::min<size_t>(3, shape.size()), std::rbegin(part.sizes));
        part.strides[1] = times(part.sizes[2], item);
        part.strides[0] = times(form == SOME_CHANNELS ? channels : part.sizes[1], part.strides[1]);
        if (tensor.size() > 0) part.data += start * part.strides[1];
        return part;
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
        Dims shapes[FORMULA_MOST_STEPS];
        FormulaInput parts[FORMULA_MOST_STEPS];
        size_t axes = 0;
        for (size_t i = 0; i < readings_.size(); ++i) {
            Tensor& tensor = tensors[readings_[i].input];
            if (!tensor.present) tensor = call.input(readings_[i].input);
            shapes[i] = readings_[i].shape_of(tensor);
            parts[i] = readings_[i].first_part(tensor, shapes[i]);
            axes = std::max(axes, shapes[i].size());
        }
        const FormulaDescription description{steps_.data(), int(steps_.size())};
        Size sizes[3];
        const bool broadcasts = mp_formula_sizes(&description, parts, sizes);
        if (!broadcasts || (names_an_axis_ && axes != 3)) {
            std::string message = broadcasts ? "it needs three axes" : "its inputs must broadcast";
            message += ", got shapes";
            for (const Tensor& tensor : tensors) message += tensor.present ? " " + text(tensor.dims) : "";
            throw Error{ort::fail, message};
        }

        Dims outer;  // the result's axes before its last three
        for (size_t i = 0; i < readings_.size(); ++i) {
            shapes[i].resize(std::max<size_t>(3, shapes[i].size()) - 3);
            outer = broadcast(outer, shapes[i]);
        }
        Dims result = outer;
        result.insert(result.end(), std::end(sizes) - std::min<size_t>(3, axes), std::end(sizes));
        float* y = call.output(0, result);
        const Size all = size_of(result), each = times(times(sizes[0], sizes[1]), sizes[2]);
        for (Size done = 0; y && done < all; done += each) {
            FormulaInput inputs[FORMULA_MOST_STEPS];
            for (size_t i = 0; i < readings_.size(); ++i) {
                inputs[i] = parts[i];
                inputs[i].data += place_in(shapes[i], outer, done / each) * parts[i].sizes[0] * parts[i].strides[0];
            }
            need_memory(mp_formula_forward(&backend_, &description, inputs, y + done, call.threads()) == MP_OK);
        }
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
        names_an_axis_ |= kind == "channels" || kind == "per_channel" || kind == "mean";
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
    bool names_an_axis_ = false;
};

}  // namespace formula_node

const Operator formula{"Formula", std::vector<Input>(formula_node::most_inputs, {"input", ort::float32, ort::optional}),
                       1, make<formula_node::FormulaKernel>};

}  // namespace operators
