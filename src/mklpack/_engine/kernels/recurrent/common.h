// What all cells share: the equations at either end of a step, and the start of a description.
//
// The tape holds pre-activations (z), after clipping. Backward computes the gates from them again, which costs a
// few percent of a training step and works for any activation.
#pragma once

#include "_engine/kernels/recurrent/lone.h"

namespace MKLPACK_ISA {

// Clips a finished pre-activation and records it.
template <class At, class V>
MKLPACK_INLINE V clip_and_record(At at, int gate, int gates, V z) {
    if (at.clip() > 0) z = clamp(z, -at.clip(), at.clip());
    at.record(TAPE_Z, z, gate, gates);
    return z;
}

// The gradient of clip_and_record, recorded too.
template <class At, class V>
MKLPACK_INLINE V record_gradient(At at, int gate, V z, V dz) {
    if (at.clip() > 0) dz = abs(z) >= Element<V>(at.clip()) ? V{} : dz;
    at.record_exactly(TAPE_DZ, dz, gate);
    return dz;
}

template <class At, class V>
MKLPACK_INLINE V masked(At at, V value) { return at.has(STEP_MASK) ? value * at.get(STEP_MASK) : value; }

// Writes the new h: as the state, as the next step's operand, and as the output.
template <class At, class V>
MKLPACK_INLINE void write_state(At at, V h) {
    if (at.taping()) {
        at.record(TAPE_H, at.get(STEP_H));
        if (at.has(STEP_MASK)) at.record(TAPE_OPERAND, at.get(STEP_OPERAND));
    }
    at.set(STEP_NEXT, masked(at, h));
    at.set(STEP_H, h);
    at.set_exactly(STEP_OUTPUT, h);
}

// The gradient of the h that write_state wrote. It clears STEP_H, where the gradient of the previous h gathers.
template <class At>
MKLPACK_INLINE auto state_gradient(At at) {
    auto dh = at.get(STEP_H) + masked(at, at.get(STEP_PRODUCT));
    if (at.has(STEP_INPUT)) dh += at.get(STEP_INPUT);
    at.set(STEP_H, decltype(dh){});
    return dh;
}

// Writes a Cell.
template <class T>
struct Describer {
    const RecurrentDescription& options;
    Size inputs;
    Cell& cell;

    // The parameters, tape fields and gradients that every cell has, except the gradients of W_hh and its bias.
    void begin(Size gates) {
        const Size rows = gates * options.hidden;
        cell.gates = cell.early_gates = gates;
        cell.outputs = options.projection ? options.projection : options.hidden;
        cell.shapes[WEIGHT_HH] = {rows, cell.outputs};
        cell.widths[TAPE_X] = inputs;
        cell.widths[TAPE_Z] = gates * round_up(options.hidden, lanes<T>);
        cell.widths[TAPE_H] = cell.widths[TAPE_OPERAND] = cell.outputs;
        cell.widths[TAPE_DZ] = rows;
        if (inputs) cell.shapes[WEIGHT_IH] = {rows, inputs};
        if (options.bias) cell.shapes[BIAS_IH] = cell.shapes[BIAS_HH] = {rows, 0};
        outer(WEIGHT_IH, 0, rows, TAPE_DZ, 0, TAPE_X);
        sum(BIAS_IH, 0, rows, TAPE_DZ, 0);
    }

    // Returns its number.
    int matrix(Parameter parameter, Size first, Size gates, Size units) {
        cell.matrices[cell.matrix_count] = {parameter, first, gates, units};
        return cell.matrix_count++;
    }

    // The first `gates` of W_hh, whose product is added to the input's as it is.
    int added_matrix(Size gates) {
        added_gradients(gates);
        return matrix(WEIGHT_HH, 0, gates, options.hidden);
    }
    void added_gradients(Size gates) {
        outer(WEIGHT_HH, 0, gates * options.hidden, TAPE_DZ, 0, TAPE_OPERAND);
        same_bias(0, gates * options.hidden);
    }

    // Each adds a stage, after those that there are.
    void forward(int matrix, StepBuffer operand, Pointwise f) {
        cell.forward.stages[cell.forward.count++] = {matrix, operand, f};
    }
    void backward(int matrix, StepBuffer operand, Pointwise f) {
        cell.backward.stages[cell.backward.count++] = {matrix, operand, f};
    }
    void forward(Pointwise f) { forward(WHOLE_ROWS, STEP_OPERAND, f); }
    void backward(Pointwise f) { backward(WHOLE_ROWS, STEP_OPERAND, f); }

    // Each adds a Gradient, unless the cell lacks that parameter.
    void gradient(const Gradient& entry) {
        if (cell.shapes[entry.parameter].rows) cell.gradients[cell.gradient_count++] = entry;
    }
    void outer(Parameter parameter, Size first, Size count, int left, Size left_first, int right) {
        gradient({GRADIENT_OUTER, parameter, first, count, left, left_first, right, 0});
    }
    void same_bias(Size first, Size count) {
        gradient({GRADIENT_COPY, BIAS_HH, first, count, TAPE_NONE, 0, TAPE_NONE, 0});
    }
    void sum(Parameter parameter, Size first, Size count, int left, Size left_first, int right = TAPE_NONE,
             Size right_first = 0) {
        gradient({GRADIENT_SUM, parameter, first, count, left, left_first, right, right_first});
    }

    // Compiles some equations: fused, if `usual` says that the activations which they use allow it.
    template <class Equations, bool rectifies = false>
    Pointwise compile(bool usual) const {
        if constexpr (sizeof(T) == 4)
            if (fuses(usual)) return run_fused<Equations, rectifies>;
        return run_buffered<T, Equations>;
    }

    // Likewise, for equations that are the whole of a forward step.
    template <class Equations, int gates>
    void compile_lone(bool usual) {
        if constexpr (sizeof(T) == 4)
            if (fuses(usual) && !options.layer_norm && !options.projection) cell.lone = run_lone<Equations, gates>;
    }

    bool fuses(bool usual) const { return usual && options.clip == 0 && !options.peepholes; }
};

}  // namespace MKLPACK_ISA
