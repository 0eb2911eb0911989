#include "_bindings/onnxruntime/node.h"

#include <sstream>
#include <tuple>

#include "_bindings/onnxruntime/checksum.h"
#include "_bindings/onnxruntime/host.h"
#include "_bindings/onnxruntime/registry.h"
#include "_bindings/onnxruntime/stored_weights.h"

namespace operators {
namespace {

constexpr Size format_version = 1;  // as in onnx/_rewriting/sealing.py

// Files store these codes.
static_assert(MP_FULL == 0 && MP_BFLOAT16 == 1 && MP_INT8 == 2 && MP_INT16 == 3);
static_assert(ACT_IDENTITY == 0 && ACT_RELU == 1 && ACT_TANH == 2 && ACT_SQRT == 3 && ACT_ABS == 4 &&
              ACT_SIGMOID == 5 && ACT_SILU == 6 && ACT_SOFTPLUS == 7 && ACT_LEAKY_RELU == 8 && ACT_ELU == 9 &&
              ACT_HARD_SIGMOID == 10 && ACT_GELU == 11 && ACT_GELU_TANH == 12);

// The type of a pack, its node's fingerprint, its backend and its instruction set.
using PackKey = std::tuple<const void*, uint64_t, int64_t, const InstructionSet*>;
// Never destroyed: a daemon thread may be making a session at exit.
auto& live_packs = *new Registry<PackKey, const void>;

template <class Value>
void append(std::string& record, Value value) {
    record.append(bytes(&value), sizeof value);
}

}  // namespace

Node::Node(const Operator& definition, const OrtKernelInfo* info, Session& session)
    : definition_(definition), info_(info), session_(session) {
    Size version;
    try {
        version = integer("version", 1, PTRDIFF_MAX);
        if (version <= format_version) {
            std::istringstream indices(string("weights"));
            for (size_t index; indices >> index;) weight_inputs_.push_back(index);
            fingerprint_ = fingerprint();
            if (!current_host().trusted && fingerprint_ != uint64_t(integer("checksum", PTRDIFF_MIN, PTRDIFF_MAX)))
                throw Error{ort::invalid_argument, "its checksum does not match"};
        }
    } catch (const Error& error) {
        throw Error{ort::invalid_argument, "this converted model is damaged, or was changed after mklpack wrote it. "
                                           "In a " + (definition.name + (" node: " + error.message))};
    }
    if (version > format_version) {
        throw Error{ort::invalid_argument,
                    "this model was converted by a newer mklpack: its format is version " + std::to_string(version) +
                        ", and this library reads up to version " + std::to_string(format_version)};
    }
}

// The checksum of the operator's name, the attributes that "fields" lists with their types, and the weights.
uint64_t Node::fingerprint() const {
    const std::string fields = string("fields");
    std::string record = definition_.name + ('\0' + fields) + '\0';
    std::istringstream names(fields);
    for (std::string type, name; names >> type >> name;) {
        if (type == "int") append(record, int64_t(integer(name.c_str(), PTRDIFF_MIN, PTRDIFF_MAX)));
        else if (type == "float") append(record, real(name.c_str()));
        else record += string(name.c_str()) + '\0';
    }
    for (const size_t index : weight_inputs_) {
        Tensor tensor = constant(index);
        if (current_host().trusted && StoredWeights::are_in(tensor) && StoredWeights(tensor).are_lent())
            tensor = StoredWeights(tensor).widen(widened_.emplace_back());  // which copies nothing
        append(record, int64_t(tensor.type));
        for (const int64_t length : tensor.dims) append(record, length);
        append(record, session_.checksum_of(tensor));
    }
    return mklpack_checksum(record.data(), record.size());
}

Size Node::integer(const char* name, Size least, Size most) const {
    int64_t value;
    check(api.KernelInfoGetAttribute_int64(info_, name, &value));
    if (value < least || value > most) {
        throw Error{ort::invalid_argument, name + (" must be from " + std::to_string(least)) + " to " +
                                               std::to_string(most) + ", got " + std::to_string(value)};
    }
    return value;
}

float Node::real(const char* name) const {
    float value;
    check(api.KernelInfoGetAttribute_float(info_, name, &value));
    return value;
}

std::string Node::string(const char* name) const {
    size_t size = 0;
    check(api.KernelInfoGetAttribute_string(info_, name, nullptr, &size));
    std::string value(size, '\0');
    check(api.KernelInfoGetAttribute_string(info_, name, value.data(), &size));
    value.pop_back();  // the size counts a final zero
    return value;
}

Activation Node::activation(const std::string& name) const {
    return Activation{int(integer(name.c_str(), 0, ACT_COUNT - 1)), real((name + "_alpha").c_str()),
                      real((name + "_beta").c_str())};
}

Backend Node::backend(const char* precision) const {
    return mp_backend(int(current_host().backend), item, int(integer(precision, 0, MP_PRECISIONS - 1)));
}

Tensor Node::constant(size_t index) const {
    size_t count;
    check(api.KernelInfo_GetInputCount(info_, &count));
    int is_constant = false;
    const OrtValue* value = nullptr;
    if (index < count) check(api.KernelInfoGetConstantInput_tensor(info_, index, &is_constant, &value));
    if (!is_constant)
        throw Error{ort::invalid_argument, "input " + std::to_string(index) + " is not a constant of the node's graph"};
    return read_tensor(value, definition_.inputs[std::min(index, definition_.inputs.size() - 1)]);
}

Tensor Node::weights_of_any_type(size_t index) const {
    if (std::count(weight_inputs_.begin(), weight_inputs_.end(), index) == 0)
        return read_tensor(nullptr, definition_.inputs[index]);
    Tensor tensor = constant(index);
    if (StoredWeights::are_in(tensor)) {
        const StoredWeights stored(tensor);
        if (stored.are_outside()) tensor = stored.shaped(session_.constant_with(stored.checksum_outside()));
    }
    if (StoredWeights::are_in(tensor)) tensor = StoredWeights(tensor).widen(widened_.emplace_back());
    bytes_read_ += tensor.size_in_bytes();
    return tensor;
}

Tensor Node::weights(size_t index) const {
    Tensor tensor = weights_of_any_type(index);
    if (tensor.present && tensor.type != ort::float32)
        throw Error{ort::invalid_argument, tensor.name + std::string(" must be float32")};
    return tensor;
}

const Threads* Node::threads() const {
    static constexpr Threads this_one{1, nullptr, nullptr};
    return &this_one;
}

std::shared_ptr<const void> Node::find_or_pack(const void* type,
                                               const std::function<std::shared_ptr<const void>()>& pack) const {
    const PackKey key{type, fingerprint_, current_host().backend, mp_instruction_set()};
    const std::shared_ptr<const void> packed = live_packs.find_or_make(key, pack);
    widened_.clear();
    // Large copies were made on the way, which nothing will ask for again.
    if (bytes_read_ >= 1 << 20) mp_block_empty_cache();
    return packed;
}

}  // namespace operators
