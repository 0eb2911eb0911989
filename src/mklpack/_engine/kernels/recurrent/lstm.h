// The LSTM: c' = f c + i g, h' = o tanh(c'). Peepholes let i and f see c, and o see c'. A projection multiplies h' by
// W_hr. With layer norm, tanh gets c' normalised, so a step is cut in two there.
#pragma once

#include "_engine/kernels/recurrent/common.h"
#include "_engine/kernels/recurrent/layer_norm.h"

namespace MKLPACK_ISA::lstm {

enum { gate_i, gate_f, gate_g, gate_o, gates };
enum { peep_i, peep_f, peep_o, peeps };
enum { C_BEFORE = TAPE_OWN, C_AFTER, UNPROJECTED, NORMAL_C, DH = TAPE_OWN_DERIVED, DNORMALISED_C };
enum { ZI, ZF, ZO, ZG, I, F, O, G, C, SQUASHED, DI, DF, DO, DG, DC, DCARRIED };

template <class At, class V>
MKLPACK_INLINE V new_cell(At at, V c) { return fma(at[F], c, at[I] * at[G]); }

// Leaves c' in C, and the output gate's pre-activation in ZO.
MKLPACK_SHARED_EQUATIONS(update) {
    const auto sum = [](auto at, int gate) MKLPACK_LAMBDA {
        return at.get(STEP_INPUT, gate, gates) + at.get(STEP_PRODUCT, gate, gates);
    };
    const auto peeping = [sum](auto at, int gate, int peep) MKLPACK_LAMBDA {
        const auto z = sum(at, gate);
        return clip_and_record(at, gate, gates,
                               at.peeps() ? fma(at.parameter(WEIGHT_PEEPHOLE, peep, peeps), at.get(STEP_C), z) : z);
    };
    p.pass([&](auto at) MKLPACK_LAMBDA {
        at[ZI] = peeping(at, gate_i, peep_i);
        at[ZF] = peeping(at, gate_f, peep_f);
        at[ZG] = clip_and_record(at, gate_g, gates, sum(at, gate_g));
    });
    p.apply(GATE, ZI, I, 2);
    p.apply(CANDIDATE, ZG, G);
    p.pass([&](auto at) MKLPACK_LAMBDA {
        const auto c = at.get(STEP_C);
        at[C] = new_cell(at, c);
        at.set(STEP_C, at[C]);
        at[ZO] = peeping(at, gate_o, peep_o);
        at.record(C_BEFORE, c);
        if (at.peeps()) at.record(C_AFTER, at[C]);
        if (at.has(STEP_CELLS)) at.set(STEP_CELLS, at[C]);
    });
}

// From C and ZO.
MKLPACK_SHARED_EQUATIONS(output) {
    p.apply(GATE, ZO, O);
    p.apply(OUTPUT, C, SQUASHED);
    p.pass([](auto at) MKLPACK_LAMBDA {
        const auto h = at[O] * at[SQUASHED];
        if (!at.step.constants->projects) return write_state(at, h);
        at.set(STEP_INNER, h);
        at.record(UNPROJECTED, h);
    });
}

// Hands a gate's gradient to the previous step, and returns dc with the peephole's share added.
template <class At, class V>
MKLPACK_INLINE V hand_back(At at, int gate, int peep, int z, int d, V dc) {
    const V dz = record_gradient(at, gate, at[z], at[d]);
    at.set_exactly(STEP_NEXT, dz, gate);
    return at.peeps() ? fma(at.parameter(WEIGHT_PEEPHOLE, peep, peeps), dz, dc) : dc;
}

MKLPACK_SHARED_EQUATIONS(recall_gates) {
    p.pass([](auto at) MKLPACK_LAMBDA {
        at[ZI] = at.recall(TAPE_Z, gate_i, gates), at[ZF] = at.recall(TAPE_Z, gate_f, gates);
        at[ZG] = at.recall(TAPE_Z, gate_g, gates);
    });
    p.apply(GATE, ZI, I, 2);
    p.apply(CANDIDATE, ZG, G);
}

// From C. Leaves the gradient of C in DC, and all else that reaches c' in DCARRIED.
MKLPACK_SHARED_EQUATIONS(output_backward) {
    p.pass([](auto at) MKLPACK_LAMBDA { at[ZO] = at.recall(TAPE_Z, gate_o, gates); });
    p.apply(GATE, ZO, O);
    p.apply(OUTPUT, C, SQUASHED);
    p.pass([](auto at) MKLPACK_LAMBDA {
        const auto dh = at.step.constants->projects ? at.get(STEP_PRODUCT) : state_gradient(at);
        at[DO] = dh * at[SQUASHED], at[DC] = dh * at[O];
    });
    p.chain(GATE, ZO, O, DO);
    p.chain(OUTPUT, C, SQUASHED, DC);
    p.pass([](auto at) MKLPACK_LAMBDA { at[DCARRIED] = hand_back(at, gate_o, peep_o, ZO, DO, at.get(STEP_C)); });
}

// From the recalled gates, and the gradient of c' that gradient(at) returns.
template <class Piece, class Gradient>
MKLPACK_INLINE void update_backward(const Piece& p, Gradient gradient) {
    p.pass([&](auto at) MKLPACK_LAMBDA {
        const auto dc = gradient(at);
        at[DI] = dc * at[G], at[DF] = dc * at.recall(C_BEFORE), at[DG] = dc * at[I], at[DC] = dc * at[F];
    });
    p.chain(GATE, ZI, I, DI, 2);
    p.chain(CANDIDATE, ZG, G, DG);
    p.pass([](auto at) MKLPACK_LAMBDA {
        at.set(STEP_C, hand_back(at, gate_f, peep_f, ZF, DF, hand_back(at, gate_i, peep_i, ZI, DI, at[DC])));
        at.set_exactly(STEP_NEXT, record_gradient(at, gate_g, at[ZG], at[DG]), gate_g);
    });
}

MKLPACK_EQUATIONS(RecurrentCall, 2) {
    update(p);
    output(p);
}

MKLPACK_EQUATIONS(RecurrentGradients, 2) {
    recall_gates(p);
    p.pass([](auto at) MKLPACK_LAMBDA { at[C] = new_cell(at, at.recall(C_BEFORE)); });
    output_backward(p);
    update_backward(p, [](auto at) MKLPACK_LAMBDA { return at[DC] + at[DCARRIED]; });
}

// ---- With a projection ----

MKLPACK_EQUATIONS(Project, 1) {
    p.pass([](auto at) MKLPACK_LAMBDA { write_state(at, at.get(STEP_PRODUCT)); });
}

MKLPACK_EQUATIONS(ProjectBackward, 1) {
    p.pass([](auto at) MKLPACK_LAMBDA {
        const auto dh = state_gradient(at);
        at.set(STEP_INNER, dh);
        at.record(DH, dh);
    });
}

// ---- With layer norm: the two halves, and between them the norm of c' ----

MKLPACK_EQUATIONS(Update, 1) {
    update(p);
    p.pass([](auto at) MKLPACK_LAMBDA { at.set(STEP_PARKED, at[ZO]); });
}

template <class T>
void normalise_cell(const void* context, const Tile* tile) {
    const Step& s = *static_cast<const Step*>(context);
    normalise<T, 1>(s, *tile, s.buffers[STEP_C], GAIN_CELL, BIAS_CELL, NORMAL_C, s.buffers[STEP_INNER]);
}

MKLPACK_EQUATIONS(Output, 1) {
    p.pass([](auto at) MKLPACK_LAMBDA { at[C] = at.get(STEP_INNER), at[ZO] = at.get(STEP_PARKED); });
    output(p);
}

MKLPACK_EQUATIONS(OutputBackward, 1) {
    p.pass([](auto at) MKLPACK_LAMBDA {
        at[C] = fma(at.recall(NORMAL_C), at.parameter(GAIN_CELL), at.parameter(BIAS_CELL));
    });
    output_backward(p);
    p.pass([](auto at) MKLPACK_LAMBDA { at.record(DNORMALISED_C, at[DC]), at.set(STEP_C, at[DCARRIED]); });
}

template <class T>
void normalise_cell_backward(const void* context, const Tile* tile) {
    const Step& s = *static_cast<const Step*>(context);
    normalise_backward<T, 1>(s, *tile, s.tape[DNORMALISED_C], GAIN_CELL, s.tape[NORMAL_C], s.buffers[STEP_PARKED],
                             Rows{});
}

MKLPACK_EQUATIONS(UpdateBackward, 1) {
    recall_gates(p);
    update_backward(p, [](auto at) MKLPACK_LAMBDA { return at.get(STEP_PARKED) + at.get(STEP_C); });
}

template <class T>
MKLPACK_SET_UP void describe(Describer<T>& d) {
    const RecurrentDescription& options = d.options;
    const Size hidden = options.hidden, projection = options.projection;
    const bool usual =
        options.gate.kind == ACT_SIGMOID && options.candidate.kind == ACT_TANH && options.output.kind == ACT_TANH;
    Cell& cell = d.cell;
    d.begin(gates);
    cell.has_c = true;
    cell.widths[C_BEFORE] = hidden;
    const int hh = d.added_matrix(gates), hr = projection ? d.matrix(WEIGHT_HR, 0, 1, projection) : 0;

    const int last = projection ? hr : hh;  // whose product, going back, is the gradient of the cell's output
    const StepBuffer last_operand = projection ? STEP_INNER : STEP_OPERAND;
    if (projection) d.backward(hh, STEP_OPERAND, d.template compile<ProjectBackward>(true));
    if (options.layer_norm) {
        d.forward(hh, STEP_OPERAND, d.template compile<Update>(usual));
        d.forward(normalise_cell<T>);
        d.forward(d.template compile<Output>(usual));
        d.backward(last, last_operand, d.template compile<OutputBackward>(usual));
        d.backward(normalise_cell_backward<T>);
        d.backward(d.template compile<UpdateBackward>(usual));
        cell.shapes[GAIN_CELL] = cell.shapes[BIAS_CELL] = {hidden, 0};
        cell.widths[NORMAL_C] = hidden + 1, cell.widths[DNORMALISED_C] = hidden;
        d.sum(GAIN_CELL, 0, hidden, DNORMALISED_C, 0, NORMAL_C);
        d.sum(BIAS_CELL, 0, hidden, DNORMALISED_C, 0);
    } else {
        d.forward(hh, STEP_OPERAND, d.template compile<RecurrentCall>(usual));
        d.template compile_lone<RecurrentCall, gates>(usual);
        d.backward(last, last_operand, d.template compile<RecurrentGradients>(usual));
    }
    if (projection) {
        d.forward(hr, STEP_INNER, d.template compile<Project>(true));
        cell.shapes[WEIGHT_HR] = {projection, hidden};
        cell.widths[UNPROJECTED] = hidden, cell.widths[DH] = projection;
        d.outer(WEIGHT_HR, 0, projection, DH, 0, UNPROJECTED);
    }
    if (options.peepholes) {
        cell.shapes[WEIGHT_PEEPHOLE] = {peeps, hidden};
        cell.widths[C_AFTER] = hidden;
        d.sum(WEIGHT_PEEPHOLE, peep_i * hidden, hidden, TAPE_DZ, gate_i * hidden, C_BEFORE);
        d.sum(WEIGHT_PEEPHOLE, peep_f * hidden, hidden, TAPE_DZ, gate_f * hidden, C_BEFORE);
        d.sum(WEIGHT_PEEPHOLE, peep_o * hidden, hidden, TAPE_DZ, gate_o * hidden, C_AFTER);
    }
    normalise_products<gates>(d);
}

}  // namespace MKLPACK_ISA::lstm
