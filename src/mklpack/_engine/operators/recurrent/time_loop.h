// The time loop, for every cell, backend and precision, forward and back.
#pragma once

#include "_engine/operators/recurrent/tape.h"
#include "_engine/system/crew.h"

// A matrix in a crew's scratch.
struct Place {
    Size offset, stride;
    Rows in(char* scratch) const { return {scratch + offset, stride}; }
};

// Lays out scratch.
struct Carver {
    Size used = 0;
    Place carve(Size rows, Size stride) { return {(used += rows * stride) - rows * stride, stride}; }
};

// The state of one sweep of one group while it runs.
struct Carried {
    Place h, c, operands[2], mask;  // a step of time t multiplies operands[t % 2]

    Carried(Carver& carver, const Size* strides, Size rows)
        : h(carver.carve(rows, strides[STEP_H])), c(carver.carve(rows, strides[STEP_C])),
          operands{carver.carve(rows, strides[STEP_OPERAND]), carver.carve(rows, strides[STEP_NEXT])},
          mask(carver.carve(rows, strides[STEP_MASK])) {}
};

// The buffers that last only for a step.
struct Transient {
    Place product, inner, parked;
    Place narrowed;  // `rows` for each member of the crew

    Transient(Carver& carver, const Size* strides, Size rows, Size crew, Size narrowed_stride)
        : product(carver.carve(rows, strides[STEP_PRODUCT])), inner(carver.carve(rows, strides[STEP_INNER])),
          parked(carver.carve(rows, strides[STEP_PARKED])), narrowed(carver.carve(crew * rows, narrowed_stride)) {}
};

// One sweep of one group.
struct TimeLoop {
    const RecurrentStack& stack;
    const Cell& cell;
    const Sweep& sweep;
    const Group& group;
    Pass pass;
    bool descending;  // in time
    bool flipped;     // even steps walk the weights from their end, and not odd ones
    bool masked;
    const Carried& carried;
    char* carried_base;
    const Transient& transient;
    char* transient_base;
    const Series* resets;      // the caller's, going forward
    const char* taped_resets;  // the group's on the tape, going back

    // Runs the steps of a span, given its rows of each buffer that has one for every step. `tape` may be NULL, and is
    // moved along.
    void run(Crew& crew, const Span& span, Rows input, Rows output, Rows cells, Rows* tape) const;

private:
    void multiply(Crew& crew, const Stage& stage, const Step& step, Size rows, bool from_end) const;
    void reset(Crew& crew, const Clock& clock) const;
};

// One phase, in which the crew shares out some rows for these stages to see whole.
inline void run_on_rows(Crew& crew, const Stage* first, const Stage* end, const Step& step, Size count, Size units) {
    crew.share([&](int part) {
        const Range rows(count, part, crew.size());
        const Tile tile{rows.first, rows.size(), 0, units};
        for (const Stage* stage = first; stage < end; ++stage) stage->pointwise(&step, &tile);
    });
}
