#include "_engine/operators/array_pass.h"

namespace margins {
namespace {

template <class T>
void pad_row(const PaddingDescription& p, const T* x, T* y) {
    const Size step = p.margin == MARGIN_REFLECT ? 1 : 0, last = p.length - 1;
    for (Size i = 0; i < p.left; ++i) y[i] = x[(p.left - i) * step];
    std::copy_n(x, p.length, y + p.left);
    for (Size i = 1; i <= p.right; ++i) y[p.left + last + i] = x[last - i * step];
}

}  // namespace
}  // namespace margins

int mp_padding_forward(const PaddingDescription* padding, Rows x, Rows y, const Threads* threads) {
    using margins::pad_row;
    const PaddingDescription& p = *padding;
    return ArrayPass(threads, p.rows, p.left + p.length + p.right).run([&](Size first, Size end, int) {
        for (Size row = first; row < end; ++row) {
            char *from = row_at(x, row), *to = row_at(y, row);
            if (p.itemsize == 4) pad_row(p, reinterpret_cast<const float*>(from), reinterpret_cast<float*>(to));
            else pad_row(p, reinterpret_cast<const double*>(from), reinterpret_cast<double*>(to));
        }
    });
}
