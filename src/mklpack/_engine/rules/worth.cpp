// The one rule for which calls are worth taking from the runtime that would otherwise make them.
//
// It goes by sizes, never by timing, so that a model gives the same numbers on every run. For ONNX Runtime it ignores
// the processor too: a converted file runs on others.
#include <algorithm>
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

// With one tap, a convolution is a plain product. A host runs a long one near the peak, and copies nothing for it.
const char* convolution_in_either(const WorthQuestion& q) {
    if (q.training) return "it needs a backward pass";
    if (q.precision != MP_FULL || q.saves_more) return nullptr;
    const double values = double(std::max<ptrdiff_t>(q.sequences, 1)) * double(q.rows) * double(q.inputs);
    if (q.taps == 1 && q.stride == 1 && q.groups == 1 && q.inputs > 96) {
        const bool few_outputs = q.outputs <= 16 && (q.rows == 0 || values >= 1 << 14);
        if (few_outputs || q.rows >= 400) return "it has one tap, and is then as quick without mklpack";
    }
    // We take each sequence by itself, which tells on a few frames and few weights.
    const bool light = weights_of(q) * double(q.taps) <= double(q.groups) * double(q.groups) * 4096;
    return light && q.rows <= 4 && q.sequences > 1 && values > 1 << 13 ? "its many sequences are too short" : nullptr;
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
        case MP_CONVOLUTION: return convolution_in_either(q);
        default: return light_operator(q);
    }
}

int mp_host_products_are_tuned() { return worth_rule::host_products_are_tuned.load(std::memory_order_relaxed); }

void mp_set_host_products_are_tuned(int tuned) { worth_rule::host_products_are_tuned = tuned; }
