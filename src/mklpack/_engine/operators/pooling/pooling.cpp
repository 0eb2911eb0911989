// Cuts each row of outputs into pieces whose inputs stay in the L1 cache, and shares the pieces out.
#include "_engine/kernels/pooling/table.h"

#include "_engine/operators/array_pass.h"

int mp_pooling_forward(const Backend* backend, const PoolingDescription* pooling, const void* x, void* y,
                       const Threads* threads) {
    constexpr Size piece_bytes = 8192;
    const PoolingDescription& p = *pooling;
    const Size column_bytes = p.depth * backend->kernels->itemsize;
    const Size outputs = std::clamp<Size>(piece_bytes / column_bytes / p.width.stride, 1, p.width.outputs);
    const Size pieces = divide_up(p.width.outputs, outputs);
    const Size span = (outputs - 1) * p.width.stride + (p.width.taps - 1) * p.width.dilation + 1;
    const Size scratch_bytes = round_up(2 * span * column_bytes, line_bytes);

    ArrayPass pass(threads, p.images * p.height.outputs * pieces, span * p.depth * p.height.taps);
    const Block scratch = new_block(pass.threads(), scratch_bytes);
    if (!scratch) return MP_NO_MEMORY;
    return pass.run([&](Size first, Size end, int thread) {
        Size image = first / pieces / p.height.outputs, row = first / pieces % p.height.outputs;
        Size column = first % pieces * outputs;
        for (Size index = first; index < end; ++index) {
            const Size place = (image * p.height.outputs + row) * p.width.outputs + column;
            const PoolingPiece piece{
                static_cast<const char*>(x) + image * p.height.inputs * p.width.inputs * column_bytes,
                static_cast<char*>(y) + place * column_bytes, row, column, std::min(column + outputs, p.width.outputs)};
            backend->kernels->pooling->run(p, piece, scratch.get() + thread * scratch_bytes);
            if ((column += outputs) < p.width.outputs) continue;
            column = 0;
            if (++row == p.height.outputs) row = 0, ++image;
        }
    });
}
