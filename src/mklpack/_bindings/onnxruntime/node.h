// What an operator is: a kernel that is made from a Node when its session is, and is then given a Call at each run.
//
// A file may hold anything, so a kernel trusts neither. It packs its weights as it is made. A run then takes no lock,
// and processes that are forked from the session's share the packs.
#pragma once

#include <functional>

#include "_bindings/onnxruntime/call.h"
#include "_bindings/onnxruntime/session.h"

namespace operators {

class Node;

// Any number of threads may compute at once.
struct Kernel {
    virtual ~Kernel() = default;
    virtual void compute(const Call& call) const = 0;
};

struct Operator {
    const char* name;
    std::vector<Input> inputs;
    size_t outputs;  // all float32
    std::unique_ptr<Kernel> (*make)(const Node& node);
};

template <class Made>
std::unique_ptr<Kernel> make(const Node& node) {
    return std::make_unique<Made>(node);
}

extern const Operator recurrent, cell, cell_loop, dense, convolution, formula, guard;

// A node's attributes and weights. It lasts only while its kernel is being made.
class Node {
public:
    // Throws if the node is from a later release, or is not as onnx/_rewriting/sealing.py left it.
    Node(const Operator& definition, const OrtKernelInfo* info, Session& session);

    Size integer(const char* name, Size least, Size most) const;
    bool flag(const char* name) const { return integer(name, 0, 1); }
    float real(const char* name) const;
    std::string string(const char* name) const;
    // From `name`, `name`_alpha and `name`_beta.
    Activation activation(const std::string& name) const;
    // The session's backend, at the precision in the named attribute.
    Backend backend(const char* precision) const;

    // What `pack` returns, a unique_ptr. Nodes with equal attributes and weights share one, in any session.
    template <class Packed, class Pack>
    std::shared_ptr<const Packed> shared(Pack pack) const {
        static const char type = 0;
        return std::static_pointer_cast<const Packed>(find_or_pack(&type, pack));
    }
    // For `pack`, and valid until that returns: a float32 input, however the graph stores it.
    Tensor weights(size_t index) const;
    // The same, for one that may also be int8 or uint8.
    Tensor weights_of_any_type(size_t index) const;
    // For `pack`. ONNX Runtime lends none until a run.
    const Threads* threads() const;

private:
    Tensor constant(size_t index) const;
    uint64_t fingerprint() const;
    std::shared_ptr<const void> find_or_pack(const void* type,
                                             const std::function<std::shared_ptr<const void>()>& pack) const;

    const Operator& definition_;
    const OrtKernelInfo* info_;
    Session& session_;
    std::vector<size_t> weight_inputs_;
    uint64_t fingerprint_;
    mutable std::vector<Block> widened_;
    mutable Size bytes_read_ = 0;
};

}  // namespace operators
