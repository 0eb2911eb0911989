// The GRU: h' = (1 - u) n + u h, where n = tanh(x + r (W h + b)), or tanh(x + W (r h)) if reset comes first.
// The update gate is u here, to keep z for pre-activations.
#pragma once

#include "_engine/kernels/recurrent/common.h"
#include "_engine/kernels/recurrent/layer_norm.h"

namespace MKLPACK_ISA::gru {

enum { gate_r, gate_u, gate_n, gates };
enum { HIDDEN_SIDE = TAPE_OWN, RESET_H, DHIDDEN_SIDE = TAPE_OWN_DERIVED };  // W h + b of the candidate; r h
enum { ZR, ZU, ZN, R, U, N, DR, DU, DN };

template <class Piece>
MKLPACK_INLINE void reset_and_update(const Piece& p, int product_gates) {
    const auto gate = [=](auto at, int which) MKLPACK_LAMBDA {
        return clip_and_record(at, which, gates,
                               at.get(STEP_INPUT, which, gates) + at.get(STEP_PRODUCT, which, product_gates));
    };
    p.pass([&](auto at) MKLPACK_LAMBDA { at[ZR] = gate(at, gate_r), at[ZU] = gate(at, gate_u); });
    p.apply(GATE, ZR, R, 2);
}

MKLPACK_SHARED_EQUATIONS(blend) {
    p.apply(CANDIDATE, ZN, N);
    p.pass([](auto at) MKLPACK_LAMBDA { write_state(at, fma(at[U], at.get(STEP_H) - at[N], at[N])); });
}

// Leaves the gradient of the candidate's pre-activation in DN.
MKLPACK_SHARED_EQUATIONS(blend_backward) {
    p.pass([](auto at) MKLPACK_LAMBDA {
        at[ZU] = at.recall(TAPE_Z, gate_u, gates), at[ZN] = at.recall(TAPE_Z, gate_n, gates);
    });
    p.apply(GATE, ZU, U);
    p.apply(CANDIDATE, ZN, N);
    p.pass([](auto at) MKLPACK_LAMBDA {
        const auto dh = state_gradient(at);
        at[DU] = dh * (at.recall(TAPE_H) - at[N]), at[DN] = dh * (1 - at[U]);
        at.set(STEP_H, dh * at[U]);
    });
    p.chain(GATE, ZU, U, DU);
    p.chain(CANDIDATE, ZN, N, DN);
    p.pass([](auto at) MKLPACK_LAMBDA {
        at.set_exactly(STEP_NEXT, record_gradient(at, gate_u, at[ZU], at[DU]), gate_u);
        at[DN] = record_gradient(at, gate_n, at[ZN], at[DN]);
    });
}

// The gradient of the reset gate. gradient(at) returns that of its value, and may read R.
template <class Piece, class Gradient>
MKLPACK_INLINE void reset_backward(const Piece& p, Gradient gradient) {
    p.pass([](auto at) MKLPACK_LAMBDA { at[ZR] = at.recall(TAPE_Z, gate_r, gates); });
    p.apply(GATE, ZR, R);
    p.pass([&](auto at) MKLPACK_LAMBDA { at[DR] = gradient(at); });
    p.chain(GATE, ZR, R, DR);
    p.pass([](auto at)
               MKLPACK_LAMBDA { at.set_exactly(STEP_NEXT, record_gradient(at, gate_r, at[ZR], at[DR]), gate_r); });
}

MKLPACK_EQUATIONS(RecurrentCall, 2) {
    reset_and_update(p, gates);
    p.pass([](auto at) MKLPACK_LAMBDA {
        const auto hidden = at.get(STEP_PRODUCT, gate_n, gates) + at.parameter(BIAS_HH, gate_n, gates);
        at.record(HIDDEN_SIDE, hidden);
        at[ZN] = clip_and_record(at, gate_n, gates, fma(at[R], hidden, at.get(STEP_INPUT, gate_n, gates)));
    });
    blend(p);
}

MKLPACK_EQUATIONS(RecurrentGradients, 2) {
    blend_backward(p);
    reset_backward(p, [](auto at) MKLPACK_LAMBDA {
        at.set_exactly(STEP_NEXT, at[DN] * at[R], gate_n);
        at.record(DHIDDEN_SIDE, at[DN] * at[R]);
        return at[DN] * at.recall(HIDDEN_SIDE);
    });
}

// ---- If reset comes first: the gates, then a second product, then the candidate ----

MKLPACK_EQUATIONS(Reset, 1) {
    reset_and_update(p, 2);
    p.pass([](auto at) MKLPACK_LAMBDA {
        const auto reset = at[R] * at.get(STEP_OPERAND);
        at.set(STEP_INNER, reset);
        at.record(RESET_H, reset);
        at.set(STEP_PARKED, at[U]);
    });
}

MKLPACK_EQUATIONS(Blend, 1) {
    p.pass([](auto at) MKLPACK_LAMBDA {
        at[ZN] = clip_and_record(at, gate_n, gates, at.get(STEP_INPUT, gate_n, gates) + at.get(STEP_PRODUCT));
        at[U] = at.get(STEP_PARKED);
    });
    blend(p);
}

MKLPACK_EQUATIONS(BlendBackward, 1) {
    blend_backward(p);
    p.pass([](auto at) MKLPACK_LAMBDA { at.set(STEP_INNER, at[DN]); });
}

MKLPACK_EQUATIONS(ResetBackward, 1) {
    reset_backward(p, [](auto at) MKLPACK_LAMBDA {
        at.set(STEP_H, fma(masked(at, at.get(STEP_PRODUCT)), at[R], at.get(STEP_H)));
        return at.get(STEP_PRODUCT) * at.recall(TAPE_OPERAND);
    });
}

template <class T>
MKLPACK_SET_UP void describe(Describer<T>& d) {
    const Size hidden = d.options.hidden, candidate = gate_n * hidden;
    const bool usual = d.options.gate.kind == ACT_SIGMOID && d.options.candidate.kind == ACT_TANH;
    d.begin(gates);
    if (d.options.reset_first) {
        const int first = d.added_matrix(gate_n), second = d.matrix(WEIGHT_HH, candidate, 1, hidden);
        d.forward(first, STEP_OPERAND, d.template compile<Reset>(usual));
        d.forward(second, STEP_INNER, d.template compile<Blend>(usual));
        d.backward(first, STEP_OPERAND, d.template compile<BlendBackward>(usual));
        d.backward(second, STEP_INNER, d.template compile<ResetBackward>(usual));
        d.cell.widths[RESET_H] = hidden;
        d.outer(WEIGHT_HH, candidate, hidden, TAPE_DZ, candidate, RESET_H);
        d.same_bias(candidate, hidden);
        return;
    }
    const int hh = d.matrix(WEIGHT_HH, 0, gates, hidden);
    d.forward(hh, STEP_OPERAND, d.template compile<RecurrentCall>(usual));
    d.template compile_lone<RecurrentCall, gates>(usual);
    d.backward(hh, STEP_OPERAND, d.template compile<RecurrentGradients>(usual));
    d.cell.early_gates = gate_n;
    d.cell.widths[HIDDEN_SIDE] = d.cell.widths[DHIDDEN_SIDE] = hidden;
    d.added_gradients(gate_n);
    d.outer(WEIGHT_HH, candidate, hidden, DHIDDEN_SIDE, 0, TAPE_OPERAND);
    d.sum(BIAS_HH, candidate, hidden, DHIDDEN_SIDE, 0);
    normalise_products<gates>(d);
}

}  // namespace MKLPACK_ISA::gru
