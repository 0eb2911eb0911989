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

// A frozen layer that needs a gradient is seldom asked for it: its user has only left gradients on.
bool will_train(const WorthQuestion& q) { return q.training && q.live; }

// On Intel's processors MKL is as quick as we are, except on a few rows, where it packs the weights at every call.
bool beats_tuned_product(const WorthQuestion& q) {
    const bool has_large_output = q.rows >= 256 && double(q.rows) * double(q.outputs) >= 1 << 20;  // for huge pages
    if (q.outputs < 64) return false;
    if (has_large_output && q.outputs >= 256) return true;
    return !will_train(q) && weights_of(q) >= 1 << 16 && q.rows >= 2 && q.rows <= (q.live ? 8 : 128);
}

const char* dense_in_pytorch(const WorthQuestion& q) {
    if (q.outputs < 16) return "it has few outputs, and our product computes sixteen at a time";
    if (q.precision != MP_FULL || q.rows == 0) return nullptr;
    // Fewer than four rows wait for the weights, and take about as long as four.
    const double work = weights_of(q) * double(std::max<ptrdiff_t>(q.rows, 4));
    // Most of a frame's time goes on the call itself, and PyTorch's runs through far more code than ours.
    const bool is_brief = work < 1 << 18;
    if (is_brief && !q.training && (q.rows <= 8 || q.saves_more)) return nullptr;
    if (q.training && work < 1 << 20) return too_small;  // to pay for a node of the graph in Python
    if (mp_host_products_are_tuned()) return beats_tuned_product(q) ? nullptr : "MKL is as quick on this processor";
    if (will_train(q)) return q.rows < 4 || work < 1 << 22 ? too_small : nullptr;
    const bool wastes_a_panel = q.outputs % 16 && q.outputs < 48;
    return is_brief || (wastes_a_panel && q.rows < 128) ? too_small : nullptr;
}

// ---- Convolutions ----

// With one tap, a convolution is a plain product. A host runs a long one near the peak, and copies nothing for it.
const char* convolution_in_either(const WorthQuestion& q) {
    if (q.training) return "it needs a backward pass";
    if (q.precision != MP_FULL || q.saves_more) return nullptr;
    if (q.taps > 1 || q.stride > 1 || q.groups > 1 || q.inputs <= 96) return nullptr;
    const bool few_outputs = q.outputs <= 16 && (q.rows == 0 || double(q.rows) * double(q.inputs) >= 1 << 14);
    return few_outputs || q.rows >= 400 ? "it has one tap, and is then as quick without mklpack" : nullptr;
}

// ---- Norms, activations and pooling ----

// `saves_more` is for those that PyTorch computes a value at a time, or nearly so. `outputs` is the length of a row.
constexpr const char* short_rows = "its rows are too short to gain";

// `transposed` is for channels last. With channels first, we pool at every column and then choose.
const char* pooling_in_pytorch(const WorthQuestion& q) {
    if (q.transposed) return q.rows < (q.saves_more ? 1 << 17 : 1 << 22) ? too_small : nullptr;
    if (q.rows < (q.saves_more ? 1 << 14 : 1 << 19)) return too_small;
    if (q.outputs && q.outputs < (q.saves_more ? 4 : 64)) return short_rows;
    return q.stride > (q.saves_more ? 8 : 3) ? "its stride is too long to gain" : nullptr;
}

const char* light_operator(const WorthQuestion& q) {
    if (q.host != MP_PYTORCH || q.rows == 0) return nullptr;
    if (q.kind == MP_POOLING) return pooling_in_pytorch(q);
    if (q.rows < (q.training ? 1 << 17 : q.saves_more ? 1 << 13 : 1 << 15)) return too_small;
    return q.outputs && q.outputs < 32 ? short_rows : nullptr;
}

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
