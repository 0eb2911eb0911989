// A Loop that takes a cell through the first steps of X (T, N, inputs), as Keras's recurrent layers are exported.
//
// At a step that the mask leaves out, a sequence keeps its state. So its other steps are moved together, run as a
// shorter sequence, and their results are spread out again.
#include "_bindings/onnxruntime/cell.h"

namespace operators {
namespace cell_loop_node {

using cell_node::H, cell_node::X;
enum { STEPS = cell_node::INPUTS, MASK, FILLER };

// Which steps of which sequences count.
struct Mask {
    const char* data;
    Size columns;  // 1 if all sequences have the same

    bool has(Size step, Size sequence) const { return data[step * columns + (columns == 1 ? 0 : sequence)]; }
};

char* row_of(const Series& series, Size step, Size sequence) {
    return series.data + step * series.step + sequence * series.sequence;
}

class CellLoopKernel : public Kernel {
public:
    explicit CellLoopKernel(const Node& node)
        : layer_(cell_node::packed_cell(node)), repeats_output_(node.flag("repeats_output")) {}

    void compute(const Call& call) const override {
        const PackedLayer& layer = *layer_;
        const Tensor x = call.input(X), mask = call.input(MASK);
        const Size steps = read_steps(call.input(STEPS)), input_bytes = layer.inputs * item, row = layer.hidden * item;
        need_steps(x, steps, layer.inputs);
        need_steps(mask, steps, 1);

        // One sequence is broadcast, as it was by the nodes' sums and products.
        Size count = x.dims[1];
        if (mask.present) cell_node::broadcast(mask, 1, count);
        const Rows filler = cell_node::rows_of_operand(call.input(FILLER), layer.hidden, count);
        RecurrentCall forward{};
        for (Size s = 0; s < layer.states; ++s) {
            const Rows initial = cell_node::rows_of_operand(call.input(size_t(H + s)), layer.hidden, count);
            forward.initial[s] = State{initial.data, 0, initial.stride};
        }
        forward.batch.count = count;
        forward.batch.steps = steps;
        forward.x = Series{bytes(x.data), times(x.dims[1], input_bytes), x.dims[1] == 1 ? 0 : input_bytes, 0};
        forward.y = Series{bytes(call.output(0, {steps, count, layer.hidden})), times(count, row), row, 0};
        for (Size s = 0; s < layer.states; ++s)
            forward.final[s] = State{bytes(call.output(size_t(1 + s), {count, layer.hidden})), 0, row};

        if (steps == 0) keep_states(forward);
        else if (mask.present) run_masked(forward, Mask{bytes(mask.data), mask.dims[1]}, filler, call.threads());
        else layer.forward(forward, call.threads());
    }

private:
    static Size read_steps(const Tensor& tensor) {
        if (tensor.size() != 1) throw Error{ort::fail, "steps must be one number, got shape " + text(tensor.dims)};
        return std::max<Size>(0, *static_cast<const int64_t*>(tensor.data));
    }

    static void need_steps(const Tensor& tensor, Size steps, Size width) {
        if (!tensor.present) return;
        tensor.need_axes(3);
        tensor.need_shape({std::max<Size>(steps, tensor.dims[0]), tensor.dims[1], width});
    }

    void keep_states(const RecurrentCall& forward) const {
        for (Size s = 0; s < layer_->states; ++s) {
            const State &from = forward.initial[s], &to = forward.final[s];
            for (Size n = 0; to.data && n < forward.batch.count; ++n)
                copy_row(to.data + n * to.sequence, from.data ? from.data + n * from.sequence : nullptr, to.sequence);
        }
    }

    void run_masked(RecurrentCall forward, const Mask& mask, Rows filler, const Threads* threads) const {
        const Size steps = forward.batch.steps, count = forward.batch.count;
        const Size input_bytes = layer_->inputs * item, row = layer_->hidden * item;
        const Block block = new_block(times(steps, count), input_bytes);
        need_memory(block != nullptr);
        const Series together{block.get(), count * input_bytes, input_bytes, 0};
        std::vector<Size> lengths(size_t(count), 0);
        for (Size t = 0; t < steps; ++t) {
            for (Size n = 0; n < count; ++n) {
                if (mask.has(t, n))
                    copy_row(row_of(together, lengths[size_t(n)]++, n), row_of(forward.x, t, n), input_bytes);
            }
        }
        forward.x = together;
        forward.batch.lengths = lengths.data();
        layer_->forward(forward, threads);

        // No result moves to an earlier step, so going backwards overwrites none that is still to move.
        for (Size t = steps - 1; forward.y.data && t >= 0; --t) {
            for (Size n = 0; n < count; ++n) {
                Size& so_far = lengths[size_t(n)];
                const bool has_result = so_far > 0 && (mask.has(t, n) || repeats_output_);
                const char* from = has_result ? row_of(forward.y, so_far - 1, n) : submatrix(filler, n).data;
                if (from != row_of(forward.y, t, n)) copy_row(row_of(forward.y, t, n), from, row);
                so_far -= mask.has(t, n);
            }
        }
    }

    const std::shared_ptr<const PackedLayer> layer_;
    const bool repeats_output_;  // at a masked step Y has the step before it, and at first the filler; else the filler
};

}  // namespace cell_loop_node

const Operator cell_loop{"CellLoop",
                         cell_node::inputs_and({{"steps", ort::int64, ort::required},
                                                {"mask", ort::boolean, ort::optional},
                                                {"filler", ort::float32, ort::optional}}),
                         3, make<cell_loop_node::CellLoopKernel>};

}  // namespace operators
