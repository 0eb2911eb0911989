// The time loop, for every cell, backend and precision, forward and back.
#pragma once

#include "_core/rnn/tape.h"
#include "_runtime/crew.h"

// Hands out a crew's scratch. With no base it only measures.
struct Carver {
    char* base;
    Size used = 0;

    Rows carve(Size rows, Size stride) {
        const Rows matrix{base && stride ? base + used : nullptr, stride};
        used += rows * stride;
        return matrix;
    }
};

// Where the state of one sweep of one group is while it runs, and the buffers that last only for a step.
struct Carried {
    Rows h, c, operands[2], mask;  // a step of time t multiplies operands[t % 2]

    Carried() = default;
    Carried(Carver& carver, const Size* strides, Size rows)
        : h(carver.carve(rows, strides[STEP_H])), c(carver.carve(rows, strides[STEP_C])),
          operands{carver.carve(rows, strides[STEP_OPERAND]), carver.carve(rows, strides[STEP_NEXT])},
          mask(carver.carve(rows, strides[STEP_MASK])) {}
};

struct Transient {
    Rows product, inner, parked;
    Rows narrowed;  // `rows` for each member of the crew

    Transient() = default;
    Transient(Carver& carver, const Size* strides, Size rows, Size crew, Size narrowed_stride)
        : product(carver.carve(rows, strides[STEP_PRODUCT])), inner(carver.carve(rows, strides[STEP_INNER])),
          parked(carver.carve(rows, strides[STEP_PARKED])), narrowed(carver.carve(crew * rows, narrowed_stride)) {}
};

// One sweep of one group.
struct TimeLoop {
    const Stack& stack;
    const Cell& cell;
    const Sweep& sweep;
    const Group& group;
    Pass pass;
    bool descending;  // in time
    bool flipped;     // even steps walk the weights from their end, and not odd ones
    bool masked;
    Carried carried;
    Transient transient;
    const Series* resets;     // the caller's, going forward
    const char* taped_resets;  // the group's on the tape, going back

    // Runs the steps of a span. `step` has the rows of the span: its input, output, cells and tape.
    void run(Crew& crew, const Span& span, Step step) const;

private:
    void multiply(const Matrix& matrix, Rows operand, Size rows, bool from_end, int part, int parts, Pointwise finish,
                  const Step* step) const;
    void run_stages(Crew& crew, const Step& step, const Clock& clock, bool has_operand) const;
    void reset(Crew& crew, const Clock& clock) const;
};
