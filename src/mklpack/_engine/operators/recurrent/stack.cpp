#include "_engine/operators/recurrent/stack.h"

#include <new>

#include "_engine/weights/once.h"
#include "_engine/weights/shared_packs.h"

namespace {

// Packing a matrix takes about as long as this many passes over it lose, at up to four rows each, by its being plain.
constexpr Size passes_worth_packing = 12;

bool is_matrix(int parameter) { return parameter == WEIGHT_IH || parameter == WEIGHT_HH || parameter == WEIGHT_HR; }

// Going back, a matrix is multiplied as it lies; going forward, transposed.
Matrix matrix_of(const RecurrentStack& stack, Backend backend, const void* array, Size columns, Slice slice,
                 Pass pass) {
    const Rows rows = submatrix({static_cast<char*>(const_cast<void*>(array)), columns * stack.itemsize}, slice.first);
    return pass == FORWARD ? plain_matrix(backend, rows, true, columns, slice.units, slice.gates)
                           : plain_matrix(backend, rows, false, slice.gates * slice.units, columns, 1);
}

Size gates_bytes(const RecurrentStack& stack, Size gates) {
    return round_up(gates * round_up(stack.options.hidden, stack.backend.kernels->lanes) * stack.itemsize, line_bytes);
}

// A parameter that is no matrix has `hidden` values for each of this many gates. Biases are there even as zeros.
Size vector_gates(const RecurrentStack& stack, const Cell& cell, int parameter) {
    if (parameter == BIAS_IH || parameter == BIAS_HH) return cell.gates;
    const Shape shape = cell.shapes[parameter];
    return is_matrix(parameter) || !shape.rows ? 0 : shape.columns ? shape.rows : shape.rows / stack.options.hidden;
}

Costs costs_of(const RecurrentStack& stack, Pass pass) {
    const Cell& cell = stack.cells[1];
    const double gates = double(cell.gates) * double(stack.options.hidden);
    const Stages& stages = pass == FORWARD ? cell.forward : cell.backward;
    Costs costs{stack.options.layers, stack.directions, gates * double(stack.options.inputs),
                stack.options.layers > 1 ? gates * double(stack.features(1)) : 0, 0, stack.backend.weight_bytes,
                stack.backend.kernels->lanes * stack.itemsize, 0, 0, gates_bytes(stack, cell.gates),
                stack.strides[pass][STEP_OPERAND]};
    for (int i = 0; i < cell.matrix_count; ++i) {
        const Slice slice = cell.matrices[i];
        const Matrix matrix =
            matrix_of(stack, stack.backend, nullptr, cell.shapes[slice.parameter].columns, slice, pass);
        costs.step += values_in(matrix);
        if (i == 0) costs.blocks = matrix.blocks;
    }
    for (int i = 0; i < stages.count; ++i)
        costs.phases += stages.stages[i].matrix != WHOLE_ROWS || stages.stages[i - 1].matrix != WHOLE_ROWS;
    return costs;
}

}  // namespace

RecurrentStack* mp_stack_new(const RecurrentDescription* options, Backend backend, const Format* first_input) {
    std::unique_ptr<RecurrentStack> made(new (std::nothrow) RecurrentStack{});
    if (!made) return nullptr;
    RecurrentStack& stack = *made;
    backend.format = backend.of_states;
    stack.options = *options, stack.backend = backend, stack.first_input = first_input;
    stack.directions = options->bidirectional ? 2 : 1, stack.itemsize = backend.kernels->itemsize;
    // No memory holds one row of a larger layer, and below this its bytes cannot overflow.
    if (std::max(options->inputs, options->hidden) >= Size(1) << 52) return nullptr;
    if (!stack.kernels().describe(options, options->inputs, &stack.cells[0])) return nullptr;
    stack.outputs = stack.cells[0].outputs;
    stack.kernels().describe(options, stack.features(1), &stack.cells[1]);
    stack.options.kind = nullptr;  // the caller's string need not last
    for (int later = 0; later < 2; ++later)
        for (const Shape& shape : stack.cells[later].shapes) stack.arrays[later] += shape.rows > 0;

    const Size item = stack.itemsize, gates = stack.cells[0].gates;
    const Size output = stride_for(stack.outputs * item), hidden = stride_for(options->hidden * item);
    const Size interleaved = stride_for(gates_bytes(stack, gates)),
               in_turn = stride_for(gates * options->hidden * item);
    for (const Pass pass : {FORWARD, BACKWARD}) {
        Size* strides = stack.strides[pass];
        strides[STEP_H] = strides[STEP_MASK] = strides[STEP_OUTPUT] = output;
        strides[STEP_C] = strides[STEP_INNER] = strides[STEP_PARKED] = strides[STEP_CELLS] = hidden;
        strides[STEP_OPERAND] = strides[STEP_NEXT] = pass == FORWARD ? output : in_turn;
        strides[STEP_PRODUCT] = pass == FORWARD ? interleaved : hidden;
        strides[STEP_INPUT] = pass == FORWARD ? interleaved : output;
        stack.costs[pass] = costs_of(stack, pass);
    }
    for (const Size more : {0, 1}) stack.unplanned[more] = unplanned_batch(stack.costs[FORWARD], 1 + more);
    stack.narrowed_operand = narrowed_stride(backend.format, options->hidden);
    stack.narrowed_input = std::max(options->inputs ? narrowed_stride(first_input, options->inputs) : 0,
                                    options->layers > 1 ? narrowed_stride(backend.format, stack.features(1)) : 0);
    return made.release();
}

RecurrentStack* mp_stack_copy(const RecurrentStack* stack) { return new (std::nothrow) RecurrentStack(*stack); }

void mp_stack_free(RecurrentStack* stack) { delete stack; }

