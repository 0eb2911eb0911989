// The one rule for which calls are worth taking from the runtime that would otherwise make them.
//
// It goes by sizes, never by timing, so that a model gives the same numbers on every run. For ONNX Runtime it ignores
// the processor too: a converted file runs on others.
#include <atomic>

#include "_engine/engine.h"

namespace worth_rule {
namespace {

constexpr const char* too_small = "it is too small to gain";

bool vendor_is_served_well() {
#ifdef __x86_64__
    __builtin_cpu_init();
    return __builtin_cpu_is("intel");
#else
    return true;  // PyTorch has Arm's own libraries
#endif
}

std::atomic<bool> host_products_are_tuned{vendor_is_served_well()};

double weights_of(const WorthQuestion& q) { return double(q.inputs) * double(q.outputs); }  // of one tap

// ---- Dense layers ----

// In float32, ONNX Runtime's product is as quick as ours until its weights outgrow the cache, so a smaller one must
// save something else.
const char* dense_in_onnx_runtime(const WorthQuestion& q) {
    const double least_weights = q.precision != MP_FULL || q.saves_more ? 1 << 14 : 1 << 19;
    return q.outputs < 16 || weights_of(q) < least_weights ? too_small : nullptr;
}

const char* dense_in_pytorch(const WorthQuestion& q) {
    if (q.outputs == 1) return "it has one output, and our product computes a vector's width of them";
    return nullptr;
}

// ---- Convolutions ----

const char* convolution_in_onnx_runtime(const WorthQuestion&) { return nullptr; }

const char* convolution_in_pytorch(const WorthQuestion& q) {
    return q.training ? "it needs a backward pass" : nullptr;
}

// ---- Norms, activations and pooling ----

const char* light_operator(const WorthQuestion&) { return nullptr; }

}  // namespace
}  // namespace worth_rule

const char* mp_reason_to_leave(const WorthQuestion* question) {
    using namespace worth_rule;
    const WorthQuestion& q = *question;
    const bool pytorch = q.host == MP_PYTORCH;
    switch (q.kind) {
        case MP_RECURRENT: return nullptr;
        case MP_DENSE: return pytorch ? dense_in_pytorch(q) : dense_in_onnx_runtime(q);
        case MP_CONVOLUTION: return pytorch ? convolution_in_pytorch(q) : convolution_in_onnx_runtime(q);
        default: return light_operator(q);
    }
}

int mp_host_products_are_tuned() { return worth_rule::host_products_are_tuned.load(std::memory_order_relaxed); }

void mp_set_host_products_are_tuned(int tuned) { worth_rule::host_products_are_tuned = tuned; }
