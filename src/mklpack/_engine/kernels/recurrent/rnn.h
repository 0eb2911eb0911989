// The plain RNN: h' = f(x + W h).
#pragma once

#include "_engine/kernels/recurrent/common.h"
#include "_engine/kernels/recurrent/layer_norm.h"

namespace MKLPACK_ISA::rnn {

enum { Z, H, D };

MKLPACK_EQUATIONS(RecurrentCall, 4) {
    p.pass([](auto at) MKLPACK_LAMBDA {
        at[Z] = clip_and_record(at, 0, 1, at.get(STEP_INPUT) + at.get(STEP_PRODUCT));
    });
    p.apply(CANDIDATE, Z, H);
    p.pass([](auto at) MKLPACK_LAMBDA { write_state(at, at[H]); });
}

MKLPACK_EQUATIONS(RecurrentGradients, 4) {
    p.pass([](auto at) MKLPACK_LAMBDA { at[Z] = at.recall(TAPE_Z), at[D] = state_gradient(at); });
    p.apply(CANDIDATE, Z, H);
    p.chain(CANDIDATE, Z, H, D);
    p.pass([](auto at) MKLPACK_LAMBDA { at.set(STEP_NEXT, record_gradient(at, 0, at[Z], at[D])); });
}

template <class Equations, class T>
Pointwise compile(const Describer<T>& d) {
    const int kind = d.options.candidate.kind;
    return kind == ACT_RELU ? d.template compile<Equations, true>(true)
                            : d.template compile<Equations>(kind == ACT_TANH);
}

template <class T>
MKLPACK_SET_UP void describe(Describer<T>& d) {
    d.begin(1);
    const int hh = d.added_matrix(1);
    d.forward(hh, STEP_OPERAND, compile<RecurrentCall>(d));
    d.backward(hh, STEP_OPERAND, compile<RecurrentGradients>(d));
    normalise_products<1>(d);
}

}  // namespace MKLPACK_ISA::rnn