Sizes mp_stack_sizes(const RecurrentStack* stack) {
    return {stack->options.layers, stack->directions, stack->features(0), stack->outputs,
            stack->cells[0].has_c ? stack->options.hidden : 0, stack->itemsize};
}

Shape mp_stack_shape(const RecurrentStack* stack, Size layer, int parameter) {
    return stack->cell(layer).shapes[parameter];
}

Size RecurrentStack::array_index(Size layer, Size direction, int parameter) const {
    const Shape* shapes = cell(layer).shapes;
    if (!shapes[parameter].rows) return -1;
    Size index =
        layer ? directions * (arrays[0] + (layer - 1) * arrays[1]) + direction * arrays[1] : direction * arrays[0];
    for (int earlier = 0; earlier < parameter; ++earlier) index += shapes[earlier].rows > 0;
    return index;
}

Sweeps::Sweeps(const RecurrentStack& stack, const void* const* arrays, Pass pass, const Workload* once,
               const Threads* threads) {
    const Size count = stack.sweeps(), hidden = stack.options.hidden;
    const Size head_bytes = round_up(Size(sizeof(Sweep) + (1 + MOST_MATRICES) * sizeof(Matrix*)), line_bytes);
    Size vector_bytes = 0;
    for (int p = 0; p < PARAMETER_COUNT; ++p)
        vector_bytes += gates_bytes(stack, vector_gates(stack, stack.cells[1], p));
    if (!(memory_ = new_block(count, head_bytes + vector_bytes))) return;
    Sweep* sweeps = reinterpret_cast<Sweep*>(memory_.get());
    Matrix** to_pack = reinterpret_cast<Matrix**>(sweeps + count);
    char* vectors = memory_.get() + count * head_bytes;
    Size packing = 0;
    double work = 0;

    for (; count_ < count; ++count_) {
        const Size layer = count_ / stack.directions;
        const Cell& cell = stack.cell(layer);
        const auto array = [&](int parameter) {
            const Size index = stack.array_index(layer, count_ % stack.directions, parameter);
            return index < 0 ? nullptr : arrays[index];
        };
        const auto bind = [&](Matrix& matrix, Backend backend, Slice slice, Size passes) {
            matrix =
                matrix_of(stack, backend, array(slice.parameter), cell.shapes[slice.parameter].columns, slice, pass);
            if (!once || passes > passes_worth_packing)
                to_pack[packing++] = &matrix, work += packing_work * values_in(matrix);
        };
        const RecurrentDescription& options = stack.options;
        Sweep& sweep = sweeps[count_] = {{hidden,
                                          options.projection > 0,
                                          options.clip,
                                          {options.gate, options.candidate, options.output},
                                          stack.backend.math,
                                          {}},
                                         {},
                                         {}};
        // BIAS_HH comes before BIAS_IH, which takes its early gates.
        for (int p = PARAMETER_COUNT - 1; p >= 0; --p) {
            const Size gates = vector_gates(stack, cell, p);
            if (!gates || (pass == BACKWARD && (p == BIAS_IH || p == BIAS_HH))) continue;
            stack.kernels().interleave(array(p), gates, hidden, sweep.constants.vectors[BIAS_HH],
                                       p == BIAS_IH ? cell.early_gates : 0, vectors);
            sweep.constants.vectors[p] = vectors;
            vectors += gates_bytes(stack, gates);
        }
        Backend input = stack.backend;
        if (layer == 0) input.format = stack.first_input;
        const Size passes = once ? divide_up(once->rows, 4) : 0;
        if (cell.shapes[WEIGHT_IH].rows) bind(sweep.input, input, {WEIGHT_IH, 0, cell.gates, hidden}, passes);
        for (int i = 0; i < cell.matrix_count; ++i)
            bind(sweep.matrices[i], stack.backend, cell.matrices[i], once ? std::max(passes, once->steps) : 0);
    }
    ScopedTeam team(threads, work);
    status = !packing ? MP_OK : (once ? borrow_packs : pack_matrices)(to_pack, packing, team);
}

Sweeps::~Sweeps() {
    for (Sweep* sweep = reinterpret_cast<Sweep*>(memory_.get()); count_--; ++sweep) {
        give_back_pack(sweep->input);
        for (Matrix& matrix : sweep->matrices) give_back_pack(matrix);
    }
}

const Sweeps* RecurrentWeights::packed_for(Pass pass, const Threads* threads) const {
    return made_once(packed[pass], packing_process, [&]() -> Sweeps* {
        const Threads to_the_end = never_stopped(threads);
        std::unique_ptr<Sweeps> made(new (std::nothrow) Sweeps(*stack, arrays, pass, nullptr, &to_the_end));
        return made && made->status == MP_OK ? made.release() : nullptr;
    });
}

RecurrentWeights* mp_weights_new(const RecurrentStack* stack, const void* const* arrays, int pack,
                                 const Threads* threads) {
    const Size count = stack->directions * (stack->arrays[0] + (stack->options.layers - 1) * stack->arrays[1]);
    char* memory = new_block(Size(sizeof(RecurrentWeights)) + count * Size(sizeof(void*))).release();
    if (!memory) return nullptr;
    const void** list = reinterpret_cast<const void**>(memory + sizeof(RecurrentWeights));
    std::copy_n(arrays, count, list);
    RecurrentWeights* weights = new (memory) RecurrentWeights{stack, list, pack != 0, {}, 0, {}};
    if (!pack || weights->packed_for(FORWARD, threads)) return weights;
    mp_weights_free(weights);
    return nullptr;
}

void mp_weights_free(RecurrentWeights* weights) {
    if (!weights) return;
    for (const Sweeps* sweeps : weights->packed) delete sweeps;
    mp_block_free(weights);
}
