// One recurrent layer, packed from a node's weights.
#pragma once

#include "_bindings/onnxruntime/node.h"

namespace operators {

struct CellKind {
    const char* name;
    Size gates, states;
};

// What the attributes of all the recurrent operators say. The design's other options are zero.
struct LayerOptions {
    explicit LayerOptions(const Node& node);

    Size rows() const { return kind.gates * design.hidden; }

    const CellKind& kind;
    Backend backend;
    const Format* input_format;
    RecurrentDescription design{};
};

// Where each of our `count` gates lies in a node's weights, from its attributes `name`_0, `name`_1 and so on.
std::vector<Size> read_places(const Node& node, const std::string& name, Size count);

// A layer's parameters in the engine's order, each with its gates in ours.
class LayerParameters {
public:
    // `places` has the place in `from` of each of our gates. From NULL, zeros.
    float* add(const float* from, const std::vector<Size>& places, Size gate_values);
    std::vector<const void*> pointers() const;

private:
    std::vector<Block> arrays_;
};

class PackedLayer {
public:
    PackedLayer(const LayerOptions& options, const LayerParameters& parameters, const Threads* threads);
    void forward(const RecurrentCall& call, const Threads* threads) const;

    const Size directions, inputs, hidden, states;

private:
    std::unique_ptr<RecurrentStack, void (*)(RecurrentStack*)> stack_{nullptr, mp_stack_free};
    std::unique_ptr<RecurrentWeights, void (*)(RecurrentWeights*)> weights_{nullptr, mp_weights_free};
};

}  // namespace operators
