// The one rule for which products are narrowed. It depends on no processor, so a model has the same precisions on all.
#include "_engine/engine.h"

namespace precision_rule {
namespace {

constexpr ptrdiff_t most_int8_inputs = 1 << 17;  // so that a sum fits 32 bits; see kernels/gemm/rounding.h

// With fewer, rounding each row of inputs costs what the narrow product saves.
constexpr ptrdiff_t least_outputs = 16, least_weights = 1 << 12;

bool can_gain(const PrecisionQuestion& q) {
    if (q.kind == MP_RECURRENT) return true;
    return q.outputs >= least_outputs && double(q.inputs) * double(q.outputs) >= least_weights;
}

PrecisionAnswer for_a_product(const PrecisionQuestion& q) {
    if (q.asked == MP_FULL) return {MP_FULL, nullptr};
    if (!q.even_if_slower && !can_gain(q)) return {MP_FULL, "it is too small to gain from narrowing"};
    // A row of whole numbers has one scale, and among raw features the large leave no levels for the small.
    if (q.raw && q.asked != MP_BFLOAT16) return {q.asked == MP_INT8 ? MP_INT16 : MP_FULL, "its input is raw features"};
    if (q.asked == MP_INT8 && q.inputs > most_int8_inputs)
        return {MP_INT16, "a sum of over 131,072 inputs could overflow in int8"};
    return {q.asked, nullptr};
}

}  // namespace
}  // namespace precision_rule

const char* mp_precision_name(int precision) {
    static constexpr const char* names[MP_PRECISIONS] = {"float32", "bfloat16", "int8", "int16"};
    return 0 <= precision && precision < MP_PRECISIONS ? names[precision] : nullptr;
}

PrecisionAnswer mp_choose_precision(const PrecisionQuestion* question) {
    const PrecisionAnswer answer = precision_rule::for_a_product(*question);
    if (!question->convolution) return answer;
    const int quickest = mp_convolution_precision(question->convolution, answer.precision);
    return quickest == answer.precision ? answer : PrecisionAnswer{quickest, "it is as quick in this precision"};
}
