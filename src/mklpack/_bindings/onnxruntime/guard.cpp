// A node that computes nothing. Its inputs are the constants that a converted file leaves to ONNX Runtime, so that
// they too are compared with a checksum when the session is made.
#include "_bindings/onnxruntime/node.h"

namespace operators {
namespace guard_node {

struct GuardKernel : Kernel {
    explicit GuardKernel(const Node&) {}
    void compute(const Call&) const override {}
};

}  // namespace guard_node

const Operator guard{"Guard", {{"constants", ort::any_type, ort::variadic}}, 1, make<guard_node::GuardKernel>};

}  // namespace operators
