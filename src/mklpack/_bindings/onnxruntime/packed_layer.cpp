#include "_bindings/onnxruntime/packed_layer.h"

namespace operators {
namespace {

constexpr CellKind kinds[] = {{"rnn", 1, 1}, {"gru", 3, 1}, {"lstm", 4, 2}};

const CellKind& kind_named(const std::string& name) {
    for (const CellKind& kind : kinds)
        if (name == kind.name) return kind;
    throw Error{ort::invalid_argument, "kind must be rnn, gru or lstm"};
}

}  // namespace

LayerOptions::LayerOptions(const Node& node)
    : kind(kind_named(node.string("kind"))),
      backend(node.backend("precision")),
      input_format(node.backend("input_precision").format) {
    if (input_format == backend.format) input_format = backend.of_states;  // the input is not raw, or would be wider
    design.kind = kind.name;
    design.layers = 1;
    design.hidden = node.integer("hidden_size", 1, 1 << 24);
    design.reset_first = node.flag("reset_first") && kind.gates == 3;
    design.gate = node.activation("gate");
    design.candidate = node.activation("candidate");
    design.output = node.activation("output");
}

std::vector<Size> read_places(const Node& node, const std::string& name, Size count) {
    std::vector<Size> places;
    for (Size gate = 0; gate < count; ++gate)
        places.push_back(node.integer((name + "_" + std::to_string(gate)).c_str(), 0, count - 1));
    return places;
}

float* LayerParameters::add(const float* from, const std::vector<Size>& places, Size gate_values) {
    const Size gate_bytes = times(gate_values, item);
    char* array = arrays_.emplace_back(new_block(Size(places.size()), gate_bytes)).get();
    need_memory(array != nullptr);
    for (Size gate = 0; gate < Size(places.size()); ++gate)
        copy_row(array + gate * gate_bytes, from ? bytes(from) + places[gate] * gate_bytes : nullptr, gate_bytes);
    return reinterpret_cast<float*>(array);
}

std::vector<const void*> LayerParameters::pointers() const {
    std::vector<const void*> all;
    for (const Block& array : arrays_) all.push_back(array.get());
    return all;
}

PackedLayer::PackedLayer(const LayerOptions& options, const LayerParameters& parameters, const Threads* threads)
    : directions(1 + options.design.bidirectional),
      inputs(options.design.inputs),
      hidden(options.design.hidden),
      states(options.kind.states) {
    stack_.reset(mp_stack_new(&options.design, options.backend, options.input_format));
    need_memory(stack_ != nullptr);
    weights_.reset(mp_weights_new(stack_.get(), parameters.pointers().data(), 1, threads));
    need_memory(weights_ != nullptr);
}

void PackedLayer::forward(const RecurrentCall& call, const Threads* threads) const {
    if (call.batch.steps > 0 && call.batch.count > 0)
        need_memory(mp_recurrent_forward(weights_.get(), &call, nullptr, nullptr, threads) == MP_OK);
}

}  // namespace operators
